"""The value of `augment`: which random changes training makes to pictures, and how large."""

from contextlib import suppress
from typing import Annotated, NamedTuple

from nntcli.config.values import Kind, flag, items, number, require

LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in grey, as in Pillow."""

USUAL_AMOUNTS = {"crop": 0.1, "rotate": 10.0, "color": 0.2, "flip": 0.5}
LARGEST_AMOUNTS = {"crop": 0.4, "rotate": 180.0, "color": 1.0, "flip": 1.0}


class Change(NamedTuple):
    name: str
    amount: float

    def __str__(self) -> str:
        is_usual = self.amount == USUAL_AMOUNTS[self.name]
        return self.name if is_usual else f"{self.name}={self.amount!r}".removesuffix(".0")


USUAL_CHANGES = tuple(Change(name, USUAL_AMOUNTS[name]) for name in ("crop", "rotate", "color"))
"""Without `flip`, because a mirrored digit, letter or arrow is another one, or none."""


def _change(text: str) -> Change:
    name, is_stated, stated = (part.strip() for part in text.partition("="))
    name = name.replace("colour", "color")
    require(name, name in USUAL_AMOUNTS)
    amount = number(stated) if is_stated else USUAL_AMOUNTS[name]
    return require(Change(name, amount), 0 <= amount <= LARGEST_AMOUNTS[name])


def _changes(text: str) -> tuple[Change, ...]:
    with suppress(ValueError):
        return USUAL_CHANGES if flag(text or "false") else ()
    changes = [_change(item) for item in items(text.lower())]
    require(changes, len(dict(changes)) == len(changes))
    amounts = dict(changes)
    return tuple(Change(name, amounts[name]) for name in USUAL_AMOUNTS if amounts.get(name))


Changes = Annotated[
    tuple[Change, ...],
    Kind(
        "true, false, or a list such as [crop, rotate=30], of crop (up to 0.4), rotate (up to "
        "180), color and flip (up to 1)",
        _changes,
    ),
]
