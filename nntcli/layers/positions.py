"""Layers that add each row's position to a sequence. Sequences are 1:T:D."""

from collections.abc import Generator, Sequence
from math import log

from nntcli.config.values import Count, Shape
from nntcli.layers.context import InitLayerContext, RunLayerContext
from nntcli.layers.layer import Layer, Ops
from nntcli.layers.weighted import WeightedLayer
from nntcli.ops.dtypes import INT32
from nntcli.ops.formula import exp, floor, sin, value
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign, positions
from nntcli.ops.op import Op
from nntcli.ops.tensor import PLAIN, View


def position_numbers(run: RunLayerContext) -> Generator[Op, None, View | None]:
    """Returns each row's position in its sequence as int32 [H], or None if that is its index."""
    if run.packed:
        return run.packed.positions
    if run.first_position == 0:
        return None
    numbers = run.tensor("position_numbers", run.input.shape[2:3], dtype=INT32)
    yield assign(numbers, positions(numbers.shape, 0) + run.first_position)
    return numbers


class PositionalLayer(Layer):
    max_timestep: Count
    """The most rows that a sequence may have."""

    def finalize(self, init: InitLayerContext) -> Shape:
        init.layout = PLAIN
        length = max(init.input.height, init.capacity if any(init.position_axes) else 0)
        # Packed rows are many sequences. Each has at most the length that the model file states.
        if length > self.max_timestep and not init.slots:
            cause = (
                f"the sequence has {length} positions, and 'max_timestep' is {self.max_timestep}"
            )
            raise init.error(
                "max_timestep", cause, "Shorten the sequence, or raise 'max_timestep'."
            )
        return init.input

    def mixed_axes(self, init: InitLayerContext) -> Sequence[int]:
        return ()


class PositionalEncoding(PositionalLayer, names="positional_encoding"):
    """Tells a transformer where each row of a sequence is, by adding fixed waves.

    At row t and column j it adds the sine of t / 10000^(2 * floor(j / 2) / W). Odd columns get the
    cosine.
    """

    def forward(self, run: RunLayerContext) -> Ops:
        table = run.tensor("table", run.input.shape[2:])
        half = positions(table.shape, 1) * 0.5
        rate = exp(floor(half) * (-2 * log(10000) / table.shape[1]))
        numbers = yield from position_numbers(run)
        position = value(numbers.reshape(-1, 1)) if numbers else positions(table.shape, 0)
        yield assign(table, sin(position * rate, half - floor(half)))
        yield assign(run.output, value(run.input) + table)


class PositionalEmbedding(PositionalLayer, WeightedLayer, names="positional_embedding"):
    """Tells a transformer where each row of a sequence is, by adding a learned vector.

    At row t it adds row t of the weight `positions`, which is [max_timestep, W].
    """

    def finalize(self, init: InitLayerContext) -> Shape:
        self.request_weight(init, "positions", (self.max_timestep, init.input.width))
        return super().finalize(init)

    def forward(self, run: RunLayerContext) -> Ops:
        table, (height, width) = run.weights["positions"], run.input.shape[2:]
        if numbers := (yield from position_numbers(run)):
            rows = run.tensor("rows", (1, height, width))
            yield Gather(rows, table.split(0, 1), numbers.reshape(1, height, 1), run.samples)
        else:
            rows = table.slice(0, range(height))
        yield assign(run.output, value(run.input) + rows)
