"""Keeps a run's data within the memory budget: before it is opened, while it is, and in plans."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nntcli import system
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, OverBudgetError, allowing, check_room
from nntcli.training.data_needs import decoding_needs, names_bytes, text_kind
from nntcli.training.footprint import NOISE_BYTES, OPENED_BYTES, json_bytes, usual_startup_bytes
from nntcli.training.model import Model
from nntcli.training.planning import Planning, budget_for, unmet, usual_jobs

NEGLIGIBLE_NAMES_BYTES = 1 << 19
"""Names that take no more than this are covered by the allowance for the runtime's buffers."""


def reserve_name_memory(model: Model, paths: Sequence[Path]) -> int:
    """Reserves memory in the model's plans for the files' column and class names.

    Returns the bytes reserved.
    """
    if (size := names_bytes(model, paths)) <= NEGLIGIBLE_NAMES_BYTES:
        return 0
    held = max(usual_startup_bytes(model), system.resident_bytes())
    model.startup_bytes = max(model.startup_bytes, held + size)
    return size


@contextmanager
def opening_data(
    model: Model, labelled: Sequence[Path], others: Sequence[Path] = ()
) -> Iterator[None]:
    """Enforces the budget while data is opened. Its error names a budget for the whole run.

    The paths are all the files that the run may read.
    """
    paths = [*others, *labelled]
    names = reserve_name_memory(model, paths)
    try:
        with allowing(model.spec.model.memory_budget):
            if names:
                work = "holding the names of its columns and classes"
                check_room(Need(str(paths[0]), work, names, system.resident_bytes()))
            yield
    except OverBudgetError as error:
        decoding = decoding_needs(model, labelled, others)
        needs = [error.need, *(need._replace(held=need.held + names) for need in decoding)]
        refusal = _text_refusal if any(text_kind(model, path) for path in paths) else _refusal
        raise refusal(model, max(needs, key=budget_for)) from None


def reserve_data_memory(model: Model, preparation: Preparation) -> None:
    """Reserves memory in the plans for the opened data, and for saving its preparation."""
    size = system.resident_bytes() - OPENED_BYTES + json_bytes(preparation)
    for each in (model, *(model.front_and_back or ())):
        each.startup_bytes = max(each.startup_bytes, size)


def _text_refusal(model: Model, need: Need) -> InputError:
    """The steps depend on the texts' lengths, which are not known before they are tokenized."""
    error = unmet(model, max(budget_for(need), system.peak_resident_bytes() + NOISE_BYTES))
    hint = f"{error.hint} The steps may need more, which `nntcli plan --show-memory` tells."
    return InputError(need.where, f"{need}, so {error.cause}", hint)


def _refusal(model: Model, need: Need) -> InputError:
    """Returns the budget error. It names the data's `need` unless the run needs far more."""
    running = Planning(usual_jobs(model, model.spec.model.batch_size)).smallest_running_budget
    error = unmet(model, max(running, budget_for(need), system.peak_resident_bytes() + NOISE_BYTES))
    if running > budget_for(need) + need.size:
        return error
    return InputError(need.where, f"{need}, so {error.cause}", error.hint)
