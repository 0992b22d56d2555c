"""YAML models. Only the node tree is read, so every scalar stays text and no tag runs code."""

from collections import Counter
from pathlib import Path

import yaml

from nntcli.config.source import (
    SPECIAL_SECTIONS,
    Dialect,
    Document,
    Entry,
    Origin,
    Section,
    plain_name,
    read_text,
    special_name,
)
from nntcli.errors import InputError
from nntcli.wording import nearest

YAML = Dialect(
    defaults={},
    refused={("input", "standardization"): "Give `mean` and `std` in the data set instead."},
    lists_in_execution_order=False,
)

MOST_VALUES = 1_000_000
"""Counted with aliases expanded."""

PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}

Pairs = dict[str, tuple[Origin, yaml.Node]]


def read_yaml(path: Path, text: str | None = None) -> Document:
    try:
        return _Reader(path).document(yaml.compose(text or read_text(path), yaml.BaseLoader))
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        origin = Origin(str(path), mark.line + 1 if mark else 0)
        cause = f"not valid YAML: {problem or str(error).splitlines()[0]}"
        raise InputError(origin, cause, "Save it as UTF-8, and indent with spaces.") from None
    except RecursionError:
        raise InputError(path, "values are nested too deeply, or contain themselves") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values_read = 0

    def document(self, root: yaml.Node | None) -> Document:
        special, layers = {}, []
        for key, (origin, node) in (self._mapping(root) if root else {}).items():
            name = key if key == "layers" else special_name(key)
            if name is None:
                raise InputError(
                    origin, f"unknown section '{key}'", nearest(key, (*SPECIAL_SECTIONS, "layers"))
                )
            if name == "layers":
                layers = self._layers(node)
            else:
                special[name] = self._section(name, origin, node)
        return Document(special, layers, YAML)

    def _layers(self, node: yaml.Node) -> list[Section]:
        if not isinstance(node, yaml.SequenceNode):
            raise InputError(self._visit(node), "'layers' must be a list", "Start each with `- `.")
        layers = [self._section("", self._visit(item), item) for item in node.value]
        named: dict[str, Section] = {}
        for layer in layers:
            if entry := layer.entries.pop("name", None):
                layer.name = plain_name(entry.text)
                if special_name(layer.name):
                    raise InputError(
                        entry.origin, f"the name '{layer.name}' is a special section's"
                    )
                if (first := named.setdefault(layer.name, layer)) is not layer:
                    cause = f"the name '{layer.name}' is taken by the layer at {first.origin}"
                    raise InputError(entry.origin, cause, "Rename one of them.")
        counts: Counter[str] = Counter()
        for layer in layers:
            kind = layer.type or "layer"
            while named.setdefault(layer.name or f"{kind}{counts[kind]}", layer) is not layer:
                counts[kind] += 1
            layer.name = layer.name or f"{kind}{counts[kind]}"
        return layers

    def _section(self, name: str, origin: Origin, node: yaml.Node) -> Section:
        pairs = self._mapping(node).items()
        entries = {key: Entry(self._text(value), place) for key, (place, value) in pairs}
        return Section(name, origin, YAML, entries)

    def _mapping(self, node: yaml.Node) -> Pairs:
        origin = self._visit(node)
        if not isinstance(node, yaml.MappingNode):
            raise InputError(origin, "expected `key: value` pairs here")
        inherited: Pairs = {}
        own: Pairs = {}
        for key_node, value in node.value:
            key, place = plain_name(self._text(key_node)), self._visit(key_node)
            if key == "<<":
                bases = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for base in reversed(bases):
                    inherited |= self._mapping(base)
            elif key in own:
                raise InputError(place, f"'{key}' is given twice", "Remove one of them.")
            else:
                own[key] = place, value
        return inherited | own

    def _text(self, node: yaml.Node) -> str:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        for item in items:
            origin = self._visit(item)
            if not isinstance(item, yaml.ScalarNode):
                raise InputError(origin, "expected a value or a list of values here")
        return ",".join(item.value.strip() for item in items)

    def _visit(self, node: yaml.Node) -> Origin:
        origin = Origin(str(self._path), node.start_mark.line + 1, self._path.parent)
        self._values_read += 1 + (len(node.value) // 16 if isinstance(node.value, str) else 0)
        if self._values_read > MOST_VALUES:
            raise InputError(origin, f"aliases expand to more than {MOST_VALUES:,} values")
        if node.tag not in PLAIN_TAGS:
            raise InputError(origin, f"the tag {node.tag} is not allowed", "Write the value alone.")
        return origin
