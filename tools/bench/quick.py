"""What `quick` achieves on a folder with train/ and test/, whose labels are all known.

python -m fastssl.tools.bench.quick accuracy DATA   4 labels a class, beside scikit-learn on the same embeddings
python -m fastssl.tools.bench.quick choice DATA     as many labels by coverage and at random, and each one's estimate
python -m fastssl.tools.bench.quick flips DATA      how many of a tenth of the labels, flipped, head the suspects
python -m fastssl.tools.bench.quick strays DATA OTHER   with 5% of the pool from the folder OTHER's classes
python -m fastssl.tools.bench.quick rate DATA       embedding, against the bare model
python -m fastssl.tools.bench.quick onnx FILE DATA OTHER   an export's speed, accuracy on val/, and unknowns
python -m fastssl.tools.bench.quick scale COUNT     time and memory on generated embeddings

Settings of `quick` may follow as key=value. Shares are in percent; where labels are drawn, for three seeds.
"""

import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading
from torch import Tensor

from fastssl.features.coverage import herd
from fastssl.features.propagation import Labels, fit_head
from fastssl.features.quick import Quick, fit_quick
from fastssl.pipelines.images import is_image_name
from fastssl.pipelines.renderer import Renderer, scoring_batch_size
from fastssl.pipelines.selection import select
from fastssl.runtime.allocator import tune_process
from fastssl.settings import parse_settings
from fastssl.tools.assembly.backbone import Backbone
from fastssl.tools.assembly.build import build_engine
from fastssl.tools.assembly.guesses import build_backbone
from fastssl.tools.assembly.setup import Setup, set_up

SEEDS, PER_CLASS = (0, 1, 2), 4
Figures = dict[str, Any]


class Embedded(NamedTuple):
    setup: Setup
    pool: Tensor
    truth: Tensor
    test: Tensor
    answers: Tensor

    def labels(self, seed: int, per_class: int = PER_CLASS) -> Labels:
        """Those that `train --labels-per-class --seed` is given."""
        settings = self.setup.settings.model_copy(update={"seed": seed, "labels_per_class": per_class})
        return self.labels_at(torch.from_numpy(select(self.setup.data, settings).labeled))

    def labels_at(self, places: Tensor) -> Labels:
        return Labels(places, self.truth[places], len(self.setup.data.classes))


def opened(data: str, settings: dict[str, Any]) -> tuple[Setup, Backbone]:
    setup = set_up("quick", data, settings)
    return setup, build_backbone(setup, build_engine(setup))


def embedded(data: str, settings: dict[str, Any]) -> Embedded:
    setup, backbone = opened(data, settings)
    pool, test = (
        backbone.features(setup.data, ids).cpu() for ids in (setup.selection.pool, setup.selection.evaluation)
    )
    labels = torch.tensor(setup.data.labels).long()
    return Embedded(setup, pool, labels[setup.selection.pool], test, labels[setup.selection.evaluation])


def fit(pool: Tensor, labels: Labels, labels_only: bool = False) -> Quick:
    return fit_quick(pool, labels, labels.places[:0], labels_only)


def percent(hits: Any) -> float:
    return 100 * float(np.mean(np.asarray(hits)))


def scores(found: Embedded, labels: Labels) -> Figures:
    quick = fit(found.pool, labels)
    confidences, guesses = quick.head(found.test).softmax(dim=1).max(dim=1)
    hits, is_sure = guesses == found.answers, np.array(quick.triage.statuses(confidences, found.test)) == "sure"
    return {
        "quick": percent(hits),
        "estimate": percent(quick.held_out.argmax(dim=1) == labels.values[quick.tested]),
        "confidence": percent(confidences),
        "sure": percent(is_sure),
        "error among sure": percent(~hits[is_sure]),
    }


def accuracy(found: Embedded, seed: int) -> Figures:
    labels = found.labels(seed)
    pool, test = (F.normalize(rows - found.pool.mean(dim=0)).numpy() for rows in (found.pool, found.test))
    given, answers = np.full(len(pool), -1), found.answers.numpy()
    given[labels.places] = labels.values
    regression = LogisticRegression(C=10, max_iter=500).fit(pool[given >= 0], given[given >= 0])
    spreading = LabelSpreading("knn", n_neighbors=10, alpha=0.9, max_iter=100).fit(pool, given)
    alone = fit_head(found.pool, labels, None, labels.places[:0])
    return scores(found, labels) | {
        "labels only": percent(alone(found.test).argmax(dim=1) == found.answers),
        "logistic regression": 100 * regression.score(test, answers),
        "LabelSpreading": 100 * spreading.score(test, answers),
    }


def choice(found: Embedded, seed: int) -> Figures:
    """Herding draws nothing, so each seed has its own nine tenths of the pool to choose from."""
    count, order = PER_CLASS * len(found.setup.data.classes), np.random.default_rng(seed).permutation(len(found.pool))
    free = torch.from_numpy(order.argsort() < 0.9 * len(order))
    places = {"chosen": herd(found.pool, count, torch.zeros_like(free), free), "random": order[:count]}
    figures = {name: scores(found, found.labels_at(torch.tensor(rows))) for name, rows in places.items()}
    return {f"{name} {key}": one[key] for name, one in figures.items() for key in ("quick", "estimate")}


def flips(found: Embedded, seed: int) -> Figures:
    """Of 4 labels a class, or of 100 in all if that is more."""
    classes, random = len(found.setup.data.classes), np.random.default_rng(seed)
    labels = found.labels(seed, max(PER_CLASS, 100 // classes))
    flipped = random.permutation(len(labels.values))[: len(labels.values) // 10].tolist()
    labels.values[flipped] = (
        labels.values[flipped] + torch.tensor(random.integers(1, classes, len(flipped)))
    ) % classes
    return {"found": percent(np.isin(flipped, fit(found.pool, labels).suspects(labels.values)[: len(flipped)]))}


def strays(found: Embedded, other: Embedded, seed: int) -> Figures:
    added = other.pool[np.random.default_rng(seed).permutation(len(other.pool))[: len(found.pool) // 19].tolist()]
    knows = fit(torch.cat([found.pool, added]), found.labels(seed)).triage.knows
    parts = {"the pool's strays": added, "its rest": found.pool, "new strays": other.test, "new others": found.test}
    return {f"unknown of {name}": percent(~knows(features)) for name, features in parts.items()}


def rate(data: str, settings: dict[str, Any], batches: int = 48) -> Figures:
    """Images a second, into an empty cache, and of the same network on one batch that is ready."""
    setup, backbone = opened(data, settings)
    ids = setup.selection.pool[: batches * scoring_batch_size(setup.settings.image_size, backbone.device)]
    batch = next(Renderer(setup.data, backbone.engine, backbone.device).plain_views(ids, "Warming up"))
    with tempfile.TemporaryDirectory() as os.environ["FASTSSL_CACHE"], torch.no_grad():
        backbone.features(setup.data, setup.selection.evaluation[: len(batch)])
        start = time.perf_counter()
        backbone.features(setup.data, ids).cpu()
        middle = time.perf_counter()
        torch.cat([backbone.fast(batch).features for _ in range(batches)]).cpu()
        return {"embedding": len(ids) / (middle - start), "bare": len(ids) / (time.perf_counter() - middle)}


def scale(count: int, classes: int = 10, width: int = 384) -> Figures:
    """Classes that overlap a little, in 32 of the dimensions, with noise in all."""
    torch.manual_seed(0)
    truth, mixing = torch.randint(classes, (count,)), torch.randn(32, width)
    features = torch.randn(count, width).addmm_(torch.randn(classes, 32)[truth] + torch.randn(count, 32), mixing)
    places = torch.cat([(truth == label).nonzero()[:PER_CLASS, 0] for label in range(classes)])
    start = time.perf_counter()
    guesses = fit(features, Labels(places, truth[places], classes)).guesses
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": time.perf_counter() - start, "GB": gigabytes, "right": percent(guesses == truth)}


def exported(file: str, data: str, other: str) -> Figures:
    """With onnxruntime and Pillow alone, an image at a time on one thread. The rate is of the model's own CPU time."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, seconds = onnxruntime.InferenceSession(file, options), []
    card = json.loads(session.get_modelmeta().custom_metadata_map["fastssl"])

    def answer(path: Path) -> tuple[bool, bool]:
        pixels = np.asarray(
            Image.open(path).convert("RGB").resize((card["width"], card["height"]), Image.Resampling.BICUBIC)
        )
        images = ((pixels / 255 - card["mean"]) / card["std"]).transpose(2, 0, 1)[None].astype(np.float32, order="C")
        start = time.process_time()
        logits, distance = session.run(None, {"images": images})
        seconds.append(time.process_time() - start)
        return card["classes"][logits.argmax()] == path.parent.name, distance[0] > 1

    hits, are_unknown = zip(*map(answer, Path(data).glob("val/*/*")))
    return {
        "top-1": percent(hits),
        "unknown": percent(are_unknown),
        "unknown of OTHER": percent([answer(path)[1] for path in Path(other).iterdir() if is_image_name(path.name)]),
        "images a second": 1 / np.median(seconds),
        "MB": os.path.getsize(file) / 1e6,
    }


def main(part: str, *words: str) -> None:
    tune_process()
    places, settings = [word for word in words if "=" not in word], parse_settings(w for w in words if "=" in w)
    if part == "rate":
        rows = [rate(places[0], settings)]
    elif part == "scale":
        rows = [scale(int(places[0]))]
    elif part == "onnx":
        rows = [exported(*places)]
    else:
        measure: Any = {"accuracy": accuracy, "choice": choice, "flips": flips, "strays": strays}[part]
        found = [embedded(place, settings) for place in places]
        rows = [measure(*found, seed) for seed in SEEDS]
    for key in rows[0]:
        print(f"{key}: {np.mean([row[key] for row in rows]):.1f}", *(f"({row[key]:.1f})" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
