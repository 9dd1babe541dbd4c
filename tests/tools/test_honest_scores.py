"""A score is of images that the run has not seen, and says how far it can be trusted."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from support import CLASSES, QUICK, write_folder

import fastssl

ALL_LABELS = QUICK | {"labels_per_class": None, "holdout": 0.2, "steps": 4}


def test_eval_leaves_out_what_the_run_learned_from_wherever_it_is(tmp_path, cli, refused):
    root, run = write_folder(tmp_path / "src", {"": 45}, size=(48, 48)), tmp_path / "run"
    result = fastssl.train("tiny", root, run, **ALL_LABELS)
    held = result["samples"]
    write_folder(root, {"": 1}, ["down"], size=(24, 24), suffix="bmp", seed=1)
    assert fastssl.evaluate(run)["samples"] == held

    fresh = write_folder(tmp_path / "fresh", {"": 6}, size=(48, 48), seed=2)
    for path in root.glob("*/*.png"):
        Image.open(path).save(fresh / path.parent.name / f"again-{path.stem}.bmp")
    scores = fastssl.evaluate(run, fresh)
    assert (scores["samples"], scores["left_out"]) == (6 + held, 45 - held)

    root = root.rename(tmp_path / "moved")
    assert "--data" in refused("eval", run)
    scores = json.loads(cli("eval", run, "--data", root, "--json").out)
    assert (scores["samples"], scores["left_out"]) == (held + 1, 45 - held)
    assert fastssl.evaluate(run, root, split="train")["learned_from"] == 45 - held


def test_eval_takes_a_label_file_and_the_runs_own_moves_with_its_folder(tmp_path, refused):
    root, run = write_folder(tmp_path / "src", {"unlabeled": 15}), tmp_path / "run"
    rows = [f"unlabeled{n}.png,{CLASSES[n % 3]},{'train' if n < 9 else 'val'}\n" for n in range(15)]
    (root / "labels.csv").write_text("".join(rows))
    fastssl.train("tiny", root, run, labels=root / "labels.csv", **ALL_LABELS)
    root = root.rename(tmp_path / "moved")
    assert fastssl.evaluate(run, root)["samples"] == 6
    (other := tmp_path / "other.csv").write_text("".join(rows[:12]).replace("train", "val"))
    assert fastssl.evaluate(run, root, labels=other)["samples"] == 3
    other.write_text("".join(rows[:9]))
    assert "only images that the run learned from" in refused("eval", run, "--data", root, "--labels", other)


def test_the_list_of_images_to_label_can_be_fed_back(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "photos", {"train": 9, "unlabeled": 6})
    fastssl.predict(run, "photos", "next.csv", label_next=4)
    assert fastssl.train("tiny", "photos", "second", labels="next.csv", **ALL_LABELS)["labels"] == 13


def test_suspects_come_from_the_labels_that_training_would_read(run, tmp_path):
    root = write_folder(tmp_path / "plain", {"": 12})  # a folder that has a class's name
    assert fastssl.predict(run, root, suspect=12) == []
    assert fastssl.predict(run, root / "down", suspect=12) == []


def test_exposure_survives_in_training_predictions_and_the_export(tmp_path):
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for name, peak in (("dim", 4000), ("bright", 64000)):
            (folder := tmp_path / "src" / split / name).mkdir(parents=True)
            for number in range(6):
                Image.fromarray(random.integers(0, peak, (16, 16), np.uint16)).save(folder / f"{number}.png")
    run, dim = tmp_path / "run", tmp_path / "src/val/dim"
    assert fastssl.train("tiny", tmp_path / "src", run, **QUICK | {"steps": 40, "method": "supervised"})["top1"] == 100
    assert {row["label"] for row in fastssl.predict(run, [dim, Image.open(dim / "0.png")])} == {"dim"}
    shutil.copytree(dim, tmp_path / "dark/dim")
    assert fastssl.evaluate(run, tmp_path / "dark")["top1"] == 100
    with pytest.raises(fastssl.UserError, match="another scale"):
        fastssl.predict(run, fastssl.pack(tmp_path / "dark", tmp_path / "dark.packed").folder)
    config = json.loads((fastssl.export(run, tmp_path / "model") / "config.json").read_text())
    assert config["pixel_scale"] == {"integer": [0, 65535]}


def test_a_score_comes_with_its_count_its_interval_and_the_classes_that_it_misses(tmp_path, cli):
    root, run = write_folder(tmp_path / "src", {"train": 9, "val": 12}), tmp_path / "run"
    shutil.rmtree(root / "val/plain")
    result = fastssl.train("tiny", root, run, **ALL_LABELS)
    low, high = 100 * np.array(binomtest(round(result["top1"] * 8 / 100), 8).proportion_ci(method="wilson"))
    assert result["intervals"]["top1"] == result["intervals"]["balanced"] == pytest.approx([low, high])
    printed = cli("eval", run).out
    (run / "result.json").unlink()
    for text in (printed, fastssl.report(run).read_text(encoding="utf-8").replace("&#39;", "'")):
        assert f"({low:.1f} to {high:.1f})" in text and "no image to score: 'plain'" in text
    assert "on 8 images" in printed
