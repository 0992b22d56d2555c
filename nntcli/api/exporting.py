"""Writes a model, its weights or both in the format that a file's name asks for."""

import json
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from nntcli.api.weights import preparation_of, read_weights, saved_weights
from nntcli.config.load import load_spec
from nntcli.config.source import YAML_SUFFIXES, Notice
from nntcli.config.spec import ModelSpec
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.formats.atomic import check_suffix, check_writable, replacing
from nntcli.formats.checkpoint import Arrays, Checkpoint, Progress
from nntcli.formats.description import Description, describe
from nntcli.formats.earlier import keep_aside
from nntcli.formats.model_files import ini_text, yaml_text
from nntcli.formats.transfer import BASE_KEY, checksum_of
from nntcli.formats.weight_files import save_weights
from nntcli.graph.lowering import Mode
from nntcli.layers.dense import FullyConnected
from nntcli.training.model import Model

if TYPE_CHECKING:
    import onnx

Lora = Literal["keep", "merge", "only"]

MODEL_SUFFIXES, WEIGHT_SUFFIXES = (".ini", *YAML_SUFFIXES), (".onnx", ".safetensors", ".bin")
PORTABLE_KEYS = ("loss", "label_smoothing", "batch_size", "input_layers", "label_layers")
"""Of `model`: those that name no file, and say nothing of one machine."""


def export(
    model: Model, weights: Path | None, paths: Sequence[Path], lora: Lora, notice: Notice
) -> None:
    spec, needs_weights = model.spec, any(path.suffix.lower() in WEIGHT_SUFFIXES for path in paths)
    for path in paths:
        _check_format(path, lora)
    weights = saved_weights(model, weights, notice) if needs_weights else None
    read = [*spec.read_paths, *filter(None, [weights])]
    for number, path in enumerate(paths):
        check_writable(path, [*read, *paths[:number]])
    checkpoint = read_weights(model, weights)
    preparation = preparation_of(model, weights, notice) if needs_weights else Preparation()
    for path in paths:
        if path.suffix.lower() in MODEL_SUFFIXES:
            _export_model(spec, path, lora, notice)
        else:
            _export_weights(model, checkpoint, preparation, path, lora, notice)


def _check_format(path: Path, lora: Lora) -> None:
    if lora not in get_args(Lora):
        raise InputError("lora", f"'{lora}' is not one of: {', '.join(get_args(Lora))}")
    suffixes = (".safetensors",) if lora == "only" else (*WEIGHT_SUFFIXES, *MODEL_SUFFIXES)
    check_suffix(path, suffixes, "to write")
    if path.suffix.lower() == ".onnx":
        require_onnx(path)


def require_onnx(path: Path) -> None:
    if not find_spec("onnx"):
        hint = "Install it: pip install onnx."
        raise InputError(path, "ONNX files need the onnx package, which is optional", hint)


def _export_model(spec: ModelSpec, path: Path, lora: Lora, notice: Notice) -> None:
    description = describe(spec).without_lora() if lora == "merge" else describe(spec)
    if path.suffix.lower() == ".ini":
        text = ini_text(description, path.parent, notice)
    else:
        text = yaml_text(description, path.parent)
    _write(path, text.encode(errors="surrogateescape"), notice)


def _write(path: Path, content: bytes, notice: Notice) -> None:
    with replacing(path) as file:
        file.write(content)
        if path.exists() and path.read_bytes() != content:
            keep_aside(path, notice)


def _export_weights(
    model: Model,
    weights: Checkpoint,
    preparation: Preparation,
    path: Path,
    lora: Lora,
    notice: Notice,
) -> None:
    """ONNX has the layers too, and never has adapters."""
    is_onnx, arrays = path.suffix.lower() == ".onnx", weights.weights
    notes: dict[str, str] = {}
    if lora == "only":
        arrays = {name: arrays[name] for name in _changed_by_training(model)}
        notes[BASE_KEY] = checksum_of(weights, weights.weights.keys() - arrays)
    elif lora == "merge" or is_onnx:
        arrays = _merged(model, arrays)
    if is_onnx:
        graph = onnx_model(portable_text(model.spec), arrays, preparation, path)
        _write(path, graph.SerializeToString(), notice)
    else:
        text = preparation.to_json()
        checkpoint = replace(weights, weights=arrays, preparation=text, notes=notes)
        save_weights(path, checkpoint, Progress(), keeping=notice)


def portable_text(spec: ModelSpec) -> str:
    """The layers without adapters, and what is needed to train them further."""
    special, layers = describe(spec).without_lora()
    kept = {key: value for key, value in special["model"].items() if key in PORTABLE_KEYS}
    return yaml_text(Description({"model": kept}, layers), Path())


def onnx_model(
    text: str, weights: Arrays, preparation: Preparation, path: Path
) -> "onnx.ModelProto":
    """Of a model in YAML, which goes into the metadata so that an import loses nothing."""
    from nntcli.formats.onnx.export import to_onnx

    model = Model(load_spec(path, text=text), Mode.INFER, threads=1)
    metadata = {
        "nntcli_model": text,
        "nntcli_preparation": preparation.to_json(),
        "classes": json.dumps(preparation.classes) if preparation.classes else "",
    }
    notes = {key: value for key, value in metadata.items() if value}
    return to_onnx(model.graph, weights, preparation.affines(model.ports), notes)


def _merged(model: Model, arrays: Arrays) -> Arrays:
    merged = dict(arrays)
    for node in model.graph.nodes.values():
        if isinstance(layer := node.layer, FullyConnected) and layer.lora_rank:
            base, low, high = (node.weights[name].name for name in ("weight", "loraA", "loraB"))
            if low in merged:  # layers may share them
                change = merged.pop(low).astype("f4") @ merged.pop(high).astype("f4")
                merged[base] = (arrays[base] + layer.lora_scale * change).astype(arrays[base].dtype)
    return merged


def _changed_by_training(model: Model) -> Sequence[str]:
    """The adapters, and all of the layers that have none and are not frozen."""
    return [
        weight.name
        for node in model.graph.nodes.values()
        for weight in node.weights.values()
        if weight.is_trained or (node.keys.trainable and "loraA" not in node.weights)
    ]
