"""Sections that stand for the layers of another file."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from nntcli.config.blocks import BlockKeys, check_sharing, feed, instantiate
from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Document, Entry, Notice, Origin, Section, plain_name
from nntcli.config.values import NAME, File, Flag
from nntcli.errors import MOST_MISTAKES, InputError
from nntcli.wording import nearest

MOST_LAYERS = 10_000
MOST_DEPTH = 16

FOR_FIRST_LAYER = ("input_shape", "input_layers")
FOR_LAST_LAYER = ("activation", "flatten")
# NNTrainer documents these, and then ignores them.
IGNORED_KEYS = (
    "type",
    "scalesize",
    "preload",
    "inputlayer",
    "input_layer",
    "outputlayer",
    "output_layer",
)


class BackboneKeys(Keys):
    backbone: File
    trainable: Flag = True
    scope: Flag = False


class Splicer:
    """Puts each backbone's layers in its place, numbering names that clash as NNTrainer does."""

    def __init__(
        self, top: Path, read: Callable[[Path], Document], notice: Notice, mistakes: Mistakes
    ) -> None:
        self._chain, self._read, self._notice, self._mistakes = [top], read, notice, mistakes
        self._clashes = count()
        self._failures = 0
        self._blocks: list[Section] = []

    def splice(self, layers: list[Section]) -> list[Section]:
        """A backbone with a mistake stays in the list as it was written; see `is_whole`."""
        spliced = self._renamed(self._expand(layers))
        if is_whole(spliced):
            check_sharing(self._blocks, self._mistakes)
        return spliced

    def _renamed(self, layers: list[Section]) -> list[Section]:
        named: dict[str, Section] = {}
        for layer in layers:
            name = layer.name
            while name in named:
                name = f"{layer.name}{next(self._clashes)}"
            named[name] = replace(layer, name=name)
        self._notice_misread_names(layers, list(named))
        return list(named.values())

    def _notice_misread_names(self, layers: list[Section], new_names: list[str]) -> None:
        """As in NNTrainer, 'input_layers' keep the old name, which is an earlier layer's."""
        renamed: dict[Origin, set[str]] = {}
        for layer, name in zip(layers, new_names, strict=True):
            if layer.backbone and name != layer.name:
                renamed.setdefault(layer.backbone.origin, set()).add(layer.name)
        for layer in layers:
            backbone, entry = layer.backbone, layer.entries.get("input_layers")
            if not (backbone and entry) or entry is backbone.entries.get("input_layers"):
                continue
            read = set(NAME.findall(plain_name(entry.text)))
            if taken := read & renamed.get(backbone.origin, set()):
                del renamed[backbone.origin]
                self._notice(
                    f"{backbone.origin}: the name '{min(taken)}' is taken, so this backbone's "
                    f"[{layer.name}] reads the earlier layer and not its own. To keep them apart, "
                    f"give the backbone {backbone.dialect.setting('scope', 'true')}."
                )

    def _expand(self, layers: list[Section]) -> list[Section]:
        result: list[Section] = []
        names = {section.name for section in layers}
        for section in layers:
            if "backbone" in section.entries:
                try:
                    inner = self._backbone(section, result[-1].name if result else None, names)
                except InputError as error:
                    self._failures += 1
                    if self._failures > MOST_MISTAKES:  # nested files could fail without end
                        raise
                    self._mistakes.add(error)
                    inner = [section]
                result += (replace(layer, backbone=section) for layer in inner)
            else:
                result.append(replace(section, entries=dict(section.entries)))
            if len(result) > MOST_LAYERS:
                raise section.error("", f"a model may have at most {MOST_LAYERS:,} layers")
        return result

    def _backbone(self, section: Section, previous: str | None, outer: set[str]) -> list[Section]:
        settings = [key for key in section.entries if "." in key]
        passed_on = (*settings, *FOR_FIRST_LAYER, *FOR_LAST_LAYER)
        others = (*passed_on, *BlockKeys.declared())
        keys = BackboneKeys.parse(section, others, "backbone", inert=IGNORED_KEYS)
        for key in section.entries.keys() & IGNORED_KEYS:
            self._notice(f"{section.origin_of(key)}: a backbone ignores '{key}'.")

        path = self._locate(section, keys.backbone)
        written = [replace(s, entries=dict(s.entries)) for s in self._read(path).layers]
        if not written:
            raise section.error("backbone", f"{path} has no layers")
        for setting in settings:
            with self._mistakes.collecting():
                _pass_setting(section, setting, written)
        self._chain.append(path)
        try:
            inner = self._expand(written)
        finally:
            self._chain.pop()
        if not is_whole(inner):
            return inner

        self._set_trainable(section, inner)
        if keys.scope or section.entries.keys() & BlockKeys.declared().keys() - {"input_layers"}:
            block = BlockKeys.parse(section, others=section.entries)
            self._blocks.append(section)
            inner = instantiate(section, block, self._renamed(inner), previous, outer, MOST_LAYERS)
        elif "input_layers" in section.entries:
            feed(inner[0], section.entries["input_layers"])
        elif "input_shape" in section.entries:
            inner[0].entries["input_shape"] = section.entries["input_shape"]
        for key in section.entries.keys() & FOR_LAST_LAYER:
            if inner[-1].entries.setdefault(key, section.entries[key]) is not section.entries[key]:
                self._notice(f"{section.origin_of(key)}: [{inner[-1].name}] keeps its own '{key}'.")
        return inner

    def _set_trainable(self, section: Section, inner: list[Section]) -> None:
        usual = section.dialect.defaults.get("backbone", {}).get("trainable")
        entry = section.entries.get("trainable", Entry(usual, section.origin) if usual else None)
        if entry is None:
            return
        for layer in inner:
            own = layer.entries.get("trainable")
            if own and own.text.lower() != usual and "trainable" not in section.entries:
                self._notice(
                    f"{section.origin}: as in NNTrainer, this backbone unfreezes [{layer.name}]."
                )
            layer.entries["trainable"] = entry

    def _locate(self, section: Section, path: Path) -> Path:
        # NNTrainer looks beside the outermost file, even from a nested one.
        if (outermost := self._chain[0].parent / section.entries["backbone"].text).is_file():
            path = outermost
        if not path.is_file():
            raise section.error("backbone", f"the backbone {path} does not exist")
        if any(path.samefile(outer) for outer in self._chain):
            raise section.error("backbone", f"{path} includes itself")
        if len(self._chain) > MOST_DEPTH:
            raise section.error("backbone", f"backbones may be nested at most {MOST_DEPTH} deep")
        return path


def is_whole(layers: list[Section]) -> bool:
    """Whether every backbone was spliced in. Otherwise a name that seems unknown may be its."""
    return bool(layers) and not any("backbone" in layer.entries for layer in layers)


def unknown_layer_hint(name: str, layers: list[Section]) -> str:
    """For a name that no layer has."""
    if own := [layer for layer in layers if layer.backbone and layer.backbone.name == name]:
        scope = own[0].dialect.setting("scope", "true")
        return (
            f"That is a backbone, whose layers keep their own names, from '{own[0].name}' to "
            f"'{own[-1].name}'. Name one of them, or give it {scope}."
        )
    names = [layer.name for layer in layers]
    scoped = [each for each in names if each.endswith(f"/{name}")]
    return nearest(scoped[0] if scoped else name, names)


def _pass_setting(section: Section, setting: str, inner: list[Section]) -> None:
    """`layer.key = value` on a backbone sets a key of one of its layers."""
    name, _, key = setting.rpartition(".")
    layers = {layer.name: layer for layer in inner}
    if name not in layers:
        raise section.error(setting, f"the backbone has no layer '{name}'", nearest(name, layers))
    layers[name].entries[key] = section.entries[setting]
