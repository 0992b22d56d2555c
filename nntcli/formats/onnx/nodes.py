"""Reads an ONNX graph: works out every shape, and folds what depends on no input's values."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from nntcli.errors import InputError

BATCH = 7919
"""Stands in for a batch of any size. No real axis is likely to have this one."""

FOLDABLE = (
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Concat", "Expand", "Gather"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Add", "Sub", "Mul", "Div", "Sqrt"),
)
MOST_FOLDED_VALUES = 2**28


class Operand(NamedTuple):
    name: str
    shape: tuple[int, ...] | None  # none if it cannot be known
    constant: NDArray[Any] | None


class Node(NamedTuple):
    kind: str
    name: str
    inputs: list[Operand | None]
    outputs: list[Operand]
    attributes: dict[str, Any]  # with their defaults


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(path)
    except OSError as error:
        raise InputError(path, f"cannot read it: {error.strerror or error}") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        cause = f"this is not a whole ONNX model: {str(error).splitlines()[0][:200]}"
        raise InputError(
            path, cause, "Export it again, and keep its .data file beside it."
        ) from None
    return model


class Reader:
    def __init__(self, model: onnx.ModelProto, path: Path, shape: tuple[int, ...] | None) -> None:
        """`shape` is that of a sample, for inputs that leave it open."""
        self._model, self._types = model, dict[str, onnx.TypeProto]()
        self._opset = next(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0
        )
        self.constants: dict[str, NDArray[Any]] = {}
        for tensor in model.graph.initializer:
            self._set_constant(tensor.name, numpy_helper.to_array(tensor))
        ports = [port for port in model.graph.input if port.name not in self.constants]
        for port in ports:
            batch, *sizes = [axis.dim_value for axis in port.type.tensor_type.shape.dim] or [0]
            if sizes and not all(sizes) and shape:
                sizes = list(shape[-len(sizes) :])
            elif shape and len(ports) == 1 and prod(shape) != prod(sizes):
                cause = f"the input '{port.name}' has the fixed size {':'.join(map(str, sizes))}"
                raise InputError(path, cause, "Leave out --input-shape.")
            if not (0 < len(sizes) < 4 and all(sizes)):
                cause = (
                    f"the input '{port.name}' needs a batch axis and 1 to 3 others of known sizes"
                )
                raise InputError(path, cause, "Give sizes that are left open with --input-shape.")
            self._types[port.name] = helper.make_tensor_type_proto(
                port.type.tensor_type.elem_type, [batch or BATCH, *sizes]
            )
        self.inputs = [self._operand(port.name) for port in ports]

    def nodes(self) -> Iterator[Node]:
        """Those that are left after folding."""
        for node in self._model.graph.node:
            is_standard = node.domain in ("", "ai.onnx")
            attributes = self._infer(node) if is_standard else {}
            inputs = [self._operand(name) if name else None for name in node.input]
            if not (is_standard and self._fold(node, inputs, attributes)):
                outputs = [self._operand(name) for name in node.output]
                kind = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
                yield Node(kind, node.name or node.output[0], inputs, outputs, attributes)

    def _infer(self, node: onnx.NodeProto) -> dict[str, Any]:
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        names = [name for name in node.input if name]
        small = {
            name: numpy_helper.from_array(self.constants[name])
            for name in names
            if name in self.constants and self.constants[name].size <= 8
        }
        with suppress(KeyError, shape_inference.InferenceError, onnx.checker.ValidationError):
            types = {name: self._types[name] for name in names}
            self._types |= shape_inference.infer_node_outputs(
                schema, node, types, small, opset_imports=list(self._model.opset_import)
            )
        defaults = (each.default_value for each in schema.attributes.values())
        values = {
            a.name: helper.get_attribute_value(a) for a in (*defaults, *node.attribute) if a.name
        }
        return {
            key: v.decode(errors="replace") if isinstance(v, bytes) else v
            for key, v in values.items()
        }

    def _fold(
        self, node: onnx.NodeProto, inputs: list[Operand | None], attributes: dict[str, Any]
    ) -> bool:
        given, shape = [each for each in inputs if each], self._operand(node.output[0]).shape
        if node.op_type == "Shape" and given[0].shape:
            result = np.array(
                given[0].shape[attributes.get("start") : attributes.get("end")], np.int64
            )
        elif (
            node.op_type in FOLDABLE
            and all(each.constant is not None for each in given)
            and shape is not None
            and prod(shape) <= MOST_FOLDED_VALUES
        ):
            evaluator = ReferenceEvaluator(node, opsets={"": self._opset})
            result = np.asarray(
                next(iter(evaluator.run(None, {e.name: e.constant for e in given})))
            )
        else:
            return False
        self._set_constant(node.output[0], result)
        return True

    def _set_constant(self, name: str, array: NDArray[Any]) -> None:
        self.constants[name] = array
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self._types[name] = helper.make_tensor_type_proto(kind, array.shape)

    def _operand(self, name: str) -> Operand:
        kind = self._types[name].tensor_type if name in self._types else None
        is_known = (
            kind and kind.HasField("shape") and all(a.HasField("dim_value") for a in kind.shape.dim)
        )
        shape = tuple(axis.dim_value for axis in kind.shape.dim) if kind and is_known else None
        return Operand(name, shape, self.constants.get(name))
