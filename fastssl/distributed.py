"""One state over all ranks. In a single process, each of these does nothing."""

import itertools
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastssl.errors import UserError


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def my_share(rows: np.ndarray) -> np.ndarray:
    """This rank's part of work that is to be done once."""
    return rows[rank() :: world_size()]


def gather(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Each tensor's rows from all ranks, in rank order, without gradient. One collective, whatever their types."""
    if world_size() == 1:
        return tuple(tensor.detach() for tensor in tensors)
    columns = [tensor.detach().reshape(len(tensor), -1).double() for tensor in tensors]  # exact for ids too
    mine = torch.cat(columns, dim=1)
    everyone = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(everyone, mine)
    parts = torch.cat(everyone).split([column.shape[1] for column in columns], dim=1)
    return tuple(part.to(tensor.dtype).reshape(-1, *tensor.shape[1:]) for part, tensor in zip(parts, tensors))


def all_mean(mine: Tensor) -> Tensor:
    """The mean over ranks, differentiable with no collective in the backward pass.

    Every rank goes on to the same loss and DDP averages their gradients, so the gradient passes through unscaled.
    """
    if world_size() == 1:
        return mine
    total = mine.detach().clone()
    dist.all_reduce(total)
    return total / world_size() + (mine - mine.detach())


def on_main[T](function: Callable[[], T]) -> T:
    """Run on rank 0 alone. Every rank gets its result, or its UserError."""
    if world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = function()
        except UserError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


class Ballot:
    """Agreement between the hosts, which never waits for a GPU. All ranks make one, and vote, in the same order."""

    def __init__(self) -> None:
        self._name = on_main(lambda: uuid.uuid4().hex)
        self._turns = itertools.count()

    def highest(self, vote: int) -> int:
        if world_size() == 1:
            return vote
        if dist.get_backend() != "gloo":
            return self.highest_in_store(vote)
        dist.all_reduce(votes := torch.tensor(vote), dist.ReduceOp.MAX)
        return int(votes)

    def highest_in_store(self, vote: int) -> int:
        """The ranks met through this store, so all can reach it. A second, gloo group would need a route of its own."""
        assert dist.group.WORLD is not None
        store, turn = dist.group.WORLD.get_group_store(), next(self._turns)
        store.set(f"{self._name}/{turn}/{rank()}", str(vote))
        votes = store.multi_get([f"{self._name}/{turn}/{voter}" for voter in range(world_size())])
        store.delete_key(f"{self._name}/{turn - 1}/{rank()}")  # whoever has voted again has read it
        return max(map(int, votes))
