"""Writes a model, its weights or both in the format that a file's name asks for."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

from nntcli.api.adapter_files import trained_part
from nntcli.api.merging import LoraMerge
from nntcli.api.weights import preparation_of, saved_weights
from nntcli.config.load import load_spec
from nntcli.config.source import MAX_FILE_BYTES, YAML_SUFFIXES, Notice
from nntcli.config.spec import ModelSpec
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError, require_packages
from nntcli.exchange.description import Description, describe
from nntcli.exchange.model_files import ini_text, yaml_text
from nntcli.executable.target import target_named
from nntcli.graph.lowering import Mode
from nntcli.kernels.cache import chosen_target
from nntcli.training.model import Model
from nntcli.weights.atomic import check_suffix, check_writable, creating_folder, draft_of, replacing
from nntcli.weights.backups import back_up, replace_with_backup, restore_base_mark
from nntcli.weights.checkpoint import Checkpoint, FileType, Progress
from nntcli.weights.loading import WeightSource
from nntcli.weights.nntrainer_bin import companion_of, is_bin
from nntcli.weights.saving import files_of, save_temporary, save_weights
from nntcli.weights.store import WeightStore
from nntcli.weights.values import Arrays
from nntcli.wording import listed, size_text

if TYPE_CHECKING:
    import onnx

Lora = Literal["keep", "merge", "only"]
Format = Literal["peft"]
"""A format that an output's name does not tell."""

MODEL_SUFFIXES = (".ini", *YAML_SUFFIXES)
WEIGHT_SUFFIXES = (".onnx", ".gguf", ".safetensors", ".bin")
PORTABLE_KEYS = (
    "loss",
    "label_smoothing",
    "loss_reduction",
    "batch_size",
    "input_layers",
    "label_layers",
)
"""The keys of `model` that name no file and do not depend on the machine."""
MAX_LISTED = 8


class ObjectOptions(NamedTuple):
    """For an object file. By default it is for this CPU, and trains if the model has a loss."""

    target: str | None = None
    mode: str | None = None
    seed: int = 0


def export(
    model: Model,
    weights: Path | WeightStore | None,
    paths: Sequence[Path],
    lora: Lora,
    listener: Listener,
    unrounded: bool = False,
    format: Format | None = None,
    for_object: ObjectOptions = ObjectOptions(),  # noqa: B008 - it cannot change
) -> None:
    """Exported weights never name a base. Only `lora="only"` leaves any of them out.

    Unless `unrounded`, they get the model's bfloat16 or quantized types, after any merging.
    """
    notice, objects = listener.notice, [path for path in paths if _is_object(path)]
    _check_object_options(objects, for_object, unrounded)
    if format:
        _check_peft_options(paths, lora, format)
        _export_peft(model, weights, paths[0], notice)
        return
    for path in paths:
        _check_format(path, lora)
    needs_weights = any(path.suffix.lower() in WEIGHT_SUFFIXES for path in paths)
    needs_weights |= bool(objects) and lora == "merge"
    source = saved_weights(model, weights, notice) if needs_weights else None
    taken = [*model.spec.read_paths, *(source.paths if source else ())]
    outputs = chain.from_iterable(map(output_files, paths))
    for path in chain.from_iterable(map(files_of, outputs)):
        check_writable(path, taken)
        taken.append(path)

    merge = _merge_adapters(model, notice) if lora == "merge" else None
    checkpoint, preparation = Checkpoint({}), Preparation()
    if needs_weights:
        preparation = preparation_of(model, source, notice)
    if source:
        checkpoint = source.reader(model.outline())
        if merge:
            checkpoint = merge.weights(checkpoint.arrays())
        elif lora == "only":
            checkpoint = trained_part(model, source, _file_types(model))
    exported = merge.model if merge else model
    for path in paths:
        if path.suffix.lower() in MODEL_SUFFIXES:
            _export_model(exported.spec, path, notice)
        elif _is_object(path) and merge:
            merged = save_temporary(
                replace(checkpoint, preparation=preparation.to_json()), Progress()
            )
            options = for_object._replace(mode=for_object.mode or Mode.INFER)
            _export_object(exported, merged, path, options, listener)
        elif _is_object(path):
            _export_object(model, weights, path, for_object, listener)
        elif path.suffix.lower() == ".onnx":
            _export_onnx(exported, checkpoint, preparation, path, unrounded, notice)
        elif path.suffix.lower() == ".gguf":
            _export_gguf(exported, checkpoint, path, unrounded, notice)
        else:
            types = {} if unrounded or lora == "only" or is_bin(path) else _file_types(exported)
            typed = replace(checkpoint, file_types=types)
            _export_weights(typed, preparation, _kept_progress(source, preparation), path, notice)


def output_files(path: Path) -> list[Path]:
    """An object comes with its header and its weights."""
    if _is_object(path):
        return [path, path.with_suffix(".h"), path.with_suffix(".safetensors")]
    return [path]


def _is_object(path: Path) -> bool:
    return path.suffix.lower() == ".o"


def _check_object_options(objects: Sequence[Path], options: ObjectOptions, unrounded: bool) -> None:
    if not objects and (options.target or options.mode):
        option = "--target" if options.target else "--mode"
        raise InputError(option, "it is only for an object file", "Add --output net.o.")
    if objects and unrounded:
        hint = "For other types, use --set model.model_tensor_type=FP32-FP32."
        raise InputError("--unrounded", "an object's weights have the types of its model", hint)
    if options.mode not in (None, Mode.TRAIN, Mode.INFER):
        raise InputError("mode", f"'{options.mode}' is not one of: train, infer")


def _export_object(
    model: Model,
    weights: Path | WeightStore | None,
    path: Path,
    options: ObjectOptions,
    listener: Listener,
) -> None:
    from nntcli.api.c_objects import export_object

    target = target_named(options.target, "--target") if options.target else chosen_target()
    in_its_mode = Model(model.spec, Mode(options.mode) if options.mode else None, model.threads)
    export_object(in_its_mode, weights, output_files(path), target, options.seed, listener)


def _file_types(model: Model) -> dict[str, FileType]:
    """Of the weights that the model keeps as bfloat16 or quantized when it predicts."""
    from nntcli.weights.packing import input_axis

    views = [weight.view for weight in model.graph.weights if weight.is_rounded]
    return {view.tensor.name: FileType(view.tensor.dtype, input_axis(view)) for view in views}


def _check_format(path: Path, lora: Lora) -> None:
    if lora not in get_args(Lora):
        raise InputError("lora", f"'{lora}' is not one of: {', '.join(get_args(Lora))}")
    suffixes = (".safetensors",) if lora == "only" else (*WEIGHT_SUFFIXES, *MODEL_SUFFIXES, ".o")
    if not path.suffix:
        hint = f"End it in one of {', '.join(suffixes)}, or add --format peft for a folder."
        raise InputError(path, "the name does not say which format to write", hint)
    check_suffix(path, suffixes, "to write")
    if path.suffix.lower() == ".onnx":
        require_onnx(path)
    if path.suffix.lower() == ".gguf":
        require_packages(path, "a GGUF file", "hub", "gguf")


def _check_peft_options(paths: Sequence[Path], lora: Lora, format: Format) -> None:
    if format not in get_args(Format):
        raise InputError("format", f"'{format}' is not one of: {', '.join(get_args(Format))}")
    if lora == "merge":
        raise InputError("--lora", "PEFT's adapters are not merged", "Leave it out.")
    if len(paths) > 1:
        raise InputError("--output", "--format peft writes one folder", "Name only that.")
    if paths[0].exists() and not paths[0].is_dir():
        raise InputError(paths[0], "this is not a folder", "Choose another name.")
    if not paths[0].exists():
        check_writable(paths[0])


def require_onnx(path: Path) -> None:
    require_packages(path, "an ONNX file", "onnx", "onnx")


def _export_model(spec: ModelSpec, path: Path, notice: Notice) -> None:
    description = describe(spec)
    if path.suffix.lower() == ".ini":
        text = ini_text(description, path.parent, notice)
    else:
        text = yaml_text(description, path.parent)
    if len(text) > MAX_FILE_BYTES:
        cause = f"written out, the model is over the {size_text(MAX_FILE_BYTES)} that nntcli reads"
        raise InputError(path, cause, "Keep its own file, or give its layers shorter names.")
    replace_with_backup(path, text.encode(errors="surrogateescape"), notice)


def _export_onnx(
    model: Model,
    weights: Checkpoint,
    preparation: Preparation,
    path: Path,
    unrounded: bool,
    notice: Notice,
) -> None:
    """An ONNX file holds both the layers and the weights. Adapters are always merged into it."""
    from onnx import TensorProto

    merge = LoraMerge(model)
    text, arrays = portable_text(merge.model.spec), merge.weights(weights.arrays()).arrays()
    types = {} if unrounded else _file_types(merge.model)
    exported = onnx_model(text, arrays, types, preparation, path)
    replace_with_backup(path, exported.SerializeToString(), notice)
    ports = *exported.graph.input, *exported.graph.output
    if doubles := [
        port.name for port in ports if port.type.tensor_type.elem_type == TensorProto.DOUBLE
    ]:
        names = ", ".join(doubles)
        notice(f"{path}: float32 would round their values away, so these are float64: {names}.")


def _export_gguf(
    model: Model, weights: Checkpoint, path: Path, unrounded: bool, notice: Notice
) -> None:
    """Adapters are merged, one weight at a time."""
    from nntcli.exchange.gguf.model import GgufModel

    merge = LoraMerge(model)
    exported = GgufModel(merge.model, unrounded, path, notice)
    with replacing(path):
        exported.write(draft_of(path), partial(merge.weight, adapted=weights))
        if path.exists():
            back_up(path, notice)


def _export_peft(
    model: Model, weights: Path | WeightStore | None, folder: Path, notice: Notice
) -> None:
    from nntcli.exchange.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
    from nntcli.exchange.hub.peft.saving import check_has_adapters, to_peft

    check_has_adapters(model, folder)
    source = saved_weights(model, weights, notice)
    assert source
    preparation = preparation_of(model, source, notice)
    files = to_peft(model, source.reader(model.outline()), preparation, folder, notice)
    with nullcontext(folder) if folder.exists() else creating_folder(folder) as draft:
        for name in (ADAPTER_WEIGHTS, ADAPTER_CONFIG):
            check_writable(draft / name, [*model.spec.read_paths, *source.paths])
        save_weights(draft / ADAPTER_WEIGHTS, files.weights, Progress(), notice)
        replace_with_backup(draft / ADAPTER_CONFIG, files.config, notice)


def _kept_progress(source: WeightSource | None, preparation: Preparation) -> Progress:
    """An export forgets its run, but `infer` compares an autoencoder's errors with its loss."""
    if not (source and preparation.table and preparation.table.reconstruct):
        return Progress()
    loss = source.store.progress.usual_loss
    return Progress(train_loss=loss) if isfinite(loss) else Progress()


def _export_weights(
    weights: Checkpoint, preparation: Preparation, progress: Progress, path: Path, notice: Notice
) -> None:
    checkpoint = replace(weights, preparation=preparation.to_json())
    restore_base_mark(path)
    save_weights(path, checkpoint, progress, notice)
    if types := sorted({kind.dtype.name for kind in weights.file_types.values()}):
        notice(
            f"{path} has weights rounded to {' and '.join(types)}. To train further, keep the "
            "unrounded ones too: `export --unrounded` writes them."
        )
    if is_bin(path) and checkpoint.preparation:
        notice(
            "A .bin has no room for scaling, class names or columns, so they are in "
            f"{companion_of(path)}: keep the two files together. NNTrainer reads only {path}, "
            "so give it data that is already encoded and scaled as that file records."
        )


def portable_text(spec: ModelSpec) -> str:
    """The model as YAML: its layers, and the keys that are needed to train them further."""
    special, layers = describe(spec)
    kept = {key: value for key, value in special["model"].items() if key in PORTABLE_KEYS}
    return yaml_text(Description({"model": kept}, layers), Path())


def onnx_model(
    text: str, weights: Arrays, types: Mapping[str, FileType], preparation: Preparation, path: Path
) -> "onnx.ModelProto":
    """`text` is the model as YAML. It also goes into the metadata, so an import loses nothing."""
    from nntcli.exchange.onnx.exporting.model import to_onnx

    model = Model(load_spec(path, text=text), Mode.INFER, threads=1)
    metadata = {
        "nntcli_model": text,
        "nntcli_preparation": preparation.to_json(),
        "classes": json.dumps(preparation.classes) if preparation.classes else "",
    }
    notes = {key: value for key, value in metadata.items() if value}
    affines = preparation.affines(model.ports), preparation.label_affines(model.output_ports)
    return to_onnx(model.graph, weights, types, *affines, notes)


def _merge_adapters(model: Model, notice: Notice) -> LoraMerge:
    merge = LoraMerge(model)
    if merge.unshared:
        notice(
            f"The layers {listed(merge.unshared, MAX_LISTED)} adapt a shared weight differently, "
            "so merging gives them separate copies. The merged weights fit only the merged model: "
            "export it with --lora merge --output merged.yaml."
        )
    return merge
