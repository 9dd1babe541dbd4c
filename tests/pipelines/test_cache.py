import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import CLASSES, contents, write_folder

from fastssl.pipelines import images
from fastssl.pipelines.sources.labels import Labeling
from fastssl.pipelines.store import converter
from fastssl.pipelines.store.packing import open_data


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been converted."""
    seen = []
    monkeypatch.setattr(converter, "standardise", lambda data, how: seen.append(data) or images.standardise(data, how))
    return seen


def stored(tmp_path):
    return sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file())


def test_a_label_edit_costs_nothing_and_a_new_file_only_itself(tmp_path, decoded):
    root, labels = write_folder(tmp_path / "src", {"unlabeled": 12}), tmp_path / "labels.csv"
    labels.write_text("path,label\nunlabeled0,cat\nunlabeled1,dog\n")
    open_data(root, Labeling(labels))
    before = stored(tmp_path)
    labels.write_text("path,label,split\nunlabeled0,dog,\nunlabeled1,cat,\nunlabeled2,cat,val\n")
    data = open_data(root, Labeling(labels))
    assert contents(data)["unlabeled/unlabeled2.png"] == ("val", "cat") and (len(decoded), stored(tmp_path)) == (
        12,
        before,
    )
    write_folder(root, {"more": 1}, seed=1)
    data = open_data(root, Labeling(labels))
    assert decoded[12:] == [(root / "more/across/more0.png").read_bytes()]
    assert [data.read_one(i) for i in range(13)] == [(root / path).read_bytes() for path in data.paths()]


def test_rejects_are_tried_again(tmp_path, monkeypatch):
    root = write_folder(tmp_path / "src", {"": 3})
    Image.new("RGB", (16, 16), "teal").save(root / "down/phone.heic")
    with monkeypatch.context() as without_the_extra:
        without_the_extra.setattr(images, "FORMATS", ["PNG"])
        assert "[heic]" in open_data(root).rejects()[0]["reason"]
    assert contents(open_data(root))["down/phone.heic"] == ("train", "down")


def test_only_training_images_are_shrunk_and_a_brighter_frame_rescales_the_others(tmp_path):
    (root := tmp_path / "src/train/a").mkdir(parents=True)
    Image.new("I;16", (1100, 550), 1000).save(root / "dim.png")
    data = open_data(tmp_path / "src")
    assert data.sizes(data.pool).tolist() == [[512, 256]] and data.scale == {"integer": [0, 1023]}
    dim = data.read_one(0)
    Image.new("I;16", (8, 8), 60000).save(root / "bright.png")
    data = open_data(tmp_path / "src")
    assert data.scale == {"integer": [0, 65535]} and dim not in data.read(data.pool).values()
    (tmp_path / "src/train").rename(tmp_path / "src/val")
    assert open_data(tmp_path / "src").index["width"].max() == 1100


def test_the_cache_is_bounded_but_keeps_what_is_in_use_and_what_is_not_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTSSL_CACHE_GB", "0")
    (mine := tmp_path / "cache/mine-0123456789abcdef/notes.txt").parent.mkdir(parents=True)
    mine.write_text("mine")
    roots = [write_folder(tmp_path / name, {"": 3}) for name in "abc"]
    in_use, idle = open_data(roots[0]), open_data(roots[1]).folder
    assert idle.exists() and open_data(roots[2]).classes == CLASSES and not idle.exists()
    assert len(in_use.read(np.arange(3))) == 3 and mine.exists()


def test_old_pixels_do_not_pile_up_and_lost_ones_are_made_again(tmp_path):
    root, sizes = write_folder(tmp_path / "src", {"": 30}), []
    for time in range(3):
        for path in root.glob("*/*"):
            os.utime(path, (time, time))
        entry = open_data(root).folder
        sizes.append(stored(tmp_path))
    assert sizes[0] == sizes[2]
    next(entry.glob("*.tar")).unlink()
    open_data(root).verify()


def test_what_version_1_packed_is_never_pruned(tmp_path, monkeypatch):
    old = shutil.copytree(Path(__file__).parents[1] / "formats/v1/packed", tmp_path / "cache/photos-0123456789abcdef")
    monkeypatch.setenv("FASTSSL_CACHE", str(old.parent))
    monkeypatch.setenv("FASTSSL_CACHE_GB", "0.000001")
    open_data(write_folder(tmp_path / "new", {"train": 6}))
    assert (old / "manifest.json").exists()
