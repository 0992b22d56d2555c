"""Finds weights by name: in a file made for a changed model, or in adapters and their base."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from nntcli.config.source import is_within
from nntcli.errors import InputError
from nntcli.weights.checkpoint import Checkpoint, Contents
from nntcli.weights.nntrainer_bin import is_bin
from nntcli.weights.safetensors import SafetensorsReader
from nntcli.weights.saving import open_file, open_weights

ADAPTERS = ("loraA", "loraB")
BASE_KEY = "base_checksum"
"""In the metadata of a file that has only some weights: the checksum of the others."""


class Found(NamedTuple):
    parts: list[Contents]
    fresh: list[str]  # the model's weights that no file gives
    unused: list[str]  # the file's weights that are not read
    base_checksum: str = ""

    def read_into(self, checkpoint: Checkpoint) -> None:
        for part in self.parts:
            part.read_into(checkpoint)
        own, base = self.parts[0], self.parts[-1]
        if self.base_checksum and self.base_checksum != checksum_of(checkpoint, base.places):
            cause = f"these adapters were trained on other weights than {base.file.name}"
            raise InputError(own.file.name, cause, "Name those as `pretrained`.")


def find_weights(
    path: Path,
    base: Path | None,
    checkpoint: Checkpoint,
    files: ExitStack,
    fresh_layers: Collection[str] | None = None,
) -> Found:
    """With `fresh_layers`, even none, training starts: adapters that the file lacks are new too."""
    fresh = [n for n in checkpoint.weights if _is_in(n, fresh_layers or ())]
    adapters = [n for n in checkpoint.weights if n.endswith(ADAPTERS) and fresh_layers is not None]
    if is_bin(path):
        return _find_in_bin(path, checkpoint, files, fresh, adapters)
    reader = SafetensorsReader(files.enter_context(open_file(path)))
    stored = set(reader.weight_names)
    fresh += [name for name in adapters if name not in stored and name not in fresh]
    wanted = _only(checkpoint, checkpoint.weights.keys() - fresh)
    unused = sorted(stored - wanted.weights.keys())
    if not (checksum := reader.metadata.get(BASE_KEY)):
        return Found([reader.contents(wanted, may_have_more=bool(fresh_layers))], fresh, unused)
    if not base:
        hint = "Name the weights that they were trained on: --set model.pretrained=FILE."
        raise InputError(path, "this file holds only adapters", hint)
    rest = _only(wanted, wanted.weights.keys() - stored)
    # The base may have an older head, which the adapters' file replaces.
    below = _find_base(base, checkpoint, rest, files)
    own = reader.contents(_only(wanted, stored), may_have_more=bool(fresh_layers))
    return Found([own, below], fresh, unused, "" if fresh_layers else checksum)


def checksum_of(checkpoint: Checkpoint, names: Iterable[str]) -> str:
    checksum = 0

    def add(content: Any) -> None:
        nonlocal checksum
        checksum = crc32(content, checksum)

    checkpoint.write(
        add, {name: checkpoint.weights[name] for name in sorted(names)}, lambda _: "f4"
    )
    return f"{checksum:08x}"


def _find_base(path: Path, whole: Checkpoint, rest: Checkpoint, files: ExitStack) -> Contents:
    if not is_bin(path):
        return SafetensorsReader(files.enter_context(open_file(path))).contents(rest, True)
    adapters = [name for name in whole.weights if name.endswith(ADAPTERS)]
    (contents,) = _find_in_bin(path, whole, files, [], adapters).parts
    return contents._replace(places={name: contents.places[name] for name in rest.weights})


def _find_in_bin(
    path: Path, checkpoint: Checkpoint, files: ExitStack, fresh: list[str], adapters: list[str]
) -> Found:
    if fresh:
        hint = (
            "Convert it with its own model: nntcli export --weights F.bin --output F.safetensors."
        )
        raise InputError(path, "a .bin has no names to find its weights by", hint)
    try:
        return Found([open_weights(path, checkpoint, files)], [], [])
    except InputError:
        if not adapters:
            raise
    plain = _only(checkpoint, checkpoint.weights.keys() - adapters)
    return Found([open_weights(path, plain, files)], adapters, [])


def _is_in(weight: str, layers: Collection[str]) -> bool:
    return any(is_within(weight.partition(":")[0], layer) for layer in layers)


def _only(checkpoint: Checkpoint, names: Collection[str]) -> Checkpoint:
    return replace(checkpoint, weights={n: a for n, a in checkpoint.weights.items() if n in names})
