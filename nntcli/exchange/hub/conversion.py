"""Turns a checkpoint into a model's layers and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.config.values import Shape
from nntcli.data.preparation import Preparation
from nntcli.data.text.folder import SETTINGS as TOKENIZER_SETTINGS
from nntcli.data.text.folder import VOCABULARY
from nntcli.errors import InputError
from nntcli.exchange import description
from nntcli.exchange.converted import compile_layers, save_converted
from nntcli.exchange.hub.checkpoint import HubCheckpoint
from nntcli.exchange.hub.families.family import Family, Task
from nntcli.exchange.hub.mapping import (
    HEAD,
    Part,
    Parts,
    Source,
    dense,
    described,
    layer,
    pooling,
    sources_of,
)
from nntcli.exchange.hub.peft.adapter import LowRank, Updated
from nntcli.exchange.hub.weights import (
    adapter_updates,
    layers_without_weights,
    left_out_tensors,
    weight_values,
)
from nntcli.graph.network import NetworkGraph
from nntcli.weights.atomic import check_writable
from nntcli.weights.values import Values
from nntcli.wording import listed


@dataclass(frozen=True)
class Converted:
    checkpoint: HubCheckpoint
    task: Task
    layers: dict[str, description.Values]
    graph: NetworkGraph
    sources: Mapping[str, Source]  # by LAYER:WEIGHT
    weights: dict[str, Values]  # they are read from the checkpoint only when asked for
    updates: dict[str, LowRank]  # a PEFT adapter's, by LAYER:WEIGHT, which `weights` do not include
    fresh: list[str]  # the layers that have no `weights`
    left_out: list[str]  # the tensors of heads that it does not use

    @property
    def summary(self) -> str:
        """For the first line of the model file."""
        length = self.checkpoint.family.max_length
        limit = f", for up to {length:,} tokens" if length else ""
        return f"A model of the type {self.checkpoint.config.get('model_type')}{limit}."

    def model_keys(self, model_file: Path) -> description.Values:
        keys: description.Values = {"origin": self.checkpoint.files.origin_for(model_file)}
        if self.checkpoint.tokenizer_files:
            keys["tokenizer"] = model_file.with_suffix(".tokenizer")
        return keys

    def save(
        self, weights: Path, tokenizer: Path | None, preparation: Preparation, notice: Notice
    ) -> None:
        check_writable(weights, self.checkpoint.weight_paths)
        files = self.checkpoint.tokenizer_files
        save_converted(weights, self.weights, preparation, notice, tokenizer, files)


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
    family = checkpoint.family
    body = list(input_and_body(family, shape or checkpoint.default_shape))
    if f"{family.language_module}.weight" in checkpoint.updates:
        checkpoint.untie()
    if new_outputs:
        task, head = "classification", list(_new_head(checkpoint, new_outputs))
        fresh = list(dict.fromkeys([*layers_without_weights(checkpoint, head), HEAD]))
    else:
        task, fresh = task or checkpoint.task, []
        head = list(family.head(task, checkpoint.label_count, checkpoint.is_tied))
    converted = assemble(checkpoint, task, [*body, *head], fresh)
    if converted.left_out and task == "features":
        notice(
            f"The head of this {checkpoint.architecture or 'model'} is left out "
            f"({listed(converted.left_out)}). The output is its last hidden states."
        )
    if checkpoint.files.find(TOKENIZER_SETTINGS) and not checkpoint.tokenizer_files:
        notice(
            f"Its tokenizer has no {VOCABULARY}, so the model takes only token numbers. "
            "Transformers writes that file with the tokenizer's save_pretrained."
        )
    merged = {
        name: Updated(converted.weights[name], update)
        for name, update in converted.updates.items()
        if name in converted.weights
    }
    return replace(converted, weights=converted.weights | merged, updates={})


def assemble(
    checkpoint: HubCheckpoint, task: Task, parts: Sequence[Part], fresh: list[str]
) -> Converted:
    layers = described(parts)
    graph = compile_layers(layers, checkpoint.config.where)
    sources = sources_of(parts)
    weights = {
        weight.name: weight_values(checkpoint, sources[weight.name], weight.view.shape)
        for weight in graph.weights
        if weight.name.partition(":")[0] not in fresh
    }
    left_out = left_out_tensors(checkpoint, [sources[name] for name in weights])
    updates = adapter_updates(checkpoint, graph, sources)
    return Converted(checkpoint, task, layers, graph, sources, weights, updates, fresh, left_out)


def input_and_body(family: Family, shape: Shape) -> Parts:
    _check_shape(family, shape)
    if family.max_length:
        yield "One text's token numbers. Padding would be read as part of the text."
        yield layer("tokens", "input", input_shape=shape)
    else:
        yield layer("picture", "input", input_shape=shape, fixed_shape=shape)
    yield from family.body(shape)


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


def _new_head(checkpoint: HubCheckpoint, outputs: int) -> Parts:
    if kind := checkpoint.sentence_pooling:
        yield pooling(kind)
        yield dense(HEAD, "classifier", outputs)
    else:
        yield from checkpoint.family.classifier(outputs)
