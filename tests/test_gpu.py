"""What only a CUDA device can show. The engines' tests have GPU cases of their own."""

import shutil

import pytest
import torch
from support import QUICK, final_state
from torch.utils._pytree import tree_leaves

import fastssl
from fastssl.methods import METHODS
from fastssl.pipelines.engines import why_no_dali

pytestmark = pytest.mark.gpu
CUDA = QUICK | {"device": "cuda"}


@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_graph_trains_as_eager_does(packed, tmp_path, method, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = CUDA | {"method": method, "compile": False, "precision": "fp32", "lr": 0.003, "steps": 8}
    for graph in (True, False):
        fastssl.train("tiny", packed, tmp_path / str(graph), **settings, cuda_graph=graph)
    replayed, eager = (
        {k: v for k, v in final_state(tmp_path / n).items() if k.startswith("ema")} for n in ("True", "False")
    )
    torch.testing.assert_close(replayed, eager, atol=5e-3, rtol=5e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "usadtm", "optimizer": "adamw", "lr": 0.01, "clip_norm": 1},
        {"precision": "fp16", "compile": False},
    ],
    ids=str,
)
def test_the_default_step_learns_and_resumes_on_the_cpu(packed, tmp_path, settings):
    result = fastssl.train("tiny", packed, tmp_path / "gpu", **CUDA | {"steps": 100} | settings)
    assert result["top1"] == fastssl.evaluate(tmp_path / "gpu")["top1"] == 100
    moved = shutil.copytree(tmp_path / "gpu", tmp_path / "cpu")
    for path in (moved / "result.json", max(moved.glob("checkpoints/*"))):
        path.unlink()
    assert fastssl.train(moved / "config.yaml", out=moved, device="cpu", precision="fp32")["top1"] == 100


@pytest.mark.parametrize("engine", ["torch", "dali"])
def test_batches_made_on_the_side_stream_equal_the_cpus(packed, engine):
    if engine == "dali" and (obstacle := why_no_dali(torch.device("cuda"))):
        pytest.skip(obstacle)
    settings = QUICK | {"steps": 300, "engine": engine, "augment.ops": ["posterize", "solarize"]}
    for cpu, gpu in zip(*(fastssl.loader("tiny", packed, **settings | {"device": name}) for name in ("cpu", "cuda"))):
        torch.testing.assert_close([tensor.cpu() for tensor in tree_leaves(gpu)], tree_leaves(cpu))
