"""Chooses the steps for sets of texts. Sets share a step where they can, since each has a cost."""

from collections.abc import Mapping

from nntcli.data.text_batches import Capacity, Lengths
from nntcli.graph.lowering import Mode
from nntcli.graph.text_graph import language_head
from nntcli.kernels.matmul.schedule import MAX_UNPACKED_ROWS
from nntcli.training.jobs import Job
from nntcli.training.model import Model

FEWEST_PREDICTED_ROWS = MAX_UNPACKED_ROWS + 1
"""A product of fewer rows adds in another order, so a text's bits would depend on its batch."""


def text_jobs(sets: Mapping[str, tuple[Model, Mode, Lengths]], batch_size: int) -> dict[str, Job]:
    """One step trains, and one scores all other sets."""
    wanted = {name: _capacity(*each, batch_size) for name, each in sets.items()}
    scored = [name for name, (_, mode, _) in sets.items() if mode is not Mode.TRAIN]
    if scored:
        shared = Capacity(*map(max, zip(*(wanted[name] for name in scored), strict=True)))
        # With the capacity of training, scoring needs no graph of its own.
        first = next(iter(wanted.values()))
        if first.tokens >= shared.tokens // 2 and all(first.holds(sets[n][2]) for n in scored):
            shared = first
        wanted |= dict.fromkeys(scored, shared)
    pairs = {name: (model, wanted[name]) for name, (model, _, _) in sets.items()}
    models = {pair: pair[0].for_texts(pair[1]) for pair in set(pairs.values())}
    return {name: Job(models[pairs[name]], mode, 1) for name, (_, mode, _) in sets.items()}


def predicting_capacity(tokens: int, slots: int) -> Capacity:
    tokens, slots = max(tokens, FEWEST_PREDICTED_ROWS), max(slots, FEWEST_PREDICTED_ROWS)
    return Capacity(tokens, slots, tokens)


def _capacity(model: Model, mode: Mode, lengths: Lengths, batch_size: int) -> Capacity:
    capacity = lengths.capacity(batch_size)
    if mode is Mode.INFER:
        return predicting_capacity(capacity.tokens, capacity.slots)
    return capacity if language_head(model.graph) else capacity._replace(scored=capacity.tokens)
