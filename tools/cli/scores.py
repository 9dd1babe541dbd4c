"""Scores as text."""

from typing import Any

from fastssl.runtime.console import table

LISTED_CLASSES = 30


def headline(result: dict[str, Any]) -> str:
    if result["top1"] is None:
        return f"Trained for {result['step']:,} steps, with no evaluation split to score."
    return (
        f"Top-1 {result['top1']:.2f}%, top-5 {result['top5']:.2f}%, balanced {result['balanced']:.2f}% "
        f"on {result['samples']:,} images ({result['split']}), with the EMA weights of step {result['step']:,}."
    )


def as_text(result: dict[str, Any]) -> str:
    rows = [(name, f"{accuracy:.1f}") for name, accuracy in sorted(result["per_class"].items(), key=lambda row: row[1])]
    rest = f"\nThe {LISTED_CLASSES} weakest of {len(rows):,} classes; --json has all." * (len(rows) > LISTED_CLASSES)
    return f"{headline(result)}\n\n{table(['class', 'top-1 (%)'], rows[:LISTED_CLASSES])}{rest}"
