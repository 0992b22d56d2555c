"""Reads an ONNX graph, with shape inference and constant folding."""

from collections.abc import Iterator
from math import prod
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from nntcli.errors import InputError
from nntcli.exchange.onnx.importing.batch_axis import time_first_inputs
from nntcli.exchange.onnx.importing.dependence import propagate
from nntcli.exchange.onnx.importing.evaluation import Sizes, declared_sizes, infer_outputs
from nntcli.exchange.onnx.importing.expansions import expanded
from nntcli.exchange.onnx.importing.folding import ConstantFolder
from nntcli.exchange.onnx.importing.names import module_of
from nntcli.exchange.onnx.importing.nodes import (
    FLOATS,
    NARROW_INTEGERS,
    WIDE_INTEGERS,
    Dependence,
    Node,
    Operand,
    constant_operand,
)
from nntcli.exchange.onnx.importing.text_inputs import fixed_input, fixed_ports, padding_tests

PLACEHOLDER_BATCH_SIZE = 13
"""Used where the file's batch size is dynamic. `Operand.on_batch` tracks what depends on it."""

STANDARD_DOMAINS = ("", "ai.onnx")
MAX_INPUT_VALUES = 2**31 - 1


def read_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(path)
    except OSError as error:
        raise InputError(path, f"cannot read it: {error.strerror or error}") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError) as error:
        cause = f"this is not a valid ONNX model: {str(error).splitlines()[0][:200]}"
        hint = "Export it again, and keep its .data file beside it."
        raise InputError(path, cause, hint) from None
    return model


class Reader:
    def __init__(self, model: onnx.ModelProto, path: Path, shape: tuple[int, ...] | None) -> None:
        """`shape` is the shape of one sample, for inputs that have dynamic sizes."""
        self._graph, self._path = model.graph, path
        self._opset = next(
            (o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS), 0
        )
        if model.graph.sparse_initializer:
            raise InputError(path, "its weights are sparse", "Export it with dense ones.")
        self.operands = {
            tensor.name: constant_operand(tensor.name, numpy_helper.to_array(tensor))
            for tensor in model.graph.initializer
        }
        self._folder, self._padding_tests = ConstantFolder(), padding_tests(model.graph)
        ports = [port for port in model.graph.input if port.name not in self.operands]
        if any(port.name.startswith("past_key_values") for port in ports):
            cause = "it takes a cache of keys and values, which nntcli keeps by itself"
            raise InputError(path, cause, "Export it with use_cache=False.")
        fixed, time_first = fixed_ports(ports), time_first_inputs(model.graph)
        is_only = len(ports) - len(fixed) == 1
        self.inputs = [
            self._input(port, int(port.name in time_first), shape, is_only)
            for port in ports
            if port.name not in fixed
        ]
        self.operands |= {port.name: port for port in self.inputs}
        self.assumptions: list[str] = []  # about a text model's inputs, in words
        for port in ports:
            if values := fixed.get(port.name):
                self.operands[port.name] = fixed_input(port, values, self.inputs[0])
                self.assumptions.append(f"'{port.name}' is {values.in_words}")

    def nodes(self) -> Iterator[Node]:
        """Yields all nodes. The output of one that could be folded has its `constant`."""
        for proto in self._graph.node:
            yield from self._read_expanded(proto)

    def _read_expanded(self, proto: onnx.NodeProto) -> Iterator[Node]:
        node = self._read(proto)
        if steps := expanded(proto, node):
            for step in steps:
                yield from self._read_expanded(step)
        else:
            self.operands |= {output.name: output for output in node.outputs}
            yield node

    def _input(
        self,
        port: onnx.ValueInfoProto,
        batch_axis: int,
        shape: tuple[int, ...] | None,
        is_only: bool,
    ) -> Operand:
        dtype, declared = port.type.tensor_type.elem_type, declared_sizes(port.type)
        if dtype not in (*FLOATS, *WIDE_INTEGERS, *NARROW_INTEGERS):
            cause = f"the input '{port.name}' is not a tensor of floats or of ordinary integers"
            raise InputError(self._path, cause)
        if not 1 < len(declared) < 5 or 0 in declared:
            cause = f"the input '{port.name}' needs a batch axis and 1 to 3 others, none empty"
            raise InputError(self._path, cause)
        sample = declared[:batch_axis] + declared[batch_axis + 1 :]
        sizes = self._sample_sizes(port.name, sample, shape, is_only)
        sizes.insert(batch_axis, declared[batch_axis] or PLACEHOLDER_BATCH_SIZE)
        axes = range(len(declared))
        return Operand(
            port.name,
            tuple(sizes),
            dtype,
            batch_axis=batch_axis,
            on_batch=Dependence(tuple(a == batch_axis and declared[a] is None for a in axes)),
            on_sizes=Dependence(tuple(a != batch_axis and declared[a] != 1 for a in axes)),
        )

    def _sample_sizes(
        self, name: str, declared: Sizes, shape: tuple[int, ...] | None, is_only: bool
    ) -> list[int]:
        sizes = [size for size in declared if size]
        text = ":".join(str(size or "?") for size in declared)
        if len(sizes) == len(declared):
            if shape and is_only and prod(shape) != prod(sizes):
                cause = f"the input '{name}' has the fixed size {text}"
                raise InputError(self._path, cause, "Leave out --input-shape.")
        elif shape is None:
            cause = f"the input '{name}' has samples of the size {text}"
            raise InputError(self._path, cause, "Give the dynamic sizes with --input-shape.")
        else:
            is_signal = len(declared) == 2 and shape[0] > 1  # given as C:1:W
            sizes = list(shape[::2] if is_signal else shape[-len(declared) :])
            agrees = all(own in (None, size) for own, size in zip(declared, sizes, strict=True))
            if not agrees or (is_only and prod(sizes) != prod(shape)):
                cause = f"the input '{name}' has samples of the size {text}"
                raise InputError(self._path, cause, "Make --input-shape agree with that.")
        if prod(sizes) > MAX_INPUT_VALUES:
            cause = f"a sample of the input '{name}' has more than {MAX_INPUT_VALUES:,} values"
            raise InputError(self._path, cause)
        return sizes

    def _read(self, proto: onnx.NodeProto) -> Node:
        node = Node(
            kind=proto.op_type,
            name=proto.name or next(filter(None, proto.output), ""),
            opset=self._opset,
            inputs=[self.operands[name] if name else None for name in proto.input],
            outputs=[Operand(name, None, onnx.TensorProto.UNDEFINED) for name in proto.output],
            attributes={},
            module=module_of(proto),
        )
        if proto.domain not in STANDARD_DOMAINS:
            return node._replace(kind=f"{proto.domain}.{proto.op_type}")
        if not onnx.defs.has(proto.op_type, self._opset):
            return node
        node = _with_numpy_broadcasting(node._replace(attributes=_attributes(proto, self._opset)))
        outputs = node.outputs
        inferred = infer_outputs(proto, self._opset, node.given)
        for number, name in enumerate(proto.output):
            if name in inferred:
                dtype, sizes = inferred[name]
                known = tuple(size for size in sizes if size is not None)
                outputs[number] = Operand(name, known if known == sizes else None, dtype)
        array = self._folder.fold(proto, node)
        if array is None and outputs[0].name in self._padding_tests:
            array = self._no_padding(node)
        if array is not None:
            outputs[0] = constant_operand(outputs[0].name, array)
        on_batch = propagate(proto, node, attrgetter("on_batch"))
        on_sizes = propagate(proto, node, attrgetter("on_sizes"))
        for number, output in enumerate(outputs):
            outputs[number] = output._replace(on_batch=on_batch[number], on_sizes=on_sizes[number])
        return node

    def _no_padding(self, comparison: Node) -> NDArray[Any] | None:
        """Returns the result of `tokens == padding`, or None if something else is compared."""
        tokens, padding = comparison.given
        is_text = tokens.dtype in WIDE_INTEGERS and [tokens.name] == [x.name for x in self.inputs]
        if not is_text or padding.constant is None or padding.shape != ():
            return None
        assumption = f"the padding token {padding.constant} does not occur"
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)
        return np.broadcast_to(False, tokens.sizes)


def _attributes(proto: onnx.NodeProto, opset: int) -> dict[str, Any]:
    schema = onnx.defs.get_schema(proto.op_type, opset)
    defaults = (each.default_value for each in schema.attributes.values())
    values = {
        a.name: helper.get_attribute_value(a) for a in (*defaults, *proto.attribute) if a.name
    }
    return {
        key: value.decode(errors="replace") if isinstance(value, bytes) else value
        for key, value in values.items()
    }


def _with_numpy_broadcasting(node: Node) -> Node:
    """Rewrites the `axis` broadcasting of opsets before 7 as NumPy's broadcasting.

    The second operand gets trailing axes of size 1, so that it aligns with `axis` of the first.
    """
    if not (node.attributes.get("broadcast") and "axis" in node.attributes):
        return node
    first, second = node.given
    if not (first.shape and second.shape):
        return node
    added = max(first.rank - node.attributes["axis"] % first.rank - second.rank, 0)
    shape = second.shape + (1,) * added

    def extended(dependence: Dependence) -> Dependence:
        values = None if dependence.values is None else dependence.values.reshape(shape)
        return Dependence(dependence.axes + (False,) * added, values)

    second = second._replace(
        shape=shape,
        constant=None if second.constant is None else second.constant.reshape(shape),
        on_batch=extended(second.on_batch),
        on_sizes=extended(second.on_sizes),
    )
    return node._replace(inputs=[first, second])
