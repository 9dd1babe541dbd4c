"""The constants of a short run, and those of a paper-length one."""

import numpy as np
import pytest
import torch

from fastssl.methods import METHODS, Task
from fastssl.methods.pacing import PAPER_STEPS, Pace, ramp_share
from fastssl.recipes import resolve

C, N, ROWS = 5, 1000, 16


def build(name, steps, **settings):
    labels = torch.arange(10) % C
    return METHODS[name](Task(C, 3, N, torch.arange(10), labels, steps, ROWS), METHODS[name].Config(**settings))


def test_a_warm_mean_starts_from_its_first_value_and_ends_at_its_momentum():
    pace = Pace(0.9, warm=True)
    shares = [float(pace()) for _ in range(200)]
    assert shares == pytest.approx([1 - min(0.9, t / (t + 10)) for t in range(200)])


def test_a_paper_length_run_is_as_published():
    usadtm = build("usadtm", PAPER_STEPS)
    assert (usadtm.matching_start, usadtm.bank_start, usadtm.round_steps) == (2048, 21_504, 1024)
    assert usadtm.tmi_weight == 0.1
    assert ["plain" in usadtm.stage(step).views.unlabeled for step in (20_479, 20_480)] == [False, True]
    augment = resolve("cifar10", {"method": "usadtm"})[0].augment
    assert (augment.count, augment.probability) == (2, 0.5)
    assert [ramp_share(usadtm.task, None, share) for share in (0, 1 / 64, 0.4)] == [0, 1 / 64, 0.4]
    assert (build("simpro", PAPER_STEPS).round_steps, build("simmatch", PAPER_STEPS).start) == (500, 1024)
    for name in METHODS:
        assert not [key for key in build(name, PAPER_STEPS).state_dict() if key.endswith(("updates", "seen"))]


def test_a_short_run_waits_and_ramps_by_steps_unless_it_is_told_a_share():
    usadtm, told = build("usadtm", 3000), build("usadtm", 3000, matching_start=0.01, tmi_weight=0.1)
    assert (usadtm.matching_start, told.matching_start, usadtm.tmi_weight, told.tmi_weight) == (450, 30, 1, 0.1)
    assert build("usadtm", 50_000).matching_start == 2048
    assert [steps * ramp_share(build("vat", steps).task, None) for steps in (200, 10_000)] == [2000, 4000]
    assert ramp_share(usadtm.task, 0.1) == 0.1


def test_the_curriculums_warm_up_fades_out_in_a_short_run():
    gate, u = build("flex-pl", 50, mapping="linear").gate, np.full(N, -1)
    torch.manual_seed(0)
    for step in range(30):
        probs, ids = (torch.randn(ROWS, C) * 4).softmax(1), torch.arange(ROWS) + step * ROWS
        c, y, faded = probs.numpy().max(1), probs.numpy().argmax(1), min(1, step / 20)
        sigma = np.bincount(u[u >= 0], minlength=C)
        beta = (1 - faded) * sigma / (u < 0).sum() + faded * sigma / max(1, sigma.max())
        weights = gate(probs, ids)
        np.testing.assert_allclose(weights, np.where(c >= 0.95, 1, faded * c / 0.95 * (c >= 0.95 * beta[y])), atol=1e-6)
        u[ids[c >= 0.95]] = y[c >= 0.95]
    assert (weights == 0).any() and gate.thresholds().max() == pytest.approx(0.95)


@pytest.mark.parametrize("name", ["softmatch", "freematch", "remixmatch"])
def test_a_checkpoint_from_before_the_warm_start_goes_on_at_its_momentum(make, name):
    step, _ = make(method=name)
    step.load({key: value for key, value in step.state().items() if not key.endswith("pace.updates")})
    paces = [module for module in step.method.modules() if isinstance(module, Pace)]
    assert paces and [float(pace()) for pace in paces] == pytest.approx([0.001] * len(paces))
