import math

import pytest
import timm
import torch
from support import QUICK
from torch.utils._python_dispatch import TorchDispatchMode

from fastssl.methods import METHODS
from fastssl.networks import Student
from fastssl.tools.api.wiring import Setup
from fastssl.training.step import make_accelerator


def make(packed, **settings):
    setup = Setup.resolve("tiny", QUICK | {"data": str(packed), "precision": "fp32"} | settings)
    step = setup.step(make_accelerator(setup.config))
    return step, list(setup.loader()(6, step.method.stage(6)._replace(until=12)))


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, op
        if op in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        else:
            assert torch.Tag.dynamic_output_shape not in op.tags, op
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "method", [*METHODS, {"name": "flexmatch", "source": "templates"}, {"name": "usadtm", "curriculum": True}], ids=str
)
def test_the_step_is_one_graph_with_no_host_read(packed, method):
    step, [(batch, hidden), *_] = make(packed, method=method, clip_norm=1)
    with NoHostReads():
        step.update(batch, hidden)
    torch.compiler.reset()
    loss = torch.compile(step.learner.loss, fullgraph=True, backend="aot_eager", dynamic=False)(batch, step.progress)
    loss.total.backward()
    assert loss.total.isfinite()


def test_sgd_and_the_ema_follow_the_papers(packed):
    for name, decay in (("head.fc.weight", 0.1), ("head.fc.bias", 0)):
        step, batches = make(packed, method="supervised", weight_decay=0.1)
        named = dict(step.network.named_parameters())
        weight = ema = named[name].detach().clone()
        velocity = 0
        for t, batch in enumerate(batches):
            step(t, *batch)
            gradient = named[name].grad + decay * weight
            velocity = 0.9 * velocity + gradient
            weight = weight - 0.06 * math.cos(7 * math.pi * t / (16 * 12)) * (gradient + 0.9 * velocity)
            ema = ema + (1 - t / (t + 10)) * (weight - ema)
        torch.testing.assert_close(named[name], weight)
        torch.testing.assert_close(step.ema.state_dict()[name], ema)


def test_accumulation_gives_the_same_step_without_batchnorm(packed):
    weights = []
    for parts in (1, 3):
        step, batches = make(packed, method={"name": "fixmatch", "threshold": 0}, model="test_vit", accumulate=parts)
        step(0, *batches[0])
        weights.append(step.network.state_dict())
    torch.testing.assert_close(*weights)


def test_layer_decay_slows_the_early_layers(packed):
    step, batches = make(packed, model="test_vit", optimizer="adamw", layer_decay=0.5, lr=1e-3, weight_decay=0)
    before = {name: value.clone() for name, value in step.network.state_dict().items()}
    step(0, *batches[0])
    moved = {name: (value - before[name]).abs().max().item() for name, value in step.network.state_dict().items()}
    assert moved["head.weight"] == pytest.approx(1e-3, rel=0.01)  # Adam's first step is the rate itself
    assert moved["blocks.4.mlp.fc1.weight"] == pytest.approx(moved["blocks.5.mlp.fc1.weight"] / 2, rel=0.01)


@pytest.mark.parametrize(("name", "millions"), [("wrn_28_2", 1.47), ("wrn_28_8", 23.35), ("wrn_37_2", 5.93)])
def test_the_wide_resnets_have_the_published_sizes(name, millions):
    assert sum(p.numel() for p in timm.create_model(name).parameters()) / 1e6 == pytest.approx(millions, abs=0.01)


def test_a_pass_can_leave_batchnorm_statistics_alone():
    student = Student(timm.create_model("tiny_cnn"))
    student(torch.randn(4, 3, 8, 8), update_stats=False)
    assert not student.norms[0].running_mean.any()
    student(torch.randn(4, 3, 8, 8))
    assert student.norms[0].running_mean.any()
