"""What a run's model makes of a sample of its data."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastssl.features.embedding import joined
from fastssl.pipelines.store.shards import PackedData
from fastssl.runs.folder import Guesses, Run
from fastssl.settings import Sides
from fastssl.tools.api.load import load

PIXELS = {"cpu": 2**24, "cuda": 2**32}  # bounds the evaluation sample, so that a report takes a minute at most
POOL_IMAGES, SHOWN_CLASSES, PER_TEMPLATE, PER_ROW = 600, 20, 10, 10


class Seen(NamedTuple):
    ids: np.ndarray
    truth: np.ndarray  # -1 where unknown
    predicted: np.ndarray
    confidence: np.ndarray
    features: np.ndarray


@dataclass(frozen=True)
class Probe:
    data: PackedData
    shown: np.ndarray  # the classes that get a colour and a row of thumbnails
    evaluation: Seen
    evaluation_size: int
    pool: Seen
    labeled: Seen
    sure_from: float
    guesses: Guesses | None

    def mistakes(self, classes: list[str]) -> list[tuple[str, str, int]]:
        pairs = Counter(zip(self.evaluation.truth.tolist(), self.evaluation.predicted.tolist()))
        return [(classes[a], classes[b], count) for (a, b), count in pairs.most_common() if a != b][:10]

    def samples(self) -> list[tuple[int, list[tuple[int, float, int]]]]:
        """For each class, (id, confidence, true label) of pool images predicted as it, from surest to least sure."""
        groups = []
        for label in self.shown.tolist():
            rows = np.flatnonzero(self.pool.predicted == label)
            rows = rows[np.argsort(-self.pool.confidence[rows])]
            rows = rows[np.linspace(0, len(rows) - 1, min(PER_ROW, len(rows))).astype(int)]
            if len(rows):
                columns = (self.pool.ids, self.pool.confidence, self.pool.truth)
                groups.append((label, list(zip(*(column[rows].tolist() for column in columns)))))
        return groups


def probe(run: Run) -> Probe:
    model = load(run.folder)
    data = model.own_data()
    selection, random = model.selection(data), np.random.default_rng(0)

    def see(ids: np.ndarray) -> Seen:
        logits, features = joined(model.outputs(data, ids, f"Looking at {run.folder}"))
        confidence, predicted = logits.softmax(dim=1).max(dim=1)
        return Seen(ids, data.labels[ids], predicted.numpy(), confidence.numpy(), features.numpy())

    limit = max(500, PIXELS[model.device.type] // Sides.of(model.settings.image_size).pixels)
    pool = see(random.permutation(np.delete(selection.pool, selection.labeled))[:POOL_IMAGES])
    popular = np.argsort(-np.bincount(pool.predicted, minlength=len(model.classes)), kind="stable")
    shown = np.sort(popular[:SHOWN_CLASSES])
    labeled = [selection.pool[selection.labeled[selection.labels == label][:PER_TEMPLATE]] for label in shown]
    evaluation = see(random.permutation(selection.evaluation)[:limit])
    size, given = len(selection.evaluation), see(np.concatenate(labeled))
    return Probe(data, shown, evaluation, size, pool, given, model.triage.sure_from, run.guesses())
