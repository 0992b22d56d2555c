"""The memory budget, as seen by the work that comes before a plan, such as decoding the data.

Resident memory belongs to the whole process, so the budget is a context, which children inherit.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from nntcli import system
from nntcli.errors import InputError
from nntcli.wording import size_text

_budget: ContextVar[int | None] = ContextVar("budget", default=None)


class Need(NamedTuple):
    """Some work, the memory that it takes, and what the run holds when it starts."""

    where: str
    work: str
    size: int
    held: int

    @property
    def peak(self) -> int:
        return self.held + self.size

    def __str__(self) -> str:
        return f"{self.work} takes {size_text(self.size)}"


class OverBudgetError(Exception):
    """The work was not started. Whoever set the budget turns this into a refusal."""

    def __init__(self, need: Need) -> None:
        super().__init__(need)
        self.need = need


@contextmanager
def allowing(budget: int | None) -> Iterator[None]:
    token = _budget.set(budget)
    try:
        yield
    finally:
        _budget.reset(token)


def check_room(need: Need) -> None:
    """Refuses work that takes more than the budget, or else the machine, has left."""
    budget = _budget.get()
    if budget and need.peak > budget:
        raise OverBudgetError(need)
    if need.peak > (available := system.available_bytes()):
        raise InputError(need.where, f"{need}, but only {size_text(available)} is available")
