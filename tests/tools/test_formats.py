"""What a release stored must open in every later one. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
from support import CLASSES

import fastssl
from fastssl.pipelines.store.shards import PackedData
from fastssl.tools.api.inspect import inspect

SAMPLES = sorted((Path(__file__).parents[1] / "formats").glob("v*"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.name)
def sample(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "sample"))


def test_stored_data_opens(sample):
    found = inspect("packed")
    assert found["classes"] == CLASSES
    assert {name: split["images"] for name, split in found["splits"].items()} == {"test": 3, "train": 9, "unlabeled": 3}


def test_a_stored_run_predicts_as_it_did(sample):
    stored = [json.loads(line) for line in Path("predictions.jsonl").read_text().splitlines()]
    rows = fastssl.predict("run", "packed")
    assert {row.pop("status") for row in rows} <= {"sure", "review"}
    assert rows == [pytest.approx(row, abs=1e-3) for row in stored]
    assert fastssl.evaluate("run", "packed")["top1"] == json.loads(Path("run/result.json").read_text())["top1"]
    assert "usadtm" in fastssl.report("run").read_text(encoding="utf-8")


def test_a_stored_checkpoint_resumes(sample, cli):
    for name in ("result.json", "model.safetensors"):
        Path("run", name).unlink()
    assert "from step 20" in cli("train", "run/config.yaml", "--out", "run").err
    assert fastssl.evaluate("run")["top1"] == 100


def test_a_run_of_version_1_finds_its_data_again_in_the_source_folder(tmp_path):
    sample = shutil.copytree(SAMPLES[0], tmp_path / "sample")
    data, run = PackedData(sample / "packed"), sample / "run"
    for number, name in enumerate(data.paths()):
        (path := tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.read_one(number))
    for _ in range(2):  # the second time, its folder is of version 2
        (run / "result.json").unlink()
        assert fastssl.train(run / "config.yaml", tmp_path / "src", run)["top1"] == 100
    assert fastssl.evaluate(run, split="train")["learned_from"] == 9


@pytest.mark.parametrize(("name", "command"), [("packed/manifest.json", "inspect"), ("run/run.json", "eval")])
def test_a_newer_version_is_refused(sample, refused, name, command):
    path = Path(name)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    assert "format version 99" in refused(command, path.parent)
