"""Sections that stand for the layers of another file."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from nntcli.config.blocks import BlockKeys, feed, instantiate
from nntcli.config.keys import Keys
from nntcli.config.source import Document, Entry, Notice, Section
from nntcli.config.unsupported import refuse_unsupported
from nntcli.config.values import File, Flag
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

    def __init__(self, top: Path, read: Callable[[Path], Document], notice: Notice) -> None:
        self._chain, self._read, self._notice = [top], read, notice
        self._clashes = count()

    def splice(self, layers: list[Section]) -> list[Section]:
        return self._renamed(self._expand(layers))

    def _renamed(self, layers: list[Section]) -> list[Section]:
        named: dict[str, Section] = {}
        for layer in layers:
            name = layer.name
            while name in named:
                name = f"{layer.name}{next(self._clashes)}"
            named[name] = replace(layer, name=name)
        return list(named.values())

    def _expand(self, layers: list[Section]) -> list[Section]:
        result: list[Section] = []
        names = {section.name for section in layers}
        for section in layers:
            if "backbone" in section.entries:
                result += self._backbone(section, result[-1].name if result else None, names)
            else:
                result.append(replace(section, entries=dict(section.entries)))
            if len(result) > MOST_LAYERS:
                raise section.error("", f"a model may have at most {MOST_LAYERS:,} layers")
        return result

    def _backbone(self, section: Section, previous: str | None, outer: set[str]) -> list[Section]:
        refuse_unsupported(section)
        settings = [key for key in section.entries if "." in key]
        passed_on = (*settings, *FOR_FIRST_LAYER, *FOR_LAST_LAYER, *IGNORED_KEYS)
        keys = BackboneKeys.parse(section, others=(*passed_on, *BlockKeys.declared()))
        for key in section.entries.keys() & IGNORED_KEYS:
            self._notice(f"{section.origin_of(key)}: a backbone ignores '{key}'.")

        self._chain.append(self._locate(section, keys.backbone))
        written = [replace(s, entries=dict(s.entries)) for s in self._read(self._chain[-1]).layers]
        if not written:
            raise section.error("backbone", f"{self._chain[-1]} has no layers")
        for setting in settings:
            _pass_setting(section, setting, written)
        inner = self._expand(written)
        self._chain.pop()

        self._set_trainable(section, inner)
        if keys.scope or section.entries.keys() & BlockKeys.declared().keys() - {"input_layers"}:
            block = BlockKeys.parse(section, others=(*passed_on, *BackboneKeys.declared()))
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


def _pass_setting(section: Section, setting: str, inner: list[Section]) -> None:
    """`layer.key = value` on a backbone sets a key of one of its layers."""
    name, _, key = setting.rpartition(".")
    layers = {layer.name: layer for layer in inner}
    if name not in layers:
        raise section.error(setting, f"the backbone has no layer '{name}'", nearest(name, layers))
    layers[name].entries[key] = section.entries[setting]
