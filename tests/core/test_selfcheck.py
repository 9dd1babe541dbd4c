"""The fast paths check themselves. Each fault here is planted."""

import json

import pytest
import torch
from support import QUICK, assert_same_bits

import fastssl
from fastssl.pipelines import selfcheck
from fastssl.pipelines.engines import EngineChoice, dali
from fastssl.pipelines.operations import OPS
from fastssl.pipelines.policy import Augment, Policy
from fastssl.runtime import hardware
from fastssl.tools.assembly import engines
from fastssl.training import selfcheck as step_check
from fastssl.training import step as step_module

SETTINGS = QUICK | {"steps": 4, "optimizer": "adamw", "lr": 0.01}
CPU = torch.device("cpu")


def wrong_loss(graph, _):
    return lambda *inputs: [2 * out if out.dim() == 0 else out for out in graph(*inputs)]


def wrong_gradient(graph, _):
    return lambda *inputs: [2 * out.detach() - out if out.requires_grad else out for out in graph(*inputs)]


def forgotten_average(graph, _):
    return (lambda *inputs: ()) if "_foreach_add_" in graph.code else graph


def no_compiler(graph, _):
    raise RuntimeError("cc1plus: no such file")


@pytest.mark.parametrize(
    ("backend", "finding"),
    [
        (wrong_loss, "gave a loss of"),
        (wrong_gradient, "at a cosine of -"),
        (forgotten_average, "moved 'ema' 0 times as far"),
        (no_compiler, "failed: "),
    ],
)
def test_a_wrong_step_gives_way_to_the_plain_one(packed, tmp_path, monkeypatch, capsys, backend, finding):
    fastssl.train("tiny", packed, tmp_path / "plain", **SETTINGS)
    torch.compiler.reset()
    monkeypatch.setattr(step_module, "compiled", lambda function: torch.compile(function, backend=backend))
    result = fastssl.train("tiny", packed, tmp_path / "checked", **SETTINGS, compile=True)
    (fallback,) = result["fallbacks"]
    assert finding in fallback and not result["compiled"] and capsys.readouterr().err.count(fallback) == 1
    assert_same_bits(tmp_path / "plain", tmp_path / "checked")


@pytest.mark.parametrize("method", ["usadtm", "remixmatch"])
def test_checking_a_right_step_changes_nothing(packed, tmp_path, monkeypatch, method):
    settings = SETTINGS | {"method": method, "unlabeled_start": 0.5}
    fastssl.train("tiny", packed, tmp_path / "plain", **settings)
    checks, find_fault = [], step_check.find_fault
    monkeypatch.setattr(step_module, "compiled", lambda function: function)
    monkeypatch.setattr(step_check, "find_fault", lambda *given: checks.append(given[1]) or find_fault(*given))
    assert fastssl.train("tiny", packed, tmp_path / "checked", **settings, compile=True)["fallbacks"] == []
    assert checks == [0, 2]  # once for each shape
    assert_same_bits(tmp_path / "plain", tmp_path / "checked")


@pytest.mark.parametrize("fault", ["flip", "op", "error"])
def test_a_wrong_view_gives_way_to_the_torch_engine(packed, tmp_path, monkeypatch, fault):
    inputs = dali._inputs

    def faulty(plan, policy):
        given = inputs(plan, policy)
        if fault == "flip":
            return given | {"start": given["end"], "end": given["start"]}
        if fault == "op":
            return given | {
                key: value * (value != OPS.index("solarize")) for key, value in given.items() if key == "op0"
            }
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(dali, "_inputs", faulty)
    monkeypatch.setattr(engines, "needs_check", lambda device: True)
    fastssl.train("tiny", packed, tmp_path, **SETTINGS, engine="dali")
    result = json.loads((tmp_path / "result.json").read_text())
    (fallback,) = result["fallbacks"]
    assert result["engine"] == "torch" and ("insufficient" if fault == "error" else "levels from Pillow's") in fallback


@pytest.mark.parametrize("style", ["shift", "crop"])
@pytest.mark.parametrize("size", [8, 28, 64, 224])
@pytest.mark.parametrize("name", ["torch", "dali"])
def test_right_views_pass(name, size, style):
    policy = Policy(Augment(style=style), size, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))
    assert selfcheck.find_fault(EngineChoice(name, CPU), policy) is None


def test_a_card_that_cannot_compute_is_passed_over(monkeypatch, capsys):
    if torch.cuda.is_available():
        pytest.skip("this card computes")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # listed, and the first kernel fails
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert hardware.choose_device() == CPU and "cannot compute on cuda:0" in capsys.readouterr().err
    with pytest.raises(fastssl.UserError, match="cannot compute"):
        hardware.choose_device("cuda")


def test_a_missing_c_compiler_is_found_before_compiling(monkeypatch):
    pytest.importorskip("triton")
    assert hardware.why_no_compiler(torch.device("cuda")) is None
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert "no C compiler" in hardware.why_no_compiler(torch.device("cuda"))
