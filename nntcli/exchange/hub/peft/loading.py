"""Gives a model the weights of its origin with a PEFT adapter, for --weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from nntcli import system
from nntcli.config.source import Notice
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.exchange.comparison import first_difference
from nntcli.exchange.hub.conversion import Converted
from nntcli.exchange.hub.files import CheckpointFiles
from nntcli.exchange.hub.mapping import tensors_of
from nntcli.exchange.hub.peft.adapter import LowRank, PeftAdapter, Updated
from nntcli.exchange.hub.peft.origin import convert_origin
from nntcli.exchange.hub.tensors import Columns
from nntcli.graph.node import LayerNode
from nntcli.layers.projection import Projection
from nntcli.training.model import Model
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.safetensors import Header, read_header, write_safetensors
from nntcli.weights.saving import temporary_file
from nntcli.weights.store import WeightStore, open_weights
from nntcli.weights.tensor_file import TensorFile
from nntcli.weights.values import ArrayValues, Values


def open_adapter(folder: Path, model: Model, is_new_run: bool, notice: Notice) -> WeightStore:
    """An update goes into the model's own adapter if that has its rank, and else into the matrix.

    It applies to the model's `pretrained` weights, if there are any, and else to its origin's.
    """
    pretrained = model.spec.model.pretrained
    base = open_weights(pretrained) if pretrained else None
    in_base = {name: base.tensor(name) for name in base.weight_names} if base else {}

    def write() -> tuple[list[str], int]:
        """Returns the names of the weights that stay in the base, and the number of merges."""
        origin = convert_origin(model.spec, model.graph, PeftAdapter(CheckpointFiles(str(folder))))
        whole = _whole_weights(origin, model)
        needed = {weight.name for weight in model.graph.weights}
        weights = {name: values for name, values in origin.weights.items() if name in needed}
        kept = [name for name in weights if name in in_base and name not in whole]
        current = weights | {name: Columns(in_base[name]) for name in kept}
        changed, merged = _updated_weights(origin, model, current, is_new_run)
        own = {name: values for name, values in weights.items() if name not in kept} | changed
        preparation = _preparation(origin, model, base)
        contents = Checkpoint(own, preparation=preparation.to_json())
        write_safetensors(handle.write, contents, Progress())
        handle.flush()
        return [name for name in kept if name not in own], merged

    with temporary_file() as handle:
        # The hub's client would otherwise stay in memory, and count towards the run's budget.
        from_base, merged = system.run_in_child(write)
    if merged and model.has_adapters:
        notice(
            f"{merged} of the adapters in {folder} are merged into their weights, since the model "
            "has none of the same rank there."
        )
    file = TensorFile(folder, handle)
    metadata, progress, tensors = read_header(file)
    tensors |= {name: in_base[name] for name in from_base}
    store = WeightStore(folder, [file], Header(metadata, progress, tensors))
    store.base = (base.base or base) if base else None
    return store


def _preparation(origin: Converted, model: Model, base: WeightStore | None) -> Preparation:
    """An adapter that nntcli exported has its own. An empty one leaves it to the training set."""
    assert origin.checkpoint.adapter
    if saved := origin.checkpoint.adapter.store.preparation or (base and base.preparation):
        return saved
    if "train_set" in model.spec.data:
        return Preparation()
    return origin.checkpoint.preparation(model.ports.inputs[0].shape)


def _whole_weights(origin: Converted, model: Model) -> set[str]:
    """The weights that the adapter holds whole. A head must be that of the model."""
    replaced = origin.checkpoint.replaced.keys()
    has_head = any(map(origin.checkpoint.family.is_in_head, replaced))
    if has_head and (difference := first_difference(model.graph, origin.graph)):
        raise _misfit(origin, f"its head was trained in another model than this one: {difference}")
    return {name for name in origin.weights if tensors_of(origin.sources[name]) & replaced}


def _updated_weights(
    origin: Converted, model: Model, weights: Mapping[str, Values], is_new_run: bool
) -> tuple[dict[str, Values], int]:
    """Returns the weights that the updates change, and how many updates had to be merged."""
    changed: dict[str, Values] = {}
    merged = 0
    updates = dict(origin.updates)
    for node in model.graph.nodes.values():
        for projection in node.projections:
            update = updates.pop(f"{node.name}:{projection.weight}", None)
            adapter, name = projection.adapter, node.weights[projection.weight].name
            fits = update and adapter and adapter.rank == len(update.b)
            is_untied = projection.tied_to and not origin.checkpoint.is_tied
            is_shared = projection.tied_to or name not in weights
            if is_untied or (update and is_shared and not fits):
                cause = f"it gives [{node.name}] a weight of its own, which the model shares"
                raise _misfit(origin, cause)
            if update and fits:
                changed |= _factors(node, projection, update)
                continue
            if update and weights[name].shape != (len(update.a), update.b.shape[1]):
                raise _misfit(origin, f"its update does not fit '{name}'")
            if update:
                changed[name], merged = Updated(weights[name], update), merged + 1
            if adapter and not is_new_run:  # a new run initializes those that are missing
                a, b = (node.weights[key].view.shape for key in (adapter.a, adapter.b))
                nothing = LowRank(np.zeros(a, np.float32), np.zeros(b, np.float32))
                changed |= _factors(node, projection, nothing)
    # A model that pools by itself lacks the pooler, whose update then changes no output.
    if unplaced := [name for name in updates if name.partition(":")[0] != "pooler"]:
        raise _misfit(origin, f"the model has no place for its update of '{unplaced[0]}'")
    return changed, merged


def _misfit(origin: Converted, cause: str) -> InputError:
    assert origin.checkpoint.adapter
    folder = origin.checkpoint.adapter.files.folder
    return InputError(
        folder, cause, f"Write the model that it was trained in: nntcli import {folder}."
    )


def _factors(node: LayerNode, projection: Projection, update: LowRank) -> dict[str, Values]:
    assert projection.adapter
    a, b = (node.weights[key].name for key in (projection.adapter.a, projection.adapter.b))
    unscaled = update.b / np.float32(projection.adapter.scale)
    return {a: ArrayValues(update.a), b: ArrayValues(unscaled)}
