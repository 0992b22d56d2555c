"""Inference on arrays, with as little as possible between a call and its kernels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.checks import fits, is_channels_last
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import apply, inverse
from nntcli.data.stored import in_chunks
from nntcli.errors import InputError
from nntcli.formats.checkpoint import Array
from nntcli.graph.lowering import Mode
from nntcli.runtime.engine import Engine
from nntcli.training.instance import BoundStep, Instance
from nntcli.training.model import Model
from nntcli.training.planning import Job

SMALL_BATCHES = (16, 4, 1)
"""With the model's own, these make up any number of samples."""


class Predictor(Instance):
    def __init__(
        self, model: Model, engine: Engine, weights: Path, preparation: Preparation
    ) -> None:
        batch = model.spec.model.batch_size
        sizes = [batch, *(size for size in SMALL_BATCHES if size < batch)]
        self._jobs = [Job(model, Mode.INFER, size) for size in sizes]
        super().__init__(engine, self._jobs, weights)
        self._ports, self._affines = model.ports.inputs, preparation.affines(model.ports)
        self._to_units = list(map(inverse, preparation.label_affines(model.output_ports)))
        self._fitting = [set[tuple[int, ...]]() for _ in self._ports]

    def _bind_all(self) -> None:
        self._steps = {job.batch: self.bind(job, self._place_of) for job in self._jobs}

    def predict(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """In the labels' units: float64 if training standardized those, and else float32."""
        pairs = zip(self._outputs(arrays), self._to_units, strict=True)
        return [output if affine is None else apply(affine, output) for output, affine in pairs]

    def _outputs(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        if len(arrays) != len(self._ports):
            names = ", ".join(port.layer for port in self._ports)
            raise InputError("", f"{len(arrays)} arrays were given, for the inputs {names}")
        arrays = list(map(with_channels_first, arrays, self._ports))
        for array, port, fitting in zip(arrays, self._ports, self._fitting, strict=True):
            if array.shape[1:] not in fitting or len(array) != len(arrays[0]):
                check_samples(array, port, len(arrays[0]))
                fitting.add(array.shape[1:])
        count, self._first = len(arrays[0]), 0
        if step := self._steps.get(count):
            return [output.astype(np.float32, "C") for output in self._run(step, arrays)]
        results = [
            np.empty((count, *each.shape[1:]), np.float32) for each in self._steps[1].outputs
        ]
        for size, step in self._steps.items():
            while (end := self._first + size) <= count:
                outputs = self._run(step, [array[self._first : end] for array in arrays])
                for result, output in zip(results, outputs, strict=True):
                    result[self._first : end] = output
                self._first = end
        return list(results)

    def _run(self, step: BoundStep, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        for place, array, affine in zip(step.inputs, arrays, self._affines, strict=True):
            if affine is None:
                place[...] = array.reshape(place.shape)
                continue
            for part, samples in zip(in_chunks(place), in_chunks(array), strict=True):
                part[...] = apply(affine, samples).reshape(part.shape)
        step.run()
        return step.outputs

    def _place_of(self, sample: int) -> str:
        return f"sample {self._first + sample}"


def with_channels_first(array: NDArray[Any], port: Port) -> NDArray[Any]:
    return array.transpose(0, 3, 1, 2) if is_channels_last(array.shape[1:], port.shape) else array


def check_samples(array: NDArray[Any], port: Port, count: int) -> None:
    if not fits(array.shape[1:], port.shape):
        cause = f"[{port.layer}] takes samples of {port.shape}, not {array.shape}"
        raise InputError("", cause, "The first axis must count the samples.")
    if len(array) != count:
        raise InputError("", f"[{port.layer}] got {len(array)} samples, and another array {count}")
