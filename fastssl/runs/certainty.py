"""How far a score can be trusted."""

import math
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

from fastssl.errors import first_few

Z = NormalDist().inv_cdf(0.975)
ESTIMATE_CAVEAT = (
    "Chosen labels are no random sample: on CIFAR, this figure was 4 points too high for them. "
    "For a sound one, label a sample from `fastssl label --random`, and give it to `fastssl eval --labels`."
)


def interval(percent: float, count: float) -> list[float]:
    """Wilson's 95% interval, in percent, for an accuracy on `count` images."""
    share, weight = percent / 100, Z**2 / count
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(max(0, weight * share * (1 - share)) + weight**2 / 4) / (1 + weight)
    return [100 * max(0, middle - reach), 100 * min(1, middle + reach)]


def certainty(scores: Mapping[str, Any], counts: Sequence[int], classes: Sequence[str]) -> dict[str, Any]:
    """What goes with scores on `counts` images of each class."""
    present = [count for count in counts if count]
    # The mean over classes is as uncertain as a plain accuracy on this many images.
    balanced = len(present) ** 2 / sum(1 / count for count in present)
    sizes = {"top1": sum(counts), "top5": sum(counts), "balanced": balanced}
    return {
        "samples": sum(counts),
        "intervals": {key: interval(scores[key], size) for key, size in sizes.items()},
        "missing_classes": [name for name, count in zip(classes, counts) if not count],
    }


def estimate(hits: Sequence[bool]) -> dict[str, Any]:
    """What a result says of the labels that were cross-validated: nothing, if none was."""
    if not hits:
        return {}
    top1 = 100 * sum(hits) / len(hits)
    return {"estimate": {"top1": top1, "samples": len(hits), "intervals": {"top1": interval(top1, len(hits))}}}


def stated(scores: Mapping[str, Any], key: str) -> str:
    """A score with its interval. A result of version 1 has no counts by class, and so none for `balanced`."""
    bounds = scores.get("intervals", {}).get(key)
    if not bounds and scores.get("samples") and key != "balanced":
        bounds = interval(scores[key], scores["samples"])
    return f"{scores[key]:.2f}%" + (" ({:.1f} to {:.1f})".format(*bounds) if bounds else "")


def gaps(scores: Mapping[str, Any]) -> str:
    """A sentence on the classes that the scores say nothing of, or none."""
    missing = [f"'{name}'" for name in scores.get("missing_classes", ())]
    return f"Classes with no image to score: {first_few(missing, 10)}." if missing else ""
