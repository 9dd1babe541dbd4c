"""Scores as text."""

from typing import Any

from fastssl.runs.certainty import ESTIMATE_CAVEAT, gaps, stated
from fastssl.runtime.console import table

LISTED_CLASSES = 30


def headline(result: dict[str, Any]) -> str:
    return "\n".join([*(_unscored(result) if result["top1"] is None else _scored(result)), *_of_guesses(result)])


def _unscored(result: dict[str, Any]) -> list[str]:
    lines = [f"Trained for {result['step']:,} steps, with no evaluation split to score."] if result["step"] else []
    if estimate := result.get("estimate"):
        whose = " for the head that training started from" if result["step"] else ""
        figure = f"{stated(estimate, 'top1')} on {estimate['samples']:,} labels"
        return [*lines, f"Cross-validated top-1{whose}: {figure}, with its 95% interval.", ESTIMATE_CAVEAT]
    return lines or ["There is no accuracy to report: that needs an evaluation split, or two labels of a class."]


def _of_guesses(result: dict[str, Any]) -> list[str]:
    lines = []
    if agreement := result.get("agreement"):
        lines.append(
            f"It agrees with its teacher on {agreement['percent']:.1f}% of {agreement['samples']} unseen images."
        )
    if result.get("unknown"):
        lines.append(
            f"Left out as unknown, far from every class: {result['unknown']:,} of the pool's {result['pool']:,} images."
        )
    return lines


def _scored(result: dict[str, Any]) -> list[str]:
    weights = f", with the EMA weights of step {result['step']:,}" if result["step"] else ""
    top1, top5, balanced = (stated(result, key) for key in ("top1", "top5", "balanced"))
    lines = [
        f"Top-1 {top1}, top-5 {top5}, balanced {balanced} on {result['samples']:,} images ({result['split']})"
        f"{weights}. The ranges are 95% intervals.",
        gaps(result),
    ]
    if "outlier_auroc" in result:
        lines.append(f"It tells the other classes from its own with an AUROC of {result['outlier_auroc']:.1f}%.")
    if result["split"] == "audit":
        lines.append("These were in the run's pool, without their labels.")
    if "left_out" in result:
        lines.append(f"Left out {result['left_out']:,} images that the run learned from, or copies of them.")
    if "learned_from" in result:
        lines.append(f"The run learned from {result['learned_from']:,} of them, so expect less on new images.")
    return list(filter(None, lines))


def as_text(result: dict[str, Any]) -> str:
    rows = [(name, f"{accuracy:.1f}") for name, accuracy in sorted(result["per_class"].items(), key=lambda row: row[1])]
    rest = f"\nThe {LISTED_CLASSES} weakest of {len(rows):,} classes; --json has all." * (len(rows) > LISTED_CLASSES)
    return f"{headline(result)}\n\n{table(['class', 'top-1 (%)'], rows[:LISTED_CLASSES])}{rest}"
