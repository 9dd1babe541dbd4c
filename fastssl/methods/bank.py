"""USADTM's memory bank."""

import torch
from torch import Tensor, nn

from fastssl.distributed import gather
from fastssl.methods.base import Task, last_of_each


class MemoryBank(nn.Module):
    """Notes each image's latest confidence over a round, then recruits the most confident of each class.

    A slot for every id makes a step's work independent of the bank's size, and rules out duplicates.
    """

    confidence: Tensor
    labels: Tensor
    members: Tensor
    recruited: Tensor

    def __init__(self, task: Task, capacity: int) -> None:
        super().__init__()
        self.task = task
        self.register_buffer("confidence", torch.zeros(task.pool_size + 1))
        self.register_buffer("labels", torch.zeros(task.pool_size + 1, dtype=torch.int32))
        self.register_buffer("members", torch.full((task.classes, capacity), -1))
        # The members again, as each id's class or -1, for the metrics.
        self.register_buffer("recruited", torch.full_like(self.labels, -1), persistent=False)
        self.register_load_state_dict_post_hook(lambda bank, _: bank.index_members())

    def note(self, ids: Tensor, labels: Tensor, confidence: Tensor) -> None:
        """A confidence of 0 is no sighting."""
        ids, labels, confidence = gather(ids, labels, confidence)
        slots = last_of_each(ids, confidence > 0, self.task.pool_size)
        real = slots != self.task.pool_size
        self.confidence[slots] = confidence * real
        self.labels[slots] = (labels * real).int()

    def close_round(self, per_class: int) -> None:
        """Runs between stages, so it may read back to the host."""
        self.confidence[self.task.labeled] = 0  # these have their labels
        ids = self.confidence.nonzero()[:, 0]
        ids = ids[self.confidence[ids].argsort(descending=True, stable=True)]
        labels, by_class = self.labels[ids].long().sort(stable=True)
        places = torch.arange(len(ids), device=ids.device) - torch.searchsorted(labels, labels)
        best = places < per_class
        self.members.fill_(-1)[labels[best], places[best]] = ids[by_class][best]
        self.confidence.zero_()
        self.index_members()

    def index_members(self) -> None:
        ids, labels = self.recruits().to(self.recruited.device).T
        self.recruited.fill_(-1)[ids] = labels.int()

    def recruits(self) -> Tensor:
        labels, places = (self.members >= 0).nonzero().T
        return torch.stack([self.members[labels, places], labels], dim=1).cpu()
