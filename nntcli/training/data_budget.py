"""Holds a run's data to its memory budget: while it is opened, and then in the plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from nntcli import system
from nntcli.data.kinds import kind_of
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, OverBudgetError, allowing
from nntcli.training.footprint import NOISE_BYTES, OPENED_BYTES, json_bytes
from nntcli.training.model import Model
from nntcli.training.planning import Planning, unmet, usual_jobs


@contextmanager
def opening_data(
    model: Model, labelled: Sequence[Path], unlabelled: Sequence[Path] = ()
) -> Iterator[None]:
    """Work that would exceed the budget is refused, with one that is enough for the whole run.

    The paths are all that the run may read.
    """
    try:
        with allowing(model.spec.model.memory_budget):
            yield
    except OverBudgetError as error:
        raise _refusal(model, error.need, labelled, unlabelled) from None


def count_data(model: Model, preparation: Preparation | None) -> None:
    """Makes the model's plans allow for what the data now holds, and for saving its preparation."""
    size = system.resident_bytes() - OPENED_BYTES + json_bytes(preparation)
    for each in (model, *(model.halves or ())):
        each.startup_bytes = max(each.startup_bytes, size)


def _refusal(
    model: Model, first: Need, labelled: Sequence[Path], unlabelled: Sequence[Path]
) -> InputError:
    needs = [first]
    for path in filter(_is_pictures, labelled):
        needs += _decoding_needs(model, [path], labelled=True)
    if paths := list(filter(_is_pictures, unlabelled)):
        needs += _decoding_needs(model, paths, labelled=False)
    worst = max(needs, key=lambda need: need.peak)
    # The next run will have measured the rest anew, and may have more data open by then.
    opening = max(worst.peak, system.peak_resident_bytes()) + 2 * NOISE_BYTES
    running = Planning(usual_jobs(model, model.spec.model.batch_size)).smallest_budget
    error = unmet(model, max(opening, running))
    if running > opening:
        return error
    return InputError(worst.where, f"{worst}, so {error.cause}", error.hint)


def _is_pictures(path: Path) -> bool:
    return kind_of(path) == "pictures" and path.exists()


def _decoding_needs(model: Model, paths: list[Path], labelled: bool) -> list[Need]:
    from nntcli.data.picture_folders import survey
    from nntcli.data.pictures import decoding_need

    found = survey(paths, labelled)
    if labelled:
        count_data(model, Preparation(classes=list(found.classes)))
    return [decoding_need(paths, found, port.shape, labelled) for port in model.ports.inputs]
