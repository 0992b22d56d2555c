"""Gives the weights that a run never changes their layers' bfloat16 or quantized types."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from nntcli.graph.finalize import Sizing
from nntcli.graph.node import LayerNode
from nntcli.layers.weight import FROZEN_DTYPES, Use, Weight
from nntcli.ops.dtypes import BFLOAT16, DType
from nntcli.ops.packing import PackedTensor, pack
from nntcli.ops.tensor import Role, View, new_tensor

SHORTEST_PACKED_RUN = 16
"""Fewer inputs or channels than this would be mostly padding in a packed weight."""


class Form(NamedTuple):
    dtype: DType
    is_packed: bool


def with_rounded_weights(
    nodes: dict[str, LayerNode], trains: bool, sizing: Sizing
) -> dict[str, LayerNode]:
    """A shared weight is rounded only if all of its layers ask for the same form."""
    owners: dict[Weight, LayerNode] = {}  # a tied layer leaves the choice to its embedding
    for node in nodes.values():
        for weight in node.weights.values():
            owners.setdefault(weight, node)
    forms: dict[str, set[Form | None]] = defaultdict(set)
    for weight, node in owners.items():
        may_change = (trains and weight.is_trained) or weight.name in sizing.unrounded
        forms[weight.name].add(None if may_change else _form_of(weight, node))
    rounded = {}
    for weight in owners:
        form, *others = forms[weight.name]
        rounded[weight] = _rounded(weight, form, sizing.lasting) if form and not others else weight
    return {
        name: replace(node, weights={key: rounded[weight] for key, weight in node.weights.items()})
        for name, node in nodes.items()
    }


def _form_of(weight: Weight, node: LayerNode) -> Form | None:
    """How the layer wants the weight if the run never changes it. None leaves it as it is."""
    dtype, shape = node.weight_type, weight.view.shape
    if dtype not in FROZEN_DTYPES or weight.use is Use.EXACT:
        return None
    if weight.use is Use.PACKABLE or (weight.use is Use.TABLE and dtype is not BFLOAT16):
        is_matrix = weight.use is Use.PACKABLE and len(shape) == 2
        run = shape[0] if is_matrix else shape[1]  # the inputs, the channels or the width
        if run >= SHORTEST_PACKED_RUN:
            return Form(dtype, is_packed=True)
    return Form(BFLOAT16, is_packed=False) if node.precision is BFLOAT16 else None


def _rounded(weight: Weight, form: Form, lasting: dict[str, View]) -> Weight:
    """Its tensors are registered in `lasting`, so that all of its users have the same ones."""
    if form.is_packed:
        view = pack(weight.view, form.dtype, is_table=weight.use is Use.TABLE)
    else:
        view = weight.view.like(weight.name, Role.WEIGHT, form.dtype)
    view = lasting.setdefault(f"{weight.name}:rounded", view)
    if not isinstance(view.tensor, PackedTensor):
        return replace(weight, view=view)
    squares = None
    if weight.regularizer and weight.is_trained:
        name = f"{weight.name}:squares"
        squares = lasting.setdefault(name, new_tensor(name, (1,), Role.CONTROL))
    return replace(weight, view=view, stored=tuple(view.tensor.stored), squares=squares)
