"""Each method's loss against a NumPy transcription of its equations, on a linear network."""

import numpy as np
import pytest
import torch
from torch import nn

from fastssl.methods import METHODS, Batch, Task
from fastssl.methods.mixing import draw_mix
from fastssl.methods.pacing import PAPER_STEPS
from fastssl.networks import Student

C, D, B, U, PROGRESS = 4, 5, 6, 12, 0.1


class Linear(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body, self.head = nn.Linear(12, D, bias=False), nn.Linear(D, C, bias=False)
        self.head.weight.data *= 12

    def get_classifier(self):
        return self.head

    def forward_features(self, images):
        return self.body(images.flatten(1))

    def forward_head(self, features, pre_logits=False):
        return features if pre_logits else self.head(features)


class Case:
    """A method, a batch, and the same in NumPy."""

    def __init__(self, name, labels=(0, 1, 2, 3, 0, 1), state=None, steps=PAPER_STEPS, **settings):
        self.student, self.teacher = Student(Linear(0), ends_in_classifier=True), Student(Linear(1))
        self.y = np.array(labels)
        task = Task(C, D, 50, torch.arange(B), torch.tensor(labels), steps, U)
        self.method = METHODS[name](task, METHODS[name].Config(**settings))
        self.method.load_state_dict(state or {}, strict=False)
        views = self.method.views
        self.x = [torch.randn(B, 3, 2, 2) for _ in views.labeled]
        base = torch.randn(U, 3, 2, 2)
        self.u = [base + 0.3 * torch.randn_like(base) for _ in views.unlabeled]
        batch = Batch(
            tuple(self.x), torch.tensor(labels), tuple(self.u), torch.arange(20, 20 + U), torch.arange(len(labels))
        )
        torch.manual_seed(7)
        self.loss = self.method(batch, self.student, self.teacher, torch.tensor(PROGRESS))
        torch.manual_seed(7)

    def features(self, images, model=None):
        return np.asarray(images).reshape(len(images), -1) @ weights((model or self.student).network.body).T

    def logits(self, images, model=None):
        return self.features(images, model) @ weights((model or self.student).network.head).T

    def p(self, images, model=None):
        return softmax(self.logits(images, model))

    def check(self, unlabeled, labeled=None):
        labeled = entropy(np.eye(C)[self.y], self.p(self.x[-1])).mean() if labeled is None else labeled
        assert self.loss.labeled.item() == pytest.approx(labeled, rel=1e-4)
        assert self.loss.unlabeled.item() == pytest.approx(unlabeled, rel=2e-4)
        assert abs(unlabeled) > 1e-4


def weights(layer):
    return layer.weight.detach().numpy().astype(float)


def through(layers, values):
    for layer in layers if isinstance(layers, nn.Sequential) else [layers]:
        if isinstance(layer, nn.ReLU):
            values = values.clip(0)
        else:
            values = values @ weights(layer).T + (0 if layer.bias is None else layer.bias.detach().numpy())
    return values


def unit_length(values):
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def softmax(logits):
    e = np.exp(logits - logits.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def entropy(target, p):
    return -(target * np.log(p)).sum(1)


def hard(q):
    return np.eye(C)[q.argmax(1)]


def unit_sum(values):
    return values / values.sum(-1, keepdims=True)


def information(p, q):
    joint = sum(np.outer(a, b) for a, b in zip(p, q))
    joint = (joint + joint.T) / (joint + joint.T).sum()
    return sum(joint[i, j] * np.log(joint[i, j] / (joint[i].sum() * joint[:, j].sum())) for i, j in np.ndindex(C, C))


def triplet(a, b, c):
    return (information(a, b) + information(a, c) + information(b, c)) / 3


def match(case, tau):
    """Equations 3 to 5 of USADTM: the matched class, or -1."""
    templates = np.array([case.features(case.x[0])[case.y == k].mean(0) for k in range(C)])
    labels = []
    for f in case.features(case.u[0]):
        cosines = templates @ f / np.linalg.norm(templates, axis=1) / np.linalg.norm(f)
        m, n = cosines.argmax(), np.linalg.norm(templates - f, axis=1).argmin()
        labels.append(m if m == n and cosines[m] >= tau else -1)
    assert 0 < labels.count(-1) < U
    return np.array(labels)


def mixed(images, targets, alpha):
    partners, kept = (value.numpy() for value in draw_mix(len(images), alpha, torch.device("cpu")))
    assert sorted(partners) == list(range(len(images))) and kept.min() >= 0.5
    images, kept = images.reshape(len(images), -1), kept[:, None]
    return kept * images + (1 - kept) * images[partners], kept * targets + (1 - kept) * targets[partners]


@pytest.mark.parametrize("joint", [False, True])
def test_fixmatch(joint):
    case = Case("fixmatch", joint=joint)
    q = case.p(case.u[0])
    assert 0 < (q.max(1) >= 0.95).sum() < U
    case.check(((q.max(1) >= 0.95) * entropy(hard(q), case.p(case.u[1]))).sum() / U)


def test_debiasing():
    case = Case("fixmatch", debias=2, threshold=0.5)
    shares = 1 / C + U / (50 * C) * (case.p(case.u[0]).mean(0) - 1 / C)
    q, strong = unit_sum(case.p(case.u[0]) / shares**2), unit_sum(case.p(case.u[1]) * shares**2)
    case.check(((q.max(1) >= 0.5) * entropy(hard(q), strong)).mean())


def test_flexmatch_accepts_everything_at_first():
    case = Case("flexmatch")
    case.check(entropy(hard(case.p(case.u[0])), case.p(case.u[1])).mean())


@pytest.mark.parametrize(("name", "tau"), [("uda", 0.8), ("flex-uda", 0)])
def test_uda(name, tau):
    case = Case(name)
    target = softmax(case.logits(case.u[0]) / 0.4)
    case.check(((case.p(case.u[0]).max(1) >= tau) * entropy(target, case.p(case.u[1]))).mean())


@pytest.mark.parametrize(("name", "tau"), [("pseudo-label", 0.95), ("flex-pl", 0)])
def test_pseudo_label(name, tau):
    case = Case(name)
    q = case.p(case.u[0])
    case.check(PROGRESS / 0.4 * ((q.max(1) >= tau) * entropy(hard(q), q)).mean())


@pytest.mark.parametrize(("name", "weight"), [("pi-model", 10), ("mean-teacher", 50)])
def test_consistency(name, weight):
    case = Case(name)
    target = case.p(case.u[0], case.teacher if name == "mean-teacher" else None)
    case.check(weight * PROGRESS / 0.4 * ((case.p(case.u[1]) - target) ** 2).mean())


def test_vat():
    case = Case("vat", radius=1.5)
    x, p = case.u[0].numpy().reshape(U, -1), case.p(case.u[0])
    noise = 0.02 * torch.randn_like(case.u[0]).numpy().reshape(U, -1)
    slope = (case.p(x + noise) - p) @ weights(case.student.network.head) @ weights(case.student.network.body)
    worst = case.p(x + 1.5 * slope / np.linalg.norm(slope, axis=1, keepdims=True))
    case.check(PROGRESS / 0.4 * (p * np.log(p / worst)).sum(1).mean() + 0.06 * entropy(p, p).mean())


@pytest.mark.parametrize(("steps", "ramp_steps"), [(PAPER_STEPS, 0.4 * PAPER_STEPS), (1500, 16_000)])
def test_mixmatch(steps, ramp_steps):
    case = Case("mixmatch", steps=steps)
    guess = unit_sum(((case.p(case.u[0]) + case.p(case.u[1])) / 2) ** 2)
    images, targets = mixed(np.vstack(case.x + case.u), np.vstack([np.eye(C)[case.y], guess, guess]), 0.5)
    p = case.p(images)
    case.check(100 * PROGRESS * steps / ramp_steps * ((p - targets)[B:] ** 2).mean(), entropy(targets, p)[:B].mean())


def test_remixmatch():
    case = Case("remixmatch", momentum=0.9, ramp=0.2)
    q = case.p(case.u[2])
    guess = unit_sum(unit_sum(q * np.bincount(case.y) / B / (0.9 / C + 0.1 * q.mean(0))) ** 2)
    images, targets = mixed(np.vstack(case.x + case.u), np.vstack([np.eye(C)[case.y], guess, guess, guess]), 0.75)
    losses, turns, head = entropy(targets, case.p(images)), np.arange(U) % 4, case.method.rotation_head
    turned = np.array([np.rot90(image, turn, (1, 2)) for image, turn in zip(case.u[0].numpy(), turns)])
    rotation = entropy(np.eye(4)[turns], softmax(case.features(turned) @ weights(head).T + head.bias.detach().numpy()))
    ramped = 1.5 * losses[B:].mean() + 0.5 * entropy(guess, case.p(case.u[0])).mean()
    case.check(PROGRESS / 0.2 * ramped + 0.5 * rotation.mean(), losses[:B].mean())


by_confidence_in_short_runs = pytest.mark.parametrize(
    ("settings", "by_confidence"),
    [({}, False), ({"steps": 1500}, True), ({"steps": 1500, "by_confidence": False}, False)],
)


@by_confidence_in_short_runs
def test_freematch(settings, by_confidence):
    case = Case("freematch", momentum=0.05, fairness=0.1, **settings)
    q, strong = case.p(case.u[0]), case.p(case.u[1])
    g, p, h = (0.05 / C + 0.95 * seen for seen in (q.max(1).mean(), q.mean(0), hard(q).mean(0)))
    mask = q.max(1) >= (g * p / p.max())[q.argmax(1)]
    assert 0 < mask.sum() < U
    counts = hard(strong)[mask].mean(0)
    ratio = unit_sum(np.divide(strong[mask].mean(0), counts, out=np.zeros(C), where=counts > 0))
    consistency = (mask * (q.max(1) if by_confidence else 1) * entropy(hard(q), strong)).mean()
    case.check(consistency + 0.1 * (unit_sum(p / h) * np.log(ratio + 1e-12)).sum())


@by_confidence_in_short_runs
def test_softmatch(settings, by_confidence):
    case = Case("softmatch", momentum=0.1, **settings)
    q = case.p(case.u[0])
    c = unit_sum(q / (0.1 / C + 0.9 * q.mean(0))).max(1)
    m, v = 0.1 / C + 0.9 * c.mean(), 0.1 + 0.9 * c.var(ddof=1)
    trust = q.max(1) if by_confidence else 1
    case.check((trust * np.exp(-(np.minimum(c - m, 0) ** 2) / (v / 2)) * entropy(hard(q), case.p(case.u[1]))).mean())


@by_confidence_in_short_runs
def test_adamatch(settings, by_confidence):
    case = Case("adamatch", momentum=0.1, **settings)
    q, labeled = case.p(case.u[0]), case.p(case.x[0])
    aligned = unit_sum(q * (0.1 / C + 0.9 * labeled.mean(0)) / (0.1 / C + 0.9 * q.mean(0)))
    mask = aligned.max(1) >= 0.95 * labeled.max(1).mean()
    assert 0 < mask.sum() < U
    trust = q.max(1) if by_confidence else 1
    case.check((mask * trust * entropy(hard(aligned), case.p(case.u[1]))).mean())


@pytest.mark.parametrize("start", [None, 0.5])
def test_simmatch(start):
    stored = unit_length(np.random.default_rng(0).normal(size=(B + 1, 128)))
    case = Case("simmatch", state={"bank": torch.tensor(stored)}, momentum=0.1, threshold=0.8, start=start)
    labeled, weak, strong = (unit_length(through(case.method.project, case.features(v))) for v in case.x + case.u)
    q, bank = case.p(case.u[0]), stored[:B]
    a, s = unit_sum(q / (0.1 / C + 0.9 * q.mean(0))), softmax(weak @ bank.T / 0.1)
    target = a if start else 0.9 * a + 0.1 * s @ np.eye(C)[case.y]
    instance = 0 if start else entropy(unit_sum(s * a[:, case.y]), softmax(strong @ bank.T / 0.1)).mean()
    assert 0 < (target.max(1) >= 0.8).sum() < U
    case.check(((target.max(1) >= 0.8) * entropy(target, case.p(case.u[1]))).mean() + instance)
    np.testing.assert_allclose(case.method.bank[:B], unit_length(0.7 * bank + 0.3 * labeled), atol=1e-5)


def test_simpro():
    pool, everyone = priors = np.array([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])
    case = Case("simpro", state={"priors": torch.tensor(priors)})
    t = unit_sum(case.p(case.u[0]) * pool**2)
    mask = t.max(1) >= 0.95
    assert 0 < mask.sum() < U
    labeled = entropy(np.eye(C)[case.y], unit_sum(case.p(case.x[0]) * everyone**2)).mean() / (50 / (U / B * B))
    case.check((mask * entropy(t, unit_sum(case.p(case.u[1]) * everyone**2))).mean(), labeled)

    case.method.end_stage(499)  # as a run that resumes there may
    np.testing.assert_allclose(case.method.priors, priors, atol=1e-6)
    for _ in range(2):  # a round with no counts moves nothing
        case.method.end_stage(case.method.stage(499).until)
        seen = unit_sum(np.array([mask @ t, mask @ t + np.bincount(case.y)]))
        np.testing.assert_allclose(case.method.priors, 0.9 * priors + 0.1 * seen, atol=1e-6)


@pytest.mark.parametrize("start", [None, 0.5])
def test_iomatch(start):
    state = {"in_or_out.weight": torch.tensor(np.random.default_rng(0).normal(size=(C, 128)))}
    case = Case("iomatch", state=state, momentum=0.1, threshold=0.7, open_threshold=0.7, start=start)
    labeled, weak, strong = (through(case.method.project, case.features(view)) for view in case.x + case.u)
    o_labeled, o = (1 / (1 + np.exp(-through(case.method.in_or_out, z))) for z in (labeled, weak))
    binary = np.mean([-np.log(row[y]) - np.log(1 - np.delete(row, y)).min() for row, y in zip(o_labeled, case.y)])
    q = case.p(case.u[0])
    a = unit_sum(q / (0.1 / C + 0.9 * q.mean(0)))
    target = np.column_stack([a * o, (a * (1 - o)).sum(1)])
    inlier, clear = (a.max(1) >= 0.7) & (target[:, C] < 0.5), target.max(1) >= 0.7
    assert 0 < inlier.sum() < (a.max(1) >= 0.7).sum() and 0 < clear.sum() < U
    opened = 0 if start else (clear * entropy(target, softmax(through(case.method.open_head, strong)))).mean()
    closed = entropy(np.eye(C)[case.y], case.p(case.x[0])).mean()
    case.check((inlier * entropy(a, case.p(case.u[1]))).mean() + opened, closed + binary)


@pytest.mark.parametrize(
    "settings", [{}, {"labeled_view": "strong"}, {"tmi_weight": 0}, {"weight": 0}, {"tmi_weight": 1}]
)
def test_usadtm(settings):
    case = Case("usadtm", threshold=0.6, **settings)
    labels = match(case, 0.6)
    matching = entropy(np.eye(C)[labels], case.p(case.u[1]))[labels >= 0].mean()
    alpha = settings.get("tmi_weight", 0.1)
    case.check(settings.get("weight", 1) * matching - (alpha and alpha * triplet(*map(case.p, case.u))))


def test_usadtm_in_a_short_run():
    case = Case("usadtm", steps=100, threshold=0.6, matching_start=0)
    labels = match(case, 0.6)
    trust, alpha = (labels >= 0) * case.p(case.u[0])[np.arange(U), labels] ** 2, PROGRESS * 100 / 2000
    matching = (trust * entropy(np.eye(C)[labels], case.p(case.u[1]))).mean()
    case.check(matching - alpha * triplet(*map(case.p, case.u)))


@pytest.mark.parametrize(("name", "tau"), [("fixmatch", 0.6), ("flexmatch", 0)])
def test_templates_as_the_source_of_pseudo_labels(name, tau):
    case = Case(name, source="templates", threshold=0.6)
    labels = match(case, tau)
    case.check(((labels >= 0) * entropy(np.eye(C)[labels], case.p(case.u[1]))).mean())


def test_clustering():
    case = Case("tmi")
    case.check(-triplet(*map(case.p, case.u)), labeled=0)
    case = Case("iic")
    case.check(-information(*map(case.p, case.u)), labeled=0)


def test_balance_adds_the_entropy_of_both_marginals():
    case = Case("iic", balance=1.5)
    p, q = map(case.p, case.u)
    shares = (p + q).mean(0) / 2
    case.check(-information(p, q) + (shares * np.log(shares)).sum(), labeled=0)
    assert case.loss.statistics["mutual_information"].item() == pytest.approx(information(p, q), rel=1e-4)


def test_clustering_averages_its_heads_pools_its_repeats_and_keeps_the_best_head():
    heads = {f"sub_heads.{k}.weight": scale * Linear(k + 2).head.weight for k, scale in enumerate([5, 0.1])}
    case = Case("tmi", state=heads, heads=3, repeats=2)
    network, each = case.student.network, []
    for head in [network.head, *case.method.sub_heads]:
        plain, weak, *strong = (softmax(through(head, case.features(view))) for view in case.u)
        each.append(triplet(np.vstack([plain] * 2), np.vstack([weak] * 2), np.vstack(strong)))
    case.check(-np.mean(each), labeled=0)
    assert np.argmax(each) == 1
    network.head = nn.Linear(D, C)
    case.method.finish(network, case.method)
    assert torch.equal(network.head.weight, heads["sub_heads.0.weight"])


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"supervised"}))
def test_the_unlabeled_term_has_a_gradient(name):
    case = Case(name, **({"threshold": 0.8} if name == "simmatch" else {}))  # whose bank is still empty
    case.loss.unlabeled.backward()
    assert case.student.network.body.weight.grad.abs().sum() > 1e-4
    assert case.teacher.network.body.weight.grad is None


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("labels", [(0, 0, 0, 1, 1, 1), (2, 2, 2, 2, 2, 2)])
def test_finite_with_classes_that_have_no_labels_and_nothing_accepted(name, labels):
    fields = METHODS[name].Config.model_fields
    shut = {"threshold": 1, "curriculum": False}
    case = Case(name, labels, **{key: value for key, value in shut.items() if key in fields})
    assert "curriculum" not in fields or case.loss.mask.sum() == 0
    case.loss.total.backward()
    assert case.loss.total.isfinite() and case.student.network.body.weight.grad.isfinite().all()
