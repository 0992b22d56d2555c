"""GPT-2. Its blocks store matrices as [inputs, outputs], and query, key and value as one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nntcli.config.values import Shape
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
    layer,
    layer_norm,
    pooling,
    positions,
    residual,
)

ATTENTION_SOURCES = {
    f"{projection}_fc_{kind}": Copied(f"attn.c_attn.{kind}", part=part, parts=3)
    for part, projection in enumerate(("query", "key", "value"))
    for kind in ("weight", "bias")
} | {"fc_weight": Copied("attn.c_proj.weight"), "fc_bias": Copied("attn.c_proj.bias")}


class Gpt2(Family):
    prefix = "transformer"
    architectures: ClassVar[Mapping[str, Task]] = {
        "GPT2Model": "features",
        "GPT2LMHeadModel": "causal_lm",
        "GPT2DoubleHeadsModel": "causal_lm",
        "GPT2ForSequenceClassification": "classification",
        "GPT2ForTokenClassification": "token_classification",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    head_modules = ("lm_head", "score", "classifier", "qa_outputs", "multiple_choice_head")
    unused = r"h\.\d+\.attn\.(bias|masked_bias)"  # the causal mask
    embedding_module, language_module = "wte", "lm_head"
    is_causal = True

    @property
    def max_length(self) -> int:
        return self.config.count("n_positions")

    def body(self, shape: Shape) -> Parts:
        config = self.config
        yield embedding(self.embedding_module, config.count("vocab_size"), config.count("n_embd"))
        yield positions(Copied("wpe.weight"), self.max_length)
        yield from dropout("embed_dropout", config.rate("embd_pdrop"))
        numbers, scale = range(config.count("n_layer")), 1.0
        is_scaled = config.flag("scale_attn_weights")
        if is_scaled:
            scale = (config.count("n_embd") / config.count("n_head")) ** -0.5
        if config.flag("scale_attn_by_inverse_layer_idx"):
            yield "The blocks differ only in `score_scale`."
            for number in numbers:
                yield Block("h", range(number, number + 1), list(self.block(scale / (number + 1))))
        else:
            yield Block("h", numbers, list(self.block(None if is_scaled else scale)))
        yield layer_norm("norm", "ln_f", config.positive("layer_norm_epsilon"))

    def block(self, score_scale: float | None) -> Parts:
        config = self.config
        width, epsilon = config.count("n_embd"), config.positive("layer_norm_epsilon")
        inner = config.count("n_inner", 4 * width)
        activation = self.activation("activation_function")
        yield layer("x", "input")
        yield layer_norm("attention_norm", "ln_1", epsilon)
        yield attention(
            ATTENTION_SOURCES,
            config.count("n_head"),
            causal_mask=True,
            score_scale=score_scale,
            dropout_rate=config.rate("attn_pdrop"),
        )
        yield from residual("attended", "x", "attention", config.rate("resid_pdrop"))
        yield layer_norm("mlp_norm", "ln_2", epsilon)
        yield dense("up", "mlp.c_fc", inner, is_transposed=False, activation=activation)
        yield dense("down", "mlp.c_proj", width, is_transposed=False)
        yield from residual("out", "attended", "down", config.rate("resid_pdrop"))

    def classifier(self, outputs: int) -> Parts:
        yield pooling("last")
        yield dense(HEAD, "score", outputs, disable_bias=True)

    def token_classifier(self, outputs: int) -> Parts:
        yield from dropout("head_dropout", self.decoder_dropout_rate())
        yield dense(HEAD, "classifier", outputs)
