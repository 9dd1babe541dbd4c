"""Replay a function as a CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

WARM_UP = 3  # real steps, run as usual, in which compiling, tuning and lazy state happen


class Replayed:
    """Wraps a function of tensors that returns nothing. New shapes bring a new capture."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.signature: Any = None

    def __call__(self, *arguments: Any) -> None:
        tensors, structure = tree_flatten(arguments)
        signature = (structure, [tensor.shape for tensor in tensors])
        if signature != self.signature:
            self.signature, self.calls = signature, 0
            self.graph = torch.cuda.CUDAGraph()
            self.inputs = [torch.empty_like(tensor) for tensor in tensors]
        for fixed, tensor in zip(self.inputs, tensors):
            fixed.copy_(tensor)
        if self.calls < WARM_UP:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.function(*tree_unflatten(self.inputs, structure))
            torch.cuda.current_stream().wait_stream(self.stream)
        else:
            if self.calls == WARM_UP:
                # The loader's thread goes on using the GPU meanwhile, which only this mode allows.
                with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                    self.function(*tree_unflatten(self.inputs, structure))
            self.graph.replay()
        self.calls += 1
