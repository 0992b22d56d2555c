"""Rewrites Attention, RotaryEmbedding and CastLike as the simpler operators of older opsets.

Both spellings then take one path. A use that is not covered here is left as it is, and refused.
"""

from math import sqrt
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from nntcli.exchange.onnx.importing.nodes import SWAP_HEADS_AND_TIME, Node


class Steps:
    """The nodes that replace one node."""

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._proto = proto

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Returns the name of the output. An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = f"{self._proto.output[0]}#{len(self.nodes)}"
        name = self._proto.name or self._proto.output[0]
        self.nodes.append(helper.make_node(kind, names, [output], name, **attributes))
        self.nodes[-1].metadata_props.extend(self._proto.metadata_props)
        return output

    def finished(self) -> list[onnx.NodeProto]:
        """The last step gives the replaced node's output."""
        self.nodes[-1].output[0] = self._proto.output[0]
        return self.nodes

    def split_heads(self, x: str, heads: int) -> str:
        return self.add(
            "Transpose", self.add("Reshape", x, [0, 0, heads, -1]), perm=SWAP_HEADS_AND_TIME
        )

    def join_heads(self, x: str) -> str:
        return self.add("Reshape", self.add("Transpose", x, perm=SWAP_HEADS_AND_TIME), [0, 0, -1])

    def _constant(self, values: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(values)))


def expanded(proto: onnx.NodeProto, node: Node) -> list[onnx.NodeProto]:
    """Returns the nodes that replace this one, or none if it stays."""
    if any(operand.shape is None for operand in node.given) or any(proto.output[1:]):
        return []
    steps = Steps(proto)
    if node.kind == "CastLike":
        steps.add("Cast", node.given[0].name, to=node.given[1].dtype, **node.attributes)
    elif node.kind == "Attention" and node.given[0].dtype == onnx.TensorProto.FLOAT:
        _attention(steps, node)
    elif node.kind == "RotaryEmbedding":
        _rotary_embedding(steps, node)
    return steps.finished() if steps.nodes else []


def _attention(steps: Steps, node: Node) -> None:
    attributes, sequences, mask = node.attributes, node.given[:3], node.input(3)
    has_window = max(attributes.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    if any(node.inputs[4:]) or attributes.get("softcap") or has_window:
        return
    query, key, value = (operand.name for operand in sequences)
    shape, key_shape = sequences[0].sizes, sequences[1].sizes
    heads, key_heads = attributes.get("q_num_heads"), attributes.get("kv_num_heads")
    if len(shape) == len(key_shape) == 4:
        heads, key_heads, width = shape[1], key_shape[1], shape[3]
    elif len(shape) == len(key_shape) == 3 and heads and key_heads:
        query, width = steps.split_heads(query, heads), shape[2] // heads
        key, value = (steps.split_heads(each, key_heads) for each in (key, value))
    else:
        return
    if key_heads < heads:
        key, value = (
            _repeat_heads(steps, each, heads, key_heads, key_shape[-2]) for each in (key, value)
        )
    scores = steps.add("MatMul", query, steps.add("Transpose", key, perm=[0, 1, 3, 2]))
    scores = steps.add("Mul", scores, np.float32(attributes.get("scale", 1 / sqrt(width or 1))))
    bias = mask.name if mask else np.float32(0)
    if mask and mask.dtype == onnx.TensorProto.BOOL:
        bias = steps.add("Where", mask.name, np.float32(0), np.float32(-np.inf))
    if attributes["is_causal"]:
        is_visible = np.tri(shape[-2], key_shape[-2], dtype=bool)
        bias = steps.add("Where", is_visible, bias, np.float32(-np.inf))
    if mask or attributes["is_causal"]:
        scores = steps.add("Add", scores, bias)
    result = steps.add("MatMul", steps.add("Softmax", scores), value)
    if len(shape) == 3:
        steps.join_heads(result)


def _repeat_heads(steps: Steps, x: str, heads: int, own_heads: int, length: int) -> str:
    groups = steps.add("Expand", steps.add("Unsqueeze", x, [2]), [1, 1, heads // own_heads, 1, 1])
    return steps.add("Reshape", groups, [0, heads, length, -1])


def _rotary_embedding(steps: Steps, node: Node) -> None:
    shape, heads, positions = node.given[0].sizes, node.attributes.get("num_heads"), node.input(3)
    is_joined = len(shape) == 3
    if node.attributes["interleaved"] or not (len(shape) == 4 or (is_joined and heads)):
        return
    width = shape[2] // node.attributes["num_heads"] if is_joined else shape[3]
    if node.attributes["rotary_embedding_dim"] not in (0, width):
        return
    x, cos, sin = (operand.name for operand in node.given[:3])
    if is_joined:
        x = steps.split_heads(x, node.attributes["num_heads"])

    def for_all_heads(table: str) -> str:
        rows = steps.add("Gather", table, positions.name) if positions else table
        return steps.add("Unsqueeze", steps.add("Concat", rows, rows, axis=-1), [1])

    first = steps.add("Slice", x, [0], [width // 2], [3])
    second = steps.add("Slice", x, [width // 2], [width], [3])
    turned = steps.add("Concat", steps.add("Neg", second), first, axis=3)
    terms = steps.add("Mul", x, for_all_heads(cos)), steps.add("Mul", turned, for_all_heads(sin))
    result = steps.add("Add", *terms)
    if is_joined:
        steps.join_heads(result)
