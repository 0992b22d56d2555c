"""Chooses which of a table's columns is the text, and which are its labels."""

from pathlib import Path

from nntcli.config.data_sets import TableKeys
from nntcli.data.tables.columns import ignored_positions, stated_positions
from nntcli.data.tables.identifiers import is_identifier_name
from nntcli.data.tables.source import Source
from nntcli.errors import InputError, KeyHint
from nntcli.wording import listed


def stated_field(path: Path, keys: TableKeys) -> str | None:
    """The column or key of the text, if `columns` names it."""
    if len(keys.columns) > 1:
        cause = "'columns' lists several, but a model with a tokenizer reads one text"
        raise InputError(path, cause, "Name one, or join them in the file.")
    return keys.columns[0] if keys.columns else None


def text_candidates(source: Source) -> list[int]:
    """The columns that may be the text: that in `columns`, that named text, or all with words."""
    if stated_field(source.path, source.keys):
        return stated_positions(source, "columns")
    labels = source.find("label")
    free = [position for position in _free_positions(source) if position not in labels]
    named = [position for position in source.find("text") if position in free]
    return named or [position for position in free if not source.layout.is_numeric[position]]


def text_position(source: Source, has_labels: bool) -> int:
    if not source.positions:
        hint = 'Write each line as {"text": "...", "label": "..."}.'
        raise InputError(source.path, "it has only lists and objects, and no single text", hint)
    candidates = text_candidates(source)
    if has_labels and len(candidates) > 1 and not source.keys.label:
        labels = label_positions(source, text=None)
        candidates = [position for position in candidates if position not in labels]
    if len(candidates) != 1:
        names = listed((source.layout.names[position] for position in source.positions), 10)
        cause = f"cannot tell which of its columns ({names}) holds the text"
        raise InputError(source.path, cause, KeyHint("Name it in {}.", "columns"))
    return candidates[0]


def language_field(source: Source) -> str | None:
    """The column of a table that a language model learns, unless it has prompts."""
    if "prompt" in source.layout.names and not source.keys.columns:
        return None
    return source.layout.names[text_position(source, has_labels=False)]


def label_positions(source: Source, text: int | None) -> list[int]:
    """The columns in `label`, or else the one named label, or else the last that is free."""
    if stated := stated_positions(source, "label"):
        if text in stated:
            cause = "the same column is both the text and the label"
            raise InputError(source.path, cause, KeyHint("Change {} or {}.", "label", "columns"))
        return stated
    free = [position for position in _free_positions(source) if position != text]
    return [position for position in source.find("label") if position in free] or free[-1:]


def _free_positions(source: Source) -> list[int]:
    """The columns that no key gives a role, and that are no identifiers."""
    taken = {*ignored_positions(source), *stated_positions(source, "label")}
    names = source.layout.names
    return [n for n in source.positions if n not in taken and not is_identifier_name(names[n])]
