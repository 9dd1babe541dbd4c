"""The report's charts, each as a title and an SVG data address."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from fastssl.features.means import class_means
from fastssl.runs.metrics import Record
from fastssl.tools.plotting import COLOURS, COSTS, accuracy_against, chart, scored_points, short
from fastssl.tools.report.ctaugment import draw_weights
from fastssl.tools.report.probe import SHOWN_CLASSES, Probe

Charts = dict[str, str]
CURVES = {
    "top1": "Top-1 accuracy of the EMA model (%)",
    "loss": "Training loss",
    "mask_rate": "Mask rate: the share of pseudo-labels accepted",
    "pseudo_label_accuracy": "Accuracy of accepted pseudo-labels (%)",
    "images_per_second": "Source images a second",
    "data_wait": "Share of the time spent waiting for data",
}
SQUARE = (5.2, 4.6)


@contextmanager
def _chart(charts: Charts, title: str, size: tuple[float, float] = (5.2, 3.4)) -> Iterator[Any]:
    with chart(file := io.BytesIO(), size=size) as axes:
        yield axes
    charts[title] = "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _series(records: list[Record], key: str) -> tuple[np.ndarray, np.ndarray]:
    return np.array([r["step"] for r in records if key in r]), np.array([r[key] for r in records if key in r])


def _legend(axes: Any, handles: list[Any], names: list[str]) -> None:
    axes.legend(
        handles, map(short, names), loc="center left", bbox_to_anchor=(1, 0.5), labelspacing=0.2, handlelength=1
    )


def accuracy(methods: dict[str, list[list[Record]]]) -> Charts:
    charts: Charts = {}
    for cost, name in COSTS.items():
        if any(scored_points(records, cost) for runs in methods.values() for records in runs):
            with _chart(charts, f"Accuracy against {name}, with the mean over seeds") as axes:
                accuracy_against(axes, methods, cost)
    return charts


def curves(runs: dict[str, list[Record]]) -> Charts:
    charts: Charts = {}
    own = sorted(
        {key for records in runs.values() for record in records for key in record if key.startswith("method.")}
    )
    for key, title in (CURVES | {key: f"The method's {key.removeprefix('method.')}" for key in own}).items():
        series = [(number, name, *_series(records, key)) for number, (name, records) in enumerate(runs.items())]
        if series := [one for one in series if len(one[2])]:
            with _chart(charts, title) as axes:
                lines = [
                    axes.plot(x, y, ".-" if len(x) < 30 else "-", color=COLOURS[n % 20])[0] for n, _, x, y in series
                ]
                axes.set_xlabel("step")
                axes.grid(alpha=0.25)
                if key in ("images_per_second", "data_wait", "mask_rate"):
                    axes.set_ylim(0, 1.05 * max(0.01, *(y.max() for *_, y in series)))
                if len(runs) > 1:
                    axes.legend(lines, [short(name, 40) for _, name, *_ in series])
    return charts


def pseudo_labels(records: list[Record], classes: list[str]) -> Charts:
    charts: Charts = {}
    few = len(classes) <= SHOWN_CLASSES
    steps, thresholds = _series(records, "thresholds")
    if len(steps):
        with _chart(charts, "Threshold of each class") as axes:
            if few:
                _legend(
                    axes, [axes.plot(steps, line, color=c, lw=1)[0] for line, c in zip(thresholds.T, COLOURS)], classes
                )
            else:
                lowest, low, middle, high, highest = np.percentile(thresholds, [0, 10, 50, 90, 100], axis=1)
                axes.fill_between(steps, lowest, highest, color=COLOURS[0], alpha=0.15, label="all classes")
                axes.fill_between(steps, low, high, color=COLOURS[0], alpha=0.35, label="middle 80%")
                axes.plot(steps, middle, color=COLOURS[0], label="median")
                axes.legend()
            axes.set(xlabel="step", ylim=(0, 1))
    steps, counts = _series(records, "pseudo_label_counts")
    if len(steps):
        recent = counts[steps >= 0.9 * steps[-1]].sum(axis=0)
        with _chart(charts, "Accepted pseudo-labels by class, in the latest tenth of the steps") as axes:
            if few:
                axes.bar(range(len(classes)), recent, color=COLOURS)
                axes.set_xticks(range(len(classes)), list(map(short, classes)), rotation=45, ha="right")
            else:
                axes.stairs(np.sort(recent)[::-1], fill=True)
                axes.set_xlabel(f"classes, from the most ({short(classes[recent.argmax()])}) to the fewest")
    return charts


def ctaugment(result: Record) -> Charts:
    charts: Charts = {}
    if "ctaugment" in result:
        with _chart(charts, "What CTAugment learned", SQUARE) as axes:
            draw_weights(axes, result["ctaugment"])
    return charts


def coverage(seen: Probe) -> Charts:
    """On the evaluation images, or else on the labels that were cross-validated."""
    charts: Charts = {}
    confidences, hits, what = seen.evaluation.confidence, seen.evaluation.predicted == seen.evaluation.truth, "images"
    if not len(hits) and seen.guesses:
        confidences, hits, what = seen.guesses.held_confidences, seen.guesses.hits, "cross-validated labels"
    if not len(hits):
        return charts
    order, answered = np.argsort(-confidences, kind="stable"), np.arange(1, len(hits) + 1)
    shares = 100 * answered / len(hits)
    with _chart(charts, f"Error against coverage, on {len(hits):,} {what}", SQUARE) as axes:
        axes.plot(shares, 100 * np.cumsum(~hits[order]) / answered, color=COLOURS[0], label="found")
        promised = 100 * np.cumsum(1 - confidences[order]) / answered
        axes.plot(shares, promised, "--", color=COLOURS[1], label="as the confidence promises")
        sure = 100 * np.mean(confidences >= seen.sure_from)
        axes.axvline(sure, color="0.4", lw=1, label=f"sure, from a confidence of {seen.sure_from:.0%}")
        axes.set(xlabel="images answered, the surest first (%)", ylabel="error among them (%)", xlim=(0, 101))
        axes.grid(alpha=0.25)
        axes.legend()
    return charts


def confusion(seen: Probe, classes: list[str]) -> Charts:
    charts: Charts = {}
    truth, predicted = seen.evaluation.truth, seen.evaluation.predicted
    if not len(truth):
        return charts
    shown, title = np.arange(len(classes)), f"Confusion on {len(truth):,} of {seen.evaluation_size:,} evaluation images"
    if len(classes) > SHOWN_CLASSES:
        wrong = truth != predicted
        shown = np.sort(
            np.argsort(-np.bincount(np.r_[truth[wrong], predicted[wrong]], minlength=len(classes)))[:SHOWN_CLASSES]
        )
        title += f", for the {SHOWN_CLASSES} classes most often confused"
    counts = (truth[:, None] == shown).T.astype(int) @ (predicted[:, None] == shown)
    shares = counts / np.maximum(1, (truth[:, None] == shown).sum(axis=0))[:, None]
    with _chart(charts, title, SQUARE) as axes:
        axes.pcolormesh(np.arange(len(shown)), np.arange(len(shown)), shares**0.5, cmap="Blues", vmin=0, vmax=1)
        for row, column in zip(*counts.nonzero()):
            ink = "white" if shares[row, column] > 0.4 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=ink, size=8 - len(shown) // 8)
        names = [short(classes[label]) for label in shown]
        axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", size=8)
        axes.set_yticks(range(len(shown)), names, size=8)
        axes.set(xlabel="predicted", ylabel="true")
        axes.invert_yaxis()
    return charts


def features(seen: Probe, classes: list[str]) -> Charts:
    from sklearn.manifold import TSNE

    charts: Charts = {}
    images = seen.pool if len(seen.pool.ids) else seen.labeled
    present = np.unique(seen.labeled.truth)
    points = images.features
    if len(present):  # a run that clusters may have no labels
        labeled, labels = torch.from_numpy(seen.labeled.features), torch.from_numpy(seen.labeled.truth).long()
        points = np.vstack([points, class_means(labeled, labels, len(classes)).numpy()[present]])
    if len(points) < 5 or points.std(axis=0).max() < 1e-9:
        return charts
    flat = TSNE(perplexity=min(30, len(points) / 4), metric="cosine", max_iter=500, random_state=0).fit_transform(
        points
    )
    dots, stars = flat[: len(images.ids)], flat[len(images.ids) :]
    with _chart(charts, "Features by predicted class (t-SNE); stars are the class templates", SQUARE) as axes:
        axes.scatter(*dots[~np.isin(images.predicted, seen.shown)].T, s=8, color="0.85", lw=0)
        handles = []
        for label, colour in zip(seen.shown, COLOURS):
            handles.append(axes.scatter(*dots[images.predicted == label].T, s=12, color=colour, lw=0))
            axes.scatter(*stars[present == label].T, s=170, marker="*", color=colour, edgecolor="black", zorder=3)
        _legend(axes, handles, [classes[label] for label in seen.shown])
        axes.set_axis_off()
    return charts
