"""ViT and DINOv2: encoders whose tokens are a picture's patches, after a class token."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from nntcli.config.values import Shape
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.mapping import (
    HEAD,
    Block,
    Computed,
    Copied,
    MappedLayer,
    Parts,
    Source,
    attention,
    dense,
    dropout,
    gated_mlp,
    layer,
    layer_norm,
    pooling,
    positions,
    projections,
    residual,
)
from nntcli.exchange.hub.settings import Settings
from nntcli.exchange.hub.tensors import resized_positions

OLD_ATTENTION_NAMES = {
    r"attention\.attention\.query": "attention.q_proj",
    r"attention\.attention\.key": "attention.k_proj",
    r"attention\.attention\.value": "attention.v_proj",
    r"attention\.output\.dense": "attention.o_proj",
}


class Vit(Family):
    prefix = "vit"
    architectures: ClassVar[Mapping[str, Task]] = {
        "ViTModel": "features",
        "ViTForImageClassification": "classification",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
    }
    head_modules = ("classifier", "decoder")
    unused = r"embeddings\.mask_token|pooler\.dense\.(weight|bias)"
    old_names = OLD_ATTENTION_NAMES | {
        r"^encoder\.layer\.": "layers.",
        r"intermediate\.dense": "mlp.fc1",
        r"output\.dense": "mlp.fc2",
    }
    blocks_module = "layers"
    max_length = None

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.width = self.config.count("hidden_size")
        self.epsilon = self.config.positive("layer_norm_eps")
        self.dropout_rate = self.config.rate("hidden_dropout_prob")

    def body(self, shape: Shape) -> Parts:
        config, patch = self.config, self.config.pair("patch_size")
        grid = _patch_grid((shape.height, shape.width), patch)
        module = "embeddings.patch_embeddings.projection"
        sources = {"filter": Copied(f"{module}.weight"), "bias": Copied(f"{module}.bias")}
        class_token = {"weight": Copied("embeddings.cls_token")}
        yield "Each patch becomes a token, and the class token goes before them."
        yield layer("embed", "conv2d", sources, filters=self.width, kernel_size=patch, stride=patch)
        yield layer("grid", "permute", direction=(2, 3, 1))
        yield layer("patches", "reshape", target_shape=Shape(1, grid[0] * grid[1], self.width))
        yield layer("class_token", "weight", class_token, dim=Shape(1, 1, self.width))
        yield layer("tokens", "concat", axis=2, input_layers=["class_token", "patches"])
        yield positions(self.position_source(grid), 1 + grid[0] * grid[1])
        yield from dropout("embed_dropout", self.dropout_rate)
        numbers = range(config.count("num_hidden_layers"))
        yield Block(self.blocks_module, numbers, list(self.block()))
        yield layer_norm("norm", "layernorm", self.epsilon)

    def position_source(self, grid: tuple[int, int]) -> Source:
        """For a grid of another size than it was trained on, the table is interpolated."""
        name = "embeddings.position_embeddings"
        trained = _patch_grid(self.config.pair("image_size"), self.config.pair("patch_size"))
        if grid == trained:
            return Copied(name)
        if trained[0] != trained[1]:
            raise self.config.invalid("image_size", "a square of patches, for another input shape")
        shape = (1, 1 + trained[0] * trained[1], self.width)
        return Computed(lambda table: resized_positions(table[0], *grid), {name: shape})

    def block(self) -> Parts:
        yield layer("x", "input")
        yield layer_norm("attention_norm", "layernorm_before", self.epsilon)
        yield self.attention()
        yield from residual("attended", "x", "attention", self.dropout_rate)
        yield layer_norm("mlp_norm", "layernorm_after", self.epsilon)
        yield from self.mlp(self.config.count("intermediate_size"))
        yield from residual("out", "attended", "down", self.dropout_rate)

    def attention(self) -> MappedLayer:
        config, heads = self.config, self.config.count("num_attention_heads")
        head_width = config.count("head_dim", self.width // heads)
        sources = projections(*(f"attention.{letter}_proj" for letter in "qkvo"))
        if not config.flag("qkv_bias"):  # the output still has its bias
            zeros = Computed(partial(np.zeros, heads * head_width, np.float32))
            sources |= {f"{name}_fc_bias": zeros for name in ("query", "key", "value")}
        return attention(
            sources,
            heads,
            projected_key_dim=head_width if head_width * heads != self.width else None,
            dropout_rate=config.rate("attention_probs_dropout_prob"),
        )

    def mlp(self, inner: int) -> Parts:
        yield dense("up", "mlp.fc1", inner, activation=self.activation("hidden_act"))
        yield dense("down", "mlp.fc2", self.width)

    def classifier(self, outputs: int) -> Parts:
        yield pooling("first")
        yield dense(HEAD, "classifier", outputs)


class Dinov2(Vit):
    prefix = "dinov2"
    architectures: ClassVar[Mapping[str, Task]] = {
        "Dinov2Model": "features",
        "Dinov2ForImageClassification": "classification",
    }
    defaults: ClassVar[Mapping[str, Any]] = {
        **Vit.defaults,
        "mlp_ratio": 4,
        "layer_norm_eps": 1e-6,
        "patch_size": 14,
    }
    old_names = OLD_ATTENTION_NAMES | {r"mlp\.weights_out": "mlp.down_proj"}
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {"weights_in": ("gate_proj", "up_proj")}
    blocks_module = "encoder.layer"

    def block(self) -> Parts:
        inner = int(self.width * self.config.positive("mlp_ratio"))
        yield layer("x", "input")
        yield layer_norm("attention_norm", "norm1", self.epsilon)
        yield self.attention()
        yield from self.scaled_residual("attended", "x", "attention", "layer_scale1")
        yield layer_norm("mlp_norm", "norm2", self.epsilon)
        if self.config.flag("use_swiglu_ffn"):
            gated_inner = (inner * 2 // 3 + 7) // 8 * 8
            yield from gated_mlp("mlp", gated_inner, self.width, "swish")
        else:
            yield from self.mlp(inner)
        yield from self.scaled_residual("out", "attended", "down", "layer_scale2")

    def scaled_residual(self, name: str, shortcut: str, branch: str, module: str) -> Parts:
        scale, scaled = f"{branch}_scale", f"{branch}_scaled"
        sources = {"weight": Copied(f"{module}.lambda1")}
        yield layer(scale, "weight", sources, dim=Shape(1, 1, self.width))
        yield layer(scaled, "multiply", input_layers=[branch, scale])
        if rate := self.config.rate("drop_path_rate"):
            one, kept, dropped = (f"{branch}_{part}" for part in ("one", "kept", "dropped"))
            keys = {"type": "weight", "dim": Shape(1, 1, 1), "trainable": False}
            yield "Stochastic depth: in training, this drops the whole branch for some samples."
            yield MappedLayer(one, keys, {"weight": Computed(partial(np.ones, 1, np.float32))})
            yield from dropout(kept, rate)
            yield layer(dropped, "multiply", input_layers=[scaled, kept])
            scaled = dropped
        yield from residual(name, shortcut, scaled)

    def classifier(self, outputs: int) -> Parts:
        yield "The head reads the class token, and the mean of the patches."
        yield pooling("first", "class_state")
        yield layer("patch_states", "slice", axis=2, start_index=2, input_layers="norm")
        yield pooling("mean", "patch_mean")
        yield layer("pool", "concat", axis=3, input_layers=["class_state", "patch_mean"])
        yield dense(HEAD, "classifier", outputs)


def _patch_grid(picture: tuple[int, int], patch: tuple[int, int]) -> tuple[int, int]:
    return picture[0] // patch[0], picture[1] // patch[1]
