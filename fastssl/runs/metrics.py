"""The log of metrics, and what in it is worth a warning."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastssl.runtime.files import write_atomic, writing

Record = dict[str, Any]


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
