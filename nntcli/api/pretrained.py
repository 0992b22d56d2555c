"""The models that `init --from` starts from: a checkpoint of Transformers, or an ONNX file."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Protocol

from nntcli.api.importing import is_onnx, load_onnx
from nntcli.config.source import Notice
from nntcli.config.values import Shape
from nntcli.data.preparation import Preparation
from nntcli.data.text.folder import VOCABULARY, TokenizerFolder
from nntcli.errors import InputError
from nntcli.exchange.converted import compile_layers, save_converted
from nntcli.exchange.description import Values, describe
from nntcli.exchange.heads import with_new_head
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.conversion import convert
from nntcli.exchange.hub.files import PREPROCESSOR_CONFIG
from nntcli.exchange.hub.preprocessor import Preprocessor, read_preprocessor
from nntcli.exchange.recipes import is_causal
from nntcli.graph.network import NetworkGraph
from nntcli.weights.values import ArrayValues


class Base(NamedTuple):
    """A pretrained model with the head that a task needs, which is its last layer."""

    layers: dict[str, Values]
    graph: NetworkGraph
    fresh: list[str]
    model_keys: Callable[[Path], Values]  # for a model file at that path
    save: Callable[[Path, Path | None], None]  # takes the weight file and the tokenizer's folder


class Pretrained(Protocol):
    name: str
    """As the user gave it."""
    shape: Shape
    """Of a sample. For text, it is the longest that the model takes."""
    takes_text: bool
    is_causal: bool
    tokenizer_files: list[Path]
    scales_inputs: bool
    """Whether the weights that it saves say how inputs are scaled."""

    @property
    def preprocessor(self) -> Preprocessor | None: ...

    def with_head(self, shape: Shape, outputs: int | None) -> Base:
        """A new head gives `outputs` values for a sample. Without any, it predicts tokens."""


def open_pretrained(source: str, shape: Shape | None, notice: Notice) -> Pretrained:
    if is_onnx(source):
        return OnnxFile(Path(source), shape, notice)
    return TransformersCheckpoint(source, shape, notice)


class TransformersCheckpoint:
    scales_inputs = False

    def __init__(self, source: str, shape: Shape | None, notice: Notice) -> None:
        self.name = source
        self._checkpoint = checkpoint = HubCheckpoint(source)
        self._notice, length = notice, checkpoint.family.max_length
        self.takes_text, self.is_causal = bool(length), checkpoint.family.is_causal
        self.shape = shape or (Shape(1, 1, length) if length else checkpoint.default_shape)
        self.tokenizer_files = checkpoint.tokenizer_files

    @property
    def preprocessor(self) -> Preprocessor | None:
        return self._checkpoint.preprocessor

    def with_head(self, shape: Shape, outputs: int | None) -> Base:
        if outputs:
            converted = convert(self._checkpoint, shape, new_outputs=outputs)
        else:
            converted = convert(self._checkpoint, shape, task="causal_lm")
        save = partial(converted.save, preparation=Preparation(), notice=self._notice)
        return Base(converted.layers, converted.graph, converted.fresh, converted.model_keys, save)


class OnnxFile:
    """Its tokenizer and its preprocessor may be beside it, or beside its folder `onnx`."""

    def __init__(self, path: Path, shape: Shape | None, notice: Notice) -> None:
        self.name, self._path, self._notice = str(path), path, notice
        self._folder = path.absolute().parent
        if self._folder.name == "onnx":
            self._folder = self._folder.parent
        self._model, self._imported = load_onnx(path, Path("model.yaml"), shape, notice)
        graph, (port, *others) = self._model.graph, self._model.ports.inputs
        if others:
            hint = "Use `nntcli import`, and add the keys for training to the model that it writes."
            raise InputError(path, f"it has {1 + len(others)} inputs, and init feeds one", hint)
        self.shape, self.takes_text = port.shape, port.takes_integers
        self.is_causal = is_causal(graph)
        self.tokenizer_files = []
        if self.takes_text and (self._folder / VOCABULARY).is_file():
            self.tokenizer_files = TokenizerFolder(self._folder).files
        self._preparation = self._imported.preparation.of_inputs()
        self.scales_inputs = bool(
            self._preparation.for_pictures().scale or self._preparation.statistics
        )

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        path = self._folder / PREPROCESSOR_CONFIG
        return read_preprocessor(path) if path.is_file() else None

    def with_head(self, shape: Shape, outputs: int | None) -> Base:
        spec, fresh = self._model.spec, []
        if outputs:
            layers = with_new_head(spec, self._model.graph, outputs)
            fresh = list(layers)[-1:]
        else:
            self._check_predicts_tokens()
            layers = describe(spec).layers
        if self.takes_text:
            layers[self._model.graph.inputs[0].name]["input_shape"] = shape
        graph = compile_layers(layers, self._path)
        weights = {
            weight.name: ArrayValues(self._imported.weights[weight.name])
            for weight in graph.weights
            if weight.name.partition(":")[0] not in fresh
        }
        if not weights:
            hint = "Leave out --from."
            raise InputError(self._path, "it has no weights to keep before its last layer", hint)

        def save(path: Path, tokenizer: Path | None) -> None:
            files = self.tokenizer_files
            save_converted(path, weights, self._preparation, self._notice, tokenizer, files)

        return Base(layers, graph, fresh, lambda model_file: {}, save)

    def _check_predicts_tokens(self) -> None:
        if not self._model.ports.predicts_tokens:
            hint = "Export the model with its language head, or give data that has labels."
            raise InputError(self._path, "it does not predict the next token", hint)
