"""Works out what an unknown name in a model file was meant to be."""

from collections.abc import Collection
from typing import NamedTuple

from nntcli.config.foreign_names import FOREIGN_NAMES, Row
from nntcli.config.source import Dialect
from nntcli.wording import choices, closest, letters_and_digits


class Suggestion(NamedTuple):
    name: str | None  # the valid name that was meant, if there is one
    hint: str


def suggest(
    what: str, name: str, valid: Collection[str], dialect: Dialect, owner: str = ""
) -> Suggestion:
    """Returns the valid name that `name` probably means, and a hint that says so.

    `what` is a key of FOREIGN_NAMES. For a key, `owner` is its layer type or its section.

    Names from other frameworks are looked up before misspellings, because they may resemble a name
    with another meaning: `silu` means `swish`, and is not a misspelt `selu`.
    """
    # There are too many layer types for one line.
    listing = "`nntcli schema` lists the types." if what == "layer type" else choices(valid)
    wanted = letters_and_digits(name.rpartition(".")[2])  # without a module, as in nn.Linear
    for each in valid:
        if letters_and_digits(each) == wanted:
            return Suggestion(each, f"Did you mean '{each}'?")
    rows = [
        row
        for row in FOREIGN_NAMES.get(what, ())
        if wanted in map(letters_and_digits, row.foreign.split())
        and (not row.only_in or owner in row.only_in.split())
    ]
    for row in sorted(rows, key=lambda row: row.native not in valid):
        if not row.native:
            return Suggestion(None, row.note or f"nntcli has no such {what}. {listing}")
        if row.native in valid:
            return Suggestion(row.native, _advice(row, f"'{row.native}'", dialect))
        if row.section:
            target = f"'{row.native}' in the {row.section} section"
            return Suggestion(None, _advice(row, target, dialect))
    if not rows and (match := closest(name, valid)):
        return Suggestion(match, f"Did you mean '{match}'?")
    return Suggestion(None, listing)


def _advice(row: Row, target: str, dialect: Dialect) -> str:
    settings = " and ".join(dialect.setting(key, value) for key, value in row.settings.items())
    advice = f"Use {target} with {settings}." if settings else f"Use {target}."
    return f"{advice} {row.note}" if row.note else advice
