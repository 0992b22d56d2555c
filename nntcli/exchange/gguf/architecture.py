"""Finds which of llama.cpp's architectures a model is, from its layers alone."""

from pathlib import Path
from typing import Any, TypeVar

from nntcli.errors import InputError
from nntcli.exchange.comparison import first_difference
from nntcli.exchange.converted import compile_layers
from nntcli.exchange.hub.conversion import input_and_body
from nntcli.exchange.hub.families import FAMILIES
from nntcli.exchange.hub.mapping import BLOCK, EMBEDDING, HEAD, described
from nntcli.exchange.hub.settings import Settings
from nntcli.graph.network import NetworkGraph
from nntcli.layers.dense import Embedding, FullyConnected
from nntcli.layers.layer import Layer
from nntcli.layers.multi_head_attention import MultiHeadAttention
from nntcli.layers.normalization import RmsNormalization

L = TypeVar("L", bound=Layer)


class Architecture:
    """Its settings are read from the first block. A model that they do not describe is refused."""

    def __init__(self, graph: NetworkGraph, path: Path) -> None:
        self._graph, self._path = graph, path
        self.embedding = self._layer(EMBEDDING, Embedding)
        self.attention = self._layer(f"{BLOCK}0/attention", MultiHeadAttention)
        self.gate = self._layer(f"{BLOCK}0/gate", FullyConnected)
        self.epsilon = self._layer("norm", RmsNormalization).epsilon
        self.is_tied = bool(self._layer(HEAD, FullyConnected).tied_to)
        if not self.attention.rotary_base:
            raise self._refusal("its attention has no 'rotary_base'")
        self.rotary_base = self.attention.rotary_base
        heads = self.attention.num_heads
        self.key_heads = self.attention.num_key_value_heads or heads
        self.head_width = self.attention.projected_key_dim or self.embedding.out_dim // heads
        self.blocks = sum(isinstance(n.layer, MultiHeadAttention) for n in graph.nodes.values())
        self.name = "llama"
        if self.attention.query_key_norm:
            self.name = "qwen3"
        elif self.attention.disable_output_bias and not self.attention.disable_bias:
            self.name = "qwen2"
        self._check_layers()

    def _layer(self, name: str, kind: type[L]) -> L:
        node = self._graph.nodes.get(name)
        if not (node and isinstance(node.layer, kind)):
            raise self._refusal(f"it has no {kind.type} layer [{name}]")
        return node.layer

    def _check_layers(self) -> None:
        shape = self._graph.inputs[0].input_shapes[0]
        config = self._config() | {"max_position_embeddings": shape.width}
        family = FAMILIES[self.name](Settings(config, self._path))
        parts = [*input_and_body(family, shape), *family.language_head(self.is_tied)]
        expected = compile_layers(described(parts), self._path)
        if difference := first_difference(self._graph, expected):
            raise self._refusal(difference)

    def _config(self) -> dict[str, Any]:
        """As config.json would have it, but only with settings that llama.cpp can honour."""
        attention = self.attention
        rope: dict[str, Any] = {"rope_theta": self.rotary_base}
        supported = ("linear", "llama3") if self.name == "llama" else ("linear",)
        if attention.rotary_scaling in supported:
            rope |= {
                "rope_type": attention.rotary_scaling,
                "factor": attention.rotary_factor,
                "low_freq_factor": attention.rotary_low_frequency_factor,
                "high_freq_factor": attention.rotary_high_frequency_factor,
                "original_max_position_embeddings": attention.rotary_original_length,
            }
        return {
            "vocab_size": self.embedding.in_dim,
            "hidden_size": self.embedding.out_dim,
            "intermediate_size": self.gate.unit,
            "num_hidden_layers": self.blocks,
            "num_attention_heads": attention.num_heads,
            "num_key_value_heads": self.key_heads,
            "head_dim": None if self.name == "qwen2" else self.head_width,
            "rms_norm_eps": self.epsilon,
            "rope_parameters": rope,
            "attention_bias": self.name == "llama" and not attention.disable_bias,
            "mlp_bias": not self.gate.disable_bias,
        }

    def _refusal(self, difference: str) -> InputError:
        cause = "this is not a Llama, Qwen2 or Qwen3 language model as llama.cpp runs them"
        return InputError(self._path, f"{cause}: {difference}", "Export it as .onnx instead.")
