"""From images to features."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from fastssl.batch import Output
from fastssl.runtime.process import true_float32


def embed(model: Callable[[Tensor], Output], batches: Iterable[Tensor]) -> Iterator[Output]:
    """Each batch's logits and pooled features, on the model's device."""
    for images in batches:
        with torch.no_grad(), true_float32():
            output = model(images)
        yield output


def joined(outputs: Iterable[Output]) -> Output:
    """All the batches' rows, on the host."""
    on_host = [(output.logits.cpu(), output.features.cpu()) for output in outputs]
    logits, features = zip(*on_host) if on_host else ([torch.empty(0, 1)], [torch.empty(0, 1)])
    return Output(torch.cat(list(logits)), torch.cat(list(features)))
