"""Exports a model for C programs: NAME.o, NAME.h and NAME.safetensors."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.api.weights import check_meaning, saved_weights, with_adapter_opened
from nntcli.config.source import Notice
from nntcli.data.dataset import Dataset
from nntcli.data.listener import Listener
from nntcli.data.loader import Batching
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import needs_doubles
from nntcli.data.sets import open_sets, usual_preparation
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.exchange.c.building import Built, build
from nntcli.exchange.c.names import prefix_of
from nntcli.exchange.c.steps import ExportedSteps
from nntcli.executable.target import Target
from nntcli.graph.lowering import Mode
from nntcli.graph.updates import scales_loss
from nntcli.kernels.cache import KernelCache
from nntcli.ops.controls import CLOCK, LOSS_SCALE
from nntcli.ops.tensor import View
from nntcli.training.balancing import class_weights
from nntcli.training.model import Model
from nntcli.training.rounded import InitialValues
from nntcli.training.start import first_weights, fresh_layers_of, inherited_preparation
from nntcli.weights.atomic import check_writable
from nntcli.weights.backups import replace_with_backup, restore_base_mark
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.loading import WeightSource
from nntcli.weights.packed_tensors import packed_file_type
from nntcli.weights.saving import save_weights
from nntcli.weights.store import WeightStore
from nntcli.wording import listed, size_text

MAX_LISTED = 5


class Start(NamedTuple):
    """What an exported model begins with."""

    weights: WeightSource | None
    preparation: Preparation
    constants: dict[View, NDArray[Any]]


def export_object(
    model: Model,
    weights: Path | WeightStore | None,
    paths: Sequence[Path],
    target: Target,
    seed: int,
    listener: Listener,
) -> None:
    """`paths` are those of the three files. The object can train if the model's mode is TRAIN."""
    path, header_path, weights_path = paths
    prefix = prefix_of(path)
    start = _start(model, weights, seed, listener)
    taken = [*model.spec.read_paths, *(start.weights.paths if start.weights else ())]
    for file in paths:
        check_writable(file, taken)

    steps, notice = ExportedSteps(model, start.preparation), listener.notice
    kernels = KernelCache(target, notice, listener.progress)
    saved = _as_in_file(model.outline(with_state=steps.trains), model, start.preparation)
    built = build(prefix, steps, saved, start.constants, kernels)
    with Engine(model.threads, notice, progress=listener.progress) as engine:
        first = _as_in_file(_first_values(model, start, engine), model, start.preparation)
        restore_base_mark(weights_path)
        save_weights(weights_path, first, Progress(), notice, with_checksum=True)
    replace_with_backup(header_path, built.header.encode(), notice)
    replace_with_backup(path, built.object_file, notice)
    _notice_rounding(model.for_predicting(), start.preparation, path, notice)
    notice(" ".join(_costs(built, prefix, model.threads)))


def _costs(built: Built, prefix: str, threads: int) -> Iterator[str]:
    yield f"{prefix}_open takes {size_text(built.memory_bytes)} with {threads} thread(s)."
    if built.swap_file_bytes:
        yield f"Its swap file takes {size_text(built.swap_file_bytes)} on disk."
    if built.piece:
        yield f"A batch runs in pieces of {built.piece}, which changes its rounding."
    if built.slowdown > 1.05:
        yield f"Expect {built.slowdown:.1f} times the usual step time."


def _start(
    model: Model, weights: Path | WeightStore | None, seed: int, listener: Listener
) -> Start:
    """Training on the device is a new run. It starts as `train --weights` would."""
    spec, notice, constants = model.spec, listener.notice, {CLOCK: np.array([seed, 0])}
    fresh_layers: list[str] = []
    is_first_run = False
    if model.mode is not Mode.TRAIN or (weights is None and spec.save_path.exists()):
        source = saved_weights(model, weights, notice)
    else:
        is_first_run = weights is None
        weights = with_adapter_opened(weights, model, notice, is_new_run=True)
        if not isinstance(weights, WeightStore):  # a `Network` has already applied `fresh`
            fresh_layers = fresh_layers_of(model, has_weights=weights is not None)
        if source := first_weights(model, weights, fresh_layers):
            check_meaning(model, source.store)
        if not source or source.fresh:
            names = listed(source.fresh, MAX_LISTED) if source else "all weights"
            notice(f"These are untrained, and start as a new run would: {names}.")
    saved = source.store.preparation if source else None
    if fresh_layers:
        saved = inherited_preparation(model, source, fresh_layers)

    if model.mode is Mode.TRAIN and scales_loss(model.graph):
        constants[LOSS_SCALE] = np.array([spec.model.loss_scale])
    needs_samples = model.mode is Mode.TRAIN and _check_training_set(model)
    # Trained weights keep their preparation, so that they predict as they did.
    learns = bool(fresh_layers) or (is_first_run and _first_run_needs_samples(model))
    if needs_samples or (learns and "train_set" in spec.data):
        with ExitStack() as files:
            sets = open_sets(spec, model.ports, ["train_set"], saved, seed, listener, files)
            constants |= _constants_from(model, sets.by_name["train_set"])
        saved = sets.preparation if learns or not saved else saved
    preparation = saved or usual_preparation(spec, model.for_predicting().ports, listener)
    return Start(source, preparation, constants)


def _first_run_needs_samples(model: Model) -> bool:
    """Whether it may prepare them neither as `pretrained` says nor as `usual_preparation` does."""
    keys = model.spec.model
    return bool(keys.pretrained or keys.validation_split) and not keys.tokenizer


def _notice_rounding(model: Model, preparation: Preparation, path: Path, notice: Notice) -> None:
    ports = [*model.ports.inputs, *model.output_ports]
    affines = preparation.affines(model.ports) + preparation.label_affines(model.output_ports)
    pairs = zip(ports, affines, strict=True)
    if names := [f"[{port.layer}]" for port, affine in pairs if needs_doubles(affine)]:
        notice(
            f"{path} takes and gives float32, which loses much of the values of "
            f"{listed(names, MAX_LISTED)}: they differ little for their size, as Unix times do. "
            "Subtract a constant from them, and train again."
        )


def _check_training_set(model: Model) -> bool:
    """Whether the steps depend on the training set. If so, the model must name one."""
    if model.graph.class_weights:
        need, instead = "`class_weight` needs the counts of its classes", "remove that key"
    elif model.optimizer.run_steps:
        need = "the learning rate's schedule needs the length of the run"
        instead = "give the schedule `decay_steps` and `warmup_steps`"
    else:
        return False
    if "train_set" not in model.spec.data:
        hint = f"Add a train_set like the device's data, or {instead}."
        raise InputError(model.spec.path, f"there is no training set, but {need}", hint)
    return True


def _constants_from(model: Model, dataset: Dataset) -> dict[View, NDArray[Any]]:
    constants: dict[View, NDArray[Any]] = dict(class_weights(model, dataset))
    if run_steps := model.optimizer.run_steps:
        keys = model.spec.model
        batches = Batching(dataset.count, keys.batch_size, bool(model.batch_norms)).count
        constants[run_steps] = np.array([keys.epochs * batches])
    return constants


def _first_values(model: Model, start: Start, engine: Engine) -> Checkpoint:
    found = start.weights.unrounded(model.outline()).weights if start.weights else {}
    fresh = start.weights.fresh if start.weights else None
    for weight in model.graph.weights:
        if fresh is None or weight.name in fresh:
            found[weight.name] = InitialValues(engine, weight, start.constants[CLOCK])
    return Checkpoint(found)


def _as_in_file(checkpoint: Checkpoint, model: Model, preparation: Preparation) -> Checkpoint:
    """The device neither rounds nor packs, so the file has each weight as the steps read it."""
    types = {weight.name: packed_file_type(weight.view) for weight in model.graph.weights}
    return replace(checkpoint, file_types=types, preparation=preparation.to_json())
