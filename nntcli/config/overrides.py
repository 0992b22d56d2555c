"""Overrides from the command line: `--set SECTION.KEY=VALUE`, and shorthands such as `--epochs`."""

from collections.abc import Iterable
from typing import NamedTuple

from nntcli.config.backbone import EVERY_LAYER_KEYS
from nntcli.config.source import (
    SPECIAL_SECTIONS,
    Document,
    Entry,
    Notice,
    Origin,
    Section,
    normalized_name,
    special_name,
)
from nntcli.errors import InputError


class Override(NamedTuple):
    section: str
    key: str
    entry: Entry


def parse_override(setting: str, option: str = "") -> Override:
    origin = Origin(option or f"--set {setting}")
    target, equals, text = setting.partition("=")
    section, _, key = normalized_name(target).rpartition(".")
    if not (section and key and equals):
        raise InputError(origin, "expected SECTION.KEY=VALUE", "For example: --set model.epochs=5")
    return Override(special_name(section) or section, key, Entry(text.strip(), origin))


def apply_overrides(document: Document, overrides: Iterable[Override]) -> list[Override]:
    """Applies the overrides, and returns those whose section the document does not have.

    An override with an empty value removes the key.
    """
    unmatched = []
    for override in overrides:
        name, key, entry = override
        sections = [layer for layer in document.layers if _is_meant(layer, name, key)]
        if not sections and name in SPECIAL_SECTIONS:
            empty = Section(name, entry.origin, document.dialect)
            sections = [document.special.setdefault(name, empty)]
        if not sections:
            unmatched.append(override)
        for section in sections:
            section.entries[key] = entry
            if not entry.text:
                del section.entries[key]
    return unmatched


def _is_meant(layer: Section, name: str, key: str) -> bool:
    """Whether a setting of `name` is for the layer. `block/gate` means that of every repeat."""
    name = layer.numbered(name)
    if key in EVERY_LAYER_KEYS and layer.backbone and layer.name.startswith(f"{name}/"):
        return True
    return layer.name == name


def inherit(section: Section, key: str, entry: Entry, notice: Notice) -> None:
    """Copies a key that was given elsewhere into its proper section.

    If the section already has the key, it keeps its value, unless `entry` is from the command line.
    """
    own = section.entries.setdefault(key, entry)
    if entry.origin.is_command_line:
        section.entries[key] = entry
    elif own.text != entry.text and not own.origin.is_command_line:
        notice(f"{entry.origin}: '{key}' is ignored; the one at {own.origin} is used.")
