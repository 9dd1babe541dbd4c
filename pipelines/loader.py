"""From (seed, step) to a batch on the device."""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from fastssl.batch import Batch, Stage, View, Views
from fastssl.errors import UserError
from fastssl.methods.ctaugment import PERIOD, CTAugment
from fastssl.pipelines.engines import EngineChoice
from fastssl.pipelines.engines.base import Engine
from fastssl.pipelines.operations import BINS, OPS
from fastssl.pipelines.policy import Augment, Policy
from fastssl.pipelines.pool import STREAM, Pool, ShuffleConfig
from fastssl.pipelines.prefetch import prefetched
from fastssl.pipelines.renderer import Renderer, Request
from fastssl.pipelines.sampler import Order, uniforms
from fastssl.pipelines.selection import Selection, SelectionConfig
from fastssl.pipelines.store.shards import PackedData
from fastssl.pipelines.store.store import Warming
from fastssl.runtime.hardware import CAPTURE_LOCK, to_device
from fastssl.runtime.private import tree_leaves
from fastssl.settings import ImageSize, Sides

LABELED, UNLABELED = 0, STREAM  # the two random streams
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


class Span(NamedTuple):
    """A run of steps with one shape."""

    steps: range
    renderer: Renderer
    unlabeled_rows: np.ndarray
    shards: list[Warming]  # held until the span is read


class Stream(NamedTuple):
    """The labeled or the unlabeled rows of several steps, read and planned."""

    places: np.ndarray
    request: Request
    strong: dict[int, np.ndarray]  # the draws of each strong view, by its place among the plans


class Chunk(NamedTuple):
    steps: range
    renderer: Renderer
    labeled: Stream
    unlabeled: Stream
    labels: np.ndarray
    bins: np.ndarray | None  # those that CTAugment's probe tries, which is then the last labeled view


def build_ctaugment(augment: Augment, views: Views, steps: int) -> CTAugment | None:
    if not augment.learns or "strong" not in (*views.labeled, *views.unlabeled):
        return None
    if not views.labeled:
        raise UserError(
            "CTAugment learns from labeled images, and this method uses none. Set augment.policy=randaugment."
        )
    return CTAugment(dict(zip(OPS, BINS.tolist())), steps)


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
        self.pool = Pool(data, selection.pool, config, config.seed, config.batch_size * config.unlabeled_ratio, parts)
        if config.batch_size % (self.pool.lanes * parts):
            raise UserError(f"batch_size={config.batch_size} must be a multiple of shuffle_lanes × accumulate.")
        if data.store.is_remote:
            labeled = 0 if self.pool.is_whole else data.store.remote_bytes(selection.pool[selection.labeled])
            self.pool.refuse_a_small_cache(labeled + data.store.remote_bytes(selection.evaluation))
            data.store.keep("evaluation", selection.evaluation)
        self._engine_choice = engine
        # Each is kept to the end: freeing one of DALI's could synchronise the device during a graph's capture.
        self._engines: dict[Sides, Engine] = {}
        self._renderer: Renderer | None = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, start: int, stage: Stage) -> Generator[tuple[Batch, Tensor], None, None]:
        with closing(self.chunks(start, stage)) as chunks:
            yield from self._rendered(_with_levels(chunks, stage) if stage.bin_weights else chunks)

    def chunks(self, start: int, stage: Stage) -> Generator[Chunk, None, None]:
        """All the host's work but decoding."""
        labeled = np.stack([self.selection.labeled, self.selection.labels], axis=1)
        if stage.recruits is not None:
            labeled = np.vstack([labeled, stage.recruits.numpy()])
        if self.data.store.is_remote and stage.views.labeled and not (self.pool.is_whole and stage.views.unlabeled):
            self.data.store.keep("labeled", self.selection.pool[self.selection.labeled])
            self.data.store.keep("recruits", self.selection.pool[labeled[len(self.selection.labeled) :, 0]])
        threads = self.config.read_threads
        chunks = prefetched(lambda span: self._fetch(span, stage, labeled), self._spans(start, stage), threads, threads)
        try:
            for chunk in chunks:  # noqa: UP028, since `yield from` would wait for the readers before the store rests
                yield chunk
        finally:
            self.data.store.rest()

    def _rendered(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Batch, Tensor]]:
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

    def _spans(self, start: int, stage: Stage) -> Iterator[Span]:
        while start < stage.until:
            size, batch = self.shape_at(start)
            rows = (batch if stage.views.unlabeled else self.config.batch_size) // self.ranks
            length = min(64, CHUNK_PIXELS[self.device.type] // (rows * size.pixels))
            if self.data.store.is_remote and not self.pool.is_whole:  # all that is read ahead must fit a window
                lane_rows = self.pool.batch // self.pool.lanes
                length = min(length, self.pool.window_length // (lane_rows * (self.config.read_threads + 1)))
            if stage.bin_weights:  # up to three spans are rendered ahead, and their weights must be known by then
                length = min(length, PERIOD // 4, PERIOD - start % PERIOD)
            steps = range(start, min(start + max(1, length), stage.until, self.phase_end(start)))
            renderer, unlabeled_rows = self.renderer(size), self._my_rows(batch if stage.views.unlabeled else 0)
            needs_shards = len(unlabeled_rows) and not (renderer.cache and renderer.cache.is_full)
            shards = self.pool.warm(steps, unlabeled_rows, batch) if needs_shards else []
            yield Span(steps, renderer, unlabeled_rows, shards)
            start = steps.stop

    def _fetch(self, span: Span, stage: Stage, labeled: np.ndarray) -> Chunk:
        config, views, steps = self.config, stage.views, span.steps
        rows = self._my_rows(config.batch_size if views.labeled else 0)
        positions = np.array(steps)[:, None] * config.batch_size + rows
        places, labels = labeled[Order(len(labeled), config.seed, LABELED).at(positions.ravel())].T.copy()
        on_labeled, bins = self._read(span, places, rows, views.labeled, LABELED), None
        if stage.bin_weights and len(rows):
            draws = self._draws(steps, rows, len(views.labeled), LABELED)
            plan, bins = span.renderer.engine.policy.probe(self.data.sizes(on_labeled.request.ids), draws)
            on_labeled.request.plans.append(plan)
        places = self.pool.places(steps, span.unlabeled_rows, self.shape_at(steps.start)[1])
        on_unlabeled = self._read(span, places, span.unlabeled_rows, views.unlabeled, UNLABELED)
        return Chunk(steps, span.renderer, on_labeled, on_unlabeled, labels, bins)

    def _my_rows(self, batch: int) -> np.ndarray:
        """Each part of a step is the same run of rows, whatever the number of ranks."""
        return (
            np.arange(batch).reshape(self.parts, self.ranks, batch // (self.parts * self.ranks))[:, self.rank].ravel()
        )

    def _draws(self, steps: range, rows: np.ndarray, view: int, stream: int) -> np.ndarray:
        shape = (len(rows) * self.ranks, self.policy.draws)
        return np.concatenate([uniforms(self.config.seed, 2 * view + stream, step, shape)[rows] for step in steps])

    def _read(self, span: Span, places: np.ndarray, rows: np.ndarray, views: tuple[View, ...], stream: int) -> Stream:
        ids = self.selection.pool[places]
        sizes, policy = self.data.sizes(ids), span.renderer.engine.policy
        draws = [self._draws(span.steps, rows, number, stream) for number in range(len(views))]
        plans = [policy.plan(view, sizes, own) for view, own in zip(views, draws)]
        strong = {number: draws[number] for number, view in enumerate(views) if view == "strong"}
        return Stream(places, span.renderer.fetch(ids, plans), strong)

    def _render(self, chunk: Chunk) -> list[tuple[Batch, Tensor]]:
        def by_step(values: Tensor | np.ndarray) -> tuple[Tensor, ...]:
            return to_device(torch.as_tensor(values), self.device).tensor_split(len(chunk.steps))

        labeled, unlabeled = (
            [by_step(view) for view in chunk.renderer.render(stream.request)]
            for stream in (chunk.labeled, chunk.unlabeled)
        )
        probe = [] if chunk.bins is None else [labeled.pop(), by_step(chunk.bins)]
        labels, ids, labeled_ids = map(by_step, (chunk.labels, chunk.unlabeled.places, chunk.labeled.places))
        batches = (
            Batch(_nth(labeled, n), labels[n], _nth(unlabeled, n), ids[n], labeled_ids[n], _nth(probe, n))
            for n in range(len(chunk.steps))
        )
        return list(zip(batches, by_step(self.selection.hidden[chunk.unlabeled.places])))

    def _render_aside(self, chunk: Chunk) -> tuple[list[tuple[Batch, Tensor]], torch.cuda.Event]:
        with CAPTURE_LOCK, torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return self._render(chunk), torch.cuda.current_stream().record_event()


def _with_levels(chunks: Iterator[Chunk], stage: Stage) -> Iterator[Chunk]:
    """CTAugment's levels join the plans last, on the trainer's own thread, long after the images were read."""
    assert stage.bin_weights
    weights_for = lru_cache(1)(stage.bin_weights)
    for chunk in chunks:
        policy, weights = chunk.renderer.engine.policy, weights_for(chunk.steps.start // PERIOD)
        for stream in (chunk.labeled, chunk.unlabeled):
            for number, draws in stream.strong.items():
                stream.request.plans[number] = policy.with_ops(stream.request.plans[number], draws, weights)
        yield chunk


def _nth(views: list[tuple[Tensor, ...]], step: int) -> tuple[Tensor, ...]:
    return tuple(view[step] for view in views)
