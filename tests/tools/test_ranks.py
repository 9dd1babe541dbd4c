"""Real processes over gloo."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import Job, assert_same_bits, final_state, train_words, write_folder

import fastssl
from fastssl.methods import METHODS

# At a higher rate the loss swings, and rounding grows fivefold with each step.
NO_BATCHNORM = {"model": "test_vit", "precision": "fp32", "lr": 0.003, "steps": 8, "checkpoint_every": 4}
STATEFUL = [
    {"method": "flexmatch", "method.threshold": 0.4},
    {"method": "usadtm", "method.relative": True, "method.round_steps": 3, "method.bank_start": 0},
    {"method": "freematch", "method.momentum": 0.5, "method.fairness": 0.1, "accumulate": 2, "batch_size": 12},
    {"method": "sprintmatch"},
    {"method": "softmatch", "method.momentum": 0.5},
    {"method": "adamatch"},
    {"method": "tmi", "method.heads": 2, "method.repeats": 2, "optimizer": "sgd"},
    {"method": "simmatch", "method.threshold": 0.3},
    {"method": "simpro", "method.threshold": 0.4, "method.round_steps": 3},
    {"method": "iomatch", "method.threshold": 0.3},
]


@pytest.mark.parametrize("method", STATEFUL, ids=lambda settings: settings["method"])
def test_any_number_of_ranks_gives_the_same_weights_and_state(packed, tmp_path, method):
    for ranks in (1, 2, 3):
        Job(train_words(packed, tmp_path / str(ranks), **NO_BATCHNORM, **method), tmp_path, ranks).succeed()
    moved = shutil.copytree(tmp_path / "3", tmp_path / "3 then 2")
    for name in ("result.json", "checkpoints/step-000000008.safetensors"):
        (moved / name).unlink()
    assert "from step 4" in Job(train_words(packed, moved, **NO_BATCHNORM, **method), tmp_path, 2).succeed()

    alone = final_state(tmp_path / "1")
    if method["method"] == "flexmatch":
        assert alone["method.gate.counts"][:-1].any()
    if method["method"] == "usadtm":
        assert (alone["method.bank.members"] >= 0).any()
    for run in (tmp_path / "2", tmp_path / "3", moved):
        torch.testing.assert_close(final_state(run), alone, atol=2e-4, rtol=1e-3)
        assert json.loads((run / "result.json").read_text())["samples"] == 31  # a prime, from one shard


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_on_two_ranks(packed, tmp_path, method):
    Job(train_words(packed, tmp_path / "run", method=method, steps=4), tmp_path, ranks=2).succeed()
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["ranks"] == 2 and result["per_class"] == fastssl.evaluate(tmp_path / "run")["per_class"]


def test_two_ranks_resume_to_the_same_weights(packed, tmp_path):
    Job(train_words(packed, tmp_path / "whole", model="test_vit", checkpoint_every=7), tmp_path, ranks=2).succeed()
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    for name in ("result.json", "checkpoints/step-000000012.safetensors"):
        (resumed / name).unlink()
    Job(train_words(packed, resumed, model="test_vit", checkpoint_every=7), tmp_path, ranks=2).succeed()
    assert_same_bits(tmp_path / "whole", resumed)


@pytest.mark.parametrize(
    "launcher",
    [
        "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29611",
        "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port 29612",
    ],
)
def test_launchers_need_no_flag_and_one_rank_packs(tmp_path, launcher):
    root = write_folder(tmp_path / "src", {"train": 9, "val": 1})
    words = [sys.executable, "-m", *launcher.split(), "-m", "fastssl", *train_words(root, tmp_path / "run")]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Top-1") == 1 and done.stderr.count("Packed") <= 1 and "2 ranks" in done.stderr


def test_two_agents_train_one_run_without_a_warning_and_leave_their_group(packed, tmp_path):
    (tmp_path / "main.py").write_text("""
import atexit, sys, torch.distributed as dist
from fastssl.tools.cli import main
atexit.register(lambda: print("still joined" if dist.is_initialized() else "left"))
sys.exit(main())
""")
    launcher = "torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port 29614 --node-rank"
    words = train_words(packed, tmp_path / "run", model="resnet10t", optimizer="adamw", lr=0.001)
    agents = [
        subprocess.Popen(
            [sys.executable, "-m", *launcher.split(), node, tmp_path / "main.py", *words],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for node in "01"
    ]
    printed = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], printed
    assert printed.splitlines().count("left") == 2 and not re.search(r"\wWarning|Grad strides", printed), printed
    assert json.loads((tmp_path / "run/result.json").read_text())["ranks"] == 2
