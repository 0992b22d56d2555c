"""Chooses the steps for sets of texts. Sets share a step where they can, since each has a cost."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache, reduce

from nntcli.config.values import LARGEST_INTEGER
from nntcli.data.kinds import text_kind_of
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.sets import open_inputs, open_sets
from nntcli.data.text.batches import Capacity, Lengths
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.graph.text_graph import language_head
from nntcli.kernels.matmul.schedule import MAX_UNPACKED_ROWS
from nntcli.training.jobs import Job
from nntcli.training.model import Model

FEWEST_PREDICTED_ROWS = MAX_UNPACKED_ROWS + 1
"""A product of fewer rows adds in another order, so a text's bits would depend on its batch."""


def text_jobs(sets: Mapping[str, tuple[Model, Mode, Lengths]], batch_size: int) -> dict[str, Job]:
    """One step trains, and one scores all other sets."""
    capacities = {name: _capacity(*each, batch_size) for name, each in sets.items()}
    scored = {name: lengths for name, (_, mode, lengths) in sets.items() if mode is not Mode.TRAIN}
    if scored:
        shared = reduce(Capacity.union, (capacities[name] for name in scored))
        # With the capacity of training, scoring needs no graph of its own.
        first = next(iter(capacities.values()))
        if first.tokens >= shared.tokens // 2 and all(map(first.holds, scored.values())):
            shared = first
        capacities |= dict.fromkeys(scored, shared)
    for_texts = cache(Model.for_texts)  # jobs are equal only if they have the same model
    return {
        name: Job(for_texts(model, capacities[name]), mode, 1)
        for name, (model, mode, _) in sets.items()
    }


def usual_text_jobs(model: Model, batch_size: int) -> list[Job]:
    """Those of a run on sets that have the model's `text_lengths`."""
    if model.mode is Mode.INFER:
        *_, lengths = model.text_lengths.values()
        predicting = model.at_last_token() if model.ports.predicts_tokens else model
        return list(text_jobs({"samples": (predicting, Mode.INFER, lengths)}, batch_size).values())
    sets = {}
    for number, (name, lengths) in enumerate(model.text_lengths.items()):
        if model.front_and_back:
            sets[name] = model.front_and_back[0].for_set(name), Mode.EVALUATE, lengths
        else:
            sets[name] = model.for_set(name), Mode.EVALUATE if number else model.mode, lengths
    return list(dict.fromkeys(text_jobs(sets, batch_size).values()))


def measure_texts(model: Model, seed: int, listener: Listener) -> dict[str, Lengths]:
    """For each set that a run in the model's mode reads, or for none unless all are text.

    Where the data cannot be read, all texts are taken to be as long as the model allows.
    """
    spec, ports = model.spec, model.ports
    keys = [data.keys for data in spec.data.values()]
    if not keys or not all(text_kind_of(each.path, each.type, ports) for each in keys):
        return {}
    names = list(spec.scored_sets[-1:]) or ["test_set"]
    if model.mode is Mode.TRAIN:
        names = ["train_set", *spec.scored_sets]
    try:
        with ExitStack() as files:
            if model.mode is Mode.INFER:
                inputs = open_inputs([], spec, ports, Preparation(), listener, files)
                return {"test_set": Lengths.of(inputs.dataset)}
            sets = open_sets(spec, ports, names, None, seed, listener, files).by_name
            return {name: Lengths.of(dataset) for name, dataset in sets.items()}
    except InputError as error:
        length, longest = ports.inputs[0].shape.size, Lengths()
        listener.notice(f"Planning for texts of {length:,} tokens, since {error.cause}.")
        longest.add(length, length, copies=LARGEST_INTEGER)
        return dict.fromkeys(names, longest)


def predicting_capacity(tokens: int, slots: int) -> Capacity:
    tokens, slots = max(tokens, FEWEST_PREDICTED_ROWS), max(slots, FEWEST_PREDICTED_ROWS)
    return Capacity(tokens, slots, tokens)


def _capacity(model: Model, mode: Mode, lengths: Lengths, batch_size: int) -> Capacity:
    capacity = lengths.capacity(batch_size)
    if mode is Mode.INFER:
        return predicting_capacity(capacity.tokens, capacity.slots)
    return capacity if language_head(model.graph) else capacity._replace(scored=capacity.tokens)
