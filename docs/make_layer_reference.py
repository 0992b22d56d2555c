"""Write layers.md from the layers' own declarations: python docs/make_layer_reference.py"""

import inspect
from collections.abc import Collection, Iterable
from dataclasses import MISSING
from itertools import groupby
from pathlib import Path

from nntcli.config.ini import INI
from nntcli.config.keys import Keys
from nntcli.config.meanings import meanings
from nntcli.layers.layer import LAYER_TYPES, MANY, Layer
from nntcli.layers.weighted import WeightedLayer
from nntcli.wording import value_text

PAGE = Path(__file__).with_name("layers.md")

INTRODUCTION = """# Layers

<!-- Made by make_layer_reference.py from the layers' declarations. Edit those, not this. -->

Shapes are `C:H:W`, without the batch; axis 1 is C, 2 is H and 3 is W. Every layer also takes the
[common keys](models.md#keys-of-every-layer). A default of "-" depends on other keys or on the
input; `nntcli compile` shows the value in force.
"""


def default_cell(default: object) -> str:
    """The cell of the table's Default column."""
    if default is MISSING:
        return "required"
    if default is None:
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


def page() -> str:
    kinds = sorted(dict.fromkeys(LAYER_TYPES.values()), key=lambda kind: kind.__module__)
    lines = [
        INTRODUCTION,
        "## Weight keys\n",
        prose(WeightedLayer),
        *table(WeightedLayer),
    ]
    for module, family in groupby(kinds, key=lambda kind: kind.__module__.rpartition(".")[2]):
        lines += [f"## {module.replace('_', ' ').capitalize()}\n"]
        lines += [line for kind in family for line in entry(kind)]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
