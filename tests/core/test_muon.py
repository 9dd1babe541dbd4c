import itertools
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from support import QUICK, assert_same_bits

import fastssl
from fastssl.networks.sprint import Whitening
from fastssl.training.muon import Muon
from fastssl.training.optim import OptimConfig, learning_rate


def newton_schulz(matrix):
    """On the singular values alone, which is all that it changes."""
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 4, 1, 1), (6, 10)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.05), (torch.float32, 1e-4)])
def test_muon_follows_its_equations_and_keeps_the_norm(shape, dtype, error):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(shape))
    optimizer, mean = Muon([{"params": [weight], "orthogonal": True}], 0.1, 0.8, dtype), 0
    for _ in range(3):
        weight.grad = torch.randn(shape)
        before, gradient = (tensor.detach().flatten(1).double().numpy() for tensor in (weight, weight.grad))
        mean, norm = 0.8 * mean + 0.2 * gradient, np.linalg.norm(before)
        expected = before - 0.1 * norm / min(before.shape) ** 0.5 * newton_schulz(0.2 * gradient + 0.8 * mean)
        expected *= norm / np.linalg.norm(expected)
        optimizer.step()
        found = weight.detach().flatten(1).numpy()
        assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected - before)
        assert np.linalg.norm(found) == pytest.approx(norm)


def test_the_other_parameters_take_adamws_step():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimizers = (
        Muon([{"params": [ours], "weight_decay": 0.1}], 0.01, 0.8, torch.float32),
        torch.optim.AdamW([theirs], 0.01, (0.8, 0.99), weight_decay=0.1),
    )
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(5)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_run_in_fp32_computes_nothing_in_bf16(packed, tmp_path):
    """A CPU without bf16 would spend a third of each step emulating it."""
    with torch.profiler.profile(record_shapes=True) as profiler:
        fastssl.train("tiny", packed, tmp_path, **QUICK | {"optimizer": "muon", "steps": 2, "precision": "fp32"})
    types = {name for event in profiler.profiler.kineto_results.events() for name in event.dtypes()}
    assert "float" in types
    assert "c10::BFloat16" not in types


@pytest.mark.parametrize("model", ["resnet10t", "test_vit", "test_convnext"])
def test_muon_trains_any_kind_of_model(packed, tmp_path, model):
    settings = {"model": model, "image_size": 32, "method": "supervised", "labels_per_class": 20, "batch_size": 12}
    muon = {"optimizer": "muon", "lr": 0.05, "schedule": "linear", "steps": 40}
    assert fastssl.train("tiny", packed, tmp_path, **QUICK | settings | muon)["top1"] > 80


def test_the_linear_schedule_and_the_rate_for_a_longer_run():
    config = OptimConfig(lr=0.1, schedule="linear", lr_steps=100)
    assert [learning_rate(config, step, 50) for step in (0, 25, 50)] == pytest.approx([0.1, 0.05, 0])
    assert learning_rate(config, 0, 1000) == pytest.approx(0.1 / 10**0.3)


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_the_stem_whitens_patches(stride):
    torch.manual_seed(0)
    images = torch.randn(300, 3, 32, 32).cumsum(3) / 3 + 5  # neighbours are alike, and the mean is far from zero
    (stem := Whitening(stride)).fit(images)
    positive, negative = stem(images).movedim(1, 0).flatten(1).chunk(2)
    torch.testing.assert_close(positive.cov(), torch.eye(12), atol=0.15, rtol=0)
    assert positive.mean(dim=1).abs().max() < 0.1 and torch.allclose(negative, -positive, atol=1e-4)


def test_the_stem_ignores_colour_that_grey_images_do_not_have():
    torch.manual_seed(0)
    (stem := Whitening(1)).fit(torch.randn(100, 1, 16, 16).expand(-1, 3, -1, -1))
    assert stem.weight.flatten(1).any(dim=1).sum() == 2 * 4


@pytest.mark.parametrize("deep", [False, True])
def test_sprint_learns_resumes_and_exports(packed, tmp_path, deep):
    settings = QUICK | {"steps": 40, "checkpoint_every": 25, "model_args.deep": deep}
    result = fastssl.train("sprint", packed, tmp_path / "run", **settings)
    assert result["top1"] == 100
    resumed = shutil.copytree(tmp_path / "run", tmp_path / "resumed")
    for path in (resumed / "result.json", max(resumed.glob("checkpoints/*"))):
        path.unlink()
    assert fastssl.train("sprint", packed, resumed)["petaflops"] == result["petaflops"]
    assert_same_bits(tmp_path / "run", resumed)
    exported = timm.create_model(f"local-dir:{fastssl.export(resumed, tmp_path / 'out', onnx=True)}", pretrained=True)
    torch.testing.assert_close(
        exported.eval()(images := torch.randn(2, 3, 24, 24)), fastssl.load(resumed).network(images)
    )


def test_sprint_learns_classes_that_differ_in_colour_alone(tmp_path):
    """Its grey views hide all that tells these apart."""
    random, colours = np.random.default_rng(0), {"red": (170, 80, 80), "green": (80, 126, 80), "blue": (95, 95, 200)}
    for split, (name, colour), number in itertools.product(("train", "val"), colours.items(), range(30)):
        shade = np.kron(random.uniform(0.5, 1.2, (4, 4, 1)), np.ones((6, 6, 1)))
        (folder := tmp_path / "data" / split / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray((shade * colour).astype(np.uint8)).save(folder / f"{number}.png")
    settings = {"steps": 60, "batch_size": 12, "unlabeled_ratio": 2, "labels_per_class": 4, "device": "cpu"}
    assert fastssl.train("sprint", tmp_path / "data", tmp_path / "run", **settings)["top1"] > 95
