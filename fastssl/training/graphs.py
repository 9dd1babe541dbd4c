"""Fewer waits between a GPU's kernels: compile a function, replay it as a CUDA graph, or run its parts side by side."""

import gc
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch

from fastssl.runtime.hardware import CAPTURE_LOCK
from fastssl.runtime.private import tree_flatten, tree_unflatten

WARM_UP = 2  # calls that run as usual, in which compiling, tuning and lazy state happen
LANES = 6


def compiled(function: Any) -> Any:
    """torch limits how often one piece of code is compiled, so each run compiles a copy of its own."""
    copy = FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    # The same random numbers as without compiling, so that the two can be compared.
    return torch.compile(copy, dynamic=False, options={"fallback_random": True})


def signature(arguments: Any) -> Any:
    """Equal for calls that one compiled graph serves."""
    tensors, structure = tree_flatten(arguments)
    return structure, [tensor.shape for tensor in tensors]


class Lanes:
    """Streams on which independent pieces of work, each too small to fill a GPU, run side by side."""

    def __init__(self, device: torch.device) -> None:
        self.streams = [torch.cuda.Stream(device) for _ in range(LANES if device.type == "cuda" else 0)]

    def spread[T](self, pieces: Sequence[T]) -> Iterator[T]:
        """The body of a loop over these runs on each piece's lane, and what follows the loop waits for all."""
        if not self.streams:
            yield from pieces
            return
        main, used = torch.cuda.current_stream(), self.streams[: len(pieces)]
        for lane, stream in enumerate(used):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                yield from pieces[lane :: len(used)]
        for stream in used:
            main.wait_stream(stream)


class Replayed:
    """Wraps a function of tensors that returns nothing. New shapes bring a new capture."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()
        self.signature: Any = None

    def __call__(self, *arguments: Any) -> None:
        tensors, structure = tree_flatten(arguments)
        if (shapes := signature(arguments)) != self.signature:
            self.signature, self.calls = shapes, 0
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
                self._capture(tree_unflatten(self.inputs, structure))
            self.graph.replay()
        self.calls += 1

    def _capture(self, arguments: Any) -> None:
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        # A failed capture leaves its stream current and the generator capturing, so both are put back here.
        untouched = generator.clone_state()
        gc.collect()  # an earlier run's graph or DALI pipeline must not be freed in the middle
        try:
            with (
                CAPTURE_LOCK,
                torch.cuda.stream(self.stream),
                torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"),
            ):
                self.function(*arguments)
        except Exception:
            generator.graphsafe_set_state(untouched)
            raise
