"""Training from a URL, through faults, kills and a small cache."""

import os
import random
import shutil
import signal
import threading
import time
from contextlib import suppress

import pytest
import yaml
from servers import web_server
from support import QUICK, Job, assert_same_bits, train_words, write_folder

import fastssl
from fastssl.errors import Stopped
from fastssl.pipelines.store import converter

KILLS = int(os.environ.get("FASTSSL_TEST_KILLS", 3))
WINDOWED = {"shuffle_window": 2, "batch_size": 8, "unlabeled_ratio": 1, "image_size": 16, "augment.style": "crop"}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """60 shards of 20 images, which are large beside their tar headers."""
    root = tmp_path_factory.mktemp("sharded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converter, "SHARD_SAMPLES", 20)
        patch.setattr(converter, "POOL_WORTHY", 2**40)
        write_folder(root / "source", {"train": 1200, "val": 20}, size=(48, 48))
        return fastssl.pack(root / "source", root / "www/data", keep_duplicates=True).folder


@pytest.fixture
def web(sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FASTSSL_OUTAGE_SECONDS", "9")
    with web_server(sharded.parent) as server:
        server.data, server.size = f"{server.url}/data", size_of(sharded)
        yield server


def size_of(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(os.path.join(parent, name)).st_size
    return total


def saved_step(run):
    return max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*.safetensors")), default=0)


def test_faults_and_kills_change_nothing(web, sharded, tmp_path):
    settings = WINDOWED | {"method": "usadtm", "method.round_steps": 7, "steps": 15 * KILLS, "checkpoint_every": 3}
    fastssl.train("tiny", sharded, tmp_path / "local", **QUICK | settings)
    web.fault_share, chance, out = 0.2, random.Random(0), tmp_path / "remote"
    variables = {"FASTSSL_OUTAGE_SECONDS": 9, "FASTSSL_CACHE_GB": web.size / 5e9}
    for _ in range(KILLS):
        before, job = saved_step(out), Job(train_words(web.data, out, **settings), tmp_path, variables=variables)
        job.until(lambda before=before: saved_step(out) > before)
        time.sleep(chance.uniform(0, 0.03))
        job.processes[0].kill()
        assert job.wait() == [-signal.SIGKILL]
    Job(train_words(web.data, out, **settings), tmp_path, variables=variables).succeed()
    assert_same_bits(tmp_path / "local", out)
    assert set(web.faults) == {None, "refuse", "cut", "stall", "corrupt"}


def test_two_nodes_fetch_the_data_once_within_their_bounds(web, sharded, tmp_path):
    settings, bound, largest = WINDOWED | {"steps": 1200 // 8}, web.size / 10, [0, 0]

    def measure():
        largest[:] = (max(seen, size_of(tmp_path / f"node{node}")) for node, seen in enumerate(largest))

    web.on_request = measure
    variables = [
        {"FASTSSL_CACHE": tmp_path / f"node{node}", "FASTSSL_CACHE_GB": bound / 1e9, "LOCAL_WORLD_SIZE": 1}
        for node in range(2)
    ]
    Job(train_words(web.data, tmp_path / "remote", **settings), tmp_path, 2, each=variables).succeed()
    print(f"fetched {sum(web.sent) / web.size:.3f} of the data; caches reached {max(largest) / bound:.2f} of the bound")
    assert 0.5 * bound < min(largest) <= max(largest) <= bound
    assert 0.9 * web.size < sum(web.sent) <= 1.2 * web.size
    assert yaml.safe_load((tmp_path / "remote/config.yaml").read_text())["shuffle_lanes"] == 2
    Job(train_words(sharded, tmp_path / "local", **settings, shuffle_lanes=2), tmp_path, 2).succeed()
    assert_same_bits(tmp_path / "local", tmp_path / "remote")


def test_a_cache_under_the_working_set_is_refused_at_once(web, tmp_path, monkeypatch, refused):
    monkeypatch.setenv("FASTSSL_CACHE_GB", str(web.size / 10e9))
    assert "shuffle_window" in refused(*train_words(web.data, tmp_path / "run", shuffle_window=8))
    assert not (tmp_path / "run").exists() and not any(path.endswith(".tar") for path, _ in web.requests)


@pytest.mark.parametrize("end", ["over", "lasting", "signal"])
def test_an_outage_is_waited_out_or_saved(web, sharded, tmp_path, monkeypatch, end):
    settings, out = QUICK | WINDOWED | {"steps": 100, "checkpoint_every": 5}, tmp_path / "remote"
    monkeypatch.setenv("FASTSSL_OUTAGE_SECONDS", "2" if end == "lasting" else "600")
    ends = {"over": lambda: setattr(web, "is_down", False), "signal": lambda: os.kill(os.getpid(), signal.SIGTERM)}
    timer, once = threading.Timer(2, ends.get(end, lambda: None)), threading.Lock()

    def go_down():
        if saved_step(out) and once.acquire(blocking=False):
            web.is_down = True
            timer.start()

    web.on_request = go_down
    if end != "over":
        kind, message = (Stopped, "saved at step") if end == "signal" else (fastssl.UserError, "503.*saved at step")
        with pytest.raises(kind, match=message):
            fastssl.train("tiny", web.data, out, **settings)
        web.is_down = False
    fastssl.train("tiny", web.data, out, **settings)
    fastssl.train("tiny", sharded, tmp_path / "local", **settings)
    assert once.locked()
    assert_same_bits(tmp_path / "local", out)


def test_every_command_takes_a_signed_url_and_keeps_its_secret(web, packed, tmp_path, cli):
    shutil.copytree(packed, web.root / "small", dirs_exist_ok=True)
    web.query, run = "sig=SECRET", tmp_path / "run"
    url, out = f"{web.url}/small?sig=SECRET", tmp_path / "predictions.csv"
    commands = [
        train_words(url, run),
        ["eval", run, "--data", url],
        ["predict", run, url, "--out", out],
        ["report", run],
    ]
    assert "SECRET" not in "".join(text for words in commands for text in cli(*words))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    assert len(out.read_text().splitlines()) == 112
    fastssl.train("tiny", packed, tmp_path / "local", **QUICK)
    assert_same_bits(tmp_path / "local", run)
    assert fastssl.evaluate(run, url) == fastssl.evaluate(tmp_path / "local")
