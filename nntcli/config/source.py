"""The untyped form of a model file, common to INI and YAML: sections of keys with text values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nntcli.errors import InputError

MAX_FILE_BYTES = 4 * 2**20
YAML_SUFFIXES = (".yaml", ".yml")

DATA_SECTIONS = ("train_set", "valid_set", "test_set")
SPECIAL_SECTIONS = ("model", "optimizer", "learningratescheduler", "dataset", *DATA_SECTIONS)
SUGGESTED_SECTIONS = ("model", "optimizer", "learning_rate_scheduler", *DATA_SECTIONS)

Notice = Callable[[str], None]
"""A callback that receives a one-line warning about something that was accepted."""


class Origin(NamedTuple):
    """The file and line, or option, where a value was given. Relative paths start at `folder`."""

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
    is_implied: bool = False  # generated when a block was expanded, not written by the user


class Dialect(NamedTuple):
    """How a file format differs from the declared keys, whose defaults are those of YAML."""

    defaults: Mapping[str, Mapping[str, str]]  # by layer type or section name; "*" is for all
    refused: Mapping[tuple[str, str], str]  # maps (layer type, key) to what to do instead
    lists_in_execution_order: bool  # the order of inputs and labels; if false, as written
    is_strict: bool  # whether it refuses likely mistakes that NNTrainer accepts
    separator: str  # between a key and its value

    def setting(self, key: str, value: object) -> str:
        """Formats a key and its value in this format's syntax, for a message."""
        return f"`{key}{self.separator}{value}`"


class SectionError(InputError):
    """A mistake in one key of a section."""

    key = ""
    problem = ""  # the cause, without the section's name
    is_consequence = False  # whether it follows from another mistake, and so need not be reported


@dataclass
class Section:
    """A layer, or a special section such as [model], with its entries as text."""

    name: str
    origin: Origin
    dialect: Dialect
    entries: dict[str, Entry] = field(default_factory=dict)
    backbone: "Section | None" = None  # the outermost backbone section that included this layer
    is_partial: bool = False  # whether a line could not be read, which may explain a missing key
    layers: "list[Section] | None" = None  # of a block that is written in place
    unnumbered_name: str = ""  # in a repeated block: `block/gate` for `block7/gate`

    @property
    def is_backbone(self) -> bool:
        """Whether it stands for other layers: those of a file, or its own `layers`."""
        return "backbone" in self.entries or self.layers is not None

    @property
    def type(self) -> str:
        return normalized_name(self.entries["type"].text) if "type" in self.entries else ""

    def numbered(self, name: str) -> str:
        """Adds the numbers of this layer's repeats to a name that leaves them out.

        For the layer `block7/gate`, `block` becomes `block7`, and `block/up` becomes `block7/up`.
        """
        parts = name.split("/")
        own = zip(self.unnumbered_name.split("/"), self.name.split("/"), strict=False)
        for index, (unnumbered, numbered) in enumerate(islice(own, len(parts))):
            if unnumbered and parts[index] == unnumbered:
                parts[index] = numbered
        return "/".join(parts)

    def origin_of(self, key: str) -> Origin:
        return self.entries[key].origin if key in self.entries else self.origin

    def error(self, key: str, cause: str, hint: str = "") -> SectionError:
        """Returns an error located at the key's line, or at the section if the key is absent."""
        error = SectionError(self.origin_of(key), f"[{self.name}] {cause}", hint)
        error.key, error.problem = key, cause
        error.is_consequence = self.is_partial and key not in self.entries
        return error


class Document(NamedTuple):
    special: dict[str, Section]
    layers: list[Section]
    dialect: Dialect


def normalized_name(text: str) -> str:
    """Normalizes a name: lower case, no whitespace, and Unicode's composed form (NFC)."""
    name = "".join(text.lower().split())
    if name.isascii():
        return name
    import unicodedata

    return unicodedata.normalize("NFC", name)


def is_within(layer: str, name: str) -> bool:
    """Whether `layer` is `name` or is nested in it, like `layer4.0.conv1` or `block/dense`."""
    return layer == name or layer.startswith((f"{name}.", f"{name}/"))


def special_name(text: str) -> str | None:
    """Returns the special section that `text` names, ignoring underscores, or None."""
    return next((s for s in SPECIAL_SECTIONS if s.replace("_", "") == text.replace("_", "")), None)


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(path, f"cannot read the model: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise InputError(path, f"a model file may have at most {MAX_FILE_BYTES // 2**20} MiB")
    if "\0" in text:
        raise InputError(path, "this is not UTF-8 text", "Save it with the encoding UTF-8.")
    return text
