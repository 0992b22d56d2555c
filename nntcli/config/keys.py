"""Parses sections into typed dataclasses. Each key is declared once, as an annotated field."""

import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, dataclass_transform
from typing import get_args as arguments_of
from typing import get_origin as origin_of

from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Section
from nntcli.config.suggestions import suggest
from nntcli.config.unsupported import refuse_unsupported
from nntcli.config.values import Kind, require
from nntcli.errors import InputError
from nntcli.wording import choices

T = TypeVar("T")

INERT_LAYER_KEYS = {("flatten", "target_shape"), ("lstm", "max_timestep")}
"""(layer type, key) pairs that have no effect, and are accepted because NNTrainer accepts them."""


class Key(NamedTuple):
    """The declaration of one key, as read from its field's annotation and default."""

    kind: Kind
    choices: tuple[str, ...]
    default: object  # MISSING if the key is required
    type: object = str


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class Keys:
    """Subclasses are frozen dataclasses with a field for each key."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)

    @classmethod
    def parse(
        cls,
        section: Section,
        others: Collection[str] = (),
        kind: str = "",
        inert: Collection[str] = (),
    ) -> Self:
        """Converts the section's entries, and raises all of its mistakes together.

        `kind` selects the dialect's defaults. `others` are keys of the section that other code
        reads. `inert` keys are accepted too, but have no effect, so they are never suggested.
        """
        declared, owner = cls.declared(), kind or section.name
        defaults = section.dialect.defaults
        texts = {**defaults.get("*", {}), **defaults.get(owner, {})}
        texts = {name: text for name, text in texts.items() if name in declared}
        texts |= {name: entry.text for name, entry in section.entries.items()}
        values, misspelt = {}, set()
        with Mistakes() as mistakes:
            for name, text in texts.items():
                instead = section.dialect.refused.get((kind, name))
                if instead and text.lower() != "nntrainer":
                    cause = f"'{name}' is only for NNTrainer's INI files"
                    mistakes.add(section.error(name, cause, instead))
                elif name in declared:
                    try:
                        values[name] = _convert(section, name, text, declared[name])
                    except InputError as error:
                        mistakes.add(error)
                elif name not in others and name not in inert:
                    useful = [key for key in (*declared, *others) if _has_effect(owner, key)]
                    meant, hint = suggest("key", name, useful, section.dialect, owner)
                    misspelt.add(meant)
                    mistakes.add(section.error(name, f"unknown key '{name[:80]}'", hint))
            for name, key in declared.items():
                if key.default is MISSING and name not in texts and name not in misspelt:
                    hint = f"Add it: {key.kind.description}."
                    mistakes.add(section.error(name, f"needs '{name}'", hint))
        return cls(**values)

    @classmethod
    @cache
    def declared(cls) -> dict[str, Key]:
        return {field.name: _declaration(field) for field in fields(cls)}

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def unusual(self) -> dict[str, Any]:
        """Returns the values that differ from their declared defaults."""
        declared = self.declared()
        return {
            key: value for key, value in self.values().items() if value != declared[key].default
        }


def choose(section: Section, options: Mapping[str, T], what: str, default: str = "") -> T:
    """Returns the option that the section's `type` names. `what` is its noun in messages."""
    name = section.type or default
    if not name:
        raise section.error("type", "needs 'type'", choices(options))
    if name not in options:
        hint = suggest(what, name, options, section.dialect).hint
        raise section.error("type", f"unknown {what} '{name[:80]}'", hint)
    return options[name]


def _has_effect(owner: str, key: str) -> bool:
    return key not in ("buffer_size", "engine") and (owner, key) not in INERT_LAYER_KEYS


def _declaration(field: Field[Any]) -> Key:
    annotation = field.type
    if origin_of(annotation) not in (Annotated, Literal):
        annotation = arguments_of(annotation)[0]  # X | None
    if origin_of(annotation) is Annotated:
        return Key(arguments_of(annotation)[1], (), field.default, arguments_of(annotation)[0])
    words = arguments_of(annotation)

    def convert(text: str) -> str:
        return require(text.lower(), text.lower() in words)

    kind = Kind(f"one of {', '.join(words)}", convert)
    return Key(kind, words, field.default)


def _convert(section: Section, name: str, text: str, key: Key) -> Any:
    refuse_unsupported(section, name)
    try:
        value = key.kind.convert(text)
    except ValueError:
        hint = f"Give {key.kind.description}."
        if key.choices:
            hint = suggest(name.rpartition("_")[2], text, key.choices, section.dialect).hint
        raise section.error(name, f"'{text[:80]}' is not a valid {name}", hint) from None
    if isinstance(value, Path):
        return section.origin_of(name).folder / os.path.expanduser(value)  # noqa: PTH111
    return value
