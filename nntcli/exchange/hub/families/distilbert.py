"""DistilBERT: BERT under other names, without token types."""

from collections.abc import Mapping
from typing import Any, ClassVar

from nntcli.config.values import Shape
from nntcli.exchange.hub.families.bert import OLD_NORM_NAMES, encoder_architectures
from nntcli.exchange.hub.families.family import Family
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
    projections,
    residual,
)

EPSILON = 1e-12  # it has no setting


class DistilBert(Family):
    prefix = "distilbert"
    architectures = encoder_architectures("DistilBert")
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "n_layers": 6,
        "n_heads": 12,
        "dim": 768,
        "hidden_dim": 3072,
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "activation": "gelu",
        "seq_classif_dropout": 0.2,
        "tie_word_embeddings": True,
    }
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    head_modules = (
        *("vocab_transform", "vocab_layer_norm", "vocab_projector"),
        *("pre_classifier", "classifier", "qa_outputs"),
    )
    unused = r"embeddings\.position_ids"
    old_names = OLD_NORM_NAMES
    embedding_module, language_module = "embeddings.word_embeddings", "vocab_projector"

    def body(self, shape: Shape) -> Parts:
        config, length = self.config, self.config.count("max_position_embeddings")
        yield embedding(self.embedding_module, config.count("vocab_size"), config.count("dim"))
        # With `sinusoidal_pos_embds` too, the checkpoint holds the table.
        yield positions(Copied("embeddings.position_embeddings.weight"), length)
        yield layer_norm("embed_norm", "embeddings.LayerNorm", EPSILON)
        yield from dropout("embed_dropout", config.rate("dropout"))
        yield Block("transformer.layer", range(config.count("n_layers")), list(self.block()))

    def block(self) -> Parts:
        config, activation = self.config, self.activation("activation")
        sources = projections(*(f"attention.{name}_lin" for name in ("q", "k", "v", "out")))
        yield layer("x", "input")
        yield attention(
            sources, config.count("n_heads"), dropout_rate=config.rate("attention_dropout")
        )
        yield from residual("attended", "x", "attention")
        yield layer_norm("attention_norm", "sa_layer_norm", EPSILON)
        yield dense("up", "ffn.lin1", config.count("hidden_dim"), activation=activation)
        yield dense("down", "ffn.lin2", config.count("dim"))
        yield from residual("out", "attention_norm", "down", config.rate("dropout"))
        yield layer_norm("mlp_norm", "output_layer_norm", EPSILON)

    def classifier(self, outputs: int) -> Parts:
        yield pooling("first")
        yield dense("pooler", "pre_classifier", self.config.count("dim"), activation="relu")
        yield from dropout("head_dropout", self.config.rate("seq_classif_dropout"))
        yield dense(HEAD, "classifier", outputs)

    def token_classifier(self, outputs: int) -> Parts:
        yield from dropout("head_dropout", self.config.rate("dropout"))
        yield dense(HEAD, "classifier", outputs)

    def language_head(self, is_tied: bool) -> Parts:
        width, activation = self.config.count("dim"), self.activation("activation")
        yield dense("transform", "vocab_transform", width, activation=activation)
        yield layer_norm("transform_norm", "vocab_layer_norm", EPSILON)
        yield self.vocabulary_layer(is_tied)
