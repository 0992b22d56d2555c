"""Llama, Qwen2 and Qwen3: decoders with RMS norm, rotary positions and a gated MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nntcli.config.values import Shape
from nntcli.exchange.description import Values
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.mapping import (
    HEAD,
    Block,
    Copied,
    Parts,
    attention,
    dense,
    dropout,
    embedding,
    gated_mlp,
    layer,
    pooling,
    projections,
    residual,
    rms_norm,
)
from nntcli.exchange.hub.settings import Settings


def _architectures(name: str) -> dict[str, Task]:
    return {
        f"{name}Model": "features",
        f"{name}ForCausalLM": "causal_lm",
        f"{name}ForSequenceClassification": "classification",
        f"{name}ForTokenClassification": "token_classification",
    }


class Llama(Family):
    prefix = "model"
    architectures = _architectures("Llama") | {"LLaMAForCausalLM": "causal_lm"}
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "hidden_act": "silu",
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "token_classification_bias": True,
    }
    head_modules = ("lm_head", "score", "qa_outputs")
    unused = r".*rotary_emb\.inv_freq"
    old_names: ClassVar[Mapping[str, str]] = {r"^transformer\.": ""}  # for question answering
    embedding_module, language_module = "embed_tokens", "lm_head"
    is_causal = True

    def body(self, shape: Shape) -> Parts:
        config = self.config
        yield embedding(self.embedding_module, config.count("vocab_size"), self.width)
        yield Block("layers", range(config.count("num_hidden_layers")), list(self.block()))
        yield rms_norm("norm", "norm", config.positive("rms_norm_eps"))

    def block(self) -> Parts:
        config, epsilon = self.config, self.config.positive("rms_norm_eps")
        heads = config.count("num_attention_heads")
        key_heads = config.count("num_key_value_heads", heads)
        head_width = config.count("head_dim", self.width // heads)
        sources = projections(*(f"self_attn.{letter}_proj" for letter in "qkvo"))
        sources["query_gamma"] = Copied("self_attn.q_norm.weight")
        sources["key_gamma"] = Copied("self_attn.k_norm.weight")
        yield layer("x", "input")
        yield rms_norm("attention_norm", "input_layernorm", epsilon)
        yield attention(
            sources,
            heads,
            num_key_value_heads=key_heads if key_heads != heads else None,
            projected_key_dim=head_width if head_width * heads != self.width else None,
            causal_mask=True,
            **self.rotary_keys(),
            **self.attention_keys(),
            dropout_rate=config.rate("attention_dropout"),
        )
        yield from residual("attended", "x", "attention")
        yield rms_norm("mlp_norm", "post_attention_layernorm", epsilon)
        inner, activation = config.count("intermediate_size"), self.activation("hidden_act")
        yield from gated_mlp("mlp", inner, self.width, activation, disable_bias=not self.mlp_bias)
        yield from residual("out", "attended", "down")

    def classifier(self, outputs: int) -> Parts:
        yield pooling("last")
        yield dense(HEAD, "score", outputs, disable_bias=True)

    def token_classifier(self, outputs: int) -> Parts:
        has_bias = self.config.flag("token_classification_bias")
        yield from dropout("head_dropout", self.decoder_dropout_rate())
        yield dense(HEAD, "score", outputs, disable_bias=not has_bias)

    @property
    def width(self) -> int:
        return self.config.count("hidden_size")

    @property
    def mlp_bias(self) -> bool:
        return self.config.flag("mlp_bias")

    def attention_keys(self) -> Values:
        return {"disable_bias": not self.config.flag("attention_bias")}

    def rotary_keys(self) -> Values:
        """Before version 5, Transformers wrote `rope_scaling` and `rope_theta`."""
        config = self.config
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        config.require("rope_interleaved", False)
        for settings in (config, rope):
            settings.require("partial_rotary_factor", 1)
        rope.require("full_attention")  # settings for each type of layer
        keys: Values = {"rotary_base": _place_of("rope_theta", rope, config).positive("rope_theta")}
        type_key = "rope_type" if "rope_type" in rope.values else "type"
        rope.require(type_key, "default", "linear", "llama3", hint="It has linear and llama3.")
        if rope.get(type_key) in ("linear", "llama3"):
            keys |= {"rotary_scaling": rope.get(type_key), "rotary_factor": rope.positive("factor")}
        if rope.get(type_key) == "llama3":
            key = "original_max_position_embeddings"
            keys["rotary_low_frequency_factor"] = rope.positive("low_freq_factor")
            keys["rotary_high_frequency_factor"] = rope.positive("high_freq_factor")
            keys["rotary_original_length"] = _place_of(key, config, rope).count(
                key, self.max_length
            )
        return keys


class Qwen2(Llama):
    architectures = _architectures("Qwen2")
    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    mlp_bias = False

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config, blocks = self.config, self.config.count("num_hidden_layers")
        hint = "Every layer must attend to all earlier tokens."
        if types := config.get("layer_types"):
            if not isinstance(types, list) or any(kind != "full_attention" for kind in types):
                raise config.unsupported("layer_types", hint)
        elif config.get("sliding_window") and config.count("max_window_layers", least=0) < blocks:
            config.require("use_sliding_window", False, hint=f"{hint} See 'sliding_window'.")

    def attention_keys(self) -> Values:
        return {"disable_output_bias": True}


class Qwen3(Qwen2):
    architectures = _architectures("Qwen3")
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    def attention_keys(self) -> Values:
        norm = {"query_key_norm": True, "epsilon": self.config.positive("rms_norm_eps")}
        return norm | Llama.attention_keys(self)


def _place_of(key: str, preferred: Settings, other: Settings) -> Settings:
    """A setting that may be in two places is read from `preferred`, if it is there."""
    return preferred if key in preferred.values else other
