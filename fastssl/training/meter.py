"""What training measures."""

import torch
from torch import Tensor

from fastssl.batch import Loss
from fastssl.distributed import all_mean, world_size
from fastssl.runs.metrics import Record


class Meter:
    """Sums on the device, read only at log steps. Hidden labels get this far and no further."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.class_counts = torch.zeros(classes, device=device)  # of accepted pseudo-labels
        self.ratios: dict[str, Tensor] = {}  # each metric's numerator and denominator

    def __call__(self, loss: Loss, hidden: Tensor) -> None:
        means = {"loss": loss.total, "labeled_loss": loss.labeled, "unlabeled_loss": loss.total - loss.labeled}
        means |= {f"method.{name}": value for name, value in (loss.statistics or {}).items()}
        for name, value in means.items():
            self._add(name, value, torch.ones_like(value))
        if loss.mask is not None and loss.pseudo_labels is not None:
            mask = loss.mask.float()
            right, known = mask * (hidden == loss.pseudo_labels), mask * (hidden >= 0)
            self._add("mask_rate", mask.sum(), torch.ones_like(mask).sum())
            self._add("pseudo_label_accuracy", 100 * right.sum(), known.sum())
            self.class_counts.index_add_(0, loss.pseudo_labels, mask)
        if loss.recruited is not None:
            known = ((loss.recruited >= 0) & (hidden >= 0)).float()
            self._add("method.recruit_accuracy", 100 * (known * (hidden == loss.recruited)).sum(), known.sum())

    def _add(self, name: str, numerator: Tensor, denominator: Tensor) -> None:
        if name not in self.ratios:
            self.ratios[name] = self.class_counts.new_zeros(2)
        self.ratios[name].add_(torch.stack([numerator.reshape(()), denominator.reshape(())]))

    def read(self) -> Record:
        """The means since the last reading, over all ranks."""
        sums = {name: (world_size() * mean).tolist() for name, mean in self.mean_over_ranks().items()}
        self.load({})
        counts = sums.pop("class_counts")
        record = {name: numerator / denominator for name, (numerator, denominator) in sums.items() if denominator}
        if "mask_rate" in record:
            record["pseudo_label_counts"] = [round(count, 1) for count in counts]
        return record

    def state(self) -> dict[str, Tensor]:
        return dict(sorted(self.ratios.items())) | {"class_counts": self.class_counts}

    def mean_over_ranks(self) -> dict[str, Tensor]:
        state = self.state()
        means = all_mean(torch.cat(list(state.values())))
        return dict(zip(state, means.split([len(sums) for sums in state.values()])))

    def load(self, state: dict[str, Tensor]) -> None:
        """In place, since a replayed graph goes on adding to the same memory. What `state` lacks starts from zero."""
        for name in state.keys() - self.state().keys():
            self.ratios[name] = self.class_counts.new_zeros(2)
        for name, sums in self.state().items():
            sums.copy_(state[name]) if name in state else sums.zero_()
