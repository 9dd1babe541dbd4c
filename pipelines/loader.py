"""From (seed, step) to a batch on the device."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastssl.batch import Batch, Stage, View
from fastssl.errors import UserError
from fastssl.pipelines.engines import Engine, EngineName, make_engine
from fastssl.pipelines.policy import Plan, Policy
from fastssl.pipelines.prefetch import ahead
from fastssl.pipelines.sampler import Order, WindowedOrder, uniforms
from fastssl.pipelines.selection import Selection, SelectionConfig
from fastssl.pipelines.store.shards import PackedData
from fastssl.runtime.hardware import to_device

LABELED, UNLABELED = 0, 1  # the two random streams
# Several steps are augmented at once, up to this many pixels a view, to spread the cost of each op's launch.
CHUNK_PIXELS = {"cpu": 2**20, "cuda": 2**23, "mps": 2**21}
PHASES = 4  # sizes grow in this many jumps, so that each shape is compiled once
Start = Annotated[float, Field(gt=0, le=1)]


class LoaderConfig(SelectionConfig):
    engine: EngineName = "auto"
    batch_size: PositiveInt = 64
    unlabeled_ratio: PositiveInt = 7
    shuffle_window: NonNegativeInt = 0  # shards mixed at a time; 0 mixes them all
    read_threads: PositiveInt = 4
    unlabeled_start: Start = 1  # the share of the unlabeled batch, and of the image side, that the run starts with
    image_start: Start = 1


class Request(NamedTuple):
    """One stream's rows for several steps."""

    ids: np.ndarray
    encoded: dict[int, bytes]
    plans: list[Plan]


class Chunk(NamedTuple):
    steps: int
    engine: Engine
    labeled: Request
    unlabeled: Request
    labels: np.ndarray
    places: np.ndarray


class Loader:
    """Called with a step and a stage, it yields this rank's slice of each global batch."""

    def __init__(
        self, data: PackedData, selection: Selection, config: LoaderConfig, policy: Policy, device: torch.device,
        steps: int, rank: int = 0, ranks: int = 1, parts: int = 1,
    ) -> None:  # fmt: skip
        """`parts` is the number of pieces in which a step takes its batch."""
        if spare := -config.batch_size % (ranks * parts):
            raise UserError(
                f"batch_size={config.batch_size} is global, and does not divide among {ranks} ranks "
                f"with accumulate={parts}. Use a multiple of {ranks * parts}, such as {config.batch_size + spare}."
            )
        self.data, self.selection, self.config, self.policy, self.device = data, selection, config, policy, device
        self.steps, self.rank, self.ranks, self.parts = steps, rank, ranks, parts
        self.order = Order(len(selection.pool), config.seed, UNLABELED)
        if config.shuffle_window:
            starts = np.unique(np.searchsorted(selection.pool, data.shard_starts()))
            self.order = WindowedOrder(starts, config.shuffle_window, config.seed, UNLABELED)
            self._shard_numbers = data.index["shard"][selection.pool[starts[:-1]]]
        self._warm: set[int] = set()
        self.engine = make_engine(config.engine, policy, device, hold=selection.pool)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._in_use: tuple[object, torch.cuda.Event] | None = None

    def __call__(self, start: int, stage: Stage) -> Iterator[tuple[Batch, Tensor]]:
        labeled = np.stack([self.selection.labeled, self.selection.labels], axis=1)
        if stage.recruits is not None:
            labeled = np.vstack([labeled, stage.recruits.numpy()])
        threads = self.config.read_threads
        chunks = ahead(
            lambda span: self._fetch(span[0], span[1], stage, labeled), self._spans(start, stage), threads, threads
        )
        if self._stream is None:  # a CPU has no cores to spare for rendering ahead
            for chunk in chunks:
                yield from self._render(chunk)
            return
        for batches, ready in ahead(self._render_aside, chunks):
            torch.cuda.current_stream().wait_event(ready)
            for tensor in tree_leaves(batches[0]):
                tensor.record_stream(torch.cuda.current_stream())
            yield from batches
            # DALI's memory is not torch's, so it must outlive the steps that read it. This also bounds the run-ahead.
            if self._in_use:
                self._in_use[1].synchronize()
            self._in_use = (batches, torch.cuda.current_stream().record_event())

    def shape_at(self, step: int) -> tuple[int, int]:
        """The image side and the global unlabeled batch."""
        config, grown = self.config, (step * PHASES // self.steps) / (PHASES - 1)
        side, ratio = (start + (1 - start) * grown for start in (config.image_start, config.unlabeled_start))
        size = self.policy.size
        size -= min(size - 1, round(size * (1 - side))) // 8 * 8
        return size, config.batch_size * max(1, round(config.unlabeled_ratio * ratio))

    def _spans(self, start: int, stage: Stage) -> Iterator[tuple[range, Engine]]:
        """Runs of steps with one shape."""
        while start < stage.until:
            size, unlabeled = self.shape_at(start)
            if size != self.engine.policy.size:
                policy = replace(self.policy, size=size)
                self.engine = make_engine(self.config.engine, policy, self.device, hold=self.selection.pool)
            rows = (unlabeled if stage.views.unlabeled else self.config.batch_size) // self.ranks
            phase_end = -(-(start * PHASES // self.steps + 1) * self.steps // PHASES)
            length = min(64, max(1, CHUNK_PIXELS[self.device.type] // (rows * size**2)))
            steps = range(start, min(start + length, stage.until, phase_end))
            yield steps, self.engine
            start = steps.stop

    def _fetch(self, steps: range, engine: Engine, stage: Stage, labeled: np.ndarray) -> Chunk:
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
            engine,
            self._request(engine, drawn[:, 0], views.labeled, LABELED, steps, labeled_rows),
            self._request(engine, places, views.unlabeled, UNLABELED, steps, unlabeled_rows),
            np.ascontiguousarray(drawn[:, 1]),
            places,
        )

    def _my_rows(self, batch: int) -> np.ndarray:
        """Each part of a step is the same run of rows, whatever the number of ranks."""
        return (
            np.arange(batch).reshape(self.parts, self.ranks, batch // (self.parts * self.ranks))[:, self.rank].ravel()
        )

    def _request(
        self, engine: Engine, places: np.ndarray, views: tuple[View, ...], stream: int, steps: range, rows: np.ndarray
    ) -> Request:
        ids = self.selection.pool[places]
        sizes, policy, plans = self.data.sizes(ids), engine.policy, []
        for number, view in enumerate(views):
            shape = (len(rows) * self.ranks, policy.draws)
            draws = [uniforms(self.config.seed, 2 * number + stream, step, shape)[rows] for step in steps]
            plans.append(policy.plan(view, sizes, np.concatenate(draws)))
        return Request(ids, self.data.read(engine.missing(ids)), plans)

    def _render(self, chunk: Chunk) -> list[tuple[Batch, Tensor]]:
        labeled, unlabeled = (
            [view.chunk(chunk.steps) for view in (chunk.engine.render(*request) if request.plans else ())]
            for request in (chunk.labeled, chunk.unlabeled)
        )
        labels, places, hidden = (
            to_device(torch.from_numpy(values), self.device).tensor_split(chunk.steps)
            for values in (chunk.labels, chunk.places, self.selection.hidden[chunk.places])
        )
        return [
            (Batch(tuple(v[i] for v in labeled), labels[i], tuple(v[i] for v in unlabeled), places[i]), hidden[i])
            for i in range(chunk.steps)
        ]

    def _render_aside(self, chunk: Chunk) -> tuple[list[tuple[Batch, Tensor]], torch.cuda.Event]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            return self._render(chunk), torch.cuda.current_stream().record_event()
