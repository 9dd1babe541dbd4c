"""A library call leaves the caller's process as it was."""

import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker
from support import QUICK

import fastssl
from fastssl.runtime.private import accelerate_state_set_aside
from fastssl.runtime.process import as_guest, own_compile_cache

CALLS = {
    "pack": lambda run, folder, out: fastssl.pack(folder, out),
    "train": lambda run, folder, out: fastssl.train("tiny", folder, out, **QUICK, precision="fp32"),
    "evaluate": lambda run, folder, out: fastssl.evaluate(run),
    "load": lambda run, folder, out: fastssl.load(run),
    "predict": lambda run, folder, out: fastssl.predict(run, [folder, np.zeros((200, 200), np.uint8)]),
    "label": lambda run, folder, out: fastssl.label(folder, out.with_suffix(".csv"), 3, weights=run),
    "embed": lambda run, folder, out: fastssl.embed(folder, weights=run),
    "export": lambda run, folder, out: fastssl.export(run, out, int8=True),
    "compare": lambda run, folder, out: fastssl.compare("tiny", folder, out, ["vat"], [0], **QUICK),
    "report": lambda run, folder, out: fastssl.report(run, out),
    "loader": lambda run, folder, out: list(fastssl.loader("tiny", folder, **QUICK)),
}


class Recorder(GeneralTracker):
    name, requires_logging_directory, tracker = "recorder", False, None

    def __init__(self):
        self.steps = []

    def log(self, values, step=None):
        self.steps.append(step)


@pytest.fixture
def accelerator():
    with accelerate_state_set_aside():
        yield Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=3, log_with=Recorder())


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(1)


def process_state(accelerator):
    return {
        "accelerator": (accelerator.mixed_precision, accelerator.gradient_accumulation_steps, accelerator.device),
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()),
        "threads": torch.get_num_threads(),
        "environment": dict(os.environ),
        "flags": (
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
        ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)],
    }


def test_every_function_is_tried_and_listed():
    assert {*CALLS, "Model", "UserError", "tune_process"} == set(fastssl.__all__) <= set(dir(fastssl))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_changes_nothing(name, run, folder, tmp_path, accelerator, three_threads):
    getattr(fastssl, name)  # what libraries do as they are imported is not ours
    before = process_state(accelerator)
    CALLS[name](run, folder, tmp_path / "out")
    after = process_state(accelerator)
    assert [key for key in before if after[key] != before[key]] == []


def test_the_callers_accelerator_gives_the_precision_and_gets_the_metrics(packed, tmp_path):
    with accelerate_state_set_aside():
        mine = Accelerator(cpu=True, mixed_precision="no", log_with=(recorder := Recorder()))
        mine.init_trackers("mine")
        with torch.no_grad():
            result = fastssl.train("tiny", packed, tmp_path, accelerator=mine, **QUICK)
        assert result["precision"] == "fp32" and recorder.steps == list(range(1, 13))
        assert fastssl.evaluate(tmp_path, accelerator=mine)["top1"] == result["top1"]


def test_the_callers_compiled_code_survives_any_number_of_compiled_runs(packed, tmp_path, monkeypatch):
    compiles, compile_ = [], torch.compile
    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: compiles.append("mine") or graph)
    double(torch.ones(1))

    def counted(function, **_):
        return compile_(function, dynamic=False, backend=lambda graph, _: compiles.append(function.__name__) or graph)

    monkeypatch.setattr(torch, "compile", counted)
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (16, 20):
            settings = QUICK | {"steps": 1, "method": "supervised", "image_size": size}
            fastssl.train("tiny", packed, tmp_path / str(size), **settings, compile=True)
    double(torch.ones(1))
    assert compiles.count("mine") == 1 and compiles.count("loss") == 2


def test_two_processes_never_share_a_compile_cache(monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)

    def folder():
        return os.environ.pop("TORCHINDUCTOR_CACHE_DIR")

    with as_guest(torch.device("cpu")):
        with own_compile_cache():
            first = folder()
            with own_compile_cache():  # locks keep out other holders in this process too
                assert folder() != first
        with own_compile_cache():
            assert folder() == first


def test_a_callers_own_process_group_is_used_and_left_open(packed, tmp_path):
    script = tmp_path / "mine.py"
    script.write_text(f"""
import sys, torch.distributed as dist, fastssl
dist.init_process_group("gloo", "file://{tmp_path}/meet", rank=int(sys.argv[1]), world_size=2)
result = fastssl.train("tiny", "{packed}", "{tmp_path}/run", **{QUICK})
assert result["ranks"] == 2 and dist.is_initialized()

from fastssl.distributed import Ballot
ballot = Ballot()  # as ranks on GPUs vote
assert [ballot.highest_in_store(turn * dist.get_rank()) for turn in range(5)] == list(range(5))
dist.barrier()
""")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, script, rank], env=environment) for rank in "01"]
    assert [rank.wait(240) for rank in ranks] == [0, 0]
