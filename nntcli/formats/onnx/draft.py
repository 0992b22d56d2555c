"""The layers of an imported model, as they are added."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.config.source import special_name
from nntcli.config.values import Shape
from nntcli.formats.checkpoint import Arrays
from nntcli.formats.description import Values
from nntcli.formats.onnx.nodes import Node, Operand


class UnmappableError(Exception):
    """Says what about an operator no layer has."""


def require(condition: object, what: str) -> None:
    if not condition:
        raise UnmappableError(what)


def sample_shape(operand: Operand) -> Shape:
    """The axes after the batch end at W."""
    require(operand.shape and 1 < len(operand.shape) < 5, "with other than 2 to 4 known axes")
    return Shape.of((operand.shape or ())[1:])


class Source(NamedTuple):
    """Where a value is. It has the value's order, but not always its shape."""

    layer: str
    shape: Shape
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

    def map(
        self,
        node: Node,
        kind: str,
        inputs: list[str],
        weights: dict[str, NDArray[Any] | None] | None = None,
        shape: Shape | None = None,
        **keys: Any,
    ) -> None:
        """A layer that gives the node's output."""
        name = self.add(_name_for(node, kind, bool(weights)), kind, inputs, **keys)
        self.weights |= {
            f"{name}:{k}": v.astype(np.float32) for k, v in (weights or {}).items() if v is not None
        }
        self._give(node.outputs[0], Source(name, shape or sample_shape(node.outputs[0]), True))

    def pass_on(self, node: Node, operand: Operand) -> None:
        """The node's output is that input, or has been folded into its layer."""
        self._give(node.outputs[0], self.source(operand))

    def start(self, operand: Operand, shape: Shape) -> None:
        self._give(
            operand, Source(self.add(operand.name, "input", [], input_shape=shape), shape, False)
        )

    def knows(self, operand: Operand) -> bool:
        """Not so for some results of an operator that could not be mapped."""
        is_given = operand.constant is not None or operand.name in self.sources
        return is_given and operand.shape is not None

    def source(self, operand: Operand) -> Source:
        require(operand.name in self.sources, "on a constant")
        return self.sources[operand.name]

    def layer_of(self, operand: Operand, shape: Shape | None = None) -> str:
        """That outputs it in the shape; by default, in its own."""
        shape = shape or sample_shape(operand)
        layer, stored, _ = self.source(operand)
        if stored == shape:
            return layer
        if shape.size == shape.width:
            return self.add("flatten", "flatten", [layer])
        return self.add("reshape", "reshape", [layer], target_shape=shape)

    def foldable(self, operand: Operand) -> Values | None:
        """The keys of the layer that gives it, if they may still change."""
        layer, _, is_exclusive = self.source(operand)
        return (
            self.layers[layer] if is_exclusive and "activation" not in self.layers[layer] else None
        )

    def _give(self, operand: Operand, source: Source) -> None:
        is_exclusive = source.is_exclusive and self._uses[operand.name] == 1
        self.sources[operand.name] = source._replace(is_exclusive=is_exclusive)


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
