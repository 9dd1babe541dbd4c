import json
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import scipy.io
import torch
from PIL import Image
from support import contents, encoded, stripes, write_tar

import fastssl
from fastssl.tools.api.inspect import inspect


def image(number):
    return stripes(number % 3, np.random.default_rng(number))


def tree(root, *names):
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(image(number)))
    return root


def pack(tmp_path, src=None, **options):
    return fastssl.pack(src or tmp_path / "src", tmp_path / "out", **options)


def test_split_folders(tmp_path):
    expected = {
        "Train/猫/a.b c.PNG": ("train", "猫"),
        "Train/dog/deep/er/1.JPEG": ("train", "dog"),
        "Train/zebra/1.JPEG": ("train", "zebra"),
        "Train/zebra/no suffix": ("train", "zebra"),
        "validation/zebra/1.JPEG": ("val", "zebra"),
        "test/dog/1.png": ("test", "dog"),
        "unlabelled/x/y/1.png": ("unlabeled", None),
    }
    tree(
        tmp_path / "src",
        *expected,
        "Train/dog/._1.png",
        "Train/.trash/1.png",
        "__MACOSX/a/1.png",
        "Train/dog/Thumbs.db",
    )
    (tmp_path / "src/Train/dog/loop").symlink_to(tmp_path / "src/Train")
    data = pack(tmp_path)
    assert contents(data) == expected and data.classes == ["dog", "zebra", "猫"] and data.rejects() == []


def test_class_folders_at_the_top(tmp_path):
    tree(tmp_path / "src", "train/1.png", "bus/1.png", "unlabeled/1.png", "loose.png")
    assert contents(pack(tmp_path)) == {
        "train/1.png": ("train", "train"),
        "bus/1.png": ("train", "bus"),
        "unlabeled/1.png": ("unlabeled", None),
        "loose.png": ("unlabeled", None),
    }


@pytest.mark.parametrize("names", [("train/a/1.png", "extra/1.png"), ("cat/1.png", "test/1.png")])
def test_an_ambiguous_layout_is_refused(tmp_path, names):
    with pytest.raises(fastssl.UserError, match="split or a class"):
        pack(tmp_path, tree(tmp_path / "src", *names))


def test_a_class_is_one_class_in_either_unicode_form(tmp_path):
    tree(tmp_path / "src", "train/café/1.png", unicodedata.normalize("NFD", "test/café/1.png"), "train/b/1.png")
    assert pack(tmp_path).classes == ["b", "café"]


@pytest.mark.parametrize("keep", [False, True])
def test_a_copy_of_a_test_image_is_kept_out_of_training(tmp_path, keep):
    root = tree(tmp_path / "src", "train/a/1.png", "test/a/1.png", "unlabeled/1.png")
    for copy in ("train/a/copy.png", "unlabeled/copy.png"):
        shutil.copy(root / "test/a/1.png", root / copy)
    data = pack(tmp_path, keep_duplicates=keep)
    assert [reject["path"] for reject in data.rejects()] == ([] if keep else ["train/a/copy.png", "unlabeled/copy.png"])
    assert len(data.index) == (5 if keep else 3)


def foreign_shards(root, mode="w", suffix="tar"):
    root.mkdir()
    members = {
        "in1k-train-0": {
            "n01/a.b.jpg": encoded(image(0), "JPEG"),
            "n01/a.b.cls": b"10",
            "x" * 150 + ".png": encoded(image(1)),
        },
        "in1k-train-1": {
            "k.json": b'{"label": 2}',
            "k.webp": encoded(image(2), "WEBP"),
            "bad.jpg": b"?",
            "bad.cls": b"2",
        },
        "in1k-validation-0": {"c.jpeg": encoded(image(3).convert("CMYK"), "JPEG"), "c.cls": b"10\n"},
    }
    for name, files in members.items():
        write_tar(root / f"{name}.{suffix}", files, mode)
    return root


def test_foreign_shards_are_indexed_in_place(tmp_path):
    root = foreign_shards(tmp_path / "src")
    data = pack(tmp_path, f"{root}/in1k-{{train-{{0..1}},validation-0}}.tar")
    assert sorted(contents(data).values(), key=str) == [("train", "10"), ("train", "2"), ("train", None), ("val", "10")]
    assert data.classes == ["2", "10"] and [reject["path"] for reject in data.rejects()] == ["in1k-train-1.tar/bad.jpg"]
    assert [path.name for path in data.folder.glob("*.tar")] == ["val-000000.tar"]  # only the CMYK image is copied
    assert encoded(image(2), "WEBP") in data.read(np.arange(4)).values()
    for engine in ("dali", "torch"):
        batch = next(fastssl.loader("tiny", data.folder, engine=engine, device="cpu"))
        assert batch.ids.unique().tolist() == [0, 1, 2] and torch.isfinite(batch.unlabeled[0]).all()
    with (root / "in1k-train-0.tar").open("r+b") as file:
        file.write(b"?")
    with pytest.raises(fastssl.UserError, match="in1k-train-0.tar is damaged"):
        inspect(data.folder)


@pytest.mark.parametrize("suffix", ["tgz", "tar"])
def test_compressed_shards_are_repacked_whatever_their_name(tmp_path, suffix):
    data = pack(tmp_path, foreign_shards(tmp_path / "src", "w:gz", suffix))
    shutil.rmtree(tmp_path / "src")
    assert encoded(image(0), "JPEG") in data.read(np.arange(4)).values()


@pytest.mark.parametrize("length", [700, 2048])
def test_a_cut_or_missing_foreign_shard_is_named(tmp_path, length):
    shard = foreign_shards(tmp_path / "src") / "in1k-train-0.tar"
    shard.write_bytes(shard.read_bytes()[:length])
    with pytest.raises(fastssl.UserError, match="in1k-train-0.tar is not a whole tar"):
        pack(tmp_path)
    with pytest.raises(fastssl.UserError, match="in1k-train-2.tar is missing"):
        pack(tmp_path, f"{shard.parent}/in1k-train-{{1..2}}.tar")


def test_parquet(tmp_path):
    import pyarrow.parquet

    (tmp_path / "src/data").mkdir(parents=True)
    features = json.dumps({"info": {"features": {"label": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}}})
    for split, first, labels in (("train", 0, [1, 0, -1]), ("test", 5, [1])):
        images = [{"bytes": encoded(image(first + n)), "path": None} for n in range(len(labels))]
        table = pyarrow.table({"img": images, "label": labels}, metadata={"huggingface": features})
        pyarrow.parquet.write_table(table, tmp_path / f"src/data/{split}-0.parquet")
    data = pack(tmp_path)
    assert data.classes == ["zebra", "ant"]
    assert contents(data) == {
        "train-0.parquet/0": ("train", "ant"),
        "train-0.parquet/1": ("train", "zebra"),
        "train-0.parquet/2": ("unlabeled", None),
        "test-0.parquet/0": ("test", "ant"),
    }
    assert data.read(data.ids("test")) == {0: encoded(image(5))}


def test_torchvision_mnist_stays_as_published(tmp_path):
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)
    for split in ("train", "t10k"):  # the same images in both
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 3, 28, 28) + pixels.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I3B", 2049, 3, 7, 0, 9))
    data = pack(tmp_path, "torchvision:mnist", root=tmp_path)
    assert len(data.index) == 6 and len(data.classes) == 10 and contents(data)["train/0"] == ("train", "7 - seven")
    assert encoded(Image.fromarray(pixels[0]), compress_level=1) in data.read(data.ids("train")).values()


def test_torchvision_svhn_puts_extra_in_the_pool(tmp_path, monkeypatch):
    from torchvision.datasets import SVHN, utils

    for split, (_, name, _) in list(SVHN.split_list.items()):
        scipy.io.savemat(tmp_path / name, {"X": np.zeros((32, 32, 3, 2), np.uint8), "y": [[10], [3]]})
        monkeypatch.setitem(SVHN.split_list, split, ["", name, utils.calculate_md5(tmp_path / name)])
    found = contents(pack(tmp_path, "torchvision:svhn", root=tmp_path))
    assert (found["train/0"], found["test/1"], found["unlabeled/1"]) == (
        ("train", "0"),
        ("test", "3"),
        ("unlabeled", None),
    )


def test_torchvision_imagenet(tmp_path):
    root = tree(tmp_path / "src", "train/n01/a.JPEG", "train/n02/b.JPEG", "val/n02/c.JPEG")
    with pytest.raises(fastssl.UserError, match="devkit"):
        pack(tmp_path, "torchvision:imagenet", root=root)
    torch.save(({"n01": ("crane",), "n02": ("crane",)}, ["n02"]), root / "meta.bin")
    assert contents(pack(tmp_path, "torchvision:imagenet", root=root))["val/n02/c.JPEG"] == ("val", "n02")


def test_kaggle_imagenet(tmp_path):
    tree(tmp_path / "src/ILSVRC/Data/CLS-LOC", "train/n01/a.JPEG", "train/n02/b.JPEG", "val/v_1.JPEG", "test/t.JPEG")
    (tmp_path / "src/LOC_val_solution.csv").write_text("ImageId,PredictionString\nv_1,n02 1 2 3 4 n02 5 6 7 8\n")
    assert sorted(contents(pack(tmp_path)).values()) == [("train", "n01"), ("train", "n02"), ("val", "n02")]
