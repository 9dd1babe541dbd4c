"""Runs whose length is a budget, and the plots against it."""

import json
import shutil

import pytest
import yaml
from PIL import Image
from support import QUICK, Job, assert_same_bits, train_words

import fastssl
from fastssl.recipes import resolve
from fastssl.tools.assembly import budget
from fastssl.tools.assembly.setup import set_up
from fastssl.tools.bench import bench

UNTIMED = {key: value for key, value in QUICK.items() if key != "steps"}
# tiny_cnn at 16 px: a weak pass over 12 images, and three passes' work over 18, less the input's gradient.
FIRST, REST = 2 * 27 * 16 * 256, 2 * 9 * (16 * 32 * 64 + 32 * 32 * 64 + 32 * 64 * 16 + 64 * 64 * 16) + 2 * 64 * 3
A_STEP = (12 + 3 * 18) * (FIRST + REST) - 18 * FIRST


def test_the_arithmetic_is_counted_and_can_be_the_budget(packed, tmp_path):
    result = fastssl.train("tiny", packed, tmp_path / "even", **UNTIMED, petaflops=20.5 * A_STEP / 1e15)
    assert result["step"] == 20 and result["petaflops"] == pytest.approx(20 * A_STEP / 1e15, rel=1e-3, abs=0)
    growing = {"image_size": 32, "image_start": 0.5, "petaflops": 2e-5}
    assert fastssl.train("tiny", packed, tmp_path / "growing", **UNTIMED | growing)["petaflops"] == pytest.approx(
        2e-5, rel=0.05
    )


def test_bench_times_a_run_of_the_budgets_length(packed):
    result = bench("tiny", packed, parts=["pipeline"], seconds=0.1, **UNTIMED, petaflops=5000.5 * A_STEP / 1e15)
    assert result["config"]["steps"] == pytest.approx(5000, rel=1e-3)


def test_minutes_fix_the_steps_once_and_resuming_is_exact(packed, tmp_path, monkeypatch, cli, refused):
    monkeypatch.setattr(budget, "_seconds_a_step", lambda *_: 0.2)
    monkeypatch.setattr(budget, "_seconds_a_scoring", lambda *_: 0.09)
    words = ["train", "tiny", "--data", packed, "--minutes", 0.1, "batch_size=6", "--out"]
    cli(*words, tmp_path / "run")
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert (stored["steps"], stored["eval_every"], stored["minutes"]) == (29, 15, 0.1)  # 29 × 0.2 s + 2 × 0.09 s

    monkeypatch.setattr(budget, "_seconds_a_step", lambda *_: 0.01)  # on a faster machine
    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    for path in (resumed / "result.json", max(resumed.glob("checkpoints/*"))):
        path.unlink()
    cli(*words, resumed)
    assert_same_bits(tmp_path / "run", resumed)
    assert fastssl.train(resumed / "config.yaml", out=tmp_path / "again")["step"] == 29
    assert "minutes was 0.1, now 0.2" in refused(*words, resumed, "--minutes", 0.2)
    assert "not both" in refused(*words, tmp_path / "other", "--steps", 5)


def test_ranks_agree_on_the_steps_that_fit(packed, tmp_path):
    words = train_words(packed, tmp_path / "run", "sprint", steps="auto", minutes=0.02)
    Job(words, tmp_path, ranks=2).succeed()
    assert json.loads((tmp_path / "run/result.json").read_text())["ranks"] == 2


def test_a_small_budget_goes_to_the_labels_and_a_run_keeps_its_ratio(packed):
    def chosen(stored=None, **given):
        return set_up("sprint", packed, {"labels_per_class": 2} | given, stored).config

    assert [chosen(petaflops=value).unlabeled_ratio for value in (1e-5, 9e-4, 1)] == [1, 3, 5]
    assert chosen(petaflops=1e-5, method="flexmatch").unlabeled_ratio == 1
    assert chosen(steps=10).unlabeled_ratio == 5
    assert chosen(petaflops=1e-5, unlabeled_ratio=4).unlabeled_ratio == 4
    assert chosen(chosen(petaflops=9e-4), unlabeled_ratio="auto").unlabeled_ratio == 3


def test_the_last_length_given_holds_and_the_network_follows_it(packed):
    config, _ = resolve("sprint", {"steps": 5})
    assert (config.steps, config.minutes) == (5, None)
    chosen = [set_up("sprint", packed, {"petaflops": value}).settings.model for value in (0.01, 1, 100)]
    assert chosen == ["sprint_s", "sprint_m", "sprint_xl"]
    strides = [
        set_up("sprint", packed, {"image_size": side}).settings.model_args["stride"] for side in (28, 32, 64, 128)
    ]
    assert strides == [1, 1, 2, 4]


def test_a_report_takes_compares_folder_and_averages_the_seeds(packed, tmp_path):
    rows = fastssl.compare("tiny", packed, tmp_path, ["fixmatch"], [0, 1], **QUICK)
    assert rows[1]["petaflops"] == pytest.approx(12 * A_STEP / 1e15, rel=1e-3, abs=0)
    assert Image.open(tmp_path / "compare.png").convert("L").getextrema() == (0, 255)
    page = fastssl.report(tmp_path).read_text()
    assert page.count("<h2") == 4 and page.count("Sample pseudo-labels") == 2 and "Accuracy against PFLOPs" in page
