"""A user's own method, network, weights, data set and images."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from support import CLASSES, QUICK, assert_same_bits, stripes, train_words, write_folder
from torch import nn
from torchvision import datasets, transforms

import fastssl
from fastssl import recipes
from fastssl.methods import METHODS
from fastssl.recipes import files
from fastssl.runs.metrics import read_records

STILL = QUICK | {"steps": 1, "lr": 1e-9}  # a run that ends where it starts


def write_colours(root, counts):
    """Classes that any features tell apart, however the images are cropped."""
    random = np.random.default_rng(0)
    for path in write_folder(root, counts).rglob("*.png"):
        colour = 180 * np.eye(3)[CLASSES.index(path.parent.name)]
        Image.fromarray((colour + random.integers(0, 70, (32, 40, 3))).astype(np.uint8)).save(path)
    return root


def weights_of(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def assert_same_body(ours, theirs, head="head"):
    keys = [key for key in theirs if key.endswith("weight") and not key.startswith(head)]
    torch.testing.assert_close({key: ours[key] for key in keys}, {key: theirs[key] for key in keys})


@pytest.mark.parametrize("recipe", ["imagenet", "finetune"])
def test_a_subclass_keeps_its_parents_tuning(recipe):
    class Mine(METHODS["flexmatch"]):
        pass

    mine, parent = (recipes.resolve(recipe, {"method": method})[0].method for method in (Mine, "flexmatch"))
    assert mine | {"name": "flexmatch"} == parent != recipes.resolve("cifar10", {})[0].method


def test_a_methods_statistics_reach_the_metrics_and_the_report(packed, tmp_path):
    fastssl.train(
        "tiny", packed, tmp_path, **QUICK, method={"name": "usadtm", "weight": 1, "tmi_weight": 0.1, "tmi_start": 0.5}
    )
    records = read_records(tmp_path / "metrics.jsonl")
    assert ["method.tmi" in record for record in records] == [False] * 6 + [True] * 6
    last = records[-1]
    assert last["unlabeled_loss"] == pytest.approx(last["method.matching_loss"] - 0.1 * last["method.tmi"], abs=1e-5)
    page = fastssl.report(tmp_path)
    assert "The method&#39;s tmi" in page.read_text() and page._repr_html_().startswith(
        '<iframe sandbox srcdoc="&lt;!doc'
    )


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """A small ViT in timm's format, trained on other images with other class names."""
    root = tmp_path_factory.mktemp("backbone")
    images = write_folder(root / "images", {"": 30}, ["x", "y", "z"], size=(32, 32), seed=1)
    settings = {"model": "test_vit", "method": "supervised", "optimizer": "adamw", "lr": 0.002, "steps": 40}
    fastssl.train("tiny", images, root / "run", **settings)
    return fastssl.export(root / "run", root / "export")


def test_the_readmes_main_command_with_weights_from_a_folder(backbone, tmp_path, cli):
    photos, run = write_colours(tmp_path / "photos", {"": 45}), tmp_path / "run"
    cli("train", "finetune", "--data", photos, "--out", run, f"model=local-dir:{backbone}", "--steps", 2)
    result = json.loads((run / "result.json").read_text())
    assert (result["split"], result["samples"] + result["labels"], result["top1"]) == ("holdout", 45, 100)
    assert fastssl.evaluate(run)["top1"] == 100


@pytest.mark.parametrize("source", ["export", "run", "export/model.safetensors", "checkpoint", "pickle", "resized"])
def test_weights_come_from_any_source_and_the_run_outlives_it(backbone, packed, tmp_path, source):
    origin = shutil.copytree(backbone.parent, tmp_path / "origin")
    expected = weights_of(origin / "export")
    torch.save({"state_dict": {f"module.{key}": value for key, value in expected.items()}}, origin / "pickle")
    given = {"weights": max(origin.glob("run/checkpoints/*")) if source == "checkpoint" else origin / source}
    if source == "resized":
        given = {"weights": origin / "run", "image_size": 48}
    elif given["weights"].is_file():
        given |= {"model": "test_vit", "image_size": 32}
    fastssl.train("tiny", packed, tmp_path / "run", **STILL | given)
    assert_same_body(weights_of(tmp_path / "run"), expected)
    shutil.rmtree(origin)
    assert fastssl.evaluate(tmp_path / "run")["samples"] == 31


def test_a_finished_run_starts_a_longer_one_and_drops_its_checkpoints(run, packed, tmp_path, cli):
    first = shutil.copytree(run, tmp_path / "first")
    cli("train", "tiny", "--out", first, "keep_checkpoints=0")
    assert not any(first.glob("checkpoints/*")) and "finished already" in cli("train", "tiny", "--out", first).err
    assert fastssl.train("tiny", packed, tmp_path / "second", **STILL, weights=first, template_head=16)["top1"] == 100
    assert_same_body(weights_of(tmp_path / "second"), weights_of(first), head="none")


def test_weights_that_hold_code_or_do_not_fit_are_refused(backbone, packed, tmp_path, refused):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "code.pt").write_bytes(pickle.dumps(Touch(), protocol=2))
    words = train_words(packed, tmp_path / "run")
    assert "more than tensors" in refused(*words, f"weights={tmp_path}/code.pt") and not (tmp_path / "ran").exists()
    assert "do not fit tiny_cnn" in refused(*words, f"weights={backbone}/model.safetensors")
    assert "Cannot find config.json" in refused(*words, f"model=local-dir:{tmp_path}")
    assert "not allowed" in refused(*words, "model_args.checkpoint_path=x")
    assert not (tmp_path / "run").exists()


def test_random_weights_get_no_template_head(packed, tmp_path):
    for scale in (0, 16):
        settings = QUICK | {"model": "test_vit", "pretrained": False, "template_head": scale, "steps": 2}
        fastssl.train("finetune", packed, tmp_path / str(scale), **settings)
    assert_same_bits(tmp_path / "0", tmp_path / "16")


def test_a_registered_network_is_scored_from_the_command_line(packed, tmp_path):
    (tmp_path / "mine.py").write_text("""
import timm, fastssl.networks

@timm.models.register_model
def my_net(**options):
    return timm.create_model("tiny_cnn", num_classes=options["num_classes"])
""")

    def command(*words):
        return subprocess.run([sys.executable, "-m", "fastssl", *map(str, words)], capture_output=True, text=True)

    assert (
        command(*train_words(packed, tmp_path / "run", model="my_net"), "--import", tmp_path / "mine.py").returncode
        == 0
    )
    assert "--import" in command("eval", tmp_path / "run").stderr
    assert "Top-1" in command("eval", tmp_path / "run", "--import", tmp_path / "mine.py").stdout


def plain_module(outputs):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, outputs))


@pytest.mark.parametrize("build", [plain_module, lambda outputs: timm.create_model("resnet10t", num_classes=outputs)])
def test_a_module_trains_resumes_and_takes_its_weights_back(packed, tmp_path, build):
    module, settings = build(1000), QUICK | {"steps": 30, "checkpoint_every": 20}
    before = {key: value.clone() for key, value in module.state_dict().items()}
    result = fastssl.train("tiny", packed, tmp_path / "run", model=module, **settings)
    torch.testing.assert_close(module.state_dict(), before)
    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    for path in (resumed / "result.json", max(resumed.glob("checkpoints/*"))):
        path.unlink()
    fastssl.train("tiny", packed, resumed, model=module, **settings)
    assert_same_bits(tmp_path / "run", resumed)

    loaded = fastssl.load(resumed, model=module)
    assert fastssl.evaluate(loaded)["top1"] == result["top1"]
    (own := build(3).eval()).load_state_dict(weights_of(resumed))
    torch.testing.assert_close(own(images := torch.randn(2, 3, 16, 16)), loaded.network(images))
    with pytest.raises(fastssl.UserError, match="pass one as model="):
        fastssl.evaluate(resumed)


def test_a_module_that_does_not_end_in_its_linear_layer_is_refused(packed, tmp_path):
    with pytest.raises(fastssl.UserError, match="last nn.Linear"):
        fastssl.train("tiny", packed, tmp_path, model=nn.Sequential(plain_module(3), nn.Softmax(1)), **QUICK)


def test_datasets_are_data(folder, tmp_path):
    unlabeled = [np.asarray(Image.open(path)) for path in (folder / "unlabeled").iterdir()]
    splits = {
        "train": torch.utils.data.Subset(datasets.ImageFolder(folder / "train", transforms.ToTensor()), range(1, 60)),
        "val": datasets.ImageFolder(folder / "test"),
        "unlabeled": unlabeled,
    }
    result = fastssl.train("tiny", splits, tmp_path / "run", **QUICK | {"steps": 60})
    assert (result["pool"], result["samples"], result["top1"], list(result["per_class"])) == (79, 31, 100, CLASSES)
    assert fastssl.train("tiny", splits, tmp_path / "run") == result
    assert fastssl.evaluate(tmp_path / "run", splits["val"])["top1"] == 100
    data = fastssl.pack([(image, label) for image, label in zip(unlabeled, [10, 9, -1])], tmp_path / "packed")
    assert data.classes == ["9", "10"] and sorted(data.labels) == [-1, 0, 1]
    with pytest.raises(fastssl.UserError, match="Item 0 of the train Dataset: .* not normalised"):
        fastssl.pack([(torch.randn(3, 8, 8), 0)], tmp_path / "normalised")


def test_images_in_memory_predict_as_their_file_does_with_no_more_loading(run, tmp_path):
    model = fastssl.load(shutil.copytree(run, tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    image = stripes(1, np.random.default_rng(0), (24, 16))
    image.save(tmp_path / "image.png")
    (expected,) = fastssl.predict(model, tmp_path / "image.png", top_k=3)
    array, tensor = np.asarray(image), transforms.ToTensor()(image)
    for given in (image, array, array / 255, tensor, [image], tensor[None], image.convert("RGBA")):
        assert fastssl.predict(model, given, top_k=3) == [expected | {"path": "0"}]
    with pytest.raises(fastssl.UserError, match="Input 1: .*shape"):
        fastssl.predict(model, [image, np.zeros((5, 5, 5))])


def test_a_retuned_recipe_strands_no_run(packed, tmp_path, monkeypatch, cli, refused):
    words = ["train", "tiny", "--data", packed, "--out", tmp_path / "run"]
    cli(*train_words(packed, tmp_path / "whole", method="fixmatch", checkpoint_every=7))
    for path in (
        shutil.copytree(tmp_path / "whole", tmp_path / "run") / "result.json",
        max(tmp_path.glob("run/checkpoints/*")),
    ):
        path.unlink()
    (tmp_path / "tiny.yaml").write_text("model: small_cnn\nlr: 0.5\n")
    monkeypatch.setitem(files.BUILT_IN, "tiny", (tmp_path / "tiny.yaml").resolve())
    assert "its recipe was tiny, now cifar10" in refused("train", "cifar10", *words[2:])
    assert "from step 7" in cli(*words).err
    assert_same_bits(tmp_path / "whole", tmp_path / "run")


def test_a_run_with_no_checkpoint_may_change_any_setting(packed, tmp_path, refused, cli):
    assert "not finite" in refused(*train_words(packed, tmp_path, lr=1e30, checkpoint_every=99))
    cli(*train_words(packed, tmp_path, accumulate=2, labels_per_class=3))
    assert json.loads((tmp_path / "result.json").read_text())["labels"] == 9
