"""Ways to stop other than a plain signal to a training rank, and what a long job says meanwhile."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import QUICK, final_state, train_words, write_folder

import fastssl
from fastssl.runs.metrics import read_records
from fastssl.runtime import console
from fastssl.training import monitor

ENDLESS = 10**6


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def gone(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


def assert_saved_at_its_last_step(run):
    assert final_state(run)["step"] == read_records(run / "metrics.jsonl")[-1]["step"]


def test_a_closed_pipe_saves_first(packed, tmp_path):
    words = train_words(packed, tmp_path, steps=ENDLESS, log_every=1)
    job = subprocess.Popen([sys.executable, "-m", "fastssl", *words], stderr=subprocess.PIPE)
    wait_for(lambda: read_records(tmp_path / "metrics.jsonl"))
    job.stderr.close()
    assert job.wait(120) == 128 + signal.SIGHUP
    assert_saved_at_its_last_step(tmp_path)


def test_ranks_whose_launcher_dies_save_and_exit(packed, tmp_path):
    launcher = "torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29613 -m fastssl"
    job = psutil.Popen(
        [sys.executable, "-m", *launcher.split(), *train_words(packed, tmp_path, steps=ENDLESS, log_every=1)]
    )
    wait_for(lambda: read_records(tmp_path / "metrics.jsonl"))
    ranks = job.children()
    job.send_signal(signal.SIGUSR1)
    job.wait(120)
    try:
        wait_for(lambda: gone(ranks))
    finally:
        for rank in ranks:
            if rank.is_running():
                rank.kill()
    assert_saved_at_its_last_step(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_during_pack_ends_its_workers_and_leaves_nothing(tmp_path, number):
    first = next(write_folder(tmp_path / "src", {"train": 1}, size=(300, 300)).rglob("*.png"))
    for copy in range(4000):
        os.link(first, first.with_name(f"{copy}.png"))
    job = psutil.Popen([sys.executable, "-m", "fastssl", "pack", tmp_path / "src", tmp_path / "out"])
    wait_for(lambda: any(tmp_path.glob(".out*/*.tar")))
    workers = job.children(recursive=True)
    job.send_signal(number)
    assert job.wait(120) == 128 + number and workers
    wait_for(lambda: gone(workers))
    assert os.listdir(tmp_path) == ["src"]


def test_data_lost_as_a_stage_opens_resumes_to_the_same_weights(packed, tmp_path):
    class Interrupted(fastssl.methods.METHODS["usadtm"]):
        lose_data_at = None

        def stage(self, step):
            if step == self.lose_data_at:
                (data / "train-000000.tar").rename(tmp_path / "away")
            return super().stage(step)

    data = fastssl.pack(write_folder(tmp_path / "src", {"train": 60}), tmp_path / "data").folder
    settings = QUICK | {
        "engine": "dali",
        "method": {"name": Interrupted, "round_steps": 4, "threshold": 0.1, "bank_start": 0},
    }
    fastssl.train("tiny", data, tmp_path / "whole", **settings)
    Interrupted.lose_data_at = 8
    with pytest.raises(fastssl.UserError, match="saved at step 8"):
        fastssl.train("tiny", data, tmp_path / "run", **settings)
    assert (final_state(tmp_path / "run")["method.bank.members"] >= 0).any()
    Interrupted.lose_data_at = None
    (tmp_path / "away").rename(data / "train-000000.tar")
    fastssl.train("tiny", data, tmp_path / "run", **settings)
    assert (tmp_path / "run/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_every_long_phase_speaks_without_a_terminal(run, folder, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(console, "FIRST_LINE_SECONDS", 0)
    monkeypatch.setattr(monitor, "ESTIMATE_SECONDS", 0)
    assert "Packing: " in cli("pack", folder, tmp_path / "data").err
    words = train_words(tmp_path / "data", tmp_path / "run", weights=run / "model.safetensors", template_head=16)
    printed = cli(*words).err
    assert all(text in printed for text in ("Training: 1 of 12", "10 steps that are left", "Scoring: "))
    assert "Predicting: " in cli("predict", run, folder, "--out", tmp_path / "out.csv").err


def test_a_pool_with_nothing_unlabeled_is_pointed_out(tmp_path, cli):
    root = write_folder(tmp_path / "src", {"train": 9})
    assert "--labels-per-class" in cli(*train_words(root, tmp_path / "all", labels_per_class="null")).err
    assert "--labels-per-class" not in cli(*train_words(root, tmp_path / "few")).err
