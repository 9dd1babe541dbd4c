"""A stored run, ready for images."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastssl.batch import Output
from fastssl.errors import UserError, first_line
from fastssl.features.embedding import embed
from fastssl.features.triage import Triage
from fastssl.networks import Student
from fastssl.networks.factory import create_network
from fastssl.networks.tapped import Tapped
from fastssl.pipelines.engines import EngineName, why_no_dali
from fastssl.pipelines.images import Conversion, Stored
from fastssl.pipelines.renderer import Renderer
from fastssl.pipelines.selection import Selection, select
from fastssl.pipelines.sources.datasets import Datasets
from fastssl.pipelines.sources.labels import NO_LABELING, Labeling
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes.files import read_config
from fastssl.runs.checkpoints import load_tensors
from fastssl.runs.folder import Run
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import choose_precision, to_device
from fastssl.runtime.urls import shown
from fastssl.tools.assembly.backbone import Backbone
from fastssl.tools.assembly.engines import checked_engine


class Model:
    """A run's network with its preprocessing, ready for images."""

    def __init__(self, run: Run, module: nn.Module | None, engine: EngineName | None, device: torch.device) -> None:
        self.run, self.card, self.device = run, run.card(), device
        self.classes: list[str] = self.card["classes"]
        self.conversion = Conversion(scale=self.card.get("scale", {}), profiles=not run.began_on_version_1())
        config = read_config(run.config_path)
        self.settings = config.resolved()
        self.blueprint = self.settings.blueprint(len(self.classes), module)
        network = create_network(self.blueprint)
        weights, self.step = run.weights()
        try:
            network.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"The weights in {run.folder} do not fit the network: {first_line(error)}") from error
        # The run's own engine where it is to be had, so that scores repeat exactly.
        engine = engine or ("auto" if config.engine == "dali" and why_no_dali(device) else config.engine)
        self.engine = checked_engine(engine, self.settings.policy(), device).make(self.settings.policy())
        # Features are embedded as the run's were. On the other paths all is in float32.
        precision = choose_precision("fp32" if config.precision == "fp32" else "auto", device)
        self.backbone = Backbone(network, self.blueprint, self.engine, device, precision, self.conversion.scale)
        self.network, self.triage = self.backbone.network, Triage()
        ends_in_classifier = self.backbone.tapped.ends_in_classifier
        self.student = Student(self.network, "fp32", ends_in_classifier)
        if run.triage_path.exists():
            self.triage = Triage.from_tensors(load_tensors(run.triage_path), device)
            self.student = Tapped(self.network, len(self.classes), "fp32", ends_in_classifier)
            self.student.set_head(*(part / self.triage.temperature for part in self.student.head()))

    def outputs(self, data: PackedData, ids: np.ndarray, label: str) -> Iterator[Output]:
        """Batch by batch. `label` names the work in reports of progress."""
        if self.settings.frozen:
            return map(self.classify, self.backbone.batches(data, ids))
        return embed(self.student, Renderer(data, self.engine, self.device).plain_views(ids, label))

    def output_for(self, images: Sequence[Stored], names: Sequence[str], digests: np.ndarray | None = None) -> Output:
        """With the `digests` of their files, a frozen network embeds each only once."""
        encoded, sizes = [image.data for image in images], np.array([(image.width, image.height) for image in images])
        try:
            if self.settings.frozen:
                return self.classify(self.backbone.of_files(encoded, sizes, digests))
            (view,) = self.engine.render(encoded, [self.engine.policy.plan("plain", sizes)])
        except RuntimeError as error:
            if (row := self.engine.undecodable(dict(enumerate(encoded)), sizes)) is None:
                raise
            raise UserError(f"Cannot decode {names[row]}. Remove it, or save it again.") from error
        (output,) = embed(self.student, [to_device(view, self.device)])
        return output

    def classify(self, features: Tensor) -> Output:
        """From the backbone's features."""
        return Output(F.linear(features, *self.backbone.tapped.head()), features)

    def labels_in(self, data: PackedData) -> np.ndarray:
        """Each image's label as this model numbers it, by class name; -1 for none, or a class that it does not know."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers.get(name, -1) for name in data.classes] + [-1])[data.labels]

    def open(self, location: PathLike | Datasets, labeling: Labeling = NO_LABELING) -> PackedData:
        """Any data, with its images stored as the run's were."""
        data = open_data(
            location, labeling, self.conversion.scale, self.run.began_on_version_1(), self.settings.cached_side
        )
        for kind, (black, white) in self.conversion.scale.items():
            if data.scale.get(kind, [black, white]) != [black, white]:
                raise UserError(
                    f"{shown(location)} was packed with another scale for its {kind} images than the run's "
                    f"{black:g} to {white:g}. Give the folder of the images themselves."
                )
        return data

    def own_data(self) -> PackedData:
        """As it is now, which may not be as the run saw it."""
        data = self.open(self.settings.data or "", self.settings.labeling())
        if self.settings.keep_duplicates:
            data.restore_copies()
        return data

    def selection(self, data: PackedData) -> Selection:
        if not self.is_own(data):
            raise UserError(f"The images or labels in {self.settings.data} have changed since the run.")
        return select(
            data, self.settings, self.run.began_on_version_1(), self.classes if self.settings.teacher else None
        )

    def is_own(self, data: PackedData) -> bool:
        return data.manifest["fingerprint"] == self.card["data_fingerprint"]
