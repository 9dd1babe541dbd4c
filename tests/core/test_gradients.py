"""Each method's gradient against a transcription of its equations, on a network with BatchNorm.

The transcription calls the network itself, in float64, with the papers' stop-gradients written out.
"""

import copy
import itertools

import pytest
import timm
import torch
import torch.nn.functional as F

from fastssl.methods import METHODS, Batch, Task
from fastssl.methods.mixing import draw_mix
from fastssl.methods.pacing import PAPER_STEPS
from fastssl.networks import Student, Teacher

C, B, U, PROGRESS = 4, 8, 12, 0.1
LABELS = torch.arange(B) % C
RAMP = PROGRESS / 0.4


class Oracle:
    def __init__(self, network, teacher, method, batch):
        self.net, self.teacher, self.method = (copy.deepcopy(part).double() for part in (network, teacher, method))
        self.x, self.u = ([view.double() for view in views] for views in (batch.labeled, batch.unlabeled))

    def p(self, *views):
        """Of each view, from one pass."""
        probs = self.net(torch.cat(views)).softmax(1).split([len(view) for view in views])
        return probs if len(views) > 1 else probs[0]

    def features(self, images):
        return self.net.forward_head(self.net.forward_features(images), pre_logits=True)


def ce(target, p):
    return -(target * p.log()).sum(1)


def hard(q):
    return torch.eye(C)[q.argmax(1)].double()


def unit(values):
    return values / values.sum(-1, keepdim=True)


def supervised(p):
    return ce(torch.eye(C)[LABELS], p).mean()


def information(*probs):
    def pair(p, q):
        joint = unit((p.T @ q + q.T @ p).flatten()).view(C, C)
        return (joint * (joint / (joint.sum(1)[:, None] * joint.sum(0))).log()).sum()

    return torch.stack([pair(p, q) for p, q in itertools.combinations(probs, 2)]).mean()


def weak_to_strong(weigh, target=hard, extra=lambda *_: 0, joint=False):
    def loss(o):
        if joint:
            labeled, q, strong = o.p(o.x[0], *o.u)
        elif o.method.task.steps < PAPER_STEPS:
            labeled, q, strong = (o.p(view) for view in o.x + o.u)
        else:
            q, (labeled, strong) = o.p(o.u[0]), o.p(o.x[0], o.u[1])
        q = q.detach()
        weights = weigh(q).double()
        assert weights.sum() > 0
        return supervised(labeled) + (weights * ce(target(q), strong)).mean() + extra(q, strong, weights)

    return loss


def above(tau):
    return lambda q: q.amax(1) >= tau


def pseudo_label(tau):
    def loss(o):
        p = o.p(o.u[0])
        return supervised(o.p(o.x[0])) + RAMP * (above(tau)(p) * ce(hard(p), p)).mean()

    return loss


def consistency(weight, guide):
    def loss(o):
        target = getattr(o, guide)(o.u[0]).softmax(1).detach()
        return supervised(o.p(o.x[0])) + weight * RAMP * ((o.p(o.u[1]) - target) ** 2).mean()

    return loss


def vat(o):
    def divergence(change):
        return (target * (target / o.p(o.u[0] + change)).log()).sum(1).mean()

    clean = o.p(o.u[0])
    target, noise = clean.detach(), (0.02 * torch.randn(o.u[0].shape)).double().requires_grad_()
    (slope,) = torch.autograd.grad(divergence(noise), noise)
    worst = 6 * slope / slope.flatten(1).norm(dim=1)[:, None, None, None]
    return supervised(o.p(o.x[0])) + RAMP * divergence(worst) + 0.06 * ce(clean, clean).mean()


def mixed(o, guess, alpha):
    images, targets = torch.cat(o.x + o.u), torch.cat([torch.eye(C)[LABELS], *[guess] * len(o.u)])
    partners, kept = draw_mix(len(images), alpha, torch.device("cpu"))
    share = kept[:, None, None, None].double()
    return share * images + (1 - share) * images[partners], kept[:, None] * targets + (1 - kept[:, None]) * targets[
        partners
    ]


def mixmatch(o):
    images, targets = mixed(o, unit(((o.p(o.u[0]) + o.p(o.u[1])) / 2) ** 2).detach(), 0.5)
    return ce(targets[:B], o.p(images[:B])).mean() + 100 * RAMP * ((o.p(images[B:]) - targets[B:]) ** 2).mean()


def remixmatch(o):
    q = o.p(o.u[2]).detach()
    guess = unit(unit(q / (0.999 / C + 0.001 * q.mean(0))) ** 2)
    images, targets = mixed(o, guess, 0.75)
    losses, turns = ce(targets, o.p(images)), torch.arange(U) % 4
    turned = torch.stack([image.rot90(int(turn), (1, 2)) for image, turn in zip(o.u[0], turns)])
    rotation = F.cross_entropy(o.method.rotation_head(o.features(turned)), turns)
    return losses[:B].mean() + 1.5 * losses[B:].mean() + 0.5 * ce(guess, o.p(o.u[0])).mean() + 0.5 * rotation


def running(seen, start=1 / C):
    return 0.1 * start + 0.9 * seen


def free_gate(q):
    p = running(q.mean(0))
    return q.amax(1) >= (running(q.amax(1).mean()) * p / p.max())[q.argmax(1)]


def fairness(q, strong, mask):
    counts = mask @ hard(strong)
    seen = unit(mask @ strong * (counts > 0) / counts.clamp(min=1))
    return (unit(running(q.mean(0)) / running(hard(q).mean(0))) * (seen + 1e-12).log()).sum()


def soft_gate(q):
    c = unit(q / running(q.mean(0))).amax(1)
    return torch.exp(-((c - running(c.mean())).clamp(max=0) ** 2) / (running(c.var(), 1) / 2))


def usadtm(o):
    features = o.features(torch.cat(o.x + o.u))
    labeled, weak, strong, plain = o.net.head.fc(features).softmax(1).split([B, U, U, U])
    templates = torch.stack([features[:B][k == LABELS].mean(0) for k in range(C)]).detach()
    queries = features[B : B + U].detach()
    cosines = F.cosine_similarity(queries[:, None], templates, dim=2)
    accepted = (cosines.argmax(1) == torch.cdist(queries, templates).argmin(1)) & (cosines.amax(1) >= 0.5)
    return supervised(labeled) + ce(hard(cosines), strong)[accepted].mean() - information(plain, weak, strong)


def sprintmatch(o):
    q = o.teacher(o.u[0]).softmax(1).detach()
    guess = unit(unit(q / (0.9 / C + 0.1 * q.mean(0))) ** 2)
    asked, turns = o.method.draw_rotations(torch.arange(U), torch.tensor(PROGRESS))
    assert 0 < (turns > 0).sum() < U
    turned = torch.stack([image.rot90(int(turn), (1, 2)) for image, turn in zip(o.u[1], turns)])
    features = o.features(turned[:, :, 1:-1, 1:-1] if o.method.config.crop == 0.75 else turned)
    labeled, strong = o.p(o.x[0]), o.net.head.fc(features).softmax(1)
    rotation = F.cross_entropy(o.method.rotation_head(features)[asked > 0], turns[asked > 0])
    consistency = ce(0.9 * guess + 0.1 / C, strong)[turns == 0].sum() / U
    return ce(0.9 * torch.eye(C)[LABELS] + 0.1 / C, labeled).mean() + 3 * PROGRESS / 0.25 * consistency + rotation


def aligned(q, prior=1):
    return unit(q * prior / running(q.mean(0))).detach()


def adamatch(o):
    labeled, strong = o.p(o.x[0], o.u[1])
    a = aligned(o.p(o.u[0]), running(labeled.mean(0)))
    return supervised(labeled) + (above(0.95 * labeled.amax(1).mean())(a) * ce(hard(a), strong)).mean()


def with_projections(o):
    """The softmax and the projection of the labeled, the weak and the strong view."""
    labeled, strong = o.features(torch.cat([o.x[0], o.u[1]])).split([B, U])
    features = [labeled, o.features(o.u[0]), strong]
    return [o.net.head.fc(f).softmax(1) for f in features], [o.method.project(f) for f in features]


def simmatch(o):
    (labeled, q, strong), projections = with_projections(o)
    _, s, s_strong = ((F.normalize(z) @ o.method.bank[:B].T / 0.1).softmax(1) for z in projections)
    a, s = aligned(q), s.detach()
    target = 0.9 * a + 0.1 * s @ torch.eye(C)[LABELS].double()
    instance = ce(unit(s * a[:, LABELS]), s_strong).mean()
    return supervised(labeled) + (above(0.5)(target) * ce(target, strong)).mean() + instance


def simpro(o):
    pool, everyone = o.method.priors**2
    t, (labeled, strong) = unit(o.p(o.u[0]) * pool).detach(), o.p(o.x[0], o.u[1])
    return supervised(unit(labeled * everyone)) / (50 / U) + (above(0.6)(t) * ce(t, unit(strong * everyone))).mean()


def iomatch(o):
    (labeled, q, strong), (z_labeled, z_weak, z_strong) = with_projections(o)
    inside, a, own = o.method.in_or_out(z_labeled).sigmoid(), aligned(q), torch.eye(C)[LABELS] > 0
    binary = -inside[own].log().mean() - (1 - inside[~own].view(B, -1)).log().amin(1).mean()
    closed = a * o.method.in_or_out(z_weak).sigmoid().detach()
    target = torch.cat([closed, 1 - closed.sum(1, keepdim=True)], 1)
    inliers = (above(0.4)(a) * (target[:, C] < 0.5) * ce(a, strong)).mean()
    opened = (above(0.5)(target) * ce(target, o.method.open_head(z_strong).softmax(1))).mean()
    assert inliers > 0 and opened > 0
    return supervised(labeled) + binary + inliers + opened


def sharpened(q):
    return unit(q**2.5)


CASES = [
    ("supervised", {}, lambda o: supervised(o.p(o.x[0]))),
    ("fixmatch", {"threshold": 0.6}, weak_to_strong(above(0.6))),
    ("fixmatch", {"threshold": 0.6, "joint": True}, weak_to_strong(above(0.6), joint=True)),
    ("fixmatch", {"threshold": 0.6, "steps": 100}, weak_to_strong(above(0.6))),
    ("flexmatch", {}, weak_to_strong(above(0))),
    ("uda", {"threshold": 0.6}, weak_to_strong(above(0.6), sharpened)),
    ("uda", {"threshold": 0.6, "joint": True}, weak_to_strong(above(0.6), sharpened, joint=True)),
    ("flex-uda", {}, weak_to_strong(above(0), sharpened)),
    ("pseudo-label", {"threshold": 0.6}, pseudo_label(0.6)),
    ("flex-pl", {}, pseudo_label(0)),
    ("pi-model", {}, consistency(10, "net")),
    ("mean-teacher", {}, consistency(50, "teacher")),
    ("vat", {}, vat),
    ("mixmatch", {}, mixmatch),
    ("remixmatch", {}, remixmatch),
    ("freematch", {"momentum": 0.1, "fairness": 1, "joint": True}, weak_to_strong(free_gate, hard, fairness, True)),
    ("softmatch", {"momentum": 0.1, "joint": True}, weak_to_strong(soft_gate, joint=True)),
    ("usadtm", {"threshold": 0.5, "tmi_weight": 1}, usadtm),
    ("adamatch", {"momentum": 0.1}, adamatch),
    ("simmatch", {"momentum": 0.1, "threshold": 0.5}, simmatch),
    ("simpro", {"threshold": 0.6}, simpro),
    ("iomatch", {"momentum": 0.1, "threshold": 0.4}, iomatch),
    ("sprintmatch", {}, sprintmatch),
    ("sprintmatch", {"crop": 0.75}, sprintmatch),
    ("tmi", {}, lambda o: -information(*o.p(*o.u))),
    ("iic", {}, lambda o: -information(*o.p(*o.u))),
]


def test_every_method_has_a_case():
    assert {name for name, *_ in CASES} == METHODS.keys()


@pytest.mark.parametrize(("name", "settings", "equations"), CASES, ids=[f"{case[0]}{case[1]}" for case in CASES])
def test_the_gradient(name, settings, equations):
    torch.manual_seed(0)
    network, teacher = (timm.create_model("tiny_cnn", num_classes=C) for _ in range(2))
    network.head.fc.weight.data *= 8
    task = Task(C, 64, 50, torch.arange(B), LABELS, settings.get("steps", PAPER_STEPS), U)
    method = METHODS[name](task, METHODS[name].Config(**{k: v for k, v in settings.items() if k != "steps"}))
    if name == "simmatch":
        method.bank.copy_(F.normalize(torch.randn_like(method.bank)))
    if name == "simpro":
        method.priors.copy_(unit(torch.rand(2, C) + 1))
    base = torch.randn(U, 3, 8, 8)
    labeled = tuple(torch.randn(B, 3, 8, 8) for _ in method.views.labeled)
    batch = Batch(
        labeled,
        LABELS,
        tuple(base + torch.randn_like(base) / 2 for _ in method.views.unlabeled),
        torch.arange(U),
        torch.arange(len(LABELS)),
    )
    oracle = Oracle(network, teacher, method, batch)

    torch.manual_seed(1)
    method(batch, Student(network), Teacher(teacher), torch.tensor(PROGRESS)).total.backward()
    torch.manual_seed(1)
    equations(oracle).backward()
    ours, theirs = (
        torch.cat([parameter.grad.flatten() for module in modules for parameter in module.parameters()])
        for modules in ((network, method), (oracle.net, oracle.method))
    )
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    assert all(parameter.grad is None for parameter in teacher.parameters())
