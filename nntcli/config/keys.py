"""Fills typed dataclasses from sections. A field's annotation is its key's only declaration."""

import os
from collections.abc import Collection, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar, dataclass_transform
from typing import get_args as arguments_of
from typing import get_origin as origin_of

from nntcli.config.source import Section
from nntcli.config.values import Kind, require
from nntcli.wording import nearest

T = TypeVar("T")


class Key(NamedTuple):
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
    def parse(cls, section: Section, others: Collection[str] = (), kind: str = "") -> Self:
        """`others` are the keys that someone else reads; `kind` picks the dialect's defaults."""
        declared = cls.declared()
        for name in section.entries:
            if name not in declared and name not in others:
                raise section.error(
                    name, f"unknown key '{name}'", nearest(name, [*declared, *others])
                )
            instead = section.dialect.refused.get((kind, name))
            if instead and section.entries[name].text.lower() != "nntrainer":
                raise section.error(name, f"'{name}' is only for NNTrainer's INI files", instead)
        defaults = section.dialect.defaults
        texts = {**defaults.get("*", {}), **defaults.get(kind or section.name, {})}
        texts |= {name: entry.text for name, entry in section.entries.items()}
        for name, key in declared.items():
            if key.default is MISSING and name not in texts:
                raise section.error(name, f"needs '{name}'", f"Add it: {key.kind.description}.")
        given = declared.keys() & texts.keys()
        return cls(
            **{name: _convert(section, name, texts[name], declared[name]) for name in sorted(given)}
        )

    @classmethod
    @cache
    def declared(cls) -> dict[str, Key]:
        return {field.name: _declaration(field) for field in fields(cls)}

    def values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def unusual(self) -> dict[str, Any]:
        """The values that are not the declared defaults."""
        declared = self.declared()
        return {
            key: value for key, value in self.values().items() if value != declared[key].default
        }


def choose(section: Section, options: Mapping[str, T], what: str, default: str = "") -> T:
    """The option that the section's `type` names."""
    name = section.type or default
    if not name:
        raise section.error("type", "needs 'type'", nearest("", options))
    if name not in options:
        raise section.error("type", f"unknown {what} '{name}'", nearest(name, options))
    return options[name]


def _declaration(field: Field[Any]) -> Key:
    annotation = field.type
    if origin_of(annotation) not in (Annotated, Literal):
        annotation = arguments_of(annotation)[0]  # X | None
    if origin_of(annotation) is Annotated:
        return Key(arguments_of(annotation)[1], (), field.default, arguments_of(annotation)[0])
    choices = arguments_of(annotation)
    kind = Kind(
        f"one of {', '.join(choices)}", lambda text: require(text.lower(), text.lower() in choices)
    )
    return Key(kind, choices, field.default)


def _convert(section: Section, name: str, text: str, key: Key) -> Any:
    try:
        value = key.kind.convert(text)
    except ValueError:
        hint = (
            nearest(text.lower(), key.choices) if key.choices else f"Give {key.kind.description}."
        )
        raise section.error(name, f"'{text[:80]}' is not a valid {name}", hint) from None
    if isinstance(value, Path):
        return section.origin_of(name).folder / os.path.expanduser(value)  # noqa: PTH111
    return value
