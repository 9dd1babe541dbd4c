"""From (seed, step) to a batch on the device."""

from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fastssl.batch import Batch, Stage, View
from fastssl.errors import UserError
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.policy import Policy
from fastssl.pipelines.pool import ShuffleConfig
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.renderer import Renderer, Request
from fastssl.pipelines.sampler import Order, WindowedOrder, uniforms
from fastssl.pipelines.selection import Selection, SelectionConfig
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.hardware import CAPTURE_LOCK, to_device
from fastssl.runtime.private import tree_leaves
from fastssl.settings import ImageSize, Sides

LABELED, UNLABELED = 0, 1  # the two random streams
# Several steps are augmented at once, up to this many pixels a view, to spread the cost of each op's launch.
CHUNK_PIXELS = {"cpu": 2**20, "cuda": 2**23, "mps": 2**21}
PHASES = 4  # sizes grow in this many jumps, so that each shape is compiled once
Start = Annotated[float, Field(gt=0, le=1)]


class LoaderConfig(SelectionConfig, ShuffleConfig):
    batch_size: PositiveInt = 64
    unlabeled_ratio: PositiveInt = 7
    read_threads: PositiveInt = 4
    unlabeled_start: Start = 1  # the share of the unlabeled batch, and of the image side, that the run starts with
    image_start: Start = 1


class Share(NamedTuple):
    """Which rows of each global batch a process takes."""

    rank: int = 0
    ranks: int = 1
    parts: int = 1  # in which a step takes its rows


class Chunk(NamedTuple):
    """Several steps' rows, read and planned."""

    steps: int
    renderer: Renderer
    labeled: Request
    unlabeled: Request
    labels: np.ndarray
    places: np.ndarray
    labeled_places: np.ndarray


def reduced_side(side: int, share: float) -> int:
    """About this share of the side, by taking off a multiple of 8."""
    return side - min(side - 1, round(side * (1 - share))) // 8 * 8


def reduced_size(size: ImageSize, share: float) -> Sides:
    return Sides(*(reduced_side(side, share) for side in Sides.of(size)))


class Loader:
    """Called with a step and a stage, it yields this rank's slice of each global batch."""

    def __init__(
        self,
        data: PackedData,
        selection: Selection,
        config: LoaderConfig,
        policy: Policy,
        engine: EngineChoice,
        device: torch.device,
        steps: int,
        share: Share,
    ) -> None:
        rank, ranks, parts = share
        if spare := -config.batch_size % (ranks * parts):
            raise UserError(
                f"batch_size={config.batch_size} is global, and does not divide among {ranks} ranks "
                f"with accumulate={parts}. Use a multiple of {ranks * parts}, such as {config.batch_size + spare}."
            )
        self.data, self.selection, self.config, self.policy, self.device = data, selection, config, policy, device
        self.steps, self.rank, self.ranks, self.parts = steps, rank, ranks, parts
        self.order = Order(len(selection.pool), config.seed, UNLABELED)
        if config.shuffle_window not in (0, "auto"):
            starts = np.unique(np.searchsorted(selection.pool, data.shard_starts()))
            self.order = WindowedOrder(starts, int(config.shuffle_window), config.seed, UNLABELED)
            self._shard_numbers = data.index["shard"][selection.pool[starts[:-1]]]
        self._warm: set[int] = set()
        self._engine_choice = engine
        # Each is kept to the end: freeing one of DALI's could synchronise the device during a graph's capture.
        self._engines: dict[Sides, Engine] = {}
        self._renderer: Renderer | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, start: int, stage: Stage) -> Generator[tuple[Batch, Tensor], None, None]:
        labeled = np.stack([self.selection.labeled, self.selection.labels], axis=1)
        if stage.recruits is not None:
            labeled = np.vstack([labeled, stage.recruits.numpy()])
        threads = self.config.read_threads
        chunks = prefetched(
            lambda span: self._fetch(*span, stage, labeled), self._spans(start, stage), threads, threads
        )
        if self._stream is None:  # a CPU has no cores to spare for rendering ahead
            for chunk in chunks:
                yield from self._render(chunk)
            return
        consumed = None
        for batches, ready in prefetched(self._render_aside, chunks):
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(ready)
            for tensor in tree_leaves(batches[0]):  # the other steps' tensors share this memory
                tensor.record_stream(stream)
            yield from batches
            if consumed:  # or the host would run ahead of the steps, and fill the device with views
                consumed.synchronize()
            consumed = stream.record_event()

    def renderer(self, size: Sides) -> Renderer:
        """Only the latest size's is kept, with its decoded images."""
        if size not in self._engines:
            self._engines[size] = self._engine_choice.make(replace(self.policy, size=size))
        if self._renderer is None or self._renderer.engine is not self._engines[size]:
            keep = self.selection.pool if self.policy.fixed_crop else None
            with torch.cuda.stream(self._stream) if self._stream else nullcontext():  # whose kernels use its memory
                self._renderer = Renderer(self.data, self._engines[size], self.device, keep)
        return self._renderer

    def shape_at(self, step: int) -> tuple[Sides, int]:
        """The image size and the global unlabeled batch."""
        config, grown = self.config, (step * PHASES // self.steps) / (PHASES - 1)
        side, ratio = (start + (1 - start) * grown for start in (config.image_start, config.unlabeled_start))
        return reduced_size(self.policy.size, side), config.batch_size * max(1, round(config.unlabeled_ratio * ratio))

    def phase_end(self, step: int) -> int:
        """The first later step that may have another shape."""
        return -(-(step * PHASES // self.steps + 1) * self.steps // PHASES)

    def _spans(self, start: int, stage: Stage) -> Iterator[tuple[range, Renderer]]:
        """Runs of steps with one shape."""
        while start < stage.until:
            size, unlabeled = self.shape_at(start)
            rows = (unlabeled if stage.views.unlabeled else self.config.batch_size) // self.ranks
            length = min(64, max(1, CHUNK_PIXELS[self.device.type] // (rows * size.pixels)))
            steps = range(start, min(start + length, stage.until, self.phase_end(start)))
            yield steps, self.renderer(size)
            start = steps.stop

    def _fetch(self, steps: range, renderer: Renderer, stage: Stage, labeled: np.ndarray) -> Chunk:
        config, views = self.config, stage.views
        full = config.batch_size * config.unlabeled_ratio
        labeled_rows = self._my_rows(config.batch_size if views.labeled else 0)
        unlabeled_rows = self._my_rows(self.shape_at(steps.start)[1] if views.unlabeled else 0)
        firsts = np.array(steps)[:, None]
        drawn = labeled[
            Order(len(labeled), config.seed, LABELED).at((firsts * config.batch_size + labeled_rows).ravel())
        ]
        places = self.order.at((firsts * full + unlabeled_rows).ravel())
        if isinstance(self.order, WindowedOrder) and views.unlabeled:
            wanted = self._shard_numbers[self.order.shards_from(steps.start * full)].tolist()
            cold, self._warm = [shard for shard in wanted if shard not in self._warm], set(wanted)
            self.data.warm(cold)
        return Chunk(
            len(steps),
            renderer,
            self._request(renderer, drawn[:, 0], views.labeled, LABELED, steps, labeled_rows),
            self._request(renderer, places, views.unlabeled, UNLABELED, steps, unlabeled_rows),
            np.ascontiguousarray(drawn[:, 1]),
            places,
            np.ascontiguousarray(drawn[:, 0]),
        )

    def _my_rows(self, batch: int) -> np.ndarray:
        """Each part of a step is the same run of rows, whatever the number of ranks."""
        return (
            np.arange(batch).reshape(self.parts, self.ranks, batch // (self.parts * self.ranks))[:, self.rank].ravel()
        )

    def _request(
        self,
        renderer: Renderer,
        places: np.ndarray,
        views: tuple[View, ...],
        stream: int,
        steps: range,
        rows: np.ndarray,
    ) -> Request:
        ids = self.selection.pool[places]
        sizes, policy, plans = self.data.sizes(ids), renderer.engine.policy, []
        for number, view in enumerate(views):
            shape = (len(rows) * self.ranks, policy.draws)
            draws = [uniforms(self.config.seed, 2 * number + stream, step, shape)[rows] for step in steps]
            plans.append(policy.plan(view, sizes, np.concatenate(draws)))
        return renderer.fetch(ids, plans)

    def _render(self, chunk: Chunk) -> list[tuple[Batch, Tensor]]:
        labeled, unlabeled = (
            [view.chunk(chunk.steps) for view in chunk.renderer.render(request)]
            for request in (chunk.labeled, chunk.unlabeled)
        )
        labels, hidden, *places = (
            to_device(torch.from_numpy(values), self.device).tensor_split(chunk.steps)
            for values in (chunk.labels, self.selection.hidden[chunk.places], chunk.places, chunk.labeled_places)
        )
        return [
            (
                Batch(tuple(v[i] for v in labeled), labels[i], tuple(v[i] for v in unlabeled), *(p[i] for p in places)),
                hidden[i],
            )
            for i in range(chunk.steps)
        ]

    def _render_aside(self, chunk: Chunk) -> tuple[list[tuple[Batch, Tensor]], torch.cuda.Event]:
        with CAPTURE_LOCK, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return self._render(chunk), torch.cuda.current_stream().record_event()
