"""Write layers.md and keys.md from the declarations: python docs/make_layer_reference.py"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import MISSING
from itertools import groupby
from pathlib import Path

from nntcli.config.backbone import BackboneKeys
from nntcli.config.blocks import BlockKeys
from nntcli.config.data_sets import DataKeys, Scaling, TableKeys
from nntcli.config.ini import INI
from nntcli.config.keys import Keys
from nntcli.config.meanings import meanings
from nntcli.config.optimizers import OPTIMIZERS
from nntcli.config.spec import ModelKeys
from nntcli.graph.node import CommonKeys
from nntcli.layers.layer import LAYER_TYPES, MANY, Layer
from nntcli.layers.weighted import WeightedLayer
from nntcli.wording import value_text

LAYERS_INTRODUCTION = """# Layers

<!-- Made by make_layer_reference.py from the layers' declarations. Edit those, not this. -->

This page lists every type of layer that a [model file](models.md) can use, with its keys. Every
layer also takes the [common keys](keys.md#every-layer). If you know a layer by another name, see
[Keras and PyTorch](keras-pytorch.md).

A [shape](models.md#shapes) is `C:H:W`, without the batch; axis 1 is C, 2 is H and 3 is W. A default
of "-" means that the key is not set, or that its value depends on other keys or on the input.
`nntcli compile` shows the value in force.
"""

KEYS_INTRODUCTION = """# Keys

<!-- Made by make_layer_reference.py from the keys' declarations. Edit those, not this. -->

This page lists the keys of a [model file](models.md), section by section. The keys of each type of
layer are under [layers](layers.md), and those of the learning rate under
[schedules](models.md#learning-rate-schedules). A default of "-" means that the key is not set.
"""


def default_cell(default: object) -> str:
    """The cell of the table's Default column."""
    if default is MISSING:
        return "required"
    if default in (None, ()):
        return "-"
    return f"`{value_text(default)}`"


def table(keys: type[Keys], section: str = "*", without: Collection[str] = ()) -> Iterable[str]:
    """A row for each key. `section` selects the defaults that differ in INI files."""
    shown = {name: key for name, key in keys.declared().items() if name not in without}
    if not shown:
        return
    yield from ("| Key | Meaning | Value | Default |", "|---|---|---|---|")
    for name, key in shown.items():
        default = default_cell(key.default)
        if in_ini := INI.defaults.get(section, {}).get(name):
            default += f"; in INI `{in_ini}`"
        yield f"| `{name}` | {meanings(keys)[name]} | {key.kind.description} | {default} |"
    yield ""


def prose(kind: type) -> str:
    return inspect.cleandoc(kind.__doc__ or "").replace(" * ", " \\* ") + "\n"


def entry(kind: type[Layer]) -> Iterable[str]:
    counts, is_weighted = kind.input_counts, issubclass(kind, WeightedLayer)
    most = " or more" if counts.stop == MANY else f" to {counts[-1]}" * (len(counts) > 1)
    aliases = [f"`{name}`" for name, same in LAYER_TYPES.items() if same is kind][1:]
    facts = [
        f"Inputs: {counts.start}{most}.",
        "Also takes the [weight keys](#weight-keys)." * is_weighted,
        "No trained layer may come before it." * (not kind.passes_derivative),
        f"Also called {', '.join(aliases)}." * bool(aliases),
    ]
    yield from (f"### {kind.type}\n", prose(kind), " ".join(filter(None, facts)) + "\n")
    shared = WeightedLayer.declared() if is_weighted else {}
    yield from table(kind, kind.type, without=shared)


def layers_page() -> str:
    kinds = sorted(dict.fromkeys(LAYER_TYPES.values()), key=lambda kind: kind.__module__)
    lines = [
        LAYERS_INTRODUCTION,
        "## Weight keys\n",
        prose(WeightedLayer),
        *table(WeightedLayer),
    ]
    for module, family in groupby(kinds, key=lambda kind: kind.__module__.rpartition(".")[2]):
        lines += [f"## {module.replace('_', ' ').capitalize()}\n"]
        lines += [line for kind in family for line in entry(kind)]
    return "\n".join(lines)


def keys_page() -> str:
    lines = [KEYS_INTRODUCTION, "## model\n", *table(ModelKeys, "model"), "## optimizer\n"]
    for name, kind in OPTIMIZERS.items():
        lines += [f"### {name}\n", *table(kind, "optimizer")]
    lines += [
        "## Data sets\n",
        "These are the keys of `train_set`, `valid_set` and `test_set`. See [data](data.md).\n",
        *table(DataKeys, without=TableKeys.declared()),
        *table(Scaling),
        "### Tables\n",
        *table(TableKeys),
        "## Every layer\n",
        *table(CommonKeys),
        "## Backbones and blocks\n",
        "These are the keys of a layer that is [made of other layers](models.md#backbones).\n",
        *table(BackboneKeys),
        *table(BlockKeys),
    ]
    return "\n".join(lines)


def pages() -> dict[str, str]:
    return {"layers.md": layers_page(), "keys.md": keys_page()}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text)
