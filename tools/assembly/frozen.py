"""A run that trains nothing: a frozen backbone, and the head that propagation gives it."""

import time

import torch

from fastssl.runs.checkpoints import on_host, save_tensors
from fastssl.runs.folder import Run
from fastssl.runs.metrics import Record, append_record, rewind
from fastssl.runtime.files import write_json
from fastssl.tools.assembly.backbone import Backbone
from fastssl.tools.assembly.guesses import as_guesses, propagate, what_is_known
from fastssl.tools.assembly.setup import Setup
from fastssl.training.scoring import score_logits


def fit_frozen(run: Run, setup: Setup, backbone: Backbone, described: Record, started: float) -> Record:
    """On rank 0 alone, in a folder that is claimed. `started` is by `time.perf_counter`."""
    data, chosen = setup.data, setup.selection
    quick = propagate(setup, backbone.features(data, chosen.pool))
    guesses = as_guesses(setup, quick)
    result = {"step": 0, "top1": None, "samples": 0} | described | what_is_known(guesses)
    if chosen.split:
        logits = torch.cat([quick.head(features) for features in backbone.batches(data, chosen.evaluation)])
        result |= score_logits(logits, torch.from_numpy(data.labels[chosen.evaluation]).long(), data.classes)
    seconds = round(time.perf_counter() - started, 1)
    result |= {"train_seconds": seconds, "petaflops": None}

    backbone.tapped.set_head(*quick.head)
    rewind(run.metrics_path, -1)
    scores = {key: result[key] for key in ("top1", "top5", "balanced") if chosen.split}
    append_record(run.metrics_path, {"step": 0, "seconds": seconds} | scores)
    run.remember_guesses(guesses)
    save_tensors(run.triage_path, on_host(quick.triage.tensors()))
    save_tensors(run.weights_path, on_host(backbone.network.state_dict()))
    write_json(run.result_path, result)
    return result
