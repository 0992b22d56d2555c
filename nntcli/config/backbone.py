"""Sections that stand for the layers of another file."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from nntcli.config.keys import Keys
from nntcli.config.source import Document, Notice, Section
from nntcli.config.values import File, Flag

MOST_LAYERS = 10_000
MOST_DEPTH = 16

# NNTrainer documents these, and then ignores them.
IGNORED_KEYS = (
    *("type", "input_shape", "input_layers", "activation", "scalesize", "preload"),
    *("inputlayer", "input_layer", "outputlayer", "output_layer"),
)


class BackboneKeys(Keys):
    backbone: File
    trainable: Flag = True


def splice_backbones(
    layers: list[Section], top: Path, read: Callable[[Path], Document], notice: Notice
) -> list[Section]:
    """Each backbone's layers in its place, with clashing names numbered as NNTrainer does."""
    spliced: dict[str, Section] = {}
    clashes = count()
    for layer in _expand(layers, (top,), read, notice):
        name = layer.name
        while name in spliced:
            name = f"{layer.name}{next(clashes)}"
        spliced[name] = replace(layer, name=name)
        if len(spliced) > MOST_LAYERS:
            raise layer.error("", f"a model may have at most {MOST_LAYERS:,} layers")
    return list(spliced.values())


def _expand(
    layers: list[Section], chain: tuple[Path, ...], read: Callable[[Path], Document], notice: Notice
) -> Iterator[Section]:
    for section in layers:
        if "backbone" not in section.entries:
            yield replace(section, entries=dict(section.entries))
            continue
        path = _locate(section, chain)
        for key in IGNORED_KEYS:
            if key in section.entries:
                notice(f"{section.origin_of(key)}: a backbone ignores '{key}'.")
        if not (inner := read(path).layers):
            raise section.error("backbone", f"{path} has no layers")
        for layer in _expand(inner, (*chain, path), read, notice):
            if "trainable" in section.entries:
                layer.entries["trainable"] = section.entries["trainable"]
            yield layer


def _locate(section: Section, chain: tuple[Path, ...]) -> Path:
    path = BackboneKeys.parse(section, IGNORED_KEYS).backbone
    if path.suffix.lower() not in (".ini", ".yaml", ".yml"):
        raise section.error(
            "backbone", f"cannot run the backbone {path}", "Use an INI or YAML file."
        )
    # NNTrainer looks beside the outermost file, even from a nested one.
    if (outermost := chain[0].parent / section.entries["backbone"].text).is_file():
        path = outermost
    if not path.is_file():
        raise section.error("backbone", f"the backbone {path} does not exist")
    if any(path.samefile(outer) for outer in chain):
        raise section.error("backbone", f"{path} includes itself")
    if len(chain) > MOST_DEPTH:
        raise section.error("backbone", f"backbones may be nested at most {MOST_DEPTH} deep")
    return path
