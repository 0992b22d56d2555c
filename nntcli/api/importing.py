"""The work of `nntcli import`: converts a checkpoint or an ONNX file to YAML and weights."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nntcli.api.exporting import onnx_model, portable_text, require_onnx
from nntcli.config.data_sets import DataKeys, DataSpec, Scaling
from nntcli.config.ini import INI
from nntcli.config.load import load_spec
from nntcli.config.source import YAML_SUFFIXES, Entry, Notice, Origin
from nntcli.config.spec import ModelSpec
from nntcli.config.values import Shape
from nntcli.config.yaml import YAML
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import affines, stated_scale
from nntcli.errors import InputError
from nntcli.exchange.converted import save_converted
from nntcli.exchange.description import Description
from nntcli.exchange.model_files import yaml_text
from nntcli.graph.lowering import Mode
from nntcli.training.model import Model
from nntcli.weights.atomic import check_suffix, check_writable, replace_text
from nntcli.weights.safetensors import QUANTIZED_KEY
from nntcli.weights.values import Arrays, ArrayValues

if TYPE_CHECKING:
    import onnx


class Imported(NamedTuple):
    text: str
    weights: Arrays
    preparation: Preparation


def is_onnx(source: str) -> bool:
    """Any other source is a checkpoint's folder or its name on the hub."""
    if os.path.isfile(source):  # noqa: PTH113 - it accepts a name of any length
        return not source.lower().endswith((".json", ".safetensors", ".bin", ".gguf"))
    return source.lower().endswith(".onnx") and not os.path.isdir(source)  # noqa: PTH112


def import_model(
    source: str, target: Path, scaling: Mapping[str, str], shape: Shape | None, notice: Notice
) -> Model:
    """Writes the model to `target`. `scaling` has those of --scale, --mean and --std given."""
    if is_onnx(source):
        return import_onnx(Path(source), target, scaling, shape, notice)
    return import_checkpoint(source, target, scaling, shape, notice)


def import_checkpoint(
    source: str, target: Path, scaling: Mapping[str, str], shape: Shape | None, notice: Notice
) -> Model:
    from nntcli.exchange.hub.checkpoint import HubCheckpoint
    from nntcli.exchange.hub.conversion import convert

    _check_target(target, [])
    checkpoint = HubCheckpoint(source)
    converted = convert(checkpoint, shape, notice=notice)
    description = Description({"model": converted.model_keys(target)}, converted.layers)
    text = f"# {converted.summary}\n{yaml_text(description, target.parent)}"
    model = Model(load_spec(target, text=text), Mode.INFER, threads=1)
    preparation = checkpoint.preparation(model.ports.inputs[0].shape)
    if scaling:
        preparation = _with_scaling(preparation, scaling, model)
    _check_unused(target, text)
    converted.save(model.spec.save_path, model.spec.model.tokenizer, preparation, notice)
    replace_text(target, text)
    return model


def import_onnx(
    source: Path, target: Path, scaling: Mapping[str, str], shape: Shape | None, notice: Notice
) -> Model:
    _check_target(target, [source])
    model, (text, weights, preparation) = load_onnx(source, target, shape, notice)
    if scaling:
        preparation = _with_scaling(preparation, scaling, model)
    _check_unused(target, text)
    values = {name: ArrayValues(array) for name, array in weights.items()}
    save_converted(model.spec.save_path, values, preparation, notice)
    replace_text(target, text)
    return model


def load_onnx(
    source: Path, target: Path, shape: Shape | None, notice: Notice
) -> tuple[Model, Imported]:
    """Converts the file, as if to `target`, but writes nothing."""
    require_onnx(source)
    from nntcli.exchange.onnx.importing.model import from_onnx
    from nntcli.exchange.onnx.importing.reader import read_onnx

    graph = read_onnx(source)
    if not (imported := _embedded_model(graph, source)):
        description, weights = from_onnx(graph, source, shape, notice)
        imported = Imported(yaml_text(description, target.parent), weights, Preparation())
    try:
        model = Model(load_spec(target, text=imported.text), Mode.INFER, threads=1)
    except InputError as error:  # drop its line number, since that file is never written
        raise InputError(source, f"nntcli cannot run this model: {error.cause}") from None
    return model, imported._replace(weights=_reshaped_weights(imported.weights, model, source))


def _check_target(target: Path, inputs: list[Path]) -> None:
    check_suffix(target, YAML_SUFFIXES, "to write")
    for path in (target, target.with_suffix(".safetensors")):
        check_writable(path, inputs)


def _check_unused(target: Path, text: str) -> None:
    if target.exists() and target.read_bytes() != text.encode(errors="surrogateescape"):
        raise InputError(target, "another model has this name", "Remove it, or change --output.")


def _reshaped_weights(weights: Arrays, model: Model, source: Path) -> Arrays:
    """Gives each weight its layer's shape. ONNX's checker misses the faults found here."""
    arrays = {}
    for weight in model.graph.weights:
        array = weights[weight.name]
        if array.size != weight.view.size:
            cause = f"'{weight.name}' has the shape {array.shape}, but needs {weight.view.shape}"
            raise InputError(source, cause)
        if not np.isfinite(array).all():
            raise InputError(source, f"'{weight.name}' holds NaN or infinity as float32")
        arrays[weight.name] = array.reshape(weight.view.shape)
    return arrays


def _with_scaling(preparation: Preparation, texts: Mapping[str, str], model: Model) -> Preparation:
    if preparation.scale or preparation.statistics:
        raise InputError(f"--{min(texts)}", "this model already scales its inputs", "Leave it out.")
    entries = {key: Entry(text, Origin(f"--{key}")) for key, text in texts.items()}
    section = replace(model.spec.model_section, name="import", entries=entries)
    data = DataSpec(DataKeys(path=Path()), section, Scaling.parse(section), section)
    affines(data, model.ports)  # raises if the number of values does not fit the inputs
    return replace(preparation, scale=stated_scale(data))


def _embedded_model(graph: "onnx.ModelProto", source: Path) -> Imported | None:
    """Returns the model that nntcli's export stored in the metadata, if there is one.

    It is used only if exporting it again gives the same graph, since the graph may have been
    edited.
    """
    from nntcli.exchange.onnx.quantized import read_weights

    metadata = {entry.key: entry.value for entry in graph.metadata_props}
    if not (text := metadata.get("nntcli_model")) or re.search(r"(?i)backbone\W*:", text):
        return None
    # These errors mean that the file was edited after the export.
    with suppress(InputError, KeyError, ValueError, IndexError):
        saved = metadata.get("nntcli_preparation")
        preparation = Preparation.from_json(saved, source) if saved else Preparation()
        weights, types = read_weights(graph.graph, metadata.get(QUANTIZED_KEY, ""), source)
        text = portable_text(_as_exported(load_spec(source, text=text)))
        regenerated = onnx_model(text, weights, types, preparation, source).graph
        if all(
            getattr(regenerated, part) == getattr(graph.graph, part)
            for part in ("node", "initializer", "output")
        ):
            return Imported(text, weights, preparation)
    return None


def _as_exported(spec: ModelSpec) -> ModelSpec:
    """Reads the layers by the rules of version 0.1.0, so that its exports keep their meaning.

    Those may have a `shared_from` that matches no other layer, and may rely on `reverse_summary`
    defaulting to `last_step`. Later exports have no such `shared_from`, and always state the
    summary.
    """
    dialect = YAML._replace(defaults={"lstm": INI.defaults["lstm"]}, is_strict=False)
    return replace(spec, layers=[replace(section, dialect=dialect) for section in spec.layers])
