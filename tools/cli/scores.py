"""Scores as text."""

from typing import Any

from fastssl.runs.certainty import gaps, stated
from fastssl.runtime.console import table

LISTED_CLASSES = 30


def headline(result: dict[str, Any]) -> str:
    if result["top1"] is None:
        return f"Trained for {result['step']:,} steps, with no evaluation split to score."
    top1, top5, balanced = (stated(result, key) for key in ("top1", "top5", "balanced"))
    lines = [
        f"Top-1 {top1}, top-5 {top5}, balanced {balanced} on {result['samples']:,} images ({result['split']}), "
        f"with the EMA weights of step {result['step']:,}. The ranges are 95% intervals.",
        gaps(result),
    ]
    if "outlier_auroc" in result:
        lines.append(f"It tells the other classes from its own with an AUROC of {result['outlier_auroc']:.1f}%.")
    if "left_out" in result:
        lines.append(f"Left out {result['left_out']:,} images that the run learned from, or copies of them.")
    if "learned_from" in result:
        lines.append(f"The run learned from {result['learned_from']:,} of them, so expect less on new images.")
    return "\n".join(filter(None, lines))


def as_text(result: dict[str, Any]) -> str:
    rows = [(name, f"{accuracy:.1f}") for name, accuracy in sorted(result["per_class"].items(), key=lambda row: row[1])]
    rest = f"\nThe {LISTED_CLASSES} weakest of {len(rows):,} classes; --json has all." * (len(rows) > LISTED_CLASSES)
    return f"{headline(result)}\n\n{table(['class', 'top-1 (%)'], rows[:LISTED_CLASSES])}{rest}"
