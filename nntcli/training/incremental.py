"""Inference on a few positions of a sequence at a time, with the earlier ones in caches."""

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from nntcli.data.loader import copy_into
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.layers.attention import AttentionLayer
from nntcli.ops.controls import FIRST_POSITION
from nntcli.ops.tensor import View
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
        filling_lengths: Iterable[int] = (),
    ) -> None:
        """For sequences of up to `capacity` positions, in runs of those lengths and batch sizes.

        Runs of the `filling_lengths` have no outputs, and compute only what the caches need.
        """
        self._axis, self.capacity = sequence_axis(model), capacity
        models = incremental_models(model, capacity, lengths, filling_lengths, max(batches))
        self._jobs = {
            (length, batch): Job(models[length], Mode.INFER, batch)
            for length in models
            for batch in batches
        }
        super().__init__(engine, list(self._jobs.values()), weights)
        self._position = self.array(FIRST_POSITION)
        self._states = list(map(self.array, states_of(self.model)))
        self._end = 0

    def _bind_all(self) -> None:
        self._steps = {key: self.bind(job) for key, job in self._jobs.items()}

    def run(self, start: int, inputs: Sequence[NDArray[Any]]) -> list[Array]:
        """Returns the outputs for B:C:H:W inputs whose first position is `start`.

        0 starts new sequences; otherwise `start` is where the last run ended.
        """
        batch, length = inputs[0].shape[0], inputs[0].shape[self._axis]
        if start not in (0, self._end) or start + length > self.capacity:
            cause = f"cannot run the positions {start} to {start + length} after {self._end}"
            raise InputError("", cause, f"Go on from there, or from 0, up to {self.capacity}.")
        if start == 0:
            for state in self._states:
                state[...] = 0
        self._position[0], self._end = start, start + length
        step = self._steps[length, batch]
        for placeholder, values in zip(step.inputs, inputs, strict=True):
            copy_into(placeholder, values)
        step.run()
        return step.outputs


def incremental_models(
    model: Model, capacity: int, lengths: Iterable[int], filling_lengths: Iterable[int], batch: int
) -> dict[int, Model]:
    """The model that `Incremental` runs for each length."""
    port, axis = model.ports.inputs[0], sequence_axis(model)

    def resized(length: int) -> Model:
        shape = port.shape.with_axis(axis, length)
        return model.resized({port.layer: shape}, {port.layer: axis}, capacity, batch)

    models = {length: resized(length) for length in sorted(lengths, reverse=True)}
    return models | {length: resized(length).without_outputs() for length in filling_lengths}


def states_of(model: Model) -> list[View]:
    """The caches that a new sequence must clear. Attention reads only rows that it has written."""
    nodes = (n for n in model.graph.nodes.values() if not isinstance(n.layer, AttentionLayer))
    return [view for node in nodes for view in node.caches.values()]


def sequence_axis(model: Model) -> int:
    takes_tokens = model.ports.inputs[0].limits is not None
    return 3 if takes_tokens else 2
