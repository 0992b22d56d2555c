"""The layers of an imported model, as they are added."""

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
from nntcli.exchange.onnx.importing.nodes import Node, Operand
from nntcli.weights.checkpoint import Arrays


class Source(NamedTuple):
    """Where a value is. The layer has a sample's values in order, but maybe in another form."""

    layer: str
    form: Form
    is_exclusive: bool  # nothing else reads the layer, so more may be folded into it


class Draft:
    def __init__(self, uses: Iterable[str]) -> None:
        """`uses` names a value once for each time that it is read."""
        self.layers: dict[str, Values] = {}
        self.weights: Arrays = {}
        self.sources: dict[str, Source] = {}
        self._uses = Counter(uses)

    def add(self, name: str, kind: str, inputs: list[str], **keys: Any) -> str:
        """Returns the name that it got."""
        stem = re.sub(r"[^a-z0-9_.]+", "_", name.lower()).strip("_.") or kind
        names = (f"{stem}_{n}" if n > 1 else stem for n in range(1, len(self.layers) + 3))
        name = next(each for each in names if each not in self.layers and not special_name(each))
        is_next = inputs == list(self.layers)[-1:] or not inputs
        self.layers[name] = {"type": kind, **({} if is_next else {"input_layers": inputs}), **keys}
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
        name = self.add(_name_for(node, kind, bool(weights)), kind, inputs, **keys)
        for key, array in (weights or {}).items():
            if array is not None:
                self.weights[f"{name}:{key}"] = array.astype(np.float32)
        return name

    def map(
        self,
        node: Node,
        kind: str,
        inputs: list[str],
        weights: Mapping[str, NDArray[Any] | None] | None = None,
        form: Form | None = None,
        **keys: Any,
    ) -> None:
        """Adds a layer that gives the node's output."""
        self.give(node.outputs[0], self.add_for(node, kind, inputs, weights, **keys), form)

    def give(
        self, operand: Operand, layer: str, form: Form | None = None, is_exclusive: bool = True
    ) -> None:
        """Records that the layer outputs the operand; by default, in the operand's own form."""
        is_exclusive = is_exclusive and self._uses[operand.name] == 1
        self.sources[operand.name] = Source(layer, form or sample_form(operand), is_exclusive)

    def pass_on(self, node: Node, operand: Operand) -> None:
        """The node's output is that input, or has been folded into its layer."""
        self.give(node.outputs[0], *self.source(operand))

    def start(self, operand: Operand, form: Form) -> None:
        layer = self.add(operand.name, "input", [], input_shape=form.shape)
        self.give(operand, layer, form, is_exclusive=False)

    def fix_input_shapes(self) -> None:
        """For a layer whose keys are right only at the present sizes: others will be refused."""
        for keys in self.layers.values():
            if keys["type"] == "input":
                keys["fixed_shape"] = keys["input_shape"]

    def is_used(self, operand: Operand) -> bool:
        return operand.name in self._uses

    def knows(self, operand: Operand) -> bool:
        """Not so for some results of an operator that could not be mapped."""
        return operand.constant is not None or operand.name in self.sources

    def source(self, operand: Operand) -> Source:
        require(operand.name in self.sources, "on a constant")
        return self.sources[operand.name]

    def layer_of(self, operand: Operand, form: Form | None = None) -> str:
        """The layer that outputs it in that form, by default its own. One is added if need be."""
        layer, stored, _ = self.source(operand)
        form = form or sample_form(operand)
        if stored == form or (stored.is_flat and form.is_flat):
            return layer
        if form.is_flat:
            return self.add("flatten", "flatten", [layer])
        if stored.shape == form.shape:  # which at other sizes it might not be
            self.fix_input_shapes()
            return layer
        if sum(axis.is_open for axis in form) > 1:
            self.fix_input_shapes()
            target = form.shape
        else:
            target = Shape(*(-1 if axis.is_open else axis.size for axis in form))
        return self.add("reshape", "reshape", [layer], target_shape=target)

    def foldable(self, operand: Operand) -> Values | None:
        """The keys of the layer that gives it, if they may still change."""
        layer, _, is_exclusive = self.source(operand)
        return (
            self.layers[layer] if is_exclusive and "activation" not in self.layers[layer] else None
        )


def _name_for(node: Node, kind: str, has_weights: bool) -> str:
    """PyTorch's name of the module, where the file still shows it."""
    for operand in node.inputs if has_weights else ():
        if (
            operand
            and (match := re.fullmatch(r"(.+)(\.weight|:\w+)", operand.name))
            and "::" not in operand.name
        ):
            return match[1]
    *modules, _ = node.name.strip("/").split("/")
    path = [
        m
        for m, after in zip(modules, [*modules[1:], ""], strict=False)
        if not after.startswith(f"{m}.")
    ]
    return ".".join(path if has_weights else [*path, kind]) or kind
