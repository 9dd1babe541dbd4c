"""The methods' state, over random sequences, against plain transcriptions."""

import copy
from collections import deque

import numpy as np
import pytest
import torch

from fastssl.methods import METHODS, Loss, Task
from fastssl.methods.bank import MemoryBank
from fastssl.methods.gates import Curriculum, GateConfig, SelfAdaptiveThreshold, TruncatedGaussian
from fastssl.methods.mixing import rotate
from fastssl.methods.templates import QueueConfig, Templates
from fastssl.training.meter import Meter

C, N = 5, 30


def task(classes=C, features=3, pool=N, per_class=1, steps=1024):
    labels = torch.arange(classes * per_class) % classes
    return Task(classes, features, pool, torch.arange(len(labels)), labels, steps, 16)


def batches(seed, count=40):
    torch.manual_seed(seed)
    for _ in range(count):
        yield (torch.randn(16, C) * 3).softmax(1), torch.randint(N, (16,))  # 16 of 30: ids repeat


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("warmup", [True, False])
@pytest.mark.parametrize("mapping", ["convex", "linear", "concave"])
def test_curriculum(mapping, warmup, seed):
    gate, u = Curriculum(C, N, GateConfig(threshold=0.9, mapping=mapping, warmup=warmup)), np.full(N, -1)
    for probs, ids in batches(seed):
        c, y = probs.numpy().max(1), probs.numpy().argmax(1)
        sigma = np.array([(u == k).sum() for k in range(C)])
        beta = sigma / max(sigma.max(), (u == -1).sum() * warmup, 1)
        thresholds = (
            0.9 * {"convex": beta / (2 - beta), "linear": beta, "concave": np.log(1 + beta) / np.log(2)}[mapping]
        )
        np.testing.assert_allclose(gate.thresholds(), thresholds, atol=1e-6)
        np.testing.assert_array_equal(gate(probs, ids), c >= thresholds[y])
        for i in np.flatnonzero(c >= 0.9):
            u[ids[i]] = y[i]
        np.testing.assert_array_equal(gate.latest[:N], np.where(u < 0, C, u))


def test_freematch_and_softmatch_statistics():
    free, soft = SelfAdaptiveThreshold(C, 0.8), TruncatedGaussian(C, 0.8)
    g, p, m, v = 1 / C, np.full(C, 1 / C), 1 / C, 1
    for probs, ids in batches(0):
        q = probs.numpy()
        g, p = 0.8 * g + 0.2 * q.max(1).mean(), 0.8 * p + 0.2 * q.mean(0)
        np.testing.assert_array_equal(free(probs, ids), q.max(1) >= (g * p / p.max())[q.argmax(1)])
        c = (q / p).max(1) / (q / p).sum(1)
        m, v = 0.8 * m + 0.2 * c.mean(), 0.8 * v + 0.2 * c.var(ddof=1)
        np.testing.assert_allclose(soft(probs, ids), np.exp(-(np.minimum(c - m, 0) ** 2) / (v / 2)), atol=1e-4)


@pytest.mark.parametrize("length", [1, 2, 7])
def test_templates_are_the_means_of_fifo_queues(length):
    templates, queues = Templates(task(), QueueConfig(queue_length=length)), [deque(maxlen=length) for _ in range(C)]
    torch.manual_seed(length)
    for _ in range(30):
        features, labels = torch.randn(10, 3), torch.randint(C - 1, (10,))  # the last class stays empty
        templates.push(features, labels)
        for feature, label in zip(features.numpy(), labels):
            queues[label].append(feature)
        present = [k for k in range(C) if queues[k]]
        means = np.array([np.mean(queues[k], axis=0) for k in present])
        for f, scores in zip((queries := torch.randn(8, 3)).numpy(), templates(queries).similarities.numpy()):
            cosines, expected = means @ f / np.linalg.norm(means, axis=1) / np.linalg.norm(f), np.zeros(C)
            if cosines.argmax() == np.linalg.norm(means - f, axis=1).argmin():
                expected[present] = cosines.clip(0)
            np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_relative_cosines_are_scaled_up_to_a_mean_of_the_papers_threshold_and_never_down():
    templates = Templates(task(classes=2), QueueConfig(relative=True))
    templates.push(torch.eye(3)[:2], torch.arange(2))
    for cosines, scale in (([0.4, 0.45], 2), ([0.9, 0.95], 1)):
        a, b = cosines
        queries = torch.tensor([[a, 0, (1 - a**2) ** 0.5], [0, b, (1 - b**2) ** 0.5]])
        torch.testing.assert_close(templates(queries).similarities, scale * torch.tensor(cosines).diag())


def test_the_metrics_show_how_many_recruits_are_right():
    bank, restored, meter = MemoryBank(task(), 2), MemoryBank(task(), 2), Meter(C, torch.device("cpu"))
    bank.note(torch.arange(10, 15), torch.tensor([0, 0, 1, 2, 3]), torch.ones(5))
    bank.close_round(2)
    restored.load_state_dict(bank.state_dict())
    meter(Loss(torch.zeros(()), recruited=restored.recruited[10:16]), torch.tensor([0, 4, 1, 2, -1, 3]))
    assert meter.read()["method.recruit_accuracy"] == 75


def test_simmatch_moves_each_labeled_images_own_slot_by_its_last_embedding():
    method = METHODS["simmatch"](Task(2, 3, N, torch.tensor([9, 2, 5]), torch.tensor([0, 1, 0]), 10, 16))
    method.remember(torch.eye(128)[:3], torch.tensor([9, 2, 9]))
    assert method.bank_labels.tolist() == [1, 0, 0]
    torch.testing.assert_close(method.bank, torch.eye(128)[[1, 0, 2, 0]] * torch.tensor([[1], [0], [1], [0]]))


def test_the_bank_recruits_each_class_most_confident_unlabeled_ids_once():
    bank = MemoryBank(task(), capacity=3)
    for round_ in range(4):
        latest = {}
        for probs, ids in batches(round_, 3):
            confidence, labels = probs.max(1)
            confidence *= torch.rand(16) < 0.7
            bank.note(ids, labels, confidence)
            latest |= {i: (c, y) for i, c, y in zip(ids.tolist(), confidence.tolist(), labels.tolist()) if c and i >= C}
        bank.close_round(round_)
        ranked = sorted(latest, key=latest.get, reverse=True)
        expected = [[i, k] for k in range(C) for i in [i for i in ranked if latest[i][1] == k][:round_]]
        assert bank.recruits().tolist() == expected


def test_usadtm_makes_no_plain_view_and_recruits_nobody_before_their_starts():
    usadtm = METHODS["usadtm"]
    method, step, seen = usadtm(task(per_class=2, pool=160), usadtm.Config(bank_start=0.02)), 0, {}
    while step < 1024:
        method.bank.note(torch.arange(100, 150), torch.arange(50) % C, torch.rand(50))
        method.end_stage(step)
        before, stage = copy.deepcopy(method.state_dict()), method.stage(step)
        torch.testing.assert_close(method.state_dict(), before)  # asking changes nothing
        seen[step] = ("plain" in stage.views.unlabeled, len(stage.recruits) // C)
        step = stage.until
    assert [seen[step] for step in (0, 10, 20, 30, 1020)] == [(False, 0), (False, 0), (True, 0), (True, 1), (True, 4)]


def test_usadtm_state_at_imagenet_size_is_under_2_gb():
    with torch.device("meta"):
        method = METHODS["usadtm"](task(1000, 2048, 1_281_167, per_class=100))
    assert sum(buffer.nbytes for buffer in method.buffers()) < 1.2e9


def test_a_floor_holds_a_rare_class_threshold_up():
    gate = Curriculum(3, N, GateConfig(threshold=0.9, mapping="linear", warmup=False, floor=0.5))
    gate.update(torch.arange(8), torch.tensor([0, 0, 0, 0, 1, 1, 1, 2]), torch.ones(8, dtype=torch.bool))
    assert gate.thresholds().tolist() == pytest.approx([0.9, 0.675, 0.45])


def test_sprintmatch_draws_each_rotation_evenly_and_ever_fewer():
    method, ids = METHODS["sprintmatch"](task(steps=4000)), torch.arange(20_000)
    for progress in (0, 0.5, 1):
        asked, turns = method.draw_rotations(ids, torch.tensor(progress))
        share = method.config.rotated * (1 - progress)
        assert (turns[asked > 0].bincount(minlength=4) / len(ids)).tolist() == pytest.approx([share / 4] * 4, abs=0.005)
    of_one_image = [int(method.draw_rotations(ids[:1], torch.tensor(step / 4000))[1]) for step in range(40)]
    assert set(of_one_image) == {0, 1, 2, 3}


@pytest.mark.parametrize(("settings", "view"), [({}, "weak"), ({"labeled_view": "strong"}, "strong")])
def test_sprintmatch_asks_for_its_labeled_view(settings, view):
    kind = METHODS["sprintmatch"]
    assert kind(task(), kind.Config(**settings)).stage(0).views.labeled == (view,)


@pytest.mark.parametrize(
    ("rows", "ramp", "rotated"), [(0, 0.25, 0.4), (40, 0.25, 0.4), (160, 0.5, 0.2), (640, 2, 0.05)]
)
def test_sprintmatch_puts_the_labels_first_in_a_run_that_is_short_for_them(rows, ramp, rotated):
    kind = METHODS["sprintmatch"]  # 100 steps of 16 rows, and 5 labels: 320 rows a label
    method = kind(task(steps=100), kind.Config(ramp_rows=rows))
    assert (method.ramp_share.item(), method.rotated.item()) == pytest.approx((ramp, rotated))


def test_an_image_that_is_not_square_makes_half_turns():
    images = torch.randn(4, 3, 2, 5)
    turned, turns = rotate(images, torch.arange(4))
    assert turns.tolist() == [0, 0, 2, 2] and torch.equal(turned, torch.cat([images[:2], images[2:].flip(2, 3)]))
