"""Continues sequences of tokens, one token at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.layers.positions import PositionalLayer
from nntcli.ops.dividing import ceil_div, round_up
from nntcli.training.incremental import Incremental, incremental_models
from nntcli.training.model import Model
from nntcli.training.sampling import Sampling
from nntcli.weights.loading import WeightSource

LONGEST_RUN = 512
"""A longer prompt is read in several runs, so that only the caches grow with its length."""

# For a generator that later prompts use too.
USUAL_RUNS = (64, 8)
CAPACITY_STEP, BUDGETED_CAPACITY_STEP = 1024, 64


class Generator(Incremental):
    """All of a prompt but its last token only fills the caches, and so skips the output layer."""

    def __init__(
        self,
        model: Model,
        engine: Engine,
        capacity: int,
        prompt_runs: Iterable[int],
        batches: Sequence[int],
        weights: WeightSource | None = None,
    ) -> None:
        """It reads a prompt of any length, in runs of the lengths `prompt_runs` and of 1."""
        self._prompt_runs = sorted({n for n in prompt_runs if 1 < n <= capacity}, reverse=True)
        super().__init__(model, engine, capacity, [1], batches, weights, self._prompt_runs)
        function = model.graph.nodes[model.graph.outputs[0].layer].function
        self._gives_probabilities = function in ("softmax", "sigmoid")

    def generate(
        self, prompts: NDArray[Any], count: int, sampling: Sampling, first_sample: int = 0
    ) -> Iterator[list[int]]:
        """Continues prompts[batch, length]. Yields the next token of each, `count` times."""
        batch, length = prompts.shape
        randoms = [sampling.random_for(first_sample + sample) for sample in range(batch)]
        self._read(prompts[:, :-1])
        latest = prompts[:, -1]
        for position in range(length - 1, length - 1 + count):
            (scores,) = self.run(position, [latest.reshape(batch, 1, 1, 1)])
            tokens = [
                sampling.choose(row, self._gives_probabilities, random)
                for row, random in zip(scores[:, 0, -1], randoms, strict=True)
            ]
            yield tokens
            latest = np.array(tokens)

    def _read(self, tokens: NDArray[Any]) -> None:
        start = 0
        for length in (*self._prompt_runs, 1):
            while start + length <= tokens.shape[1]:
                self.run(start, [tokens[:, None, None, start : start + length]])
                start += length


def reusable_generator(
    model: Model, engine: Engine, capacity: int, weights: WeightSource
) -> Generator:
    """For one prompt at a time. Its caches have spare rows, which take no memory until used."""
    step = BUDGETED_CAPACITY_STEP if model.spec.model.memory_budget else CAPACITY_STEP
    rounded = round_up(capacity, step)
    capacity = max(capacity, min(rounded, position_limit(model) or rounded))
    return Generator(model, engine, capacity, USUAL_RUNS, [1], weights)


def runs_for(prompt_length: int) -> list[int]:
    """The `prompt_runs` that read prompts of just that length most quickly."""
    tokens = prompt_length - 1
    return [tokens // ceil_div(tokens, LONGEST_RUN)] if tokens else []


def extreme_models(model: Model) -> list[Model]:
    """Those for a token, and for the shortest and the longest run of a prompt."""
    capacity = min(position_limit(model) or LONGEST_RUN, LONGEST_RUN)
    return list(incremental_models(model, capacity, [1], {2, capacity}, 1).values())


def position_limit(model: Model) -> int | None:
    """The most positions that its layers can tell apart. Rotary positions have no such limit."""
    layers = (node.layer for node in model.graph.nodes.values())
    limits = (layer.max_timestep for layer in layers if isinstance(layer, PositionalLayer))
    return min(limits, default=None)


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
