import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import QUICK, Job, assert_same_bits, final_state, train_words

import fastssl
from fastssl.batch import Output, Stage, Views
from fastssl.methods.ctaugment import PERIOD, CTAugment
from fastssl.pipelines import loader
from fastssl.pipelines.operations import BINS, OPS, bins_of, learned_levels
from fastssl.tools.assembly.build import build_engine, build_loader
from fastssl.tools.assembly.setup import set_up

SETTINGS = {"method": "fixmatch", "augment.policy": "ctaugment", "steps": 3 * PERIOD, "checkpoint_every": 70}
SURE_OF_CLASS_0 = SimpleNamespace(guess=lambda chance: Output(torch.stack([chance, 1 - chance], dim=1).log(), chance))


def test_each_use_moves_a_bin_a_hundredth_of_the_way():
    learner, expected = CTAugment({"a": 3, "b": 2}, steps=100), np.ones(6)
    random = np.random.default_rng(0)
    for step in range(20):
        chance, bins = random.random(), random.integers(0, 5, (4, 2))
        arguments = torch.full((4,), chance), torch.from_numpy(bins), torch.zeros(4).long()
        learner(*arguments, SURE_OF_CLASS_0, torch.tensor(step / 100))
        for used in bins.ravel():
            expected[used] = 0.99 * expected[used] + 0.01 * chance
    np.testing.assert_allclose(learner.weights.ravel(), expected, atol=1e-5)


def test_a_period_gets_the_weights_from_the_start_of_the_one_before():
    learner, at_start = CTAugment({"a": 1}, steps=2**20), {-1: 1}
    for step in range(5 * PERIOD):
        period = step // PERIOD
        at_start.setdefault(period, learner.weights.item())
        assert [learner.weights_for(p).item() for p in (period, period + 1)] == [at_start[period - 1], at_start[period]]
        learner(
            torch.tensor([0.1]), torch.tensor([[0]]), torch.tensor([0]), SURE_OF_CLASS_0, torch.tensor(step / 2**20)
        )


def test_levels_are_drawn_among_the_best_bins_in_proportion():
    weights, op = np.zeros((len(OPS), BINS.max())), OPS.index("rotate")
    weights[op, [2, 5, 9]] = 0.99, 0.84, 0.78
    ops = np.full(18_500, op)
    levels = learned_levels(ops, (np.arange(len(ops)) + 0.5) / len(ops), weights)
    assert dict(zip(*np.unique(bins_of(ops, levels) % BINS.max(), return_counts=True))) == {2: 10_000, 5: 8_500}
    assert (levels * 17 % 1).mean() == pytest.approx(0.5, abs=0.01)


def test_strong_views_follow_the_weights_and_probes_do_not(packed, monkeypatch):
    views = {"augment.ops": ["invert"], "augment.count": 1, "augment.cutout": 0, "augment.shift": 0}
    views |= {"mean": [0.5] * 3, "std": [0.5] * 3}
    setup = set_up("tiny", packed, QUICK | SETTINGS | views)
    batches = build_loader(setup, build_engine(setup))
    weights = np.zeros((len(OPS), BINS.max()))
    weights[:, -1] = 1
    for batch, _ in batches(0, Stage(5, Views(unlabeled=("weak", "strong")), bin_weights=lambda _: weights)):
        for weak, strong in zip(*batch.unlabeled):
            assert (weak + strong).abs().max() <= 2 / 17 + 0.01  # inverted, but for a bin's width
        assert len((batch.probe[1] % BINS.max()).unique()) > 1


def test_resuming_and_reading_far_ahead_change_nothing(packed, tmp_path, monkeypatch, cli):
    settings = QUICK | SETTINGS | {"keep_checkpoints": 5}
    fastssl.train("tiny", packed, tmp_path / "whole", **settings)
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for path in [resumed / "result.json", *sorted(resumed.glob("checkpoints/step-*"))[1:]]:
        path.unlink()
    rendered = loader.Loader._rendered
    # As on a GPU, where views are made ahead of their steps.
    monkeypatch.setattr(
        loader.Loader, "_rendered", lambda self, chunks: rendered(self, loader.prefetched(lambda c: c, chunks))
    )
    fastssl.train("tiny", packed, resumed, **settings | {"read_threads": 9})
    assert_same_bits(tmp_path / "whole", resumed)
    learned = json.loads((resumed / "result.json").read_text())["ctaugment"]
    assert len(learned["posterize"]) == 8 and all(min(weights) < 1 for weights in learned.values())
    assert "What CTAugment learned" in fastssl.report([resumed]).read_text()


def test_two_ranks_learn_the_same_weights(packed, tmp_path):
    settings = SETTINGS | {"model": "test_vit", "precision": "fp32", "lr": 0.0002, "steps": 2 * PERIOD + 8}
    settings |= {"method": "uda", "method.threshold": 0}  # with no gate, rounding cannot tip a row
    for ranks in (1, 2):
        Job(train_words(packed, tmp_path / str(ranks), **settings), tmp_path, ranks).succeed()
    torch.testing.assert_close(final_state(tmp_path / "2"), final_state(tmp_path / "1"), atol=2e-4, rtol=1e-3)


def test_a_method_without_labels_is_refused(packed, tmp_path, refused):
    assert "labeled images" in refused(*train_words(packed, tmp_path, **SETTINGS | {"method": "tmi"}))
