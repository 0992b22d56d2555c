"""Draft: the layers and weights of a model while it is being imported."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.source import special_name
from nntcli.config.values import Shape
from nntcli.exchange.description import Values
from nntcli.exchange.onnx.importing.forms import Form, require, sample_form
from nntcli.exchange.onnx.importing.names import layer_name
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.weights.values import Arrays


class Source(NamedTuple):
    """The layer that outputs a tensor. Its values are in order, but its form may differ."""

    layer: str
    form: Form
    is_exclusive: bool  # whether it has one reader, so that the reader may be fused into it


class Draft:
    def __init__(self, uses: Iterable[str]) -> None:
        """`uses` has the name of a tensor once for each time that the tensor is read."""
        self.layers: dict[str, Values] = {}
        self.weights: Arrays = {}
        self.sources: dict[str, Source] = {}
        self._uses = Counter(uses)

    def add(self, name: str, kind: str, inputs: list[str], **keys: Any) -> str:
        """Adds a layer, and returns its name, which is `name` made valid and unique."""
        stem = re.sub(r"[^a-z0-9_.]+", "_", name.lower()).strip("_.") or kind
        name, number = stem, 1
        while name in self.layers or special_name(name):
            number += 1
            name = f"{stem}_{number}"
        layer: Values = {"type": kind}
        if inputs and inputs != list(self.layers)[-1:]:  # by default it reads the previous layer
            layer["input_layers"] = inputs
        self.layers[name] = layer | keys
        return name

    def add_for(
        self,
        node: Node,
        kind: str,
        inputs: list[str],
        weights: Mapping[str, NDArray[Any] | None] | None = None,
        **keys: Any,
    ) -> str:
        """Adds a layer that is named after the node, and returns that name."""
        name = self.add(layer_name(node, kind, bool(weights)), kind, inputs, **keys)
        for key, array in (weights or {}).items():
            if array is not None:
                self.weights[f"{name}:{key}"] = array.astype(np.float32, copy=False)
        return name

    def add_output_layer(
        self,
        node: Node,
        kind: str,
        inputs: list[str],
        weights: Mapping[str, NDArray[Any] | None] | None = None,
        form: Form | None = None,
        **keys: Any,
    ) -> None:
        """Adds a layer, and records it as the source of the node's first output."""
        self.set_source(node.outputs[0], self.add_for(node, kind, inputs, weights, **keys), form)

    def set_source(
        self, operand: Operand, layer: str, form: Form | None = None, is_exclusive: bool = True
    ) -> None:
        """Records that the layer outputs the operand, in `form` or else in its `sample_form`."""
        is_exclusive = is_exclusive and self._uses[operand.name] == 1
        self.sources[operand.name] = Source(layer, form or sample_form(operand), is_exclusive)

    def alias(self, node: Node, operand: Operand) -> None:
        """Records that the node's output comes from the same layer as its input `operand`."""
        self.set_source(node.outputs[0], *self.source(operand))

    def add_input(self, operand: Operand, form: Form) -> None:
        layer = self.add(operand.name, "input", [], input_shape=form.shape)
        self.set_source(operand, layer, form, is_exclusive=False)

    def fix_input_shapes(self) -> None:
        """Makes the model refuse other input sizes, because a layer is right only at these."""
        for keys in self.layers.values():
            if keys["type"] == "input":
                keys["fixed_shape"] = keys["input_shape"]

    def layers_of_type(self, kind: str) -> list[str]:
        return [name for name, keys in self.layers.items() if keys["type"] == kind]

    def is_sequence(self, operand: Operand) -> bool:
        """Whether it is a transformer's 1:T:D. Only `sequence_pooling` can pool packed texts."""
        has_attention = bool(self.layers_of_type("multi_head_attention"))
        return has_attention and operand.rank == 3 and operand.batch_axis == 0

    def is_used(self, operand: Operand) -> bool:
        return operand.name in self._uses

    def is_available(self, operand: Operand) -> bool:
        """Whether it is a constant or has a layer. An unsupported node's output may be neither."""
        return operand.constant is not None or operand.name in self.sources

    def source(self, operand: Operand) -> Source:
        require(operand.name in self.sources, "on a constant")
        return self.sources[operand.name]

    def layer_of(self, operand: Operand, form: Form | None = None) -> str:
        """Returns a layer that outputs the operand in `form`, or else in its `sample_form`.

        It adds a flatten or reshape layer if that is needed.
        """
        layer, stored, _ = self.source(operand)
        form = form or sample_form(operand)
        if stored == form or (stored.is_flat and form.is_flat):
            return layer
        if form.is_flat:
            return self.add("flatten", "flatten", [layer])
        if stored.shape == form.shape:  # the shapes agree now, but might not at other sizes
            self.fix_input_shapes()
            return layer
        if sum(axis.is_dynamic for axis in form) > 1:
            self.fix_input_shapes()
            target = form.shape
        else:
            target = Shape(*(-1 if axis.is_dynamic else axis.size for axis in form))
        return self.add("reshape", "reshape", [layer], target_shape=target)

    def foldable_keys(self, operand: Operand) -> Values | None:
        """Returns the keys of the operand's layer, if a following operator may be fused into it."""
        layer, _, is_exclusive = self.source(operand)
        if is_exclusive and "activation" not in self.layers[layer]:
            return self.layers[layer]
        return None
