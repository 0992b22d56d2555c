"""Inference on a few positions of a sequence at a time, with the earlier ones in caches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.data.loader import copy_into
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.ops.controls import FIRST_POSITION
from nntcli.training.instance import Instance
from nntcli.training.jobs import Job
from nntcli.training.model import Model
from nntcli.weights.loading import WeightSource
from nntcli.weights.values import Array


class Incremental(Instance):
    """The model's first input is the sequence: tokens along W, or rows along H."""

    def __init__(
        self,
        model: Model,
        engine: Engine,
        capacity: int,
        lengths: Iterable[int],
        batches: Sequence[int],
        weights: WeightSource | None = None,
    ) -> None:
        """For sequences of up to `capacity` positions, in runs of those lengths and batch sizes."""
        port = model.ports.inputs[0]
        takes_tokens = port.limits is not None
        self._axis = 3 if takes_tokens else 2
        self._capacity = capacity
        models = {
            length: model.resized(
                {port.layer: port.shape.with_axis(self._axis, length)},
                {port.layer: self._axis},
                capacity,
            )
            for length in lengths
        }
        self._jobs = {
            (length, batch): Job(models[length], Mode.INFER, batch)
            for length in sorted(models, reverse=True)
            for batch in batches
        }
        super().__init__(engine, list(self._jobs.values()), weights)
        self._position = self.array(FIRST_POSITION)
        caches = (view for node in self.model.graph.nodes.values() for view in node.caches.values())
        self._caches = list(map(self.array, caches))
        self._end = 0

    def _bind_all(self) -> None:
        self._steps = {key: self.bind(job) for key, job in self._jobs.items()}

    def run(self, start: int, inputs: Sequence[NDArray[Any]]) -> list[Array]:
        """Returns the outputs for B:C:H:W inputs whose first position is `start`.

        0 starts new sequences; otherwise `start` is where the last run ended.
        """
        batch, length = inputs[0].shape[0], inputs[0].shape[self._axis]
        if start not in (0, self._end) or start + length > self._capacity:
            cause = f"cannot run the positions {start} to {start + length} after {self._end}"
            raise InputError("", cause, f"Go on from there, or from 0, up to {self._capacity}.")
        if start == 0:
            for cache in self._caches:
                cache[...] = 0
        self._position[0], self._end = start, start + length
        step = self._steps[length, batch]
        for placeholder, values in zip(step.inputs, inputs, strict=True):
            copy_into(placeholder, values)
        step.run()
        return step.outputs

    def generate(self, prompts: NDArray[Any], count: int) -> NDArray[np.int64]:
        """Extends prompts[B, length] by `count` tokens, choosing the likeliest each time."""
        batch, length = prompts.shape
        tokens = np.zeros((batch, length + count), np.int64)
        tokens[:, :length], start = prompts, 0
        for end in range(length, length + count):
            (scores,) = self.run(start, [tokens[:, None, None, start:end]])
            tokens[:, end], start = scores[:, 0, -1].argmax(axis=-1), end
        return tokens


def vocabulary_of(model: Model) -> int:
    """The number of tokens that the model knows. Refuses a model that cannot generate."""
    port, *other_inputs = model.ports.inputs
    output, *other_outputs = model.graph.outputs
    channels, _, choices = model.graph.shape_of(output)
    if (
        other_inputs
        or other_outputs
        or port.limits is None
        or channels > 1
        or not choices <= port.limits.min() < np.inf
    ):
        cause = "to generate, a model needs one input of tokens, and one output that scores them"
        raise InputError(
            model.spec.path, cause, "Start it with an embedding, and end it with `in_dim` units."
        )
    return int(port.limits.min())
