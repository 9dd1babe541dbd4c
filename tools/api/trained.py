"""A run's model with its preprocessing, ready for images."""

from collections.abc import Iterator

import numpy as np

from fastssl.batch import Output
from fastssl.errors import UserError
from fastssl.networks import Student
from fastssl.pipelines.engines import EngineName, why_no_dali
from fastssl.pipelines.plain import plain_batches, scoring_engine
from fastssl.pipelines.store.packing import open_data
from fastssl.pipelines.store.shards import PackedData
from fastssl.recipes import read_config
from fastssl.runs.folder import Run
from fastssl.runtime.files import PathLike
from fastssl.runtime.hardware import DeviceName, choose_device, tune


class Trained:
    def __init__(self, folder: PathLike, engine: EngineName | None = None, device: DeviceName | None = None) -> None:
        self.run = Run(folder)
        self.card = self.run.card()
        self.classes: list[str] = self.card["classes"]
        self.config = read_config(self.run.config_path)
        self.device = choose_device(device or "auto")
        tune(self.device)
        self.network, self.step = self.run.network(self.config.model, int(self.config.image_size), self.device)
        self.student = Student(self.network)
        # The run's own engine where it is to be had, so that scores repeat exactly.
        engine = engine or ("auto" if why_no_dali(self.device) else self.config.engine)
        self.engine = scoring_engine(engine, self.config.policy(), self.device)

    def outputs(self, data: PackedData, ids: np.ndarray) -> Iterator[Output]:
        for images, _ in plain_batches(self.engine, data, ids, data.labels[ids]):
            yield self.student.guess(images)

    def labels_in(self, data: PackedData) -> np.ndarray:
        """Each image's label as this model numbers it, by class name; -1 for none, or a class that it does not know."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return np.array([numbers.get(name, -1) for name in data.classes] + [-1])[data.labels]

    def own_data(self) -> PackedData:
        data = open_data(self.config.data or "", self.config.labels)
        if not self.is_own(data):
            raise UserError(f"The images or labels in {self.config.data} have changed since the run.")
        return data

    def is_own(self, data: PackedData) -> bool:
        return data.manifest["fingerprint"] == self.card["data_fingerprint"]
