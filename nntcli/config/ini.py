"""Reads NNTrainer's INI files. Python's configparser has other rules, and keeps no line numbers."""

import re
from collections.abc import Iterator
from pathlib import Path

from nntcli.config.mistakes import Mistakes
from nntcli.config.overrides import Override, apply_overrides
from nntcli.config.source import (
    SPECIAL_SECTIONS,
    Dialect,
    Document,
    Entry,
    Notice,
    Origin,
    Section,
    normalized_name,
    read_text,
    special_name,
)
from nntcli.errors import InputError

# Existing files rely on these defaults of NNTrainer's, though few people would expect them.
INI = Dialect(
    defaults={
        "model": {"batch_size": "1"},
        "optimizer": {"layer_decay": "add"},
        "pooling2d": {"stride": "1"},
        "batch_normalization": {"momentum": "0.99"},
        "concat": {"axis": "nntrainer"},
        "lstm": {"reverse_summary": "last_step"},
        "backbone": {"trainable": "true"},
        "dropout": {"dropout_rate": "0"},
        "*": {"weight_regularizer_constant": "1"},
    },
    refused={},
    lists_in_execution_order=True,
    is_strict=False,
    separator=" = ",
)

HEADER = re.compile(r"\[([^\]]*)\]\s*([#;].*)?")
VALUE = re.compile(r""""([^"]*)|'([^']*)|([^#;]*)""")


def read_ini(path: Path, notice: Notice, mistakes: Mistakes) -> Document:
    sections: dict[str, Section] = {}
    preamble: list[Override] = []
    section = None
    for number, line in _statements(read_text(path)):
        origin = Origin(str(path), number, path.parent)
        if header := HEADER.fullmatch(line):
            if name := normalized_name(header[1]):
                if name in sections:
                    notice(f"{origin}: [{name}] is merged with the one at {sections[name].origin}.")
                section = sections.setdefault(name, Section(name, origin, INI))
            continue
        try:
            settings = list(_settings(line, origin))
        except InputError as error:
            if section is None or line.startswith("[") or re.fullmatch(r"[^\[]*\]", line):
                raise  # it is unknown which section the next lines belong to
            mistakes.add(error)
            section.is_partial = True
            continue
        for key, text in settings:
            if section is None:
                # NNTrainer skips these lines, so they can hold keys that it would refuse.
                name, _, own_key = key.partition(".")
                if (special_section := special_name(name)) and own_key:
                    preamble.append(Override(special_section, own_key, Entry(text, origin)))
                else:
                    notice(f"{origin}: '{key}' comes before the first [section], and is ignored.")
                continue
            if key in section.entries:
                notice(f"{origin}: '{key}' replaces the one at {section.origin_of(key)}.")
            section.entries[key] = Entry(text, origin)
    special = {name: sections.pop(name) for name in SPECIAL_SECTIONS if name in sections}
    document = Document(special, list(sections.values()), INI)
    apply_overrides(document, preamble)
    return document


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yields (line number, text), without blanks and comments, and with continued lines joined."""
    pieces: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        line = line.rstrip()
        pieces.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if (statement := "".join(pieces).strip()) and statement[0] not in "#;":
                yield number - len(pieces) + 1, statement
            pieces.clear()


def _settings(line: str, origin: Origin) -> Iterator[tuple[str, str]]:
    """Yields the (key, value) of a line, or several if they are joined by `|`."""
    first_key, equals, rest = line.partition("=")
    match = VALUE.match(rest.strip())
    assert match
    unquoted = match[match.lastindex or 0]  # without quotes and without a trailing comment
    for setting in (first_key + equals + unquoted).split("|"):
        key, equals, value = setting.partition("=")
        if not equals or not key.strip():
            hint = "Write `key = value`, `[section]` or a comment that starts with #."
            raise InputError(origin, f"cannot understand '{line[:80]}'", hint)
        yield normalized_name(key), value.strip()
