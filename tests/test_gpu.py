"""What only a CUDA device can show. The engines' tests have GPU cases of their own."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import QUICK, encoded, final_state, write_folder
from torch.utils._pytree import tree_leaves

import fastssl
from fastssl.methods import METHODS
from fastssl.pipelines.engines import EngineChoice, why_no_dali
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.selfcheck import find_fault
from fastssl.pipelines.synthetic import picture
from fastssl.runtime.process import true_float32

pytestmark = pytest.mark.gpu
CUDA = QUICK | {"device": "cuda"}
GPU = torch.device("cuda", 0)
POLICY = Policy(Augment(style="crop"), 224, (0.5, 0.4, 0.3), (0.2, 0.25, 0.3))


@pytest.fixture(params=["torch", "dali"])
def engine(request):
    if request.param == "dali" and (obstacle := why_no_dali(GPU)):
        pytest.skip(obstacle)
    return request.param


@pytest.mark.parametrize("method", METHODS)
def test_a_replayed_graph_trains_as_eager_does(packed, tmp_path, method):
    settings = CUDA | {"method": method, "compile": False, "precision": "fp32", "lr": 0.003, "steps": 8}
    for graph in (True, False):
        with true_float32():
            fastssl.train("tiny", packed, tmp_path / str(graph), **settings, cuda_graph=graph)
    assert json.loads((tmp_path / "True/result.json").read_text())["fallbacks"] == []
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
    assert result["fallbacks"] == []
    moved = shutil.copytree(tmp_path / "gpu", tmp_path / "cpu")
    for path in (moved / "result.json", max(moved.glob("checkpoints/*"))):
        path.unlink()
    assert fastssl.train(moved / "config.yaml", out=moved, device="cpu", precision="fp32")["top1"] == 100


def test_batches_made_on_the_side_stream_equal_the_cpus(packed, engine):
    settings = QUICK | {"steps": 300, "engine": engine, "augment.ops": ["posterize", "solarize"]}
    for cpu, gpu in zip(*(fastssl.loader("tiny", packed, **settings | {"device": name}) for name in ("cpu", "cuda"))):
        torch.testing.assert_close([tensor.cpu() for tensor in tree_leaves(gpu)], tree_leaves(cpu))


def test_the_gpus_decoder_passes_the_check(engine):
    assert find_fault(EngineChoice(engine, GPU), POLICY) is None


def test_decoding_waits_for_the_kernels_that_read_the_last_images():
    random, engine = np.random.default_rng(0), EngineChoice("torch", GPU).make(POLICY)
    batches = [[encoded(picture(random, (500, 375)), "JPEG") for _ in range(8)] for _ in range(2)]
    crops = [POLICY.plan("weak", np.array([[500, 375]] * 8), random.random((8, POLICY.draws))).crop]
    expected = engine.cut(batches[0], crops, nvjpeg=True)[0].cpu()
    images = engine._decode_on_gpu(batches[0])
    torch.cuda._sleep(10**9)  # the reads below are still queued when their input is freed and decoded into again
    squares = torch.stack(
        [engine._crop(image, *(part.tolist() for part in crops[0].rows(n))) for n, image in enumerate(images)]
    )
    del images
    engine._decode_on_gpu(batches[1])
    assert torch.equal(squares.cpu(), expected)


def test_captures_survive_a_loader_at_work(engine, tmp_path):
    root = write_folder(tmp_path / "src", {"train": 60}, size=(400, 300), suffix="jpg")
    settings = CUDA | {"steps": 400, "image_size": 128, "image_start": 0.5, "augment.style": "crop", "compile": False}
    result = fastssl.train("tiny", root, tmp_path / "run", **settings, engine=engine)
    assert result["cuda_graph"] and result["engine"] == engine and result["fallbacks"] == []


def test_a_step_that_cannot_be_captured_trains_plainly(packed, tmp_path):
    class ReadsBack(METHODS["mixmatch"]):
        def forward(self, batch, student, teacher, progress):
            assert progress.item() < 1
            return super().forward(batch, student, teacher, progress)

    result = fastssl.train("tiny", packed, tmp_path, **CUDA, method=ReadsBack, compile=False)
    assert not result["cuda_graph"] and len(result["fallbacks"]) == 1


def test_scoring_on_a_gpu_is_float32_and_adamw_is_quiet(packed, tmp_path, recwarn):
    fastssl.train(
        "tiny", packed, tmp_path, **CUDA | {"model": "wrn_28_2", "optimizer": "adamw", "lr": 0.001}, compile=False
    )
    assert not [warning for warning in recwarn if "capturable" in str(warning.message)]
    on_gpu, on_cpu = (fastssl.predict(tmp_path, packed, device=name) for name in ("cuda", "cpu"))
    assert [row["confidence"] for row in on_gpu] == pytest.approx([row["confidence"] for row in on_cpu], abs=2e-5)
