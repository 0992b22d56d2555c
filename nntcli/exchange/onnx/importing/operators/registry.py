"""The table of operators that can be imported, and access to their constants."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nntcli.exchange.onnx.importing.draft import Draft
from nntcli.exchange.onnx.importing.forms import require
from nntcli.exchange.onnx.importing.nodes import Node, Operand

Importer = Callable[[Draft, Node, Operand], None]
"""Also gets the node's first input."""

IMPORTERS: dict[str, Importer] = {}


def imports(*kinds: str) -> Callable[[Importer], Importer]:
    def register(function: Importer) -> Importer:
        IMPORTERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def optional(node: Node, number: int) -> NDArray[Any] | None:
    operand = node.input(number)
    require(operand is None or operand.constant is not None, "with arguments that are computed")
    return operand.constant if operand else None


def constant(node: Node, number: int) -> NDArray[Any]:
    array = optional(node, number)
    assert array is not None
    return array


def argument(node: Node, key: str, number: int) -> list[Any]:
    """The values of what early opsets have as an attribute, and later ones as that input."""
    values = node.attributes.get(key, optional(node, number))
    return [] if values is None else list(np.ravel(values).tolist())


def short(number: float) -> float:
    """ONNX keeps attributes as float32, in which 1e-5 is 9.999999747e-06."""
    return float(str(np.float32(number)))
