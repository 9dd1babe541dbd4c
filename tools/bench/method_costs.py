"""The methods' own work, apart from the network, against pool size and class count."""

import itertools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.methods import Task
from fastssl.methods.gates import Curriculum, GateConfig
from fastssl.methods.information import mutual_information
from fastssl.methods.usadtm import USADTM
from fastssl.tools.bench.timing import measure
from fastssl.training.graphs import Replayed

IMAGENET_POOL = 1_281_167
POOLS = (50_000, IMAGENET_POOL, 12_800_000)
BATCH, FEATURES, LABELS_PER_CLASS = 128, 2048, 100  # as in the imagenet recipe


def method_costs(device: torch.device, seconds: float) -> list[dict[str, Any]]:
    rows = []
    for classes in (10, 1000):
        for pool in POOLS:
            for name, work, state in _works(classes, pool, device):
                logits = torch.randn(BATCH, classes, device=device) * 20  # so that many are confident
                draws = [(logits.softmax(dim=1), ids) for ids in torch.randint(pool, (1000, BATCH), device=device)]
                if device.type == "cuda" and state is not None:
                    work = Replayed(work)
                rate = measure(lambda draw, work=work: work(*draw), itertools.cycle(draws), device, seconds)  # type: ignore[misc]
                size = sum(buffer.nbytes for buffer in state.buffers()) if state is not None else None
                rows.append(
                    {
                        "work": name,
                        "classes": classes,
                        "pool": pool,
                        "ms": 1000 / rate["steps_per_second"],
                        "state_bytes": size,
                    }
                )
    return rows


def _works(classes: int, pool: int, device: torch.device) -> Iterator[tuple[str, Callable[..., Any], nn.Module | None]]:
    curriculum = Curriculum(classes, pool, GateConfig()).to(device)
    yield "CPL", curriculum, curriculum
    if pool != IMAGENET_POOL:
        return
    if find_spec("semilearn"):
        from semilearn.algorithms.flexmatch.utils import FlexMatchThresholdingHook

        hook, algorithm = FlexMatchThresholdingHook(pool, classes), SimpleNamespace(p_cutoff=0.95)
        hook.selected_label[::2].random_(
            classes
        )  # halfway through warm-up: its time depends on its state, ours does not
        yield "USB's CPL", lambda probs, ids: hook.masking(algorithm, probs, ids, softmax_x_ulb=False), None

    labels = torch.arange(classes * LABELS_PER_CLASS) % classes
    method = USADTM(Task(classes, FEATURES, pool, torch.arange(len(labels)), labels, 2**20, BATCH)).to(device)
    features, bank = torch.rand(BATCH, FEATURES, device=device), method.bank
    assert bank is not None

    def match(probs: Tensor, ids: Tensor) -> None:
        method.templates.push(features, ids % classes)
        method.gate(method.templates(features).similarities, ids)

    def information(probs: Tensor, ids: Tensor) -> None:
        mutual_information([probs.clone().requires_grad_() for _ in range(3)]).backward()

    yield "template matching", match, method.templates
    yield "memory bank", lambda probs, ids: bank.note(ids, probs.argmax(dim=1), probs.amax(dim=1)), bank
    yield "T-MI, with its gradient", information, nn.Module()
