"""What can be checked of the GPU graph with no GPU."""

import pytest

from fastssl.pipelines.policy import Augment, Policy

backend = pytest.importorskip("nvidia.dali.backend")

from fastssl.pipelines.engines.dali import build  # noqa: E402


@pytest.mark.parametrize("style", ["shift", "crop"])
def test_the_gpu_graph_is_valid_and_keeps_pixels_on_the_gpu(style):
    pipeline = build(Policy(Augment(style=style), 32, (0.5,) * 3, (0.25,) * 3), (None, 3), 8, True, None)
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
