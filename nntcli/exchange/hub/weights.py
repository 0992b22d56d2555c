"""Reads a model's weights from a checkpoint's tensors, and checks that the two agree."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from nntcli.errors import InputError
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.files import CONFIG
from nntcli.exchange.hub.mapping import Computed, Copied, Part, Source, sources_of, tensors_of
from nntcli.exchange.hub.peft.adapter import LowRank
from nntcli.exchange.hub.tensors import Columns, Finite, Transposed, as_float32, part_of
from nntcli.graph.network import NetworkGraph
from nntcli.weights.values import ArrayValues, Values
from nntcli.wording import listed


def weight_values(checkpoint: HubCheckpoint, source: Source, shape: tuple[int, ...]) -> Values:
    if isinstance(source, Computed):
        for name, expected in source.tensors.items():
            _check_shape(checkpoint, name, expected)
        arrays = (as_float32(checkpoint.tensor(name)) for name in source.tensors)
        computed = ArrayValues(source.function(*arrays).reshape(shape))
        return Finite(computed, "' or '".join(source.tensors), checkpoint.store.path)
    expected = shape[::-1] if source.is_transposed else (*shape[:-1], shape[-1] * source.parts)
    _check_shape(checkpoint, source.tensor, expected)
    stored = checkpoint.tensor(source.tensor)._replace(shape=expected)
    values: Values
    if source.is_transposed:
        values = Transposed(stored)
    else:
        values = Columns(stored, part_of(expected[-1], source.part, source.parts))
    return Finite(values, source.tensor, stored.file.path)


def _check_shape(checkpoint: HubCheckpoint, name: str, expected: tuple[int, ...]) -> None:
    """Axes of size 1 do not count."""
    stored = checkpoint.tensor(name)
    if [size for size in stored.shape if size != 1] != [size for size in expected if size != 1]:
        cause = f"'{name}' has the shape {stored.shape}, but {CONFIG} calls for {expected}"
        raise InputError(stored.file.path, cause)


def layers_without_weights(checkpoint: HubCheckpoint, head: Sequence[Part]) -> list[str]:
    """The layers whose matrices the checkpoint does not have. A tied layer needs none."""
    available = {*checkpoint.tensors, f"{checkpoint.family.language_module}.weight"}
    return [
        name.removesuffix(":weight")
        for name, source in sources_of(head).items()
        if name.endswith(":weight") and not tensors_of(source) <= available
    ]


def left_out_tensors(checkpoint: HubCheckpoint, sources: Iterable[Source]) -> list[str]:
    """Those of the heads that are not needed. Any other tensor without a place is refused."""
    family, used = checkpoint.family, set().union(*map(tensors_of, sources))
    _refuse_unplaced(checkpoint, checkpoint.replaced.keys() - used, is_adapter=True)
    unused = [name for name in checkpoint.tensors if name not in used]
    _refuse_unplaced(checkpoint, [name for name in unused if not family.is_in_head(name)])
    return [name for name in unused if family.is_in_head(name)]


def adapter_updates(
    checkpoint: HubCheckpoint, graph: NetworkGraph, sources: Mapping[str, Source]
) -> dict[str, LowRank]:
    """The updates of the checkpoint's PEFT adapter, by LAYER:WEIGHT."""
    if not checkpoint.adapter:
        return {}
    updates, used = {}, set()
    for node in graph.nodes.values():
        for projection in node.projections:
            name = f"{node.name}:{projection.weight}"
            source = sources[name]
            if isinstance(source, Copied) and (update := checkpoint.updates.get(source.tensor)):
                shape = node.weights[projection.weight].view.shape
                inputs, outputs = shape[::-1] if projection.tied_to else shape
                if (len(update.a), update.b.shape[1]) != (inputs, outputs * source.parts):
                    base = checkpoint.files.source
                    cause = f"its update of '{source.tensor}' does not fit {base}"
                    raise InputError(checkpoint.adapter.store.path, cause, "Is it another model's?")
                updates[name] = update.part(source.part, source.parts)
                used.add(source.tensor)
    _refuse_unplaced(checkpoint, checkpoint.updates.keys() - used, is_adapter=True)
    return updates


def _refuse_unplaced(
    checkpoint: HubCheckpoint, names: Collection[str], is_adapter: bool = False
) -> None:
    if unplaced := sorted(n for n in names if not re.fullmatch(checkpoint.family.unused, n)):
        owner = checkpoint.adapter if is_adapter and checkpoint.adapter else checkpoint
        cause = f"the model has no place for its {listed(unplaced)}"
        raise InputError(owner.store.path, cause, "Leaving that out could give wrong results.")
