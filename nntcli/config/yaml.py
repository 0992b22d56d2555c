"""Reads YAML models. Only the node tree is parsed, so scalars stay text and no tag runs code."""

import re
from collections import Counter
from pathlib import Path

import yaml

from nntcli.config.mistakes import Mistakes
from nntcli.config.source import (
    DATA_SECTIONS,
    SUGGESTED_SECTIONS,
    Dialect,
    Document,
    Entry,
    Origin,
    Section,
    normalized_name,
    read_text,
    special_name,
)
from nntcli.config.suggestions import suggest
from nntcli.config.values import NAME
from nntcli.errors import InputError

YAML = Dialect(
    defaults={},
    refused={("input", "standardization"): "Give `mean` and `std` in the data set instead."},
    lists_in_execution_order=False,
    is_strict=True,
    separator=": ",
)

MAX_VALUES = 1_000_000
"""Limits the size of a file after its aliases are expanded."""

LINE_START = re.compile(r"^[- \xa0]*(\w+:\xa0)?", re.MULTILINE)

PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}

MAIN_KEYS = {"model": "loss", **dict.fromkeys(DATA_SECTIONS, "path")}
"""The key to suggest when a section is a single value. For other sections it is `type`."""

Pairs = dict[str, tuple[Origin, yaml.Node]]


def read_yaml(path: Path, mistakes: Mistakes, text: str | None = None) -> Document:
    # Text that is pasted from a web page may have no-break spaces, which YAML takes for letters.
    text = LINE_START.sub(lambda start: start[0].replace("\xa0", " "), text or read_text(path))
    try:
        return _Reader(path, text, mistakes).document(yaml.compose(text, yaml.BaseLoader))
    except yaml.YAMLError as error:
        raise _syntax_error(path, error) from None
    except RecursionError:
        raise InputError(path, "values are nested too deeply, or contain themselves") from None


def _syntax_error(path: Path, error: yaml.YAMLError) -> InputError:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        cause = f"not valid YAML: {str(error).splitlines()[0]}"
        return InputError(path, cause, "Save it as UTF-8.")
    hint = "Indent with spaces, start a section's keys in one column, and write `key: value`."
    is_enclosed = re.search("flow mapping|flow sequence|quoted", error.context or "")
    if is_enclosed and error.context_mark:
        line = error.context_mark.line + 1
        hint = f"Check the commas, and that the bracket or quote on line {line} is closed."
    origin = Origin(str(path), error.problem_mark.line + 1)
    if "single document" in (error.context or ""):
        return InputError(origin, "a second YAML document starts here", "Remove the `---`.")
    return InputError(origin, f"not valid YAML: {error.problem}", hint)


class _Reader:
    def __init__(self, path: Path, text: str, mistakes: Mistakes) -> None:
        self._path, self._source, self._mistakes = path, text, mistakes
        self._values_read = 0

    def document(self, root: yaml.Node | None) -> Document:
        special: dict[str, Section] = {}
        layers: list[Section] = []
        if isinstance(root, yaml.SequenceNode):
            hint = "Put the line `layers:` before it."
            raise InputError(self._visit(root), "the file is a list, without any section", hint)
        pairs = self._mapping(root) if root else {}
        for key, (origin, node) in pairs.items():
            name = key if key == "layers" else special_name(key)
            if name is None:
                name = self._unknown_section(key, origin, node)
                if name is None or name in pairs:
                    continue
            if name == "layers":
                layers = self._layers(node)
            else:
                special[name] = self._section(name, origin, node)
        return Document(special, layers, YAML)

    def _unknown_section(self, key: str, origin: Origin, node: yaml.Node) -> str | None:
        """Reports the section, and returns the one probably meant so that its keys get checked."""
        meant, hint = suggest("section", key, (*SUGGESTED_SECTIONS, "layers"), YAML)
        if isinstance(node, yaml.ScalarNode):  # it may be a key that lacks its section
            hint = suggest("key", key, (), YAML, owner="model").hint or hint
        self._mistakes.add(InputError(origin, f"unknown section '{key[:80]}'", hint))
        if meant == "layers":
            return meant if isinstance(node, yaml.SequenceNode) else None
        return special_name(meant) if meant and isinstance(node, yaml.MappingNode) else None

    def _layers(self, node: yaml.Node) -> list[Section]:
        if not isinstance(node, yaml.SequenceNode):
            hint = "Start each with `- `."
            self._mistakes.add(InputError(self._visit(node), "'layers' must be a list", hint))
            return []
        layers = [self._section("", self._visit(item), item) for item in node.value]
        named: dict[str, Section] = {}
        for layer in layers:
            if entry := layer.entries.pop("name", None):
                name = normalized_name(entry.text)
                if special_name(name):
                    cause = f"the name '{name}' is reserved for a special section"
                    self._mistakes.add(InputError(entry.origin, cause, "Rename the layer."))
                elif (first := named.setdefault(name, layer)) is not layer:
                    cause = f"the name '{name}' is taken by the layer at {first.origin}"
                    self._mistakes.add(InputError(entry.origin, cause, "Rename one of them."))
                    continue
                layer.name = name
        # A layer without a name gets its type and the first free number, as in conv2d0.
        counts: Counter[str] = Counter()
        for layer in layers:
            if layer.name:
                continue
            kind = layer.type if NAME.fullmatch(layer.type) else "layer"
            if layer.layers is not None:
                kind = "block"
            while f"{kind}{counts[kind]}" in named:
                counts[kind] += 1
            layer.name = f"{kind}{counts[kind]}"
            named[layer.name] = layer
        return layers

    def _section(self, name: str, origin: Origin, node: yaml.Node) -> Section:
        section = Section(name, origin, YAML)

        def refuse(place: Origin, cause: str, hint: str) -> None:
            self._mistakes.add(InputError(place, cause, hint))
            section.is_partial = True

        if not isinstance(node, yaml.MappingNode):
            if node.value or not name:  # a special section may be empty
                key = MAIN_KEYS.get(name, "type")
                value = node.value[:80] if isinstance(node, yaml.ScalarNode) else "..."
                refuse(origin, "expected `key: value` pairs here", f"Write `{{{key}: {value}}}`.")
            return section
        for key, (place, value) in self._mapping(node).items():
            if self._lacks_colon(value):
                hint = "Inside braces, put a list in brackets, as in [3, 3]."
                if ":" in key or "=" in key:
                    hint = "Write `key: value`, with a space after the colon."
                if not section.is_partial:  # the list's later items would repeat this error
                    refuse(place, f"'{key[:80]}' has no value", hint)
            elif key == "layers" and not name:
                section.layers = self._layers(value)
                section.is_partial |= not isinstance(value, yaml.SequenceNode)
            elif (text := self._text(value)) is None:
                cause = f"expected a value or a list of values for '{key[:80]}'"
                refuse(place, cause, _nesting_hint(name, key))
            elif key == "name" or not _is_null(value):
                section.entries[key] = Entry(text, place)
        return section

    def _lacks_colon(self, value: yaml.Node) -> bool:
        """YAML reads `{size: 3, 3}` as two keys, the second with an empty value."""
        start, end = value.start_mark.index, value.end_mark.index
        return start == end and self._source[start - 1] != ":"

    def _mapping(self, node: yaml.Node) -> Pairs:
        """Returns the pairs of a mapping, including those that it merges in with `<<`."""
        origin = self._visit(node)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(origin, "expected `key: value` pairs here")
        inherited: Pairs = {}
        own: Pairs = {}
        for key_node, value in node.value:
            key, place = normalized_name(self._text(key_node) or ""), self._visit(key_node)
            if key == "<<":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in reversed(bases):
                    inherited |= self._mapping(base)
            elif key in own and not self._lacks_colon(value):
                cause = f"'{key}' is given twice"
                self._mistakes.add(InputError(place, cause, "Remove one of them."))
            else:
                own[key] = place, value
        return inherited | own

    def _text(self, node: yaml.Node) -> str | None:
        """Returns a scalar, or a list of scalars joined by commas. Anything else gives None."""
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        for item in items:
            self._visit(item)
            if not isinstance(item, yaml.ScalarNode):
                return None
        return ",".join(item.value.strip() for item in items)

    def _visit(self, node: yaml.Node) -> Origin:
        """Checks a node's tag, counts it against the size limit, and returns its origin."""
        origin = Origin(str(self._path), node.start_mark.line + 1, self._path.parent)
        self._values_read += 1
        if isinstance(node.value, str):
            self._values_read += len(node.value) // 16  # long text counts as several values
        if self._values_read > MAX_VALUES:
            raise InputError(origin, f"aliases expand to more than {MAX_VALUES:,} values")
        if node.tag not in PLAIN_TAGS:
            raise InputError(origin, f"the tag {node.tag} is not allowed", "Write the value alone.")
        return origin


def _is_null(node: yaml.Node) -> bool:
    """Whether the value is an unquoted `null`, which counts as leaving the key out."""
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value.lower() == "null"


def _nesting_hint(section: str, key: str) -> str:
    if key == "layers" or special_name(key):
        return f"'{key}' is a section of its own, so do not indent it."
    if key == "augment":
        return "Write it as in `augment: [crop, rotate=30]`."
    if section:
        return "A section's keys cannot be nested."
    return "A layer's keys cannot be nested. Write them as in {type: fully_connected, unit: 10}."
