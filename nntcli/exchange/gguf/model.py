"""Writes a model's settings and weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

from nntcli.config.source import Notice
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from nntcli.exchange.gguf.architecture import Architecture
from nntcli.exchange.gguf.vocabulary import add_vocabulary
from nntcli.exchange.hub.mapping import BLOCK, EMBEDDING, HEAD
from nntcli.layers.projection import EMBEDDING_TABLE
from nntcli.layers.weight import Use, Weight
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, Q4_0, QINT8
from nntcli.training.model import Model
from nntcli.weights.values import Array, blocks_of

Read = Callable[[str, str], Array]
"""Gives a weight, from the name of its layer and its name within that."""

TYPES = {
    FLOAT16: TensorType.F16,
    BFLOAT16: TensorType.BF16,
    QINT8: TensorType.Q8_0,
    Q4_0: TensorType.Q4_0,
}
FILE_TYPES = {
    TensorType.F32: gguf.LlamaFileType.ALL_F32,
    TensorType.F16: gguf.LlamaFileType.MOSTLY_F16,
    TensorType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    TensorType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
    TensorType.Q4_0: gguf.LlamaFileType.MOSTLY_Q4_0,
}

BLOCK_NAMES = {
    ("attention_norm", "gamma"): "attn_norm.weight",
    ("attention", "query_fc_weight"): "attn_q.weight",
    ("attention", "query_fc_bias"): "attn_q.bias",
    ("attention", "key_fc_weight"): "attn_k.weight",
    ("attention", "key_fc_bias"): "attn_k.bias",
    ("attention", "value_fc_weight"): "attn_v.weight",
    ("attention", "value_fc_bias"): "attn_v.bias",
    ("attention", "fc_weight"): "attn_output.weight",
    ("attention", "fc_bias"): "attn_output.bias",
    ("attention", "query_gamma"): "attn_q_norm.weight",
    ("attention", "key_gamma"): "attn_k_norm.weight",
    ("mlp_norm", "gamma"): "ffn_norm.weight",
    **{
        (layer, key): f"ffn_{layer}.{key}"
        for layer in ("gate", "up", "down")
        for key in ("weight", "bias")
    },
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # a matrix is [outputs, inputs]
    type: TensorType
    values: Callable[[Read], Array]


class GgufModel:
    """The constructor refuses whatever cannot be exported. The model must have no adapters."""

    def __init__(self, model: Model, unrounded: bool, path: Path, notice: Notice) -> None:
        self._graph, self._unrounded, self._path = model.graph, unrounded, path
        self._architecture = Architecture(model.graph, path)
        self._writer = gguf.GGUFWriter(None, self._architecture.name)
        self._tensors = list(self._all_tensors())
        length = model.graph.inputs[0].input_shapes[0].width
        if folder := model.spec.model.tokenizer:
            tokenizer = Tokenizer(folder)
            add_vocabulary(self._writer, tokenizer, self._architecture.embedding.in_dim)
            length = max(length, tokenizer.folder.position_limit or 0)
        else:
            self._writer.add_tokenizer_model("none")
            notice(f"The model has no 'tokenizer', so {path} takes token numbers and no text.")
        self._add_settings(model.spec.path.stem, length)
        if rounded := sorted({t.type.name for t in self._tensors if t.type != TensorType.F32}):
            types = " and ".join(rounded)
            notice(f"{path} has weights rounded to {types}. `export --unrounded` writes float32.")

    def write(self, path: Path, read: Read) -> None:
        """Holds one weight in memory at a time."""
        writer = self._writer
        for name, shape, kind, _ in self._tensors:
            size = prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for tensor in self._tensors:
                writer.write_tensor_data(self._encoded(tensor, tensor.values(read)))
        finally:
            writer.close()

    def _add_settings(self, name: str, length: int) -> None:
        writer, architecture = self._writer, self._architecture
        attention = architecture.attention
        writer.add_name(name.encode(errors="replace").decode())
        writer.add_vocab_size(architecture.embedding.in_dim)
        writer.add_context_length(length)
        writer.add_embedding_length(architecture.embedding.out_dim)
        writer.add_block_count(architecture.blocks)
        writer.add_feed_forward_length(architecture.gate.unit)
        writer.add_head_count(attention.num_heads)
        writer.add_head_count_kv(architecture.key_heads)
        writer.add_key_length(architecture.head_width)
        writer.add_value_length(architecture.head_width)
        writer.add_layer_norm_rms_eps(architecture.epsilon)
        writer.add_rope_dimension_count(architecture.head_width)
        writer.add_rope_freq_base(architecture.rotary_base)
        if attention.rotary_scaling == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(attention.rotary_factor)
        gate = next(tensor for tensor in self._tensors if tensor.name.endswith("ffn_gate.weight"))
        writer.add_file_type(FILE_TYPES[gate.type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)

    def _all_tensors(self) -> Iterator[Tensor]:
        architecture = self._architecture
        if architecture.attention.rotary_scaling == "llama3":
            factors = self._rotary_factors()
            yield Tensor("rope_freqs.weight", factors.shape, TensorType.F32, lambda _: factors)
        yield self._tensor("token_embd.weight", EMBEDDING, EMBEDDING_TABLE)
        for number in range(architecture.blocks):
            for (layer, key), name in BLOCK_NAMES.items():
                if key in self._graph.nodes[f"{BLOCK}{number}/{layer}"].weights:
                    yield self._tensor(f"blk.{number}.{name}", f"{BLOCK}{number}/{layer}", key)
        yield self._tensor("output_norm.weight", "norm", "gamma")
        if not architecture.is_tied:
            yield self._tensor("output.weight", HEAD, "weight")

    def _rotary_factors(self) -> Array:
        """What llama.cpp divides each frequency by."""
        scaled, width = self._architecture.attention, self._architecture.head_width
        plain = replace(scaled, rotary_scaling="none", rotary_factor=1.0)
        factors: Array = np.divide(plain.frequencies(width), scaled.frequencies(width))
        return factors.astype(np.float32)

    def _tensor(self, name: str, layer: str, key: str) -> Tensor:
        weight = self._graph.nodes[layer].weights[key]
        shape = weight.view.shape if weight.use is Use.TABLE else weight.view.shape[::-1]
        return Tensor(name, shape, self._type(weight, shape), partial(self._arranged, layer, key))

    def _type(self, weight: Weight, shape: tuple[int, ...]) -> TensorType:
        """llama.cpp wants vectors as float32, and quantizes only rows of whole blocks."""
        kind = TYPES.get(weight.view.tensor.dtype, TensorType.F32)
        if self._unrounded or len(shape) == 1 or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            return TensorType.F32
        return kind

    def _arranged(self, layer: str, key: str, read: Read) -> Array:
        array = read(layer, key) if key == EMBEDDING_TABLE else read(layer, key).T
        if self._architecture.name == "llama" and key.startswith(("query_fc", "key_fc")):
            # llama.cpp rotates neighbouring columns of a head, and nntcli j and j + width / 2.
            halves = array.reshape(-1, 2, self._architecture.head_width // 2, *array.shape[1:])
            return halves.swapaxes(1, 2).reshape(array.shape)
        return array

    def _encoded(self, tensor: Tensor, values: Array) -> NDArray[Any]:
        """A few rows at a time, since quantizing takes several times their memory."""
        rows = values.reshape(-1, tensor.shape[-1])
        encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, tensor.type), np.uint8)
        for (block,) in blocks_of(rows.shape, most=64 * rows.shape[1]):
            with np.errstate(over="ignore", invalid="ignore"):
                part = gguf.quantize(np.ascontiguousarray(rows[block], np.float32), tensor.type)
                is_finite = np.isfinite(gguf.dequantize(part, tensor.type)).all()
            if not is_finite:
                cause = f"'{tensor.name}' has values that {tensor.type.name} cannot hold"
                raise InputError(self._path, cause, "Export it with --unrounded.")
            encoded[block] = part.view(np.uint8)
        return encoded
