"""Backbones: a section is replaced by the layers of the file that it names, or by its `layers`."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path

from nntcli.config.blocks import BlockKeys, check_sharing, connect_input, instantiate
from nntcli.config.keys import Keys
from nntcli.config.mistakes import Mistakes
from nntcli.config.source import Document, Entry, Notice, Origin, Section, normalized_name
from nntcli.config.values import NAME, File, Flag, NonNegative
from nntcli.errors import MAX_REPORTED_MISTAKES, InputError
from nntcli.wording import nearest

MAX_LAYERS = 10_000
MAX_NESTING_DEPTH = 16

# A backbone section passes these keys on to its first and its last layer.
FIRST_LAYER_KEYS = ("input_shape", "input_layers")
LAST_LAYER_KEYS = ("activation", "flatten")
# A backbone section passes these keys on to all of its layers.
EVERY_LAYER_KEYS = ("trainable", "learning_rate_factor")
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
    backbone: File | None = None
    """Another model file, whose layers take the place of this section."""
    trainable: Flag = True
    """If given, it is set on all of the backbone's layers."""
    learning_rate_factor: NonNegative | None = None
    """It is set on those of the backbone's layers that have none."""
    scope: Flag = False
    """Whether the backbone is a block, whose layers are named `SECTION/LAYER`."""


class Splicer:
    """Replaces each backbone by its layers. As in NNTrainer, duplicate names get a number."""

    def __init__(
        self, top: Path, read: Callable[[Path], Document], notice: Notice, mistakes: Mistakes
    ) -> None:
        self._read, self._notice, self._mistakes = read, notice, mistakes
        # The file of each level, from the model down to the backbone being expanded.
        self._open_files = [top]
        self._clashes = count()
        self._failures = 0
        self._blocks: list[Section] = []

    def splice(self, layers: list[Section]) -> list[Section]:
        """Returns the expanded layers. A backbone that has a mistake is left unexpanded."""
        spliced = self._with_unique_names(self._expand(layers))
        if is_whole(spliced):
            check_sharing(self._blocks, self._mistakes)
        return spliced

    def _with_unique_names(self, layers: list[Section]) -> list[Section]:
        named: dict[str, Section] = {}
        for layer in layers:
            name = layer.name
            while name in named:
                name = f"{layer.name}{next(self._clashes)}"
            named[name] = replace(layer, name=name)
        self._warn_of_captured_inputs(layers, list(named))
        return list(named.values())

    def _warn_of_captured_inputs(self, layers: list[Section], new_names: list[str]) -> None:
        """Warns when renaming makes a backbone's layer read a layer outside the backbone.

        As in NNTrainer, a renamed layer's readers keep the old name in 'input_layers', and that
        name belongs to an earlier layer.
        """
        renamed: dict[Origin, set[str]] = {}
        for layer, name in zip(layers, new_names, strict=True):
            if layer.backbone and name != layer.name:
                renamed.setdefault(layer.backbone.origin, set()).add(layer.name)
        for layer in layers:
            backbone, entry = layer.backbone, layer.entries.get("input_layers")
            if not (backbone and entry) or entry is backbone.entries.get("input_layers"):
                continue
            read = set(NAME.findall(normalized_name(entry.text)))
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
            if section.is_backbone:
                try:
                    inner = self._layers_of(section, result[-1].name if result else None, names)
                except InputError as error:
                    self._failures += 1
                    if self._failures > MAX_REPORTED_MISTAKES:  # nesting multiplies the failures
                        raise
                    self._mistakes.add(error)
                    inner = [section]
                result += (replace(layer, backbone=section) for layer in inner)
            else:
                result.append(replace(section, entries=dict(section.entries)))
            if len(result) > MAX_LAYERS:
                raise section.error("", f"a model may have at most {MAX_LAYERS:,} layers")
        return result

    def _layers_of(self, section: Section, previous: str | None, outer: set[str]) -> list[Section]:
        """Returns the layers of one backbone section, with the section's keys applied.

        `previous` names the layer before the section, and `outer` all the sections beside it.
        """
        settings = [key for key in section.entries if "." in key]
        passed_on = (*settings, *FIRST_LAYER_KEYS, *LAST_LAYER_KEYS)
        others = (*passed_on, *BlockKeys.declared())
        inert = IGNORED_KEYS if section.layers is None else ()
        keys = BackboneKeys.parse(section, others, "backbone", inert=inert)
        for key in section.entries.keys() & IGNORED_KEYS:
            self._notice(f"{section.origin_of(key)}: a backbone ignores '{key}'.")

        path, layers = self._written_layers(section, keys)
        written = [replace(layer, entries=dict(layer.entries)) for layer in layers]
        for setting in settings:
            with self._mistakes.collecting():
                _set_inner_key(section, setting, written)
        self._open_files.append(path)
        try:
            inner = self._expand(written)
        finally:
            self._open_files.pop()
        if not is_whole(inner):
            return inner

        self._set_trainable(section, inner)
        if factor := section.entries.get("learning_rate_factor"):
            for layer in inner:
                layer.entries.setdefault("learning_rate_factor", factor)
        block_keys = BlockKeys.declared().keys() - {"input_layers"}
        if keys.scope or section.layers or section.entries.keys() & block_keys:
            block = BlockKeys.parse(section, others=section.entries)
            self._blocks.append(section)
            inner = instantiate(
                section, block, self._with_unique_names(inner), previous, outer, MAX_LAYERS
            )
        elif "input_layers" in section.entries:
            connect_input(inner[0], section.entries["input_layers"])
        elif "input_shape" in section.entries:
            inner[0].entries["input_shape"] = section.entries["input_shape"]
        for key in section.entries.keys() & LAST_LAYER_KEYS:
            if key in inner[-1].entries:
                self._notice(f"{section.origin_of(key)}: [{inner[-1].name}] keeps its own '{key}'.")
            else:
                inner[-1].entries[key] = section.entries[key]
        return inner

    def _written_layers(self, section: Section, keys: BackboneKeys) -> tuple[Path, list[Section]]:
        """Returns the file that has the backbone's layers, and the layers."""
        if len(self._open_files) > MAX_NESTING_DEPTH:
            cause = f"backbones may be nested at most {MAX_NESTING_DEPTH} deep"
            raise section.error("backbone", cause)
        if keys.backbone is None:
            if not section.layers:
                raise section.error("layers", "has no layers")
            return self._open_files[-1], section.layers
        if section.layers is not None:
            cause = "has both 'backbone' and 'layers'"
            raise section.error("backbone", cause, "Remove one of them.")
        path = self._locate(section, keys.backbone)
        if not (layers := self._read(path).layers):
            raise section.error("backbone", f"{path} has no layers")
        return path, layers

    def _set_trainable(self, section: Section, inner: list[Section]) -> None:
        default = section.dialect.defaults.get("backbone", {}).get("trainable")
        if "trainable" in section.entries:
            entry = section.entries["trainable"]
        elif default:
            entry = Entry(default, section.origin)
        else:
            return
        for layer in inner:
            own = layer.entries.get("trainable")
            if own and own.text.lower() != default and "trainable" not in section.entries:
                self._notice(
                    f"{section.origin}: as in NNTrainer, this backbone unfreezes [{layer.name}]."
                )
            layer.entries["trainable"] = entry

    def _locate(self, section: Section, path: Path) -> Path:
        # NNTrainer resolves the path from the outermost file's folder, even in a nested file.
        if (outermost := self._open_files[0].parent / section.entries["backbone"].text).is_file():
            path = outermost
        if not path.is_file():
            raise section.error("backbone", f"the backbone {path} does not exist")
        if any(path.samefile(outer) for outer in self._open_files):
            raise section.error("backbone", f"{path} includes itself")
        return path


def is_whole(layers: list[Section]) -> bool:
    """Whether every backbone was expanded. If not, an unknown layer name may be inside one."""
    return bool(layers) and not any(layer.is_backbone for layer in layers)


def unknown_layer_hint(name: str, layers: list[Section]) -> str:
    """Returns the hint for a reference to a layer that does not exist."""
    if own := [layer for layer in layers if layer.backbone and layer.backbone.name == name]:
        scope = own[0].dialect.setting("scope", "true")
        return (
            f"That is a backbone, whose layers keep their own names, from '{own[0].name}' to "
            f"'{own[-1].name}'. Name one of them, or give the backbone {scope}."
        )
    names = [layer.name for layer in layers]
    scoped = [each for each in names if each.endswith(f"/{name}")]
    return nearest(scoped[0] if scoped else name, names)


def _set_inner_key(section: Section, setting: str, inner: list[Section]) -> None:
    """Applies a backbone's `layer.key = value` to that layer of the backbone."""
    name, _, key = setting.rpartition(".")
    layers = {layer.name: layer for layer in inner}
    if name not in layers:
        raise section.error(setting, f"the backbone has no layer '{name}'", nearest(name, layers))
    layers[name].entries[key] = section.entries[setting]
