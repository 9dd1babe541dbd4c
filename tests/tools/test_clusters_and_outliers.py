"""Runs whose classes are not the data's."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import QUICK, Job, train_words, write_folder

import fastssl
from fastssl.training.outliers import outlier_auroc


def test_a_folder_with_no_labels_is_clustered_by_number(tmp_path, cli, refused):
    root = write_folder(tmp_path / "src", {"unlabeled": 60}) / "unlabeled"
    words = ["train", "cluster", "--data", root, "batch_size=8", "--out"]
    assert "finds 10 clusters" in cli(*words, tmp_path / "ten", "--steps", 1).err
    assert "finished already" in cli(*words, tmp_path / "ten", "--steps", 1).err
    cli(*words, run := tmp_path / "three", "--steps", 60, "clusters=3")
    found = Counter(
        (row["label"], int(row["path"].rpartition("unlabeled")[2][:-4]) % 3) for row in fastssl.predict(run, root)
    )
    assert sorted(label for label, _ in found) == ["0", "1", "2"] and set(found.values()) == {20}
    assert fastssl.report(run).is_file()
    assert "no classes to score" in refused("eval", run)
    assert "tmi and iic" in refused(*train_words(root, tmp_path / "other", clusters=3))


def test_the_auroc_is_scikit_learns():
    known, others = torch.arange(40) % 7, torch.arange(30) % 9 + 1
    expected = 100 * roc_auc_score([0] * 40 + [1] * 30, np.r_[known, others])
    assert outlier_auroc(lambda scores: scores, known.split(9), others.split(30)) == pytest.approx(expected)


def test_an_open_set_run_is_scored_on_its_own_classes_and_on_outliers(packed, tmp_path):
    settings = {"method": "iomatch", "known_classes": 2, "model": "test_vit", "precision": "fp32", "steps": 4}
    result = fastssl.train("tiny", packed, tmp_path / "one", **QUICK | settings)
    assert (result["samples"], result["labels"], result["pool"]) == (21, 4, 80)
    assert fastssl.evaluate(tmp_path / "one")["per_class"] == result["per_class"]
    assert fastssl.report(tmp_path / "one").is_file()
    assert "AUROC" in Job(train_words(packed, tmp_path / "two", **settings), tmp_path, ranks=2).succeed()
    on_two = json.loads((tmp_path / "two/result.json").read_text())
    assert on_two["outlier_auroc"] == pytest.approx(result["outlier_auroc"], abs=1)


def test_compare_names_the_best_and_the_final_on_val_and_the_final_on_test(folder, tmp_path, cli, refused):
    root = shutil.copytree(folder, tmp_path / "src")
    write_folder(root, {"val": 12}, seed=1)
    words = ["compare", *train_words(root, tmp_path / "out", eval_every=1, steps=5)[1:], "--seeds", 0, "--test"]
    printed = cli(*words, "--methods", "supervised").out
    assert all(name in printed for name in ("final, val", "best, val", "final, test"))
    (row,), run = json.loads((tmp_path / "out/compare.json").read_text()), tmp_path / "out/supervised/seed-0"
    curve = [json.loads(line)["top1"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert (row["top1"], row["best_top1"]) == ([curve[-1]], [max(curve)])
    assert row["test_top1"] == [fastssl.evaluate(run, split="test")["top1"]]
    shutil.rmtree(root / "test")
    assert "no test split" in refused(*words, "--methods", "supervised")
