"""What can be checked of the GPU graph with no GPU."""

import os

import joblib
import pytest
import torch

from fastssl.pipelines.engines import choose_engine, why_no_dali
from fastssl.pipelines.policy import Augment, Policy

backend = pytest.importorskip("nvidia.dali.backend")

from fastssl.pipelines.engines.dali import Layout, build  # noqa: E402

GPU = torch.device("cuda")


def gpu_graph(shift):
    layouts = [Layout(shift, 0, False), Layout(shift, 3, True)]
    return build(Policy(Augment(), 32, (0.5,) * 3, (0.25,) * 3), layouts, 8, GPU)


def test_the_gpu_decoder_upsamples_colour_as_libjpeg_does():
    pipeline = gpu_graph(False)
    assert b"jpeg_fancy_upsampling" in pipeline.serialize()
    (decoder,) = (one for one in pipeline._ops if getattr(one._op, "schema_name", "") == "decoders__Image")
    assert decoder._op._init_args["jpeg_fancy_upsampling"] is True


@pytest.mark.parametrize(("ranks", "threads"), [(1, 64), (8, 8), (128, 1)])
def test_beside_a_gpu_dali_gets_the_ranks_share_of_the_cores(monkeypatch, ranks, threads):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "getppid", os.getpid)  # a launcher that has the same cores, as torchrun does
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert torch.get_num_threads() == 1 and gpu_graph(False).num_threads == threads


@pytest.mark.parametrize(("driver", "advice"), [(12080, "nvidia-dali-cuda120"), (11080, "has CUDA 11"), (13000, None)])
def test_an_older_driver_rules_dali_out(monkeypatch, driver, advice):
    monkeypatch.setattr(backend, "GetCudaVersion", lambda: driver)
    policy = Policy(Augment(style="crop"), 224, (0.5,) * 3, (0.25,) * 3)
    assert choose_engine("auto", policy, GPU).name == ("torch" if advice else "dali")
    assert advice is None or advice in why_no_dali(GPU)


@pytest.mark.parametrize("shift", [True, False])
def test_the_gpu_graph_is_valid_and_keeps_pixels_on_the_gpu(shift):
    pipeline = gpu_graph(shift)
    assert pipeline.serialize()
    known = {
        "cpu": backend.RegisteredCPUOps(),
        "gpu": backend.RegisteredGPUOps(),
        "mixed": backend.RegisteredMixedOps(),
    }
    placed = {(getattr(one._op, "schema_name", "ExternalSource"), one._op.device) for one in pipeline._ops}
    assert [(name, device) for name, device in placed if name not in known[device]] == []
    assert {("decoders__Image", "mixed"), ("WarpAffine", "gpu"), ("Equalize", "gpu"), ("Filter", "gpu")} <= placed
    for operator in pipeline._ops:
        if operator._op.device == "cpu":
            assert all(node.device == "cpu" for node in operator.inputs)
    assert [output.device for output in pipeline._graph_outputs] == ["gpu", "gpu"]
