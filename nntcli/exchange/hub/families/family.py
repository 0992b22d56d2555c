"""What a family of architectures must say about itself, and what all of them have in common."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.exchange.hub.mapping import EMBEDDING, HEAD, MappedLayer, Parts, dense
from nntcli.exchange.hub.settings import Settings
from nntcli.exchange.hub.tensors import part_of, rows_of
from nntcli.weights.tensor_file import StoredTensor

Task = Literal["features", "causal_lm", "masked_lm", "classification", "token_classification"]
"""What a model outputs. `features` are the last hidden states of a model without a head."""

Tensors = dict[str, StoredTensor | InputError]
"""One that cannot be read has the error that says why, to be raised if it is needed."""

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), "swish"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate"), "tanh_gelu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh"), "tanh_gelu"),
    "quick_gelu": "sigmoid_gelu",
    "hardswish": "hard_swish",
    "linear": "none",
    **{name: name for name in ("relu", "relu6", "leaky_relu", "mish", "sigmoid", "tanh")},
}


class Family:
    """Tensors are named as modules are in today's Transformers, without the body's `prefix`."""

    prefix: ClassVar[str]
    """The module that holds the body, in a model that has a head."""
    architectures: ClassVar[Mapping[str, Task]]
    """The classes of Transformers whose outputs it gives."""
    defaults: ClassVar[Mapping[str, Any]]
    """Those of its config class, for settings that config.json lacks."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names that config.json may use for a setting."""
    head_modules: ClassVar[tuple[str, ...]]
    """The modules beside the body, of any head. Those that are not needed are left out."""
    unused: ClassVar[str]
    """A pattern for the body's tensors that may be left out: buffers, and what only heads use."""
    old_names: ClassVar[Mapping[str, str]] = {}
    """Patterns for parts of tensors' names that earlier versions wrote, and their replacements."""
    fused: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """Modules that checkpoints may store as one, and the modules that share its outputs."""
    embedding_module: ClassVar[str] = ""
    language_module: ClassVar[str] = ""
    """The last module of a language head, which may be tied to the embedding."""
    is_causal = False

    def __init__(self, config: Settings) -> None:
        aliased = {
            key: config.get(alias) for alias, key in self.aliases.items() if alias in config.values
        }
        self.config = Settings({**self.defaults, **config.values, **aliased}, config.where)
        config.require("auto_map", hint="It names the model's own code, which nntcli never runs.")
        config.require("quantization_config", hint="Import the checkpoint that it was made from.")
        config.require("add_cross_attention", False)
        config.require("pruned_heads")
        config.require("per_layer_config")
        config.require("is_causal", self.is_causal)

    @property
    def max_length(self) -> int | None:
        """The most tokens that it takes. None for a model of pictures."""
        return self.config.count("max_position_embeddings")

    def body(self, shape: Shape) -> Parts:
        """The layers between an input of that shape and the last hidden states."""
        raise NotImplementedError

    def head(self, task: Task, outputs: int, is_tied: bool) -> Parts:
        """The layers after the body. Only a classifier reads `outputs`."""
        if task == "classification":
            yield from self.classifier(outputs)
        elif task == "token_classification":
            yield from self.token_classifier(outputs)
        elif task == "causal_lm" and not self.is_causal:
            cause = "this is not a language model that predicts the next token"
            raise InputError(self.config.where, cause, "Choose a Llama, a Qwen or a GPT-2.")
        elif task != "features":
            yield from self.language_head(is_tied)

    def classifier(self, outputs: int) -> Parts:
        raise NotImplementedError

    def token_classifier(self, outputs: int) -> Parts:
        raise InputError(self.config.where, "this model cannot classify tokens")

    def language_head(self, is_tied: bool) -> Parts:
        yield self.vocabulary_layer(is_tied, disable_bias=True)

    def vocabulary_layer(self, is_tied: bool, **keys: Any) -> MappedLayer:
        tokens, tied_to = self.config.count("vocab_size"), EMBEDDING if is_tied else None
        return dense(HEAD, self.language_module, tokens, tied_to=tied_to, **keys)

    def is_in_head(self, name: str) -> bool:
        return name.partition(".")[0] in self.head_modules

    def current_name(self, stored_name: str) -> str:
        name = stored_name.removeprefix(f"{self.prefix}.")
        for pattern, replacement in self.old_names.items():
            name = re.sub(pattern, replacement, name)
        return name

    def renamed(self, stored: Tensors) -> Tensors:
        """If a tensor is there under an old name and under today's, today's counts."""
        tensors: Tensors = {}
        for stored_name, tensor in stored.items():
            name = self.current_name(stored_name)
            if name not in tensors or stored_name.endswith(name):
                tensors |= self._unfused(name, tensor)
        return tensors

    def _unfused(self, name: str, tensor: StoredTensor | InputError) -> Tensors:
        for fused, modules in self.fused.items():
            is_fused = name.endswith((f".{fused}.weight", f".{fused}.bias"))
            if is_fused and isinstance(tensor, StoredTensor) and tensor.shape:
                height, count = tensor.shape[0], len(modules)
                return {
                    name.replace(fused, module): rows_of(tensor, part_of(height, number, count))
                    for number, module in enumerate(modules)
                }
        return {name: tensor}

    def activation(self, key: str) -> str:
        return self.config.choice(key, ACTIVATIONS)

    def decoder_dropout_rate(self) -> float:
        """The rate before a decoder's token classifier."""
        return self.config.rate("classifier_dropout", self.config.rate("hidden_dropout", 0.1))
