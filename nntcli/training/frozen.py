"""Which weights a run never changes. They can stay in their own file, and need not be saved."""

from collections.abc import Mapping
from contextlib import suppress

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.graph.node import LayerNode
from nntcli.ops.dtypes import DType
from nntcli.training.model import Model
from nntcli.weights.loading import WeightSource, find_weights, is_in_layers
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredTensor


def frozen_weights(model: Model) -> list[str]:
    weights = model.graph.weights
    if model.mode is not Mode.TRAIN:
        return [weight.name for weight in weights]
    untrained = [weight for weight in weights if not weight.is_trained]
    if not any(map(_may_keep_statistics, model.graph.nodes.values())):
        return [weight.name for weight in untrained]
    step = model.step(Mode.TRAIN, model.spec.model.batch_size)
    written = {view.tensor for op in step.ops for view in op.writes}
    return [weight.name for weight in untrained if weight.view.tensor not in written]


def _may_keep_statistics(node: LayerNode) -> bool:
    """A weight without a gradient may still be written, unless it is only frozen for an adapter."""
    return not (node.has_adapters or all(weight.has_gradient for weight in node.weights.values()))


def in_own_file(model: Model, source: WeightSource | None) -> dict[str, StoredTensor]:
    """The frozen weights that a file holds."""
    if source is None:
        return {}
    return {name: source.tensors[name] for name in frozen_weights(model) if name in source.tensors}


def dtypes_of(tensors: Mapping[str, StoredTensor]) -> dict[str, DType]:
    """It leaves out packed weights, which a run cannot stream from their file."""
    return {name: stored.dtype for name, stored in tensors.items() if not stored.packed}


def expected_in_own_file(model: Model) -> dict[str, DType]:
    """The types of what `in_own_file` will give without --weights, so that `plan` agrees with it.

    Planning needs no weight file. Without one, weights are assumed to have the model's types.
    """
    keys = model.spec.model
    fresh_layers = []
    if model.mode is Mode.TRAIN:
        if not keys.pretrained:
            return {}
        fresh_layers = [name for name, _ in keys.fresh]
        with suppress(InputError):
            source = find_weights(open_weights(keys.pretrained), model.outline(), fresh_layers)
            return dtypes_of(in_own_file(model, source))
    saved, frozen = model.outline().weights, frozen_weights(model)
    return {name: saved[name].dtype for name in frozen if not is_in_layers(name, fresh_layers)}
