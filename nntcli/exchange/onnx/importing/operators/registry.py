"""The table of operator converters, and helpers that read a node's constant inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import require
from nntcli.exchange.onnx.importing.nodes import Node, Operand

Importer = Callable[[Draft, Node, Operand], None]
"""Adds a node's layers to the draft. Its last argument is the node's first input."""

IMPORTERS: dict[str, Importer] = {}


def imports(*kinds: str) -> Callable[[Importer], Importer]:
    """Registers the decorated function as the converter of these operators."""

    def register(function: Importer) -> Importer:
        IMPORTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def optional(node: Node, number: int) -> NDArray[Any] | None:
    """Returns the constant input with that index, or None if it is omitted."""
    operand = node.input(number)
    require(operand is None or operand.constant is not None, "with arguments that are computed")
    return operand.constant if operand else None


def constant(node: Node, number: int) -> NDArray[Any]:
    """Returns the constant input with that index, which the operator requires."""
    array = optional(node, number)
    assert array is not None
    return array


def argument(node: Node, key: str, number: int) -> list[Any]:
    """Returns an argument that is the attribute `key` in early opsets, and later an input."""
    values = node.attributes.get(key, optional(node, number))
    return [] if values is None else list(np.ravel(values).tolist())


def short(number: float) -> float:
    """Rounds a float32 to its shortest decimal form, so that 9.999999747e-06 becomes 1e-5."""
    return float(str(np.float32(number)))
