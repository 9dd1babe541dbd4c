import copy
import math
import re

import pytest
import timm
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastssl.methods import METHODS, Task
from fastssl.networks import Student
from fastssl.networks.bf16 import suit_to_cpu_bf16
from fastssl.runtime.private import move_towards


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
def test_the_step_is_one_graph_with_no_host_read(make, method):
    step, [(batch, hidden), *_] = make(method=method, clip_norm=1, optimizer="muon" if method == "uda" else "sgd")
    with NoHostReads():
        step.update(step.plain_path, batch, hidden)
    torch.compiler.reset()
    loss = torch.compile(step.plain_path.loss, fullgraph=True, backend="aot_eager", dynamic=False)(batch, step.progress)
    loss.total.backward()
    assert loss.total.isfinite()


def test_sgd_and_the_ema_follow_the_papers(make):
    for name, decay in (("head.fc.weight", 0.1), ("head.fc.bias", 0)):
        step, batches = make(method="supervised", weight_decay=0.1)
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


def test_accumulation_gives_the_same_step_without_batchnorm(make):
    weights = []
    for parts in (1, 3):
        step, batches = make(method={"name": "fixmatch", "threshold": 0}, model="test_vit", accumulate=parts)
        step(0, *batches[0])
        weights.append(step.network.state_dict())
    torch.testing.assert_close(*weights)


def test_layer_decay_slows_the_early_layers(make):
    step, batches = make(model="test_vit", optimizer="adamw", layer_decay=0.5, lr=1e-3, weight_decay=0)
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


def test_the_head_runs_once_or_at_least_moves_its_statistics_once(make):
    step, [(batch, hidden), *_] = make(method="supervised", model="mobilenetv4_conv_small_050", image_size=32)
    calls = []
    step.network.conv_head.register_forward_hook(lambda *_: calls.append(1))
    step(0, batch, hidden)
    assert len(calls) == step.network.norm_head.num_batches_tracked == 1
    Student(step.network)(batch.labeled[0])  # not told that the head ends in its classifier
    assert step.network.norm_head.num_batches_tracked == 2


def test_the_teacher_averages_a_methods_own_head_and_keeps_its_statistics(make):
    step, batches = make(method="remixmatch")
    average = step.method.rotation_head.weight.detach().clone()
    for t, batch in enumerate(batches):
        step(t + 6, *batch)
        average += (1 - (t + 6) / (t + 16)) * (step.method.rotation_head.weight.detach() - average)
    torch.testing.assert_close(step.teacher.heads.rotation_head.weight, average)
    before = copy.deepcopy(step.ema.state_dict())
    step.teacher.guess(batches[0][0].labeled[0])
    torch.testing.assert_close(step.ema.state_dict(), before, atol=0, rtol=0)


def test_inductor_fuses_the_average():
    from torch._inductor.utils import run_and_get_code

    averages, values = [torch.zeros(n) for n in (3, 5)], [torch.ones(n) for n in (3, 5)]
    _, (code,) = run_and_get_code(torch.compile(move_towards), averages, values, torch.tensor(0.25))
    assert "= torch.ops.aten." not in re.sub("#.*", "", code)  # no call is left to eager kernels
    assert torch.cat(averages).tolist() == [0.25] * 8


def test_vats_direction_survives_fp16():
    torch.manual_seed(0)
    network, images, directions = timm.create_model("tiny_cnn"), torch.randn(64, 3, 32, 32), []
    vat = METHODS["vat"](Task(10, 64, 100, torch.arange(1), torch.arange(1), 10, 64))
    for precision in ("fp32", "fp16"):
        student = Student(network, precision)
        torch.manual_seed(1)
        directions.append(vat.worst_direction(student, images, student.guess(images).logits.softmax(dim=1)))
    assert (directions[1] == 0).float().mean() < 0.01
    assert (directions[0] * directions[1]).sum(dim=(1, 2, 3)).median() > 0.9


def test_a_strided_convolution_of_one_pixel_has_its_gradient_in_bf16():
    torch.manual_seed(0)
    layer, pixels = torch.nn.Conv2d(256, 512, 3, 2, 1), torch.randn(18, 256, 1, 1)
    (expected,) = torch.autograd.grad(layer(pixels).square().sum(), layer.weight)
    suit_to_cpu_bf16(layer.to(memory_format=torch.channels_last))
    with torch.autocast("cpu", torch.bfloat16):
        (found,) = torch.autograd.grad(layer(pixels).float().square().sum(), layer.weight)
    assert (found - expected).norm() < 0.02 * expected.norm()
