"""`cache_features`: the frozen front runs once, and each epoch reads its results from a file."""

import os
from collections.abc import Callable, Mapping

import numpy as np

from nntcli.data.dataset import Column, Dataset
from nntcli.data.stored import StoredArray
from nntcli.engine import Engine
from nntcli.graph.lowering import Mode
from nntcli.memory.swap_file import open_swap_file
from nntcli.ops.tensor import View
from nntcli.training.model import Model
from nntcli.training.session import Session
from nntcli.weights.loading import WeightSource
from nntcli.weights.values import Array, pieces_of


class FeatureSession(Session):
    def __init__(
        self,
        model: Model,
        engine: Engine,
        data: Mapping[str, tuple[Mode, Dataset]],
        weights: WeightSource | None = None,
    ) -> None:
        assert model.front_and_back
        front, back = model.front_and_back
        if any(dataset.texts for _, dataset in data.values()):
            from nntcli.data.text.batches import Capacity

            front.for_texts(Capacity(1, 1, 1))  # refuses early if the features are not pooled
        # The back's placeholders are what is stored: features, inputs that skip the front, labels.
        steps = {
            name: back.for_labels(dataset.label_sizes).step(Mode.EVALUATE, 1)
            for name, (_, dataset) in data.items()
        }
        size = sum(
            view.tensor.bytes * dataset.count
            for name, (_, dataset) in data.items()
            for view in steps[name].placeholders
        )
        spec = model.spec
        self._file = open_swap_file(size, spec.model.fsu_path, spec.path.parent, engine.resources)
        skipped = back.graph.part.skipped
        self._passed_on = [
            number for number, port in enumerate(model.ports.inputs) if port.layer not in skipped
        ]
        self._stored: dict[str, list[StoredArray]] = {}
        cached, start = {}, 0
        for name, (mode, dataset) in data.items():
            self._stored[name] = []
            for view in steps[name].placeholders:
                self._stored[name].append(self._array_at(start, view, name, dataset.count))
                start += view.tensor.bytes * dataset.count
            columns, inputs = list(map(Column, self._stored[name])), len(steps[name].inputs)
            cached[name] = mode, Dataset(columns[:inputs], columns[inputs:])
        fronts = {f"{name}'s front": (front, dataset) for name, (_, dataset) in data.items()}
        super().__init__(back, engine, cached, weights, others=fronts)
        # Scores compare with the labels as they were given, not with their cached copies.
        self.datasets = {name: dataset for name, (_, dataset) in data.items()}

    def prepare(self, name: str, progress: Callable[[str, float], None]) -> None:
        data, arrays, done = self.passes[f"{name}'s front"], self._stored[name], 0
        for batch in data.batches():
            progress(f"caching the features of {name}", done / data.samples)
            # These are stored first, since the step may overwrite them.
            given = [batch.inputs[number] for number in self._passed_on] + batch.labels
            for array, values in zip(arrays[-len(given) :], given, strict=True):
                self._write(array, done, values)
            batch.run()
            for array, values in zip(arrays, batch.outputs, strict=False):
                self._write(array, done, values)
            done += batch.size
        progress("", 1)

    def _array_at(self, start: int, sample: View, set_name: str, count: int) -> StoredArray:
        return StoredArray(
            name=f"the features of {set_name}",
            file=self._file.file,
            start=start,
            record_bytes=sample.tensor.bytes,
            count=count,
            shape=(sample.size,),
            dtype=np.dtype(sample.tensor.dtype.numpy),
        )

    def _write(self, array: StoredArray, sample: int, values: Array) -> None:
        position = array.start + sample * array.record_bytes
        for piece in pieces_of(values):
            self._file.move(os.pwritev, np.ascontiguousarray(piece, array.dtype), position)
            position += array.dtype.itemsize * piece.size
