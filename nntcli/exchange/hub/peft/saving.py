"""Writes what training has changed in a model as a PEFT adapter of its origin."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nntcli.config.source import Notice
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import inverse
from nntcli.errors import InputError
from nntcli.exchange.comparison import first_difference
from nntcli.exchange.hub.conversion import Converted
from nntcli.exchange.hub.mapping import HEAD, Copied
from nntcli.exchange.hub.peft.adapter import A_SUFFIX, B_SUFFIX, NAME_PREFIX, TASKS
from nntcli.exchange.hub.peft.origin import convert_origin, sentence_encoder_of
from nntcli.graph.node import LayerNode
from nntcli.layers.projection import Adapter
from nntcli.training.model import Model
from nntcli.weights.checkpoint import Checkpoint
from nntcli.weights.values import Array, ArrayValues, Values, blocks_of
from nntcli.wording import listed

OTHER_FORMATS = "Export it as .safetensors, .onnx or .gguf instead."


class PeftFiles(NamedTuple):
    config: bytes
    weights: Checkpoint


class ModuleWeight(NamedTuple):
    """A layer's weight that is a tensor of one of Transformers' modules, or a part of one."""

    node: LayerNode
    key: str
    source: Copied

    @property
    def adapter(self) -> Adapter | None:
        return next((p.adapter for p in self.node.projections if p.weight == self.key), None)

    def read(self, weights: Checkpoint, key: str) -> Array:
        return weights.weights[self.node.weights[key].name].read_all()


class Lora(NamedTuple):
    """A module's adapter in PEFT's layout."""

    a: Array  # [rank, inputs]
    b: Array  # [outputs, rank]
    scale: float


def check_has_adapters(model: Model, path: Path) -> None:
    if not model.has_adapters:
        hint = "Train it with 'lora_rank', or export it as .safetensors, .onnx or .gguf."
        raise InputError(path, "the model has no adapters", hint)


def to_peft(
    model: Model, weights: Checkpoint, preparation: Preparation, path: Path, notice: Notice
) -> PeftFiles:
    """A module whose own weights differ from the origin's goes into `modules_to_save`."""
    origin = convert_origin(model.spec, model.graph)
    if difference := first_difference(model.graph, origin.graph):
        if not (body := sentence_encoder_of(model.graph, origin.checkpoint)):
            cause = f"Transformers would build another model from {model.spec.model.origin}"
            raise InputError(path, f"{cause}: {difference}", OTHER_FORMATS)
        origin, preparation = body, Preparation()
        notice(
            f"{path} is for AutoModel and lacks [{HEAD}], since no classifier of Transformers "
            "pools as this model does. An export as .safetensors or .onnx has all of it."
        )
    if preparation.label_statistics:
        weights = _in_label_units(model, weights, preparation, path)
        preparation = replace(preparation, label_statistics={})
    loras, saved = {}, []
    tensors: dict[str, Array] = {}
    modules = _modules(model, origin, weights, path)
    for module, members in modules.items():
        if _must_be_saved(members, origin, weights):
            saved.append(module)
            tensors |= _whole_tensors(module, members, weights)
        elif any(member.adapter for member in members):
            lora = loras[module] = _lora([m for m in members if m.key.endswith("weight")], weights)
            tensors |= {module + A_SUFFIX: lora.a, module + B_SUFFIX: lora.b}
    if not loras:
        cause = f"every adapted weight differs from that of {model.spec.model.origin}"
        raise InputError(path, cause, OTHER_FORMATS)
    if in_body := [name for name in saved if not origin.checkpoint.family.is_in_head(name)]:
        notice(f"{path} holds these modules whole, as they changed: {listed(in_body)}.")
    config = json.dumps(_config(origin, loras, saved, list(modules)), indent=2) + "\n"
    values: dict[str, Values] = {NAME_PREFIX + n: ArrayValues(t) for n, t in tensors.items()}
    contents = Checkpoint(values, preparation=preparation.to_json(), notes={"format": "pt"})
    return PeftFiles(config.encode(), contents)


def _in_label_units(
    model: Model, weights: Checkpoint, preparation: Preparation, path: Path
) -> Checkpoint:
    """PEFT does not undo the standardizing of labels, so the head must."""
    head = model.graph.nodes[HEAD]
    affine = inverse(preparation.label_affines(model.output_ports)[0])
    if affine is None or "bias" not in head.weights:
        cause = "it learnt standardized labels, and its head has no bias that could undo that"
        raise InputError(path, cause, "Train it with `standardize_labels = false`.")
    factor, offset = affine
    scaled = {}
    for key in head.weights.keys() & {"weight", "bias", "loraB"}:
        name = head.weights[key].name
        array = weights.weights[name].read_all() * factor + (offset if key == "bias" else 0)
        scaled[name] = ArrayValues(array.astype(np.float32))
    return replace(weights, weights=weights.weights | scaled)


def _modules(
    model: Model, origin: Converted, weights: Checkpoint, path: Path
) -> dict[str, list[ModuleWeight]]:
    """By their full names in the model that Transformers builds for the task."""
    modules = defaultdict(list)
    for expected in origin.graph.nodes.values():
        for key, weight in expected.weights.items():
            source = origin.sources[f"{expected.name}:{key}"]
            if isinstance(source, Copied) and source.tensor.endswith((".weight", ".bias")):
                member = ModuleWeight(model.graph.nodes[expected.name], key, source)
                modules[_full_name(source.module, origin)].append(member)
            elif _has_changed(weight.name, origin, weights):
                cause = f"'{weight.name}' has changed, and PEFT has no module to save it in"
                raise InputError(path, cause, OTHER_FORMATS)
    return modules


def _full_name(module: str, origin: Converted) -> str:
    family = origin.checkpoint.family
    is_bare = origin.task == "features" or family.is_in_head(module)
    return module if is_bare else f"{family.prefix}.{module}"


def _must_be_saved(members: Sequence[ModuleWeight], origin: Converted, weights: Checkpoint) -> bool:
    """PEFT expects all of a classifier's head, whether or not it has changed."""
    is_in_head = origin.checkpoint.family.is_in_head(members[0].source.module)
    if is_in_head and origin.task.endswith("classification"):
        return True
    return any(_has_changed(m.node.weights[m.key].name, origin, weights) for m in members)


def _has_changed(name: str, origin: Converted, weights: Checkpoint) -> bool:
    """A weight that is only rounded to the model's type has not."""
    ours, theirs = weights.weights[name], origin.weights.get(name)
    if theirs is None:
        return True
    dtype = ours.dtype
    return not all(
        np.array_equal(ours.read(block), dtype.decode(dtype.encode(theirs.read(block))))
        for block in blocks_of(ours.shape)
    )


def _whole_tensors(
    module: str, members: Sequence[ModuleWeight], weights: Checkpoint
) -> dict[str, Array]:
    """With any adapters merged, since PEFT cannot both save a module and adapt it."""
    parts = defaultdict(list)
    for member in members:
        array: Array = member.read(weights, member.key).astype(np.float32)
        if any(p.tied_to and p.weight == member.key for p in member.node.projections):
            array = array.T
        if adapter := member.adapter:
            a, b = member.read(weights, adapter.a), member.read(weights, adapter.b)
            array = array + adapter.scale * (a.astype(np.float32) @ b)
        name = module + member.source.tensor.removeprefix(member.source.module)
        parts[name].append(array.T if member.source.is_transposed else array)
    return {name: np.concatenate(arrays, axis=-1) for name, arrays in parts.items()}


def _lora(matrices: Sequence[ModuleWeight], weights: Checkpoint) -> Lora:
    """The adapters of fused projections become one: the A are stacked, and B is block-diagonal."""
    downs, ups, scale = [], [], 1.0
    for matrix in matrices:
        if adapter := matrix.adapter:
            b = matrix.read(weights, adapter.b).T
            before, after = matrix.source.part, matrix.source.parts - matrix.source.part - 1
            downs.append(matrix.read(weights, adapter.a).T)
            ups.append(np.pad(b, ((before * len(b), after * len(b)), (0, 0))))
            scale = adapter.scale  # they are in one layer, which has one scale
    return Lora(np.concatenate(downs), np.concatenate(ups, axis=1), scale)


def _config(
    origin: Converted, loras: Mapping[str, Lora], saved: Sequence[str], modules: Sequence[str]
) -> dict[str, Any]:
    checkpoint, family = origin.checkpoint, origin.checkpoint.family
    others = (name.rpartition(".")[0] for name in checkpoint.tensors)
    targets = _targets(loras, [*modules, *(_full_name(name, origin) for name in others)])
    usual_rank, usual_alpha = Counter(targets.values()).most_common(1)[0][0]
    architecture = next(name for name, task in family.architectures.items() if task == origin.task)
    task_type = next((name for name, task in TASKS.items() if task == origin.task), None)
    if not family.max_length:
        task_type = None  # PEFT's classes for tasks take tokens
    if origin.task.endswith("classification"):
        saved = [name.partition(".")[0] if family.is_in_head(name) else name for name in saved]
    return {
        "peft_type": "LORA",
        "task_type": task_type,
        "base_model_name_or_path": checkpoint.files.origin,
        "auto_mapping": {"base_model_class": architecture, "parent_library": "transformers"},
        "inference_mode": True,
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "rank_pattern": {name: r for name, (r, _) in targets.items() if r != usual_rank},
        "alpha_pattern": {name: a for name, (_, a) in targets.items() if a != usual_alpha},
        "fan_in_fan_out": checkpoint.config.get("model_type") == "gpt2",
        "target_modules": list(targets),
        "modules_to_save": list(dict.fromkeys(saved)) or None,
    }


def _targets(loras: Mapping[str, Lora], modules: Sequence[str]) -> dict[str, tuple[int, float]]:
    """The rank and alpha of each. A short name such as q_proj stands for modules that agree."""
    settings = {name: (len(lora.a), _alpha(lora)) for name, lora in loras.items()}
    by_short_name = defaultdict(set)
    for module in modules:
        by_short_name[module.rpartition(".")[2]].add(settings.get(module))
    targets = {}
    for module, setting in settings.items():
        short = module.rpartition(".")[2]
        targets[short if by_short_name[short] == {setting} else module] = setting
    return targets


def _alpha(lora: Lora) -> float:
    alpha = round(float(lora.scale * len(lora.a)), 10)
    return int(alpha) if alpha.is_integer() else alpha
