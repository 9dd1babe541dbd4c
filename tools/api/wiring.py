"""Put a run's parts together from its settings."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from fastssl.distributed import rank, world_size
from fastssl.errors import UserError
from fastssl.features.head import template_head
from fastssl.methods import Method, Task
from fastssl.networks import Network, Student, create_network, feature_width, size_options
from fastssl.pipelines.engines import Engine, choose_engine
from fastssl.pipelines.loader import Loader
from fastssl.pipelines.plain import plain_batches, scoring_engine
from fastssl.pipelines.selection import Selection, select
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes import method_config, resolve
from fastssl.recipes.auto import fill_in
from fastssl.recipes.config import Config
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import choose_device, choose_precision
from fastssl.training.scoring import Labeled, name_clusters, score
from fastssl.training.step import TrainStep

TEMPLATE_LABELED = 32  # a class; more hardly move a mean
TEMPLATE_UNLABELED = 1000


@dataclass(frozen=True)
class Setup:
    config: Config  # with its automatic values filled in
    method: type[Method]
    data: PackedData
    selection: Selection
    device: torch.device

    @classmethod
    def resolve(cls, recipe: PathLike, settings: dict[str, Any], earlier: Config | None = None) -> "Setup":
        config, method = resolve(recipe, settings)
        device = choose_device(config.device)
        if not config.data:
            raise UserError("No data was given. Add --data FOLDER.")
        if config.labeled_list and not Path(config.labeled_list).expanduser().is_file():
            raise UserError(
                f"No file at {config.labeled_list}. Set labeled_list to a file that lists the labeled images."
            )
        data = open_data(config.data, config.labels)
        paths = {"data": config.data, "labels": config.labels, "labeled_list": config.labeled_list}
        config = config.model_copy(update={k: str(Path(v).expanduser().resolve()) for k, v in paths.items() if v})
        selection = select(data, config)
        config = fill_in(config, data, selection, device, earlier)
        if config.image_start < 1 and size_options(config.model, int(config.image_size)):
            raise UserError(f"{config.model} takes one image size only. Set image_start=1.")
        return cls(config, method, data, selection, device)

    @property
    def engine_name(self) -> str:
        return choose_engine(self.config.engine, self.config.policy(), self.device)

    def loader(self) -> Loader:
        config = self.config
        return Loader(
            self.data, self.selection, config, config.policy(), self.device,
            int(config.steps), rank(), world_size(), config.accumulate,
        )  # fmt: skip

    def network(self, pretrained: bool) -> Network:
        torch.manual_seed(self.config.seed)
        return create_network(self.config.model, len(self.data.classes), int(self.config.image_size), pretrained)

    def step(self, accelerator: Accelerator, fresh: bool = True) -> TrainStep:
        """A step that is not `fresh` is about to load a checkpoint, and skips what that would replace."""
        config, selection = self.config, self.selection
        network = self.network(config.pretrained and fresh)
        task = Task(
            classes=len(self.data.classes),
            features=feature_width(network, config.model, int(config.image_size)),
            pool_size=len(selection.pool),
            labeled=torch.from_numpy(selection.labeled),
            labels=torch.from_numpy(selection.labels),
            steps=int(config.steps),
            unlabeled_batch=config.batch_size * config.unlabeled_ratio,
        )
        if config.template_head and fresh and not self.method.clusters:
            self._start_head(network.to(self.device))
        return TrainStep(
            config, accelerator, network, self.method(task, method_config(config, self.method)), config.seed
        )

    def evaluate(self, network: Network) -> dict[str, Any]:
        if self.method.clusters:
            name_clusters(network, self.shared_out(self.selection.pool[self.selection.labeled]), len(self.data.classes))
        if not self.selection.split:
            return {}
        return score(network, self.shared_out(self.selection.evaluation, self._evaluation_engine), self.data.classes)

    def shared_out(self, ids: np.ndarray, engine: Engine | None = None) -> Labeled:
        """This rank's share of the images, in plain views."""
        ids = ids[rank() :: world_size()]
        return plain_batches(engine or self._engine(), self.data, ids, self.data.labels[ids])

    @cached_property
    def _evaluation_engine(self) -> Engine:
        return self._engine(self.selection.evaluation[rank() :: world_size()])

    def _engine(self, hold: np.ndarray | None = None) -> Engine:
        return scoring_engine(self.config.engine, self.config.policy(), self.device, hold)

    @torch.no_grad()
    def _start_head(self, network: Network) -> None:
        head = network.get_classifier()
        if not isinstance(head, torch.nn.Linear):
            raise UserError(f"{self.config.model} has no plain linear head to start. Set template_head=0.")
        student, engine = Student(network.eval(), choose_precision(self.config.precision, self.device)), self._engine()

        def features(ids: np.ndarray) -> torch.Tensor:
            batches = plain_batches(engine, self.data, ids, self.data.labels[ids])
            return torch.cat([student(images).features for images, _ in batches]).cpu()

        chosen, classes = self.selection, len(self.data.classes)
        rows = np.concatenate([np.flatnonzero(chosen.labels == label)[:TEMPLATE_LABELED] for label in range(classes)])
        labeled, labels = features(chosen.pool[chosen.labeled[rows]]), torch.from_numpy(chosen.labels[rows])
        others = np.random.default_rng(self.config.seed).permutation(np.delete(chosen.pool, chosen.labeled))
        pool = features(others[:TEMPLATE_UNLABELED]) if len(others) and self.method.views.unlabeled else labeled[:0]
        weight, bias = template_head(labeled, labels, pool, classes, self.config.template_head)
        head.weight.copy_(weight)
        if head.bias is not None:
            head.bias.copy_(bias)
        network.train()
