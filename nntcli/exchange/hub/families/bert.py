"""BERT, RoBERTa and XLM-RoBERTa: encoders that normalize after each residual addition."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nntcli.config.values import Shape
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.mapping import (
    HEAD,
    Block,
    Computed,
    Parts,
    attention,
    dense,
    dropout,
    embedding,
    layer,
    layer_norm,
    pooling,
    positions,
    projections,
    residual,
)
from nntcli.exchange.hub.settings import Settings

OLD_NORM_NAMES = {r"LayerNorm\.gamma$": "LayerNorm.weight", r"LayerNorm\.beta$": "LayerNorm.bias"}


def encoder_architectures(name: str) -> dict[str, Task]:
    return {
        f"{name}Model": "features",
        f"{name}ForMaskedLM": "masked_lm",
        f"{name}ForSequenceClassification": "classification",
        f"{name}ForTokenClassification": "token_classification",
    }


class Bert(Family):
    prefix = "bert"
    architectures = encoder_architectures("Bert") | {
        "BertForPreTraining": "masked_lm",
        "BertLMHeadModel": "causal_lm",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "tie_word_embeddings": True,
    }
    head_modules: ClassVar[tuple[str, ...]] = ("cls", "classifier", "qa_outputs")
    unused = r"embeddings\.(position|token_type)_ids|pooler\.dense\.(weight|bias)"
    old_names = OLD_NORM_NAMES | {r"^cls\.predictions\.bias$": "cls.predictions.decoder.bias"}
    embedding_module, language_module = "embeddings.word_embeddings", "cls.predictions.decoder"

    def __init__(self, config: Settings) -> None:
        self.is_causal = config.flag("is_decoder")
        super().__init__(config)
        config.require("position_embedding_type", "absolute")
        self.width = self.config.count("hidden_size")
        self.epsilon = self.config.positive("layer_norm_eps")
        self.dropout_rate = self.config.rate("hidden_dropout_prob")
        self.head_dropout_rate = self.config.rate("classifier_dropout", self.dropout_rate)

    @property
    def first_position(self) -> int:
        """The row of the table of positions that the first token gets."""
        return 0

    @property
    def max_length(self) -> int:
        first = self.first_position
        return self.config.count("max_position_embeddings", least=first + 1) - first

    def body(self, shape: Shape) -> Parts:
        config, first = self.config, self.first_position
        type_count = config.count("type_vocab_size")
        tables = {
            "embeddings.position_embeddings.weight": (first + self.max_length, self.width),
            "embeddings.token_type_embeddings.weight": (type_count, self.width),
        }
        summed = Computed(lambda places, token_types: places[first:] + token_types[0], tables)
        yield embedding(self.embedding_module, config.count("vocab_size"), self.width)
        yield "Every token has the token type 0, whose embedding is part of each position's."
        yield positions(summed, self.max_length)
        yield layer_norm("embed_norm", "embeddings.LayerNorm", self.epsilon)
        yield from dropout("embed_dropout", self.dropout_rate)
        yield Block("encoder.layer", range(config.count("num_hidden_layers")), list(self.block()))

    def block(self) -> Parts:
        config = self.config
        modules = (f"attention.self.{name}" for name in ("query", "key", "value"))
        inner, activation = config.count("intermediate_size"), self.activation("hidden_act")
        yield layer("x", "input")
        yield attention(
            projections(*modules, "attention.output.dense"),
            config.count("num_attention_heads"),
            causal_mask=self.is_causal,
            dropout_rate=config.rate("attention_probs_dropout_prob"),
        )
        yield from residual("attended", "x", "attention", self.dropout_rate)
        yield layer_norm("attention_norm", "attention.output.LayerNorm", self.epsilon)
        yield dense("up", "intermediate.dense", inner, activation=activation)
        yield dense("down", "output.dense", self.width)
        yield from residual("out", "attention_norm", "down", self.dropout_rate)
        yield layer_norm("mlp_norm", "output.LayerNorm", self.epsilon)

    def classifier(self, outputs: int) -> Parts:
        yield pooling("first")
        yield dense("pooler", "pooler.dense", self.width, activation="tanh")
        yield from dropout("head_dropout", self.head_dropout_rate)
        yield dense(HEAD, "classifier", outputs)

    def token_classifier(self, outputs: int) -> Parts:
        yield from dropout("head_dropout", self.head_dropout_rate)
        yield dense(HEAD, "classifier", outputs)

    def language_head(self, is_tied: bool) -> Parts:
        module, activation = "cls.predictions.transform", self.activation("hidden_act")
        yield dense("transform", f"{module}.dense", self.width, activation=activation)
        yield layer_norm("transform_norm", f"{module}.LayerNorm", self.epsilon)
        yield self.vocabulary_layer(is_tied)


class Roberta(Bert):
    prefix = "roberta"
    architectures = encoder_architectures("Roberta") | {"RobertaForCausalLM": "causal_lm"}
    defaults: ClassVar[Mapping[str, Any]] = {
        **Bert.defaults,
        "vocab_size": 50265,
        "pad_token_id": 1,
    }
    head_modules = ("lm_head", "classifier", "qa_outputs")
    old_names = OLD_NORM_NAMES | {r"^lm_head\.bias$": "lm_head.decoder.bias"}
    language_module = "lm_head.decoder"

    @property
    def first_position(self) -> int:
        return self.config.count("pad_token_id", least=0) + 1

    def classifier(self, outputs: int) -> Parts:
        yield pooling("first")
        yield from dropout("pool_dropout", self.head_dropout_rate)
        yield dense("pooler", "classifier.dense", self.width, activation="tanh")
        yield from dropout("head_dropout", self.head_dropout_rate)
        yield dense(HEAD, "classifier.out_proj", outputs)

    def language_head(self, is_tied: bool) -> Parts:
        yield dense("transform", "lm_head.dense", self.width, activation="gelu")
        yield layer_norm("transform_norm", "lm_head.layer_norm", self.epsilon)
        yield self.vocabulary_layer(is_tied)


class XlmRoberta(Roberta):
    architectures = encoder_architectures("XLMRoberta") | {"XLMRobertaForCausalLM": "causal_lm"}
    defaults: ClassVar[Mapping[str, Any]] = {**Roberta.defaults, "vocab_size": 30522}
