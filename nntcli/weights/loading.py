"""Matches a model's tensors with those of a weight store, and loads them."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

from nntcli.config.source import is_within
from nntcli.errors import InputError
from nntcli.ops.dtypes import FLOAT32
from nntcli.weights.checkpoint import Checkpoint, Progress, write_tensor
from nntcli.weights.nntrainer_bin import UNSHARED_KEY, read_bin
from nntcli.weights.safetensors import STATE_PREFIX
from nntcli.weights.store import WeightStore, open_weights
from nntcli.weights.tensor_file import StoredTensor, StoredValues
from nntcli.weights.values import Values, blocks_of
from nntcli.wording import listed, nearest

ADAPTER_SUFFIXES = ("loraA", "loraB")
ADAPTERS_KEY = "base_checksum"
"""In the metadata of what `export --lora only` writes: `checksum_of_weights` of all it lacks."""


class WeightSource(NamedTuple):
    """Where each of a model's tensors comes from."""

    store: WeightStore
    tensors: dict[str, StoredTensor]  # by the model's names
    progress: Progress
    has_state: bool  # whether `tensors` includes the optimizer's; it has all of those or none
    base: WeightStore | None = None  # supplies the tensors that `store` does not hold itself
    fresh: Collection[str] = ()  # the model's weights that are initialized instead of loaded
    unused: Collection[str] = ()  # the store's weights that are not loaded

    @property
    def paths(self) -> list[Path]:
        return [*self.store.paths, *(self.base.paths if self.base else ())]

    def reader(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint, with the tensors that were found read from their files when needed."""

        def from_files(group: dict[str, Values]) -> dict[str, Values]:
            return group | {
                name: StoredValues(name, self.tensors[name], values.dtype)
                for name, values in group.items()
                if name in self.tensors
            }

        return replace(
            checkpoint,
            weights=from_files(checkpoint.weights),
            moments=from_files(checkpoint.moments),
            masters=from_files(checkpoint.masters),
        )

    def unrounded(self, checkpoint: Checkpoint) -> Checkpoint:
        """Like `reader`, but it gives the weights as float32, whatever the model's types are."""
        weights = {name: Values(each.shape, FLOAT32) for name, each in checkpoint.weights.items()}
        return self.reader(replace(checkpoint, weights=weights))


def find_weights(
    store: WeightStore, checkpoint: Checkpoint, fresh_layers: Collection[str] | None = None
) -> WeightSource:
    """Finds the checkpoint's tensors, and refuses a store that does not fit.

    Only the checkpoint's names, shapes and types are used. `fresh_layers` is given, even if empty,
    when a new run starts. Adapters that the store lacks are then fresh too.
    """
    fresh = [name for name in checkpoint.weights if is_in_layers(name, fresh_layers or ())]
    adapters = [] if fresh_layers is None else _adapters_of(checkpoint)
    if store.is_bin:
        if fresh:
            hint = (
                "Convert it with its own model: "
                "nntcli export --weights F.bin --output F.safetensors."
            )
            raise InputError(store.path, "a .bin has no names to find its weights by", hint)
        return _find_in_bin(store, checkpoint, adapters)

    stored = set(store.weight_names)
    fresh += [name for name in adapters if name not in stored and name not in fresh]
    wanted = checkpoint.without(fresh)
    is_changed_model = bool(fresh_layers)
    if ADAPTERS_KEY in store.metadata:
        source = _find_with_adapters(store, checkpoint, wanted, is_changed_model)
    else:
        source = _find_by_name(store, wanted, allow_unused=is_changed_model)
        source = source._replace(base=store.base)
    return source._replace(fresh=fresh, unused=sorted(stored - wanted.weights.keys()))


def find_own_weights(store: WeightStore, checkpoint: Checkpoint) -> WeightSource:
    """Those that the file holds itself. Its base is not opened."""
    if store.is_bin:
        return _find_in_bin(store, checkpoint, [])
    held = checkpoint.without(checkpoint.weights.keys() - store.own_tensors.keys())
    return _find_by_name(store, held, allow_unused=True)


def load(source: WeightSource, checkpoint: Checkpoint, streamed: Collection[str] = ()) -> None:
    """Copies the tensors into the checkpoint. The `streamed` ones are only checked for NaN."""
    targets = checkpoint.weights | checkpoint.state
    for name, stored in source.tensors.items():
        target = targets[name]
        reader = StoredValues(name, stored, target.dtype)
        if name in streamed:
            for block in blocks_of(target.shape):
                reader.read(block)
        else:
            target.copy_from(reader)


def checksum_of_weights(checkpoint: Checkpoint) -> str:
    """The CRC-32 of the weights as float32, in the order of their names."""
    checksum = 0

    def add(content: Any) -> None:
        nonlocal checksum
        checksum = crc32(content, checksum)

    for name in sorted(checkpoint.weights):
        write_tensor(add, name, checkpoint.weights[name], FLOAT32)
    return f"{checksum:08x}"


def _find_by_name(store: WeightStore, checkpoint: Checkpoint, allow_unused: bool) -> WeightSource:
    stored = set(store.weight_names)
    unused = sorted(stored - checkpoint.weights.keys())
    for name in checkpoint.weights:
        if name not in stored:
            hint = _fresh_hint(name)
            if unused:
                hint = f"{nearest(name, unused)} {hint}"
            elif name.endswith(ADAPTER_SUFFIXES):
                hint = "To use weights that have no adapters, set 'lora_rank' to 0."
            raise InputError(store.path, f"it has no weight '{name}'", hint)
    if unused and not allow_unused:
        cause = f"the model has no place for its {listed(unused, 5)}"
        raise InputError(store.path, cause, _fresh_hint(unused[0]))
    tensors = {name: _fitting(store, name, values) for name, values in checkpoint.weights.items()}

    has_state = store.metadata.get("optimizer") == checkpoint.optimizer and all(
        STATE_PREFIX + name in store.own_tensors for name in checkpoint.state
    )
    if has_state:
        for name, values in checkpoint.state.items():
            tensors[name] = _fitting(store, STATE_PREFIX + name, values)
    return WeightSource(store, tensors, store.progress, has_state)


def _fitting(store: WeightStore, name: str, needed: Values) -> StoredTensor:
    stored = store.tensor(name)
    if stored.shape != needed.shape:
        cause = f"'{name}' has the shape {stored.shape}, but the model needs {needed.shape}"
        raise InputError(store.path, cause, _fresh_hint(name))
    return stored


def _find_in_bin(store: WeightStore, checkpoint: Checkpoint, adapters: list[str]) -> WeightSource:
    """If the file does not fit the model, it may fit it without the `adapters`."""
    try:
        # Unshared copies can take just the room that the adapters did, so the size proves nothing.
        if UNSHARED_KEY in store.metadata and store.weight_names != list(checkpoint.weights):
            cause = (
                "merging gave layers their own copies of a weight, so it fits only the merged model"
            )
            hint = "Export that with --lora merge --output merged.yaml."
            raise InputError(store.path, cause, hint)
        contents = read_bin(store.files[0], checkpoint)
    except InputError:
        if not adapters:
            raise
        return _find_in_bin(store, checkpoint.without(adapters), [])._replace(fresh=adapters)
    is_resuming = bool(checkpoint.optimizer)
    if is_resuming and store.metadata:  # the companion has all the state, and may be newer
        return _find_by_name(store, checkpoint, allow_unused=False)
    return WeightSource(store, *contents)


def _find_with_adapters(
    store: WeightStore, checkpoint: Checkpoint, wanted: Checkpoint, is_changed_model: bool
) -> WeightSource:
    """For a file of adapters alone, whose other weights come from `pretrained`."""
    if not store.pretrained:
        hint = "Name the weights that they were trained on: --set model.pretrained=FILE."
        raise InputError(store.path, "this file holds only adapters", hint)
    pretrained = open_weights(store.pretrained)
    rest = wanted.without(store.weight_names)
    if pretrained.is_bin:
        below = _find_in_bin(pretrained, checkpoint, _adapters_of(checkpoint))
        if missing := [name for name in rest.weights if name not in below.tensors]:
            raise InputError(
                store.path, f"it has no weight '{missing[0]}'", _fresh_hint(missing[0])
            )
    else:  # it may have an older head, which the adapters' file replaces
        below = _find_by_name(pretrained, rest, allow_unused=True)
    own = _find_by_name(store, wanted.without(rest.weights), allow_unused=is_changed_model)
    # The checksum covers the weights of the layers that are now fresh, so it cannot match then.
    # It is of rounded weights if the adapters were exported from a whole float16 save.
    checksums = map(checksum_of_weights, (below.unrounded(rest), below.reader(rest)))
    if not is_changed_model and store.metadata[ADAPTERS_KEY] not in checksums:
        cause = f"these adapters were trained on other weights than {pretrained.path}"
        raise InputError(store.path, cause, "Name those as `pretrained`.")
    tensors = own.tensors | {name: below.tensors[name] for name in rest.weights}
    return own._replace(tensors=tensors, base=pretrained.base or pretrained)


def _adapters_of(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.weights if name.endswith(ADAPTER_SUFFIXES)]


def is_in_layers(weight: str, layers: Collection[str]) -> bool:
    return any(is_within(weight.partition(":")[0], layer) for layer in layers)


def _fresh_hint(name: str) -> str:
    return f"If the model has changed, train with --fresh {name.partition(':')[0]}."
