"""A model file as text: sections of keys, before any value has a type."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from nntcli.errors import InputError

MOST_FILE_BYTES = 4 * 2**20
YAML_SUFFIXES = (".yaml", ".yml")

DATA_SECTIONS = ("train_set", "valid_set", "test_set")
SPECIAL_SECTIONS = ("model", "optimizer", "learningratescheduler", "dataset", *DATA_SECTIONS)
SUGGESTED_SECTIONS = ("model", "optimizer", "learning_rate_scheduler", *DATA_SECTIONS)

Notice = Callable[[str], None]
"""Is told, in one line, of something that was accepted but may surprise."""


class Origin(NamedTuple):
    """Where a value was written, and where its relative paths start."""

    source: str
    line: int = 0
    folder: Path = Path()

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source

    @property
    def is_command_line(self) -> bool:
        return self.source.startswith("--")


class Entry(NamedTuple):
    text: str
    origin: Origin
    is_implied: bool = False  # by a block, and not written


class Dialect(NamedTuple):
    """What a file format means by silence. The typed declarations hold YAML's answers."""

    defaults: Mapping[str, Mapping[str, str]]  # by layer type, or special section
    refused: Mapping[tuple[str, str], str]  # (layer type, key): what to do instead
    lists_in_execution_order: bool  # the inputs and labels; otherwise as written
    is_strict: bool  # it refuses likely mistakes that NNTrainer accepts
    separator: str  # between a key and its value

    def setting(self, key: str, value: object) -> str:
        """As a message quotes it."""
        return f"`{key}{self.separator}{value}`"


class SectionError(InputError):
    """A mistake in one key of a section."""

    key = ""
    problem = ""  # the cause, without the section's name
    is_consequence = False  # of another mistake, so that it needs no message of its own


@dataclass
class Section:
    name: str
    origin: Origin
    dialect: Dialect
    entries: dict[str, Entry] = field(default_factory=dict)
    backbone: "Section | None" = None  # the outermost section that it came in through
    is_partial: bool = False  # a mistake was found in it, which may be why a key is absent

    @property
    def type(self) -> str:
        return plain_name(self.entries["type"].text) if "type" in self.entries else ""

    def origin_of(self, key: str) -> Origin:
        return self.entries[key].origin if key in self.entries else self.origin

    def error(self, key: str, cause: str, hint: str = "") -> SectionError:
        error = SectionError(self.origin_of(key), f"[{self.name}] {cause}", hint)
        error.key, error.problem = key, cause
        error.is_consequence = self.is_partial and key not in self.entries
        return error


class Document(NamedTuple):
    special: dict[str, Section]
    layers: list[Section]
    dialect: Dialect


def plain_name(text: str) -> str:
    """Names have no case and no spaces, and an accent has one encoding."""
    name = "".join(text.lower().split())
    if name.isascii():
        return name
    import unicodedata

    return unicodedata.normalize("NFC", name)


def is_within(layer: str, name: str) -> bool:
    """`layer4` also names `layer4.0.conv1`, and a block names its layers."""
    return layer == name or layer.startswith((f"{name}.", f"{name}/"))


def special_name(text: str) -> str | None:
    """The special section that a name means, with or without underscores."""
    return next((s for s in SPECIAL_SECTIONS if s.replace("_", "") == text.replace("_", "")), None)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(path, f"cannot read the model: {error.strerror}") from None
    if len(text) > MOST_FILE_BYTES:
        raise InputError(path, f"a model file may have at most {MOST_FILE_BYTES // 2**20} MiB")
    if "\0" in text:
        raise InputError(path, "this is not UTF-8 text", "Save it with the encoding UTF-8.")
    return text
