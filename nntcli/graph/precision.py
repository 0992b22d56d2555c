"""Chooses each layer's types. docs/precision.md has the rules as users see them.

The weight type chooses the arithmetic of a layer's products, and the activation type how its
outputs and their derivatives are stored. Bfloat16 has only 8 significant bits, so it is kept away
from indices, from data that no product has read yet, and from the model's results.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nntcli.config.spec import ModelKeys
from nntcli.graph.indices import index_sources
from nntcli.graph.node import LayerNode
from nntcli.graph.realizers import ends_of
from nntcli.layers.arithmetic import Cast
from nntcli.layers.context import InitLayerContext
from nntcli.layers.dense import WeightLayer
from nntcli.layers.weight import DTYPES, FROZEN_DTYPES
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType


class LayerTypes(NamedTuple):
    weight: DType
    activation: DType

    @property
    def trained(self) -> DType:
        """Of a weight that is trained. Products round it to `precision` as they read it."""
        return FLOAT16 if self._float_weight is FLOAT16 else FLOAT32

    @property
    def precision(self) -> DType:
        return BFLOAT16 if self._float_weight is BFLOAT16 else FLOAT32

    @property
    def _float_weight(self) -> DType:
        return self.activation if self.weight.is_quantized else self.weight


def choose_types(ordered: Sequence[LayerNode], model: ModelKeys) -> dict[str, LayerTypes]:
    usual_weight, usual_activation = (DTYPES[name] for name in model.model_tensor_type.split("-"))
    exact = index_sources(ordered)
    types = {}
    for node in ordered:
        weight, activation = usual_weight, usual_activation
        if node.keys.weight_dtype:
            weight = DTYPES[node.keys.weight_dtype]
        elif not node.keys.packed:
            weight = activation
        if weight in FROZEN_DTYPES and node.name in exact:
            weight = FLOAT32
        if activation is BFLOAT16 and (node.name in exact or isinstance(node.layer, WeightLayer)):
            activation = FLOAT32
        types[node.name] = LayerTypes(weight, activation)
    return types


def output_dtype(init: InitLayerContext, sources: list[LayerNode]) -> DType:
    if init.dtype:
        return init.dtype
    if init.weights:
        return init.activation_dtype
    dtypes = [source.dtype for source in sources]
    if BFLOAT16 in dtypes:
        # Joining a table's columns with an embedding, for example, must not round the columns.
        # Indices, masks and constants are read as they are, and widen nothing.
        others = (
            source
            for number, source in enumerate(sources)
            if source.dtype is not BFLOAT16 and number not in init.limits
        )
        return FLOAT32 if any(source.depends_on_data for source in others) else BFLOAT16
    # Other layers take their narrowest input's type, so that indices and masks are not rounded.
    return min(dtypes, key=lambda dtype: dtype.block_bytes, default=FLOAT32)


def with_float32_results(nodes: dict[str, LayerNode]) -> dict[str, LayerNode]:
    """Widens the bfloat16 layers that make the model's outputs or its losses' inputs.

    It goes back from each end, up to and including a layer with weights or several inputs.
    """
    widened = {}
    for node in ends_of(list(nodes.values())):
        while not isinstance(node.layer, Cast):
            if node.dtype is BFLOAT16:
                widened[node.name] = replace(node, dtype=FLOAT32)
            if len(node.inputs) != 1 or node.weights:
                break
            node = nodes[node.inputs[0].layer]
    return nodes | widened
