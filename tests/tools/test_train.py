import itertools
import json
import shutil

import pytest
import torch
from support import CLASSES, QUICK, Job, assert_same_bits, train_words, write_folder

import fastssl
from fastssl.methods import METHODS, Loss
from fastssl.runs.metrics import read_records
from fastssl.tools.api.compare import comparison
from fastssl.training.meter import Meter


def test_a_run_learns_and_holds_what_the_docs_promise(run, cli):
    result, records = json.loads((run / "result.json").read_text()), read_records(run / "metrics.jsonl")
    assert (result["step"], result["samples"], result["top1"]) == (80, 31, 100)
    assert [record["step"] for record in records] == list(range(1, 81)) and records[-1]["top1"] == 100
    assert records[-1]["pseudo_label_accuracy"] > 80 and len(records[-1]["thresholds"]) == 3
    assert {"mask_rate", "images_per_second", "data_wait", "lr"} < records[0].keys()
    assert len(list((run / "checkpoints").iterdir())) == 2
    assert json.loads(cli("eval", run, "--json").out).items() <= result.items()


def test_the_meter_by_hand():
    meter, one = Meter(3, "cpu"), torch.tensor(1.0)
    meter(Loss(one, 2 * one, torch.tensor([0, 0, 2, 1]), torch.tensor([1.0, 1, 1, 0])), torch.tensor([0, 1, -1, 1]))
    expected = {"loss": 3, "labeled_loss": 1, "unlabeled_loss": 2, "mask_rate": 0.75, "pseudo_label_accuracy": 50}
    assert meter.read() == expected | {"pseudo_label_counts": [2, 0, 1]}


def test_eval_matches_classes_by_name_and_balances_them(run, tmp_path):
    root = write_folder(tmp_path, {"": 12}, seed=1)
    shutil.rmtree(root / "across")
    for path in sorted((root / "plain").iterdir())[:2]:
        path.rename(root / "down" / path.name)
    scores = fastssl.evaluate(run, root)
    assert scores["per_class"] == {"down": pytest.approx(400 / 6), "plain": 100}
    assert (scores["top1"], scores["top5"], scores["balanced"]) == (75, 100, pytest.approx(250 / 3))
    (root / "plain").rename(root / "Plain")
    with pytest.raises(fastssl.UserError, match="does not know: 'Plain'"):
        fastssl.evaluate(run, root)


def test_the_stored_config_repeats_the_run_and_evaluation_does_not_change_it(run, tmp_path):
    fastssl.train(run / "config.yaml", out=tmp_path, eval_every=3, log_every=7, checkpoint_every=11)
    assert_same_bits(run, tmp_path)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_one_label_a_class_and_resumes_bit_for_bit(packed, tmp_path, method):
    settings = QUICK | {"method": method, "labels_per_class": 1, "checkpoint_every": 7}
    result = fastssl.train("tiny", packed, tmp_path / "whole", **settings)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for name in ("result.json", "model.safetensors", "checkpoints/step-000000012.safetensors"):
        (resumed / name).unlink()
    assert fastssl.train("tiny", packed, resumed, **settings)["top1"] == result["top1"]
    assert_same_bits(tmp_path / "whole", resumed)


def test_clusters_are_named_after_classes_in_the_saved_model(packed, tmp_path):
    result = fastssl.train("tiny", packed, tmp_path, **QUICK | {"method": "tmi", "steps": 150})
    assert result["top1"] == fastssl.evaluate(tmp_path)["top1"] > 60
    # Clustering may merge two classes, but no other naming of its clusters does better.
    pairs = [(row["label"], row["path"].split("/")[-2]) for row in fastssl.predict(tmp_path, packed)[:31]]
    namings = [dict(zip(CLASSES, order)) for order in itertools.permutations(CLASSES)]
    best = max(sum(naming[found] == truth for found, truth in pairs) for naming in namings)
    assert result["top1"] == pytest.approx(100 * best / 31, abs=4)  # the names come from 6 other images


def test_with_no_evaluation_split_training_runs_and_says_so(tmp_path, cli, refused):
    root = write_folder(tmp_path / "src", {"": 9})
    assert "no evaluation split" in cli(*train_words(root, tmp_path / "run")).err
    assert json.loads((tmp_path / "run/result.json").read_text())["top1"] is None
    assert "no evaluation split" in refused("eval", tmp_path / "run")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batchsize=3"], "Unknown key 'batchsize'. Did you mean 'batch_size'?"),
        (["method.treshold=1"], "Did you mean 'method.threshold'?"),
        (["augment.flp=1"], "Did you mean 'augment.flip'?"),
        (["--method", "flexmach"], "Did you mean 'flexmatch'?"),
        (["model=resnet5"], "Unknown model 'resnet5'"),
        (["model=resnet18.nonsense"], "Unknown model 'resnet18.nonsense'"),
        (["model=vgg11"], "cannot take 16 px"),
        (["model=vgg11", "image_size=32", "image_start=0.5"], "Set image_start=1"),
        (["model=vgg11", "image_size=32", "method=sprintmatch", "method.crop=0.5"], "Set method.crop=1"),
        (["pretrained=true"], "no pretrained weights"),
        (["--data", "nowhere"], "No folder at nowhere"),
        (["--labels-per-class", "21"], "'across' has 20"),
        (["lr=fast"], "lr=fast"),
        (["accumulate=4"], "multiple of 4"),
        (["--lr", "0.1"], "Cannot understand '--lr'"),
        (["device=mps"], "no such device"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(packed, tmp_path, refused, words, message):
    assert message in refused(*train_words(packed, tmp_path / "run"), *words)
    assert not (tmp_path / "run").exists()


def test_compare_puts_labels_only_first_and_resumes(packed, tmp_path, cli):
    words = ["compare", *train_words(packed, tmp_path)[1:], "--seeds", "0,1", "--methods", "usadtm:method.bank_size=0"]
    printed = cli(*words).out
    rows = json.loads((tmp_path / "compare.json").read_text())
    assert [row["method"] for row in rows] == ["supervised", "usadtm:method.bank_size=0"]
    scores = [json.loads(path.read_text())["top1"] for path in sorted(tmp_path.glob("usadtm*/*/result.json"))]
    assert rows[1]["top1"] == scores and rows[1]["deviation"] == pytest.approx(abs(scores[0] - scores[1]) / 2**0.5)
    assert f"{sum(scores) / 2:.1f} ± {rows[1]['deviation']:.1f}" in printed
    assert "± 0.0" not in comparison([rows[1] | dict.fromkeys(["top1", "best_top1", "balanced"], scores[:1])])
    again = cli(*words)
    assert again.out == printed == (tmp_path / "compare.md").read_text() and again.err.count("finished already") == 4


def test_tensorboard_gets_the_metrics(packed, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fastssl.train("tiny", packed, tmp_path, **QUICK, trackers=["tensorboard"])
    logged = EventAccumulator(str(tmp_path / "trackers/fastssl")).Reload().Scalars("loss")
    assert [e.value for e in logged] == pytest.approx([r["loss"] for r in read_records(tmp_path / "metrics.jsonl")])


@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_resumed_run_goes_on_in_its_tracker_under_its_own_name(packed, tmp_path, tracker):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    stores = {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    run = tmp_path / "herons"
    for log_every in (1, 2):
        Job(
            train_words(packed, run, trackers=f"[{tracker}]", log_every=log_every), tmp_path, 1, offline | stores
        ).succeed()
        for path in (run / "result.json", max(run.glob("checkpoints/*"))):
            path.unlink()
    if tracker == "wandb":
        logs = list(run.glob("trackers/wandb/offline-run-*/*.wandb"))
        assert len({log.name for log in logs}) == 1 and all(b"herons" in log.read_bytes() for log in logs)
    else:
        (name,) = (tmp_path / "store").glob("*/*/tags/mlflow.runName")
        assert name.read_text() == "herons"


def test_an_unfinished_run_can_be_scored(run, tmp_path):
    (shutil.copytree(run, tmp_path / "run") / "result.json").unlink()
    assert list(fastssl.evaluate(tmp_path / "run")["per_class"]) == CLASSES
