"""Every private name of torch and Accelerate that we use, each with the reason that no public one serves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# torch has no public way to reach the tensors in nested tuples.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


def cpu_computes_in_bf16() -> bool:
    """The public checks are also true where bf16 is only emulated."""
    return torch.cpu._is_avx512_bf16_supported()


def packed_linear(weight: Tensor, bias: Tensor | None, then_gelu: bool) -> Callable[[Tensor], Tensor]:
    """A linear layer for inference on a CPU. F.linear lays its weight out anew for each call.

    Only torch.compile reaches these kernels in public, and it takes longer than embedding most folders.
    """
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach())
    name, form = ("gelu", "none") if then_gelu else ("none", "")
    return lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), packed, bias, name, [], form)


def move_towards(averages: list[Tensor], values: list[Tensor], share: Tensor) -> None:
    """torch's public EMA takes its rate from the host, which a replayed graph would never read again.

    Not `_foreach_lerp_`: with a tensor as its weight, that launches a kernel for each tensor, compiled or not.
    """
    gaps = torch._foreach_sub(values, averages)
    torch._foreach_mul_(gaps, share)
    torch._foreach_add_(averages, gaps)


def default_compile_cache() -> str:
    """Inductor writes its default into the environment, where it looks like the user's choice."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return default_cache_dir()


@contextmanager
def accelerate_state_set_aside() -> Iterator[None]:
    """All of a process's Accelerators share these dictionaries, so a second one would overwrite the caller's."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    callers = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, contents in zip(states, callers):
            state.clear()
            state.update(contents)
