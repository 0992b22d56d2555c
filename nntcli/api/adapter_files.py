"""What `export --lora only` writes: the trained weights, and a checksum of all others."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nntcli.errors import InputError
from nntcli.training.model import Model
from nntcli.weights.checkpoint import Checkpoint, FileType, Progress
from nntcli.weights.loading import ADAPTERS_KEY, WeightSource, checksum_of_weights, find_own_weights
from nntcli.weights.saving import save_temporary
from nntcli.weights.store import open_weights


def trained_part(model: Model, source: WeightSource, types: Mapping[str, FileType]) -> Checkpoint:
    """What training changes: trained weights, and the statistics of layers that are not frozen.

    `types` are those to which the model rounds its weights.
    """
    names = {
        weight.name
        for node in model.graph.nodes.values()
        for weight in node.weights.values()
        if weight.is_trained or (node.keys.trainable and not node.projections)
    }
    weights = source.reader(model.outline())
    frozen = weights.without(names)
    checksum = checksum_of_weights(source.unrounded(frozen))
    rounded = {
        name: kind
        for name, kind in types.items()
        if name in frozen.weights and source.tensors[name].dtype is kind.dtype
    }
    if rounded and (pretrained := model.spec.model.pretrained):
        with suppress(InputError):  # it is missing, or has other shapes
            checksum = _checksum_before_rounding(pretrained, frozen, rounded, checksum)
    return replace(weights.without(frozen.weights), notes={ADAPTERS_KEY: checksum})


def _checksum_before_rounding(
    pretrained: Path, frozen: Checkpoint, types: dict[str, FileType], checksum: str
) -> str:
    """A device's save has its frozen weights rounded, but its adapters must load on `pretrained`.

    So they get the checksum of that file, if rounding it gives the weights that have `checksum`.
    """
    base = find_own_weights(open_weights(pretrained), frozen)
    if base.tensors.keys() != frozen.weights.keys():
        return checksum
    unrounded = base.unrounded(frozen)
    rounded = save_temporary(replace(unrounded, file_types=types), Progress())
    is_same = checksum_of_weights(find_own_weights(rounded, frozen).unrounded(frozen)) == checksum
    return checksum_of_weights(unrounded) if is_same else checksum
