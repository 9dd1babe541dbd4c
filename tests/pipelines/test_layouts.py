"""Each image ends up with its intended label and split, or the input is refused."""

import json
import os
import random
import shutil

import pyarrow.parquet
import pytest
from PIL import Image
from support import contents, encoded, write_tar

import fastssl
from fastssl.pipelines.selection import SelectionConfig, select

CAT, DOG, POOL = ("train", "cat"), ("train", "dog"), ("unlabeled", None)
VAL_CAT, TEST_DOG = ("val", "cat"), ("test", "dog")
LAYOUTS = {
    "prefixed splits": {"seg_train/seg_train/cat": CAT, "seg_train/seg_train/dog": DOG,
                        "seg_test/seg_test/dog": TEST_DOG, "seg_pred/seg_pred": POOL},
    "longer names": {"TrainingSet/cat": CAT, "TrainingSet/dog": DOG, "Dev Data/cat": VAL_CAT},
    "wrappers": {"export/v2/train/cat": CAT, "export/v2/train/dog": DOG, "export/v2/eval/cat": VAL_CAT},
    "a wrapper of classes": {"pets/cat": CAT, "pets/dog": DOG, "unlabeled": POOL},
    "a pool among the classes": {"train/cat": CAT, "train/dog": DOG, "train/unlabeled": POOL, "train/_Untagged": POOL},
    "images folders": {"train/images/cat": CAT, "train/images/dog": DOG, "val/images/cat": VAL_CAT},
    "parts": {"batch_1/cat": CAT, "batch_2/cat": CAT, "batch_2/dog": DOG},
    "splits inside classes": {"cat/train": CAT, "cat/val": VAL_CAT, "dog/train": DOG, "dog/test": TEST_DOG},
    "an unlabeled part of training": {"train/cat": CAT, "train/dog": DOG, "unlabeled_train": POOL},
    "years inside classes": {"cat/2023": CAT, "cat/2024": CAT, "dog/2023": DOG, "dog/2024": DOG},
    "classes that sound like splits": {"bullet_train": ("train", "bullet_train"), "test_tube": ("train", "test_tube")},
}  # fmt: skip
UNCLEAR = {
    "those in each": ["lernen/cat", "lernen/dog", "pruefen/cat", "pruefen/dog"],
    "training split of pets": ["pets/train/cat", "pets/train/dog", "pets/test/cat", "samples"],
    "since unsorted is among them": ["cat", "dog", "unsorted"],
    "numbered shards": ["00000", "00001"],
    "since images is among them": ["images", "masks"],
    "No class of the val split": ["train/cat", "train/dog", "val/0", "val/1"],
}


def picture(name):
    return encoded(Image.frombytes("L", (8, 8), random.Random(name).randbytes(64)))


def write(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture(name))
    return root


def packed(tmp_path, names=(), **options):
    return contents(fastssl.pack(write(tmp_path / "src", names), tmp_path / "out", **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders(tmp_path, layout):
    expected = {f"{folder}/1.png": entry for folder, entry in LAYOUTS[layout].items()}
    assert packed(tmp_path, expected) == expected


@pytest.mark.parametrize("message", UNCLEAR)
def test_unclear_folders_are_refused(tmp_path, message):
    with pytest.raises(fastssl.UserError, match=message):
        packed(tmp_path, [f"{folder}/1.png" for folder in UNCLEAR[message]])


def test_a_file_of_classes_settles_the_folders(tmp_path, capsys):
    (tmp_path / "classes.txt").write_text("cat\ndog\n")
    expected = {"a/train/cat/1.png": CAT, "a/train/dog/1.png": DOG, "a/val/cat/1.png": VAL_CAT, "b/dog/1.png": DOG}
    assert packed(tmp_path, expected, classes=tmp_path / "classes.txt") == expected
    assert capsys.readouterr().err.startswith("Found 1 val, 3 train images in 2 classes: cat (2), dog (2).")


@pytest.mark.parametrize("listed", [["unlabeled/1.png"], ["unlabeled/1.png", "train/cat/1.png", "train/dog/1.png"]])
def test_labels_for_the_pool_count_and_val_stays_out_of_it(tmp_path, listed):
    expected = {"train/cat/1.png": CAT, "train/dog/1.png": DOG, "unlabeled/1.png": DOG, "unlabeled/2.png": POOL}
    expected["val/cat/1.png"] = VAL_CAT
    (tmp_path / "labels.csv").write_text("".join(f"{name},{expected[name][1]}\n" for name in listed))
    assert packed(tmp_path, [*expected, "test/1.png"], labels=tmp_path / "labels.csv") == expected


def test_label_files_that_come_with_the_data(tmp_path):
    expected = {"train/1.png": CAT, "train/2.png": DOG, "test/1.png": TEST_DOG, "val/images/1.png": VAL_CAT}
    root = write(tmp_path / "src", expected)
    (root / "train/metadata.csv").write_text("file_name,label\n1.png,cat\n2.png,dog\n")
    (root / "test/_classes.csv").write_text("filename, cat, dog\n1.png, 0, 1\n")
    (root / "val/val_annotations.txt").write_text("1.png\tcat\t0\t0\t7\t7\n")
    assert packed(tmp_path) == expected
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "src")
    assert contents(fastssl.pack(archive, tmp_path / "zipped")) == {f"src/{k}": v for k, v in expected.items()}


def test_captions_are_not_labels(tmp_path):
    root = write(tmp_path / "src", ["train/1.png"])
    (root / "train/metadata.csv").write_text("file_name,text\n1.png,a cat on a mat\n")
    assert packed(tmp_path) == {"train/1.png": POOL}


def test_img2dataset(tmp_path):
    root = write(tmp_path / "src", ["00000/0.png", "00001/1.png"])
    (shards := tmp_path / "shards").mkdir()
    for number, label in enumerate(["cat", "dog"]):
        (root / f"0000{number}/{number}.json").write_text(json.dumps({"label": label}))
        (root / f"0000{number}_stats.json").write_text("{}")
        (shards / f"0000{number}.parquet").write_text("PAR1")
        write_tar(shards / f"0000{number}.tar", {p.name: p.read_bytes() for p in (root / f"0000{number}").iterdir()})
    assert packed(tmp_path) == {"00000/0.png": CAT, "00001/1.png": DOG}
    assert sorted(contents(fastssl.pack(shards, tmp_path / "indexed")).values()) == [CAT, DOG]


def test_the_members_of_a_sample_find_each_other(tmp_path):
    images = ["a.png", "b.image.png", "b.seg.png", "c.1.png", "c.2.png", "d.png", "d.edges.png", "e.png", "e.mask.png"]
    labels = {"c.2.cls": b"dog", "b.label.cls": b"dog", "a.cls": b"cat", "c.1.cls": b"cat", "d.cls": b"cat"}
    write_tar(tmp_path / "train-0.tar", {name: picture(name) for name in images} | labels)
    write_tar(tmp_path / "dev-0.tar", {"f.png": picture("f"), "f.cls": b"cat"})
    found = contents(fastssl.pack(tmp_path / "*.tar", tmp_path / "out"))
    assert {name.partition("/")[2]: entry for name, entry in found.items()} == {
        "a.png": CAT, "b.image.png": DOG, "c.1.png": CAT, "c.2.png": DOG, "d.png": CAT, "e.png": ("train", None),
        "f.png": VAL_CAT,
    }  # fmt: skip


def test_a_parquet_column_with_another_name_and_a_list_of_its_rows(tmp_path):
    images = [{"bytes": picture(name), "path": f"{name}.jpg"} for name in ("n1_1", "n1_2", "n2_1")]
    table = pyarrow.table({"image": images, "species": ["cat", "cat", "dog"], "site": ["a", "b", "c"]})
    pyarrow.parquet.write_table(table, source := tmp_path / "train-0.parquet")
    with pytest.raises(fastssl.UserError, match=r"\(species, site\). Add --label-column"):
        fastssl.pack(source, tmp_path / "out")
    data = fastssl.pack(source, tmp_path / "out", label_column="species")
    (tmp_path / "list.txt").write_text("n1_2.JPEG\nn2_1.JPEG\n")
    chosen = select(data, SelectionConfig(labeled_list=str(tmp_path / "list.txt")))
    assert set(data.read(chosen.pool[chosen.labeled]).values()) == {picture("n1_2"), picture("n2_1")}


def test_what_cannot_be_listed_is_named_and_our_outputs_are_not_data(tmp_path, monkeypatch):
    root = write(tmp_path / "src", ["cat/1.png", "dog/1.png", "dog/shut/1.png", "run/a.png", "results/compare.png"])
    (root / "cat/self.png").symlink_to("self.png")
    for name in ("run/run.json", "run/config.yaml", "results/compare.json"):
        (root / name).write_text("{}")
    scandir = os.scandir  # permissions would not stop root
    monkeypatch.setattr(os, "scandir", lambda path: scandir("/no such" if str(path).endswith("shut") else path))
    data = fastssl.pack(root, tmp_path / "out")
    assert contents(data) == {"cat/1.png": CAT, "dog/1.png": DOG}
    assert [r["path"] for r in data.rejects() if "cannot be read" in r["reason"]] == ["cat/self.png", "dog/shut"]


def generated(seed, root):
    """A layout, and perhaps a label file. Returns what each image is meant to be, and the options."""
    pick = random.Random(seed).choice
    classes = pick([["cat", "dog"], ["007", "NA", "é"], ["0", "1"], ["bus", "train"], ["hot dog", "test tube"]])
    style = pick(["{}", "{}_set", "seg_{}", "{}2017", "{}/images"])
    folders = {
        "train": pick(["train", "Training"]),
        "val": pick(["val", "dev", "Validation"]),
        "unlabeled": "unlabeled",
    }
    wrapper, inner = pick(["", "data/", "a/b/"]), pick(["", "images/", "2024/"])
    in_file = pick([None, "labels", "labels and splits"])
    meant = {}
    for split in ["train", *pick([[], ["val"], ["val", "unlabeled"]])]:
        for label in classes:
            for _ in range(2):
                folder = "all/" if in_file == "labels and splits" else f"{style.format(folders[split])}/"
                folder += "" if in_file or split == "unlabeled" else f"{label}/{inner}"
                meant[f"{wrapper}{folder}im {len(meant)}.png"] = (split, None if split == "unlabeled" else label)
    write(root / "src", meant)
    if not in_file:
        return meant, {}
    prefix, keeps, empty = pick(["", "./", "src/", "/mnt/old/"]), pick([None, -4]), pick(["", "-1", "#N/A"])
    rows = [[prefix + name[:keeps], label or empty, folders[split]] for name, (split, label) in meant.items()]
    header = pick([[], [["path", "label", "split"]], [["Image", "Class", "Partition"]], [["a", "b", "c"]]])
    order = pick([[0, 1], [1, 0]] if in_file == "labels" else [[0, 1, 2], [2, 0, 1]])
    delimiter = pick(",;\t| ")
    text = "".join(delimiter.join(f'"{row[i]}"' for i in order) + "\r\n" for row in header + rows)
    (root / "labels.csv").write_bytes(text.encode(pick(["utf-8", "utf-8-sig", "utf-16"])))
    return meant, {"labels": root / "labels.csv"}


def test_generated_layouts_and_label_files(tmp_path):
    refused = []
    for seed in range(200):
        meant, options = generated(seed, root := tmp_path / str(seed))
        try:
            assert packed(root, **options) == meant, seed
        except fastssl.UserError as error:
            refused.append((seed, str(error)))
    assert len(refused) < 10, refused
