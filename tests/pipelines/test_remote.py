"""Reading and writing data at a URL."""

import json
import shutil
import time
import traceback

import numpy as np
import pytest
from servers import s3_server, web_server
from support import contents, encoded, stripes, write_folder, write_tar

import fastssl
from fastssl.pipelines.store import blocks
from fastssl.pipelines.store.bucket import Remote
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import PackedData


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTSSL_OUTAGE_SECONDS", "30")


@pytest.fixture(scope="module")
def s3_environment():
    with s3_server() as environment:
        yield environment


@pytest.fixture
def s3(s3_environment, monkeypatch, tmp_path):
    for name, value in s3_environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def web(tmp_path, packed):
    shutil.copytree(packed, tmp_path / "www/data")
    with web_server(tmp_path / "www") as server:
        yield server


def write_shards(folder, mode="w"):
    """As others write them, with an image to convert, a damaged one and a copy of an evaluation image."""
    random = np.random.default_rng(0)
    folder.mkdir(parents=True)
    copy = encoded(stripes(0, random))
    for name in ("train-0", "train-1", "train-2", "validation-0"):
        members = {"cmyk.jpg": encoded(stripes(1, random).convert("CMYK"), "JPEG"), "cmyk.cls": b"1"}
        members |= {"bad.jpg": b"not a picture", "bad.cls": b"0"}
        members |= {"copy.png": copy, "copy.cls": b"0"} if name.endswith("0") else {}
        for number in range(9):
            members |= {f"{number}.png": encoded(stripes(number % 3, random)), f"{number}.cls": b"%d" % (number % 3)}
        write_tar(folder / f"{name}.tar{'.gz' * (mode != 'w')}", members, mode)
    return folder


def put(folder, url):
    for path in folder.rglob("*"):
        if path.is_file():
            (Remote.at(url) / str(path.relative_to(folder))).write(path)
    return url


def assert_same(data, other):
    ids = np.arange(len(other.index))
    assert data.manifest["fingerprint"] == other.manifest["fingerprint"] and contents(data) == contents(other)
    assert data.read(ids) == other.read(ids) and data.rejects() == other.rejects()


def test_packing_into_a_bucket(s3, folder, packed, cli, refused, monkeypatch):
    written, write = [], Remote.write

    def failing(self, content):
        written.append(self.name)
        if len(written) == 4:
            raise fastssl.UserError("The line is down.")
        write(self, content)

    monkeypatch.setattr(Remote, "write", failing)
    assert "down" in refused("pack", folder, s3)
    assert "manifest.json is missing" in refused("inspect", s3)
    cli("pack", folder, s3)
    assert written.index("manifest.json") == len(written) - 1
    assert sorted(Remote.at(s3).list()) == sorted(path.name for path in packed.iterdir())
    assert_same(open_data(s3), PackedData(packed))
    assert "Every checksum is right" in cli("inspect", s3).out
    assert "already exists" in refused("pack", folder, s3)


def test_shards_that_were_indexed_on_a_disk_go_along(s3, tmp_path):
    local = fastssl.pack(write_shards(tmp_path / "wds"), tmp_path / "index")
    assert_same(fastssl.pack(tmp_path / "wds", s3), local)


@pytest.mark.parametrize("pattern", ["", "/*.tar", "/{train-{0..2},validation-0}.tar"])
def test_other_peoples_shards_are_indexed_in_place(s3, tmp_path, pattern):
    local = fastssl.pack(write_shards(tmp_path / "wds"), tmp_path / "index")
    data = open_data(put(tmp_path / "wds", s3) + pattern)
    assert_same(data, local)
    assert data.manifest["copies"] == 1 and len(data.rejects()) == 5 and data.store.is_remote


def test_an_index_can_be_moved_and_shared(s3, tmp_path, monkeypatch):
    url = put(write_shards(tmp_path / "wds"), f"{s3}/wds")
    local = fastssl.pack(tmp_path / "wds", tmp_path / "local")
    fastssl.pack(url, tmp_path / "index"), fastssl.pack(url, f"{s3}/index")
    assert not any(name.startswith("shard") for name in Remote.at(f"{s3}/index").list())
    monkeypatch.setenv("FASTSSL_CACHE", str(tmp_path / "another cache"))
    for place in (shutil.move(tmp_path / "index", tmp_path / "moved"), f"{s3}/index"):
        assert_same(open_data(place), local)


def test_indexing_resumes_and_opening_touches_no_shard(web, tmp_path):
    write_shards(web.root / "wds")
    last, url = web.root / "wds/train-2.tar", f"{web.url}/wds/train-{{0..2}}.tar"
    whole = last.read_bytes()
    last.write_bytes(whole[:3000])
    with pytest.raises(fastssl.UserError, match=f"{web.url}/wds/train-2.tar is not a whole tar"):
        open_data(url)
    last.write_bytes(whole)
    web.sent.clear()
    open_data(url)
    assert len(whole) <= sum(web.sent) < 1.5 * len(whole)
    web.requests.clear()
    open_data(url), open_data(f"{web.url}/data")
    assert web.requests and not any(path.endswith(".tar") for path, _ in web.requests)


def test_what_cannot_be_read_in_place_is_copied(s3, tmp_path, folder, packed):
    write_shards(tmp_path / "gz", "w:gz")
    assert_same(open_data(put(tmp_path / "gz", f"{s3}/gz")), fastssl.pack(tmp_path / "gz", tmp_path / "local"))
    few = write_folder(tmp_path / "few", {"train": 6})
    assert_same(open_data(put(few, f"{s3}/few")), fastssl.pack(few, tmp_path / "few.packed"))


def test_piped_shards_are_for_pack_alone(tmp_path, refused):
    shards = write_shards(tmp_path / "wds")
    data = fastssl.pack(f"pipe:SECRET=1 cat {shards}/{{train-1,validation-0}}.tar", tmp_path / "out")
    assert [len(data.ids(split)) for split in ("train", "val")] == [10, 11] and not data.store.is_remote
    assert len(data.read(np.arange(21))) == 21 and "SECRET" not in json.dumps(data.manifest)
    failed = refused("pack", "pipe:SECRET=1 cat no-such.tar", tmp_path / "other")
    assert "no-such.tar failed" in failed and "SECRET" not in failed
    assert "Only `fastssl pack`" in refused("inspect", f"pipe:touch {tmp_path}/ran") and not (tmp_path / "ran").exists()


def test_the_hub(web, monkeypatch, tmp_path):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", web.url)
    template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    local = fastssl.pack(write_shards(web.root / "wds"), tmp_path / "index")
    data = open_data("hf://datasets/owner/name/wds/*.tar")
    assert_same(data, local)
    assert {token for path, token in web.requests if "owner" in path} == {
        "Bearer hf_dummy"
    } and "hf_dummy" not in json.dumps(data.manifest)


def test_a_signed_url_works_and_is_never_shown(web, tmp_path, cli):
    web.query = "sig=SECRET"
    write_shards(web.root / "wds")
    for place in ("data", "wds/train-{0..2}.tar"):
        url = f"{web.url}/{place}?sig=SECRET".replace("//", "//me:SECRET@")
        assert "SECRET" not in "".join(cli("inspect", url, "--json"))
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    wrong = f"{web.url}/data?sig=STALE"
    with pytest.raises(fastssl.UserError, match="access is refused") as caught:
        open_data(wrong)
    assert "STALE" not in "".join(traceback.format_exception(caught.value)) and not caught.value.__context__


@pytest.mark.parametrize(
    "path",
    ["../other/x.tar", "/etc/passwd", "file:///etc/passwd.tar", "s3://bucket/x.tar", "OTHER/x.tar", "HOME@x/x.tar"],
)
def test_a_manifest_names_only_its_own_data(web, tmp_path, path):
    with web_server(tmp_path) as other:
        manifest = json.loads((file := web.root / "data/manifest.json").read_bytes())
        manifest["shards"][0]["path"] = path.replace("OTHER", other.url).replace("HOME", web.url)
        file.write_text(json.dumps(manifest))
        with pytest.raises(fastssl.UserError, match="outside its own data"):
            open_data(f"{web.url}/data")
        assert not other.requests


def test_mistakes_are_named_within_seconds(s3, web, refused, monkeypatch):
    with web_server(web.root) as closed:
        pass
    start = time.monotonic()
    assert "no bucket s3://no-such" in refused("inspect", "s3://no-such/data")
    assert f"Nothing is at {s3}" in refused("inspect", s3)
    assert "x.tar: it is missing" in refused("inspect", f"{s3}/x.tar")
    assert "Did you mean 's3://'" in refused("inspect", "s3a://bucket/data")
    assert "NAME-{000..099}.tar" in refused("inspect", f"{web.url}/nothing")
    assert "can only be read" in refused("pack", web.root / "data", f"{web.url}/new")
    assert "Check the address" in refused("inspect", f"{closed.url}/data")
    web.query = "a key that we lack"
    monkeypatch.setenv("AWS_ENDPOINT_URL", web.url)
    assert "Check AWS_ACCESS_KEY_ID" in refused("inspect", s3)
    assert time.monotonic() - start < 60


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize("change", ["gone", "longer", "same size"])
def test_an_object_that_changed_is_named(web, change, is_warm):
    data, shard = open_data(f"{web.url}/data"), web.root / "data/train-000000.tar"
    if change == "gone":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[::-1] + b"x" * (change == "longer"))
    held = data.store.warm(range(len(data.shards)) if is_warm else ())
    with pytest.raises(fastssl.UserError, match=f"{web.url}/data/train-000000.tar(: it is missing| has changed)"):
        data.read(data.ids("train"))
    assert len(held) == is_warm * len(data.shards)


def test_kept_and_warm_images_are_fetched_once_and_mended(web, packed, monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 5000)
    expected = PackedData(packed).read(ids := np.arange(0, 111, 3))

    def requests_to_read():
        data = open_data(f"{web.url}/data")
        web.requests.clear()
        data.store.keep("evaluation", data.ids("test"))
        held = data.store.warm([1, 2])
        assert data.read(ids) == expected and all(warming.result() for warming in held)
        return len(web.requests)

    assert requests_to_read() > 20 and requests_to_read() == 0
    for block in [*tmp_path.glob("cache/train-*/block"), *tmp_path.glob("cache/evaluation-*/block")]:
        block.write_bytes(bytes(block.stat().st_size))
    assert requests_to_read() > 0 and requests_to_read() == 0
