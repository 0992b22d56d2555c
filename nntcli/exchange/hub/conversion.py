"""Turns a checkpoint into a model's layers and weights."""

import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from filecmp import cmp as have_same_contents
from pathlib import Path

from nntcli.config.load import load_spec
from nntcli.config.source import Notice
from nntcli.config.values import Shape
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.exchange import description
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.files import CONFIG
from nntcli.exchange.hub.mapping import (
    HEAD,
    Computed,
    Part,
    Parts,
    Source,
    dense,
    described,
    layer,
    pooling,
    sources_of,
)
from nntcli.exchange.hub.tensors import Columns, Finite, Transposed, as_float32, part_of
from nntcli.exchange.model_files import yaml_layers
from nntcli.graph.network import NetworkGraph, compile_graph
from nntcli.weights.atomic import check_writable, creating_folder
from nntcli.weights.backups import restore_base_mark
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.saving import save_weights
from nntcli.weights.values import ArrayValues, Values
from nntcli.wording import listed

MAX_LISTED = 5


@dataclass(frozen=True)
class Converted:
    checkpoint: HubCheckpoint
    task: Task
    layers: dict[str, description.Values]
    graph: NetworkGraph
    sources: Mapping[str, Source]  # by the name of the weight
    weights: dict[str, Values]  # they are read from the checkpoint only when asked for
    fresh: list[str]  # the layers that have no `weights`

    @property
    def summary(self) -> str:
        """For the first line of the model file."""
        length = self.checkpoint.family.max_length
        limit = f", for up to {length:,} tokens" if length else ""
        return f"A model of the type {self.checkpoint.config.get('model_type')}{limit}."

    def model_keys(self, model_file: Path) -> description.Values:
        keys: description.Values = {"origin": self.checkpoint.files.origin}
        if self.checkpoint.tokenizer_files:
            keys["tokenizer"] = model_file.with_suffix(".tokenizer")
        return keys

    def save(
        self, weights: Path, tokenizer: Path | None, preparation: Preparation, notice: Notice
    ) -> None:
        """Writes the weights and the tokenizer's folder. Earlier weights are kept as a backup."""
        check_writable(weights, self.checkpoint.store.paths)
        files = self.checkpoint.tokenizer_files
        save_converted(self.weights, weights, files, tokenizer, preparation, notice)


def save_converted(
    weights: Mapping[str, Values],
    path: Path,
    tokenizer_files: Sequence[Path],
    tokenizer: Path | None,
    preparation: Preparation,
    notice: Notice,
) -> None:
    if tokenizer and _holds_copies(tokenizer, tokenizer_files):
        tokenizer = None
    restore_base_mark(path)
    contents = Checkpoint(dict(weights), preparation=preparation.to_json())
    save_weights(path, contents, Progress(), notice)
    if tokenizer:
        with creating_folder(tokenizer) as draft:
            for file in tokenizer_files:
                shutil.copyfile(file, draft / file.name)


def convert(
    checkpoint: HubCheckpoint,
    shape: Shape | None = None,
    *,
    task: Task | None = None,
    new_outputs: int | None = None,
    notice: Notice = lambda message: None,
) -> Converted:
    """By default, the model has the checkpoint's own head.

    With `new_outputs`, it gets a new head that gives so many values for each sample.
    """
    family, shape = checkpoint.family, shape or checkpoint.default_shape
    body = list(input_and_body(family, shape))
    task = task or ("classification" if new_outputs else checkpoint.task)
    head = list(_head(checkpoint, task, new_outputs))
    layers, sources = described(body + head), sources_of(body + head)
    graph = compile_layers(layers, checkpoint.config.where)
    fresh = _fresh_layers(checkpoint, head) if new_outputs else []
    sources = {weight.name: sources[weight.name] for weight in graph.weights}
    weights = {
        weight.name: _values(checkpoint, sources[weight.name], weight.view.shape)
        for weight in graph.weights
        if weight.name.partition(":")[0] not in fresh
    }
    left_out = _left_out(checkpoint, [sources[name] for name in weights])
    if left_out and task == "features":
        notice(
            f"The head of this {checkpoint.architecture or 'model'} is left out "
            f"({listed(left_out, MAX_LISTED)}). The output is its last hidden states."
        )
    return Converted(checkpoint, task, layers, graph, sources, weights, fresh)


def input_and_body(family: Family, shape: Shape) -> Parts:
    _check_shape(family, shape)
    if family.max_length:
        yield layer("tokens", "input", input_shape=shape)
    else:
        yield layer("picture", "input", input_shape=shape, fixed_shape=shape)
    yield from family.body(shape)


def compile_layers(layers: dict[str, description.Values], where: object) -> NetworkGraph:
    text = "\n".join(yaml_layers(layers, Path()))
    try:
        return compile_graph(load_spec(Path("model.yaml"), text=text), False, may_train=False)
    except InputError as error:  # drop its line number, since that file is never written
        raise InputError(where, f"nntcli cannot run this model: {error.cause}") from None


def _check_shape(family: Family, shape: Shape) -> None:
    if length := family.max_length:
        is_valid = shape.size == shape.width <= length
        expected = f"1:1:T, for up to {length} tokens"
    else:
        channels, patch = family.config.count("num_channels"), family.config.pair("patch_size")
        is_valid = (
            shape.channels == channels and shape.height >= patch[0] and shape.width >= patch[1]
        )
        expected = f"{channels}:H:W, and at least one patch of {patch[0]} x {patch[1]}"
    if not is_valid:
        raise InputError("", f"the input's shape is {shape}, but this model takes {expected}")


def _head(checkpoint: HubCheckpoint, task: Task, new_outputs: int | None) -> Parts:
    family, outputs = checkpoint.family, new_outputs or checkpoint.label_count
    if task == "classification" and new_outputs and (kind := checkpoint.sentence_pooling):
        yield pooling(kind)
        yield dense(HEAD, "classifier", outputs)
    elif task == "classification":
        yield from family.classifier(outputs)
    elif task == "token_classification":
        yield from family.token_classifier(outputs)
    elif task == "causal_lm" and not family.is_causal:
        cause = "this is not a language model that predicts the next token"
        raise InputError(checkpoint.files.source, cause, "Choose a Llama, a Qwen or a GPT-2.")
    elif task != "features":
        yield from family.language_head(checkpoint.is_tied)


def _fresh_layers(checkpoint: HubCheckpoint, head: Sequence[Part]) -> list[str]:
    """The last layer of a new head, and those before it that the checkpoint lacks."""
    lacking = (
        name.partition(":")[0]
        for name, source in sources_of(head).items()
        if not _tensors_of(source) <= checkpoint.tensors.keys()
    )
    return list(dict.fromkeys([*lacking, HEAD]))


def _values(checkpoint: HubCheckpoint, source: Source, shape: tuple[int, ...]) -> Values:
    if isinstance(source, Computed):
        for name, expected in source.tensors.items():
            _check_size(checkpoint, name, expected)
        arrays = (as_float32(checkpoint.tensor(name)) for name in source.tensors)
        computed = ArrayValues(source.function(*arrays).reshape(shape))
        return Finite(computed, "' or '".join(source.tensors), checkpoint.store.path)
    expected = shape[::-1] if source.is_transposed else (*shape[:-1], shape[-1] * source.parts)
    _check_size(checkpoint, source.tensor, expected)
    stored = checkpoint.tensor(source.tensor)._replace(shape=expected)
    values: Values
    if source.is_transposed:
        values = Transposed(stored)
    else:
        values = Columns(stored, part_of(expected[-1], source.part, source.parts))
    return Finite(values, source.tensor, stored.file.path)


def _check_size(checkpoint: HubCheckpoint, name: str, expected: tuple[int, ...]) -> None:
    """Axes of size 1 do not count."""
    stored = checkpoint.tensor(name)
    if [size for size in stored.shape if size != 1] != [size for size in expected if size != 1]:
        cause = f"'{name}' has the shape {stored.shape}, but {CONFIG} calls for {expected}"
        raise InputError(stored.file.path, cause)


def _tensors_of(source: Source) -> set[str]:
    return set(source.tensors) if isinstance(source, Computed) else {source.tensor}


def _left_out(checkpoint: HubCheckpoint, sources: Collection[Source]) -> list[str]:
    """The tensors of heads that are not needed. Any other tensor without a place is refused."""
    family, used = checkpoint.family, set().union(*map(_tensors_of, sources))
    unused = [name for name in checkpoint.tensors if name not in used]
    of_heads = [name for name in unused if family.is_in_head(name)]
    unknown = [name for name in unused if name not in of_heads]
    if unknown := [name for name in unknown if not re.fullmatch(family.unused, name)]:
        cause = f"the model that {CONFIG} describes has no place for {listed(unknown, MAX_LISTED)}"
        raise InputError(checkpoint.store.path, cause, "Without that, its results may be wrong.")
    return of_heads


def _holds_copies(folder: Path, files: Sequence[Path]) -> bool:
    """False if it does not exist. Refuses it if it holds anything else."""
    if not (folder.exists() or folder.is_symlink()):
        return False
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if names != {path.name for path in files} or not all(
        have_same_contents(path, folder / path.name, shallow=False) for path in files
    ):
        raise InputError(
            folder, "it is not this model's tokenizer", "Remove it, or change --output."
        )
    return True
