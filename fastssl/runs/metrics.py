"""What training measures, how it is logged, and what in it is worth a warning."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastssl.batch import Loss
from fastssl.distributed import all_mean, world_size
from fastssl.runtime.files import write_atomic, writing

Record = dict[str, Any]


class Meter(nn.Module):
    """Sums on the device, read only at log steps. Hidden labels get this far and no further."""

    sums: Tensor
    SCALARS = 7

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(self.SCALARS + classes))

    def forward(self, loss: Loss, hidden: Tensor) -> None:
        seen = [torch.ones_like(loss.labeled), loss.labeled, loss.total]
        if loss.mask is not None and loss.pseudo_labels is not None:
            mask = loss.mask.float()
            rows = torch.stack(
                [torch.ones_like(mask), mask, mask * (hidden >= 0), mask * (hidden == loss.pseudo_labels)]
            )
            seen += rows.sum(dim=1).unbind()
            self.sums.index_add_(0, loss.pseudo_labels + self.SCALARS, mask)
        self.sums[: len(seen)] += torch.stack(seen)

    def read(self) -> Record:
        """The means since the last reading, over all ranks."""
        calls, labeled, total, rows, accepted, known, right, *counts = (all_mean(self.sums) * world_size()).tolist()
        self.sums.zero_()
        record = {"loss": total / calls, "labeled_loss": labeled / calls, "unlabeled_loss": (total - labeled) / calls}
        if rows:
            record |= {"mask_rate": accepted / rows, "pseudo_label_counts": [round(count, 1) for count in counts]}
        if known:
            record["pseudo_label_accuracy"] = 100 * right / known
        return record


def append_record(path: Path, record: Record) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record, separators=(",", ":")) + "\n")


def read_records(path: Path) -> list[Record]:
    """Every whole line; a kill may tear the last."""
    records = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        try:
            records.append(json.loads(line))
        except ValueError:
            continue
    return records


def rewind(path: Path, step: int) -> None:
    """Drop the records that a resumed run will write again."""
    kept = (record for record in read_records(path) if record["step"] <= step)
    write_atomic(path, "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in kept))


def diagnose(record: Record, steps: int, labels: Tensor, classes: list[str]) -> str | None:
    """What is going wrong with the pseudo-labels, if anything, and what to try."""
    if "mask_rate" not in record or record["step"] < min(steps / 5, 5000):
        return None
    if record["mask_rate"] < 0.001:
        return (
            "The mask rate is zero: no pseudo-label passes, so the unlabeled images teach nothing. "
            "Try a lower method.threshold, --method flexmatch, or more steps."
        )
    counts = torch.tensor(record["pseudo_label_counts"], dtype=torch.float32)
    top = int(counts.argmax())
    expected = (labels == top).float().mean().item()
    if counts.sum() >= 20 and counts[top] / counts.sum() > max(0.9, (1 + expected) / 2):
        return (
            f"The pseudo-labels have collapsed onto one class, '{classes[top]}'. "
            "Try a lower lr, a lower method.weight, more labels, or another seed."
        )
    return None
