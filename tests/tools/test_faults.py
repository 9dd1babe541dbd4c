"""A run is never lost. Each fault is caused for real."""

import json
import os
import random
import resource
import shutil
import signal
import time

import pytest
import torch
from support import QUICK, Job, assert_same_bits, final_state, train_words, write_folder

import fastssl
from fastssl.runs.metrics import read_records

KILLS = int(os.environ.get("FASTSSL_TEST_KILLS", 3))
ENDLESS = 10**6


def saved_step(run):
    return max((int(path.stem[5:]) for path in run.glob("checkpoints/step-*")), default=0)


@pytest.fixture
def unfinished(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for name in ("result.json", "model.safetensors"):
        (copy / name).unlink()
    return copy


@pytest.mark.parametrize("engine", ["torch", "dali"])
@pytest.mark.parametrize("method", ["flexmatch", "usadtm"])
def test_kills_at_random_moments_change_nothing(packed, tmp_path, method, engine):
    steps, out, chance = 30 * KILLS, tmp_path / "killed", random.Random(0)
    settings = {"method": method, "engine": engine, "steps": steps, "checkpoint_every": 3, "log_every": 2}
    Job(train_words(packed, tmp_path / "whole", **settings), tmp_path).succeed()
    for kill in range(KILLS):
        before, job = saved_step(out), Job(train_words(packed, out, **settings), tmp_path)
        if kill % 3 == 0:  # while it starts
            moment = time.monotonic() + chance.uniform(0, 0.5)
            job.until(lambda before=before, moment=moment: time.monotonic() > moment or saved_step(out) > before)
        else:
            job.until(lambda before=before: saved_step(out) > before)
        if kill % 3 == 1:
            job.until(lambda before=before: any(out.glob("checkpoints/.*.partial")) or saved_step(out) > before + 20)
        else:
            time.sleep(chance.uniform(0, 0.03))
        job.processes[0].kill()
        assert job.wait() == [-signal.SIGKILL]
    # A kill does not always land within a write, so this is what one leaves, for certain.
    newest = max(out.glob("checkpoints/step-*"))
    (out / "checkpoints" / f".step-{steps - 1:09d}.safetensors.partial").write_bytes(newest.read_bytes()[:1000])
    Job(train_words(packed, out, **settings), tmp_path).succeed()
    assert_same_bits(tmp_path / "whole", out)
    assert not any(out.glob("checkpoints/.*"))
    whole, killed = ([json.loads(line) for line in (run / "metrics.jsonl").open()] for run in (tmp_path / "whole", out))
    assert [(r["step"], r["loss"]) for r in killed] == [(r["step"], r["loss"]) for r in whole]


@pytest.mark.parametrize(
    ("number", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGHUP, 1), (signal.SIGUSR1, 2)]
)
def test_a_signal_to_one_rank_saves_and_stops_all(packed, tmp_path, number, ranks):
    out = tmp_path / "run"
    job = Job(train_words(packed, out, steps=ENDLESS, log_every=1), tmp_path, ranks)
    os.kill(job.until(lambda: read_records(out / "metrics.jsonl")).processes[-1].pid, number)
    assert job.wait() == [128 + number] * ranks and job.output.count("Stopped and saved") == 1
    assert saved_step(out) == read_records(out / "metrics.jsonl")[-1]["step"]


def test_the_clock_saves_and_two_jobs_cannot_share_a_folder(packed, tmp_path, refused):
    words = train_words(packed, tmp_path / "run", steps=ENDLESS, checkpoint_every=ENDLESS, checkpoint_minutes=0.002)
    job = Job(words, tmp_path).until(lambda: saved_step(tmp_path / "run"))
    try:
        assert "Another job is training" in refused(*words)
    finally:
        job.processes[0].terminate()
    assert job.wait() == [128 + signal.SIGTERM]


@pytest.mark.parametrize("victim", [0, 1])
def test_if_one_rank_dies_the_others_exit(packed, tmp_path, victim):
    job = Job(train_words(packed, tmp_path / "run", steps=ENDLESS, log_every=1), tmp_path, ranks=2)
    job.until(lambda: read_records(tmp_path / "run/metrics.jsonl")).processes[victim].kill()
    assert job.wait()[1 - victim] == 1 and "Another rank stopped" in job.output


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"?" + data[-8:]])
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(run, unfinished, cli, damage):
    newest = max(unfinished.glob("checkpoints/*"))
    newest.write_bytes(damage(newest.read_bytes()))
    with (unfinished / "metrics.jsonl").open("a") as file:
        file.write('{"step": 81, "lo')
    printed = cli("train", run / "config.yaml", "--out", unfinished).err
    assert f"{newest} is damaged" in printed and "from step 72" in printed
    assert_same_bits(run, unfinished)
    assert [json.loads(line)["step"] for line in (unfinished / "metrics.jsonl").open()] == list(range(1, 81))


def test_a_run_never_silently_starts_over(run, unfinished, cli, refused):
    for path in unfinished.glob("checkpoints/*"):
        path.write_bytes(b"")
    assert "Every checkpoint" in refused("train", run / "config.yaml", "--out", unfinished)
    shutil.rmtree(unfinished / "checkpoints")
    assert "starts again from step 0" in cli("train", run / "config.yaml", "--out", unfinished).err


def test_other_settings_or_data_are_refused_but_moved_data_is_not(run, packed, unfinished, tmp_path, cli, refused):
    words = ["train", run / "config.yaml", "--out", unfinished]
    assert "lr was 0.06, now 0.01" in refused(*words, "lr=0.01")
    assert "method.threshold was 0.95, now 0.5" in refused(*words, "method.threshold=0.5")
    assert "not those that it started on" in refused(*words, "--data", write_folder(tmp_path / "other", {"train": 9}))
    cli(*words, "--data", shutil.copytree(packed, tmp_path / "moved"), "log_every=3")


def test_a_finished_run_or_a_users_folder_is_not_overwritten(run, tmp_path, cli, refused):
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    assert "finished already" in cli("train", run / "config.yaml", "--out", run).err
    assert "steps was 80, now 90" in refused("train", run / "config.yaml", "--out", run, "--steps", 90)
    assert before == {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    (tmp_path / "config.yaml").write_text("mine")
    assert "is not a run" in refused("train", run / "config.yaml", "--out", tmp_path)


def test_a_write_that_finds_no_room_names_the_file_and_keeps_the_last_checkpoint(run, unfinished, cli, refused):
    max(unfinished.glob("checkpoints/*")).unlink()
    words, limits = ["train", run / "config.yaml", "--out", unfinished], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))  # the write fails half way, as on a full disk
    try:
        assert "Cannot write " + str(unfinished / "checkpoints/step-000000080.safetensors") in refused(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(unfinished / "checkpoints") == ["step-000000072.safetensors"]
    cli(*words)
    assert_same_bits(run, unfinished)


@pytest.mark.parametrize(("fault", "ranks"), [("missing", 1), ("damaged", 1), ("missing", 2)])
def test_a_shard_that_goes_bad_during_a_run_is_named_and_the_run_saved(packed, tmp_path, fault, ranks):
    shard, out = shutil.copytree(packed, tmp_path / "data") / "unlabeled-000000.tar", tmp_path / "run"
    job = Job(train_words(shard.parent, out, steps=ENDLESS, log_every=1, engine="dali"), tmp_path, ranks)
    job.until(lambda: read_records(out / "metrics.jsonl"))
    shard.unlink() if fault == "missing" else shard.write_bytes(bytes(shard.stat().st_size))
    assert job.wait() == [1] * ranks and str(shard) in job.output and "Traceback" not in job.output
    assert fastssl.evaluate(out, packed)["step"] == read_records(out / "metrics.jsonl")[-1]["step"]


def test_a_non_finite_loss_stops_the_run_before_a_checkpoint(packed, tmp_path, refused):
    assert "not finite" in refused(*train_words(packed, tmp_path, lr=1e6, steps=99, checkpoint_every=1, log_every=50))
    assert all(torch.isfinite(value).all() for value in final_state(tmp_path).values())


def test_a_zero_mask_rate_and_a_collapse_are_announced(packed, tmp_path, capsys):
    fastssl.train("tiny", packed, tmp_path / "zero", **QUICK, method={"name": "fixmatch", "threshold": 1})
    assert capsys.readouterr().err.count("The mask rate is zero") == 1
    greedy = {"name": "fixmatch", "threshold": 0, "weight": 20}
    fastssl.train("tiny", packed, tmp_path / "one", **QUICK | {"steps": 30}, method=greedy, log_every=10)
    assert "collapsed onto one class" in capsys.readouterr().err


def test_a_run_resumes_across_compiled_and_eager(packed, tmp_path):
    settings = QUICK | {"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 3, "precision": "fp32"}
    fastssl.train("tiny", packed, tmp_path, **settings)
    expected = final_state(tmp_path)
    for compiled, later_steps in ((True, "[23]"), (False, "3")):
        for path in [tmp_path / "result.json", *tmp_path.glob(f"checkpoints/*{later_steps}.safetensors")]:
            path.unlink()
        fastssl.train("tiny", packed, tmp_path, **settings, compile=compiled)
        torch.testing.assert_close(final_state(tmp_path), expected, atol=2e-3, rtol=1e-2)
