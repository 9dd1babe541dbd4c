import json
import os
import resource
import shutil
import signal

import numpy as np
import pytest
import webdataset
from PIL import Image
from support import CLASSES, Job, contents, write_folder

import fastssl
from fastssl.pipelines.store import converter
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import PackedData


def source_samples(folder, data, split):
    ids = set(data.ids(split))
    return [
        ((folder / path).read_bytes(), data.classes.index(path.split("/")[1]))
        for i, path in enumerate(data.paths())
        if i in ids
    ]


def test_plain_webdataset_reads_the_shards(folder, packed):
    samples = list(
        webdataset.WebDataset([str(path) for path in sorted(packed.glob("train-*.tar"))], shardshuffle=False)
    )
    assert [(s["png"], int(s["cls"])) for s in samples] == source_samples(folder, PackedData(packed), "train")
    assert len({s["cls"] for s in samples[:10]}) == 3  # shuffled, though the source is sorted by class


def test_dalis_own_reader_reads_the_shards(folder, packed):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=60, num_threads=1, device_id=None)
    def graph():
        return tuple(fn.readers.webdataset(paths=list(map(str, packed.glob("train-*.tar"))), ext=["jpg;png", "cls"]))

    images, labels = graph().run()
    read = [(images.at(i).tobytes(), int(labels.at(i).tobytes())) for i in range(60)]
    assert read == source_samples(folder, PackedData(packed), "train")


def test_many_workers_and_more_shards_than_open_files(folder, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(converter, "SHARD_SAMPLES", 1)
    monkeypatch.setattr(converter, "POOL_WORTHY", 1000)
    data = fastssl.pack(folder, tmp_path / "out")
    assert len(data.shards) == 111 and contents(data) == contents(PackedData(packed))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        assert len(list(fastssl.loader("tiny", data.folder, steps=3, shuffle_window=4))) == 3
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_damaged_files_are_named_and_the_rest_is_packed(tmp_path, cli):
    root = write_folder(tmp_path / "src", {"train": 6}, size=(64, 64), suffix="jpg")
    (cut := root / "train/down/train1.jpg").write_bytes(cut.read_bytes()[:-200])
    (root / "train/down/link.jpg").symlink_to("nowhere")
    assert "train/down/train1.jpg: damaged" in cli("pack", root, tmp_path / "out").err
    found = json.loads(cli("inspect", tmp_path / "out", "--json").out)
    assert [reject["path"] for reject in found["rejects"]] == ["train/down/link.jpg", "train/down/train1.jpg"]
    assert found["splits"]["train"]["per_class"] == {"across": 2, "down": 1, "plain": 2} and found["imbalance"] == 2


def test_nothing_is_overwritten(folder, tmp_path, refused):
    (tmp_path / "mine.txt").write_text("mine")
    assert "already exists" in refused("pack", folder, tmp_path)
    assert "already exists" in refused("pack", folder, tmp_path / "mine.txt")
    assert os.listdir(tmp_path) == ["mine.txt"] and (tmp_path / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_pack_never_looks_complete(tmp_path, number):
    root = write_folder(tmp_path / "src", {"train": 3000})
    job = Job(["pack", root, tmp_path / "out"], tmp_path).until(lambda: any(tmp_path.glob(".out*/*.tar")))
    os.kill(job.processes[0].pid, number)
    assert job.wait() != [0] and not (tmp_path / "out").exists()
    assert number == signal.SIGKILL or not any(tmp_path.glob(".out*"))


def test_a_source_folder_is_packed_once_and_again_when_it_changes(tmp_path):
    root = write_folder(tmp_path, {"train": 6})
    assert open_data(root).folder == open_data(root).folder
    (root / "train/down/train1.png").rename(root / "train/plain/train1.png")
    assert np.bincount(open_data(root).labels).tolist() == [2, 1, 3]


@pytest.mark.parametrize("name", ["index.npy", "content.npy", "paths.jsonl", "train-000000.tar", "manifest.json"])
def test_inspect_names_a_damaged_file(packed, tmp_path, refused, name):
    with (shutil.copytree(packed, tmp_path / "copy") / name).open("r+b") as file:
        file.write(b"?")
    assert f"{name} is damaged" in refused("inspect", tmp_path / "copy")


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (1001, 257), (200, 900)])
def test_the_short_side_is_exact_and_evaluation_images_stay_whole(tmp_path, size):
    root = write_folder(tmp_path / "photos", {"train": 2, "val": 2}, CLASSES[:2], size, "jpg")
    (turned := Image.Exif())[0x0112] = 6
    Image.new("RGB", size).save(root / "train/down/turned.jpg", exif=turned)
    for data in (fastssl.pack(root, tmp_path / "out", short_side=256, keep_duplicates=True), open_data(root)):
        sizes = np.sort(data.sizes(data.ids("train")))
        assert set(sizes[:, 0]) == {min(256, *size)}
        assert sizes[:, 1] / sizes[:, 0] == pytest.approx(max(size) / min(size), rel=0.005)
        assert data.sizes(data.ids("val")).tolist() == [list(size)] * 2
