"""Inference on arrays, with as little as possible between a call and its kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.checks import fits, is_channels_last
from nntcli.data.loader import copy_into
from nntcli.data.ports import Port
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import Affine, apply, inverse
from nntcli.data.stored import in_chunks
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.instance import BoundStep, Instance
from nntcli.training.jobs import Job, predicting_sizes
from nntcli.training.model import Model
from nntcli.weights.loading import WeightSource
from nntcli.weights.values import Array


class Predictor(Instance):
    def __init__(
        self, model: Model, engine: Engine, weights: WeightSource, preparation: Preparation
    ) -> None:
        sizes = predicting_sizes(model)
        self._jobs = [Job(model, Mode.INFER, size) for size in sizes]
        self._ports, self._affines = model.ports.inputs, preparation.affines(model.ports)
        to_units = enumerate(map(inverse, preparation.label_affines(model.output_ports)))
        self._to_units = [(number, affine) for number, affine in to_units if affine is not None]
        self._accepted_shapes = [set[tuple[int, ...]]() for _ in self._ports]
        super().__init__(engine, self._jobs, weights)

    def _bind_all(self) -> None:
        self._steps = {job.batch: self.bind(job, self._place_of) for job in self._jobs}
        self._feeds = {
            size: list(map(_feed, step.inputs, self._affines)) for size, step in self._steps.items()
        }

    def predict(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
        """Outputs in the labels' units: float64 if training standardized them, else float32."""
        outputs = self._outputs(self._checked(arrays))
        for number, to_units in self._to_units:
            outputs[number] = apply(to_units, outputs[number])
        return outputs

    def _checked(self, arrays: Sequence[NDArray[Any]]) -> Sequence[NDArray[Any]]:
        """A shape that has been accepted once is not checked again."""
        if len(arrays) != len(self._ports):
            names = ", ".join(port.layer for port in self._ports)
            raise InputError("", f"{len(arrays)} arrays were given, for the inputs {names}")
        checked = []
        for array, port, accepted in zip(arrays, self._ports, self._accepted_shapes, strict=True):
            if array.shape[1:] not in accepted or len(array) != len(arrays[0]):
                check_samples(array := with_channels_first(array, port), port, len(arrays[0]))
                accepted.add(array.shape[1:])
            checked.append(array)
        return checked

    def _outputs(self, arrays: Sequence[NDArray[Any]]) -> list[Array]:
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
        for feed, array in zip(self._feeds[step.size], arrays, strict=True):
            feed(array)
        step.run()
        return step.outputs

    def _place_of(self, sample: int) -> str:
        return f"sample {self._first + sample}"


def _feed(place: Array, affine: Affine | None) -> Callable[[NDArray[Any]], None]:
    """A function that copies a batch to `place`, and scales it in float64 as the loader does."""

    if affine is None or place.dtype.kind == "i":
        return partial(copy_into, place)
    factor, offset = affine[:, :, None]
    parts = place.reshape(len(place), len(factor), -1)
    products = np.empty(next(in_chunks(parts)).shape)
    chunks = [slice(first, first + len(products)) for first in range(0, len(parts), len(products))]
    work = [(chunk, products[: len(parts[chunk])], parts[chunk]) for chunk in chunks]

    def scale(batch: NDArray[Any]) -> None:
        samples = batch.reshape(parts.shape)
        for chunk, product, target in work:
            product[...] = samples[chunk]
            product *= factor
            product += offset
            target[...] = product

    return scale


def with_channels_first(array: NDArray[Any], port: Port) -> NDArray[Any]:
    return array.transpose(0, 3, 1, 2) if is_channels_last(array.shape[1:], port.shape) else array


def check_samples(array: NDArray[Any], port: Port, count: int) -> None:
    if not fits(array.shape[1:], port.shape):
        cause = f"[{port.layer}] takes samples of {port.shape}, not {array.shape}"
        raise InputError("", cause, "The first axis must count the samples.")
    if len(array) != count:
        raise InputError("", f"[{port.layer}] got {len(array)} samples, and another array {count}")
