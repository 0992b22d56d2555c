"""Exports a model for C programs: NAME.o, NAME.h and NAME.safetensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nntcli.api.c_start import device_start
from nntcli.config.optimizers import Cosine, Linear
from nntcli.config.source import Notice
from nntcli.config.spec import ModelSpec
from nntcli.data.listener import Listener
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import needs_doubles
from nntcli.engine import Engine
from nntcli.errors import InputError
from nntcli.exchange.c.building import Built, build
from nntcli.exchange.c.names import prefix_of
from nntcli.exchange.c.steps import ExportedSteps
from nntcli.executable.target import Target
from nntcli.kernels.cache import KernelCache
from nntcli.training.model import Model
from nntcli.weights.atomic import check_writable
from nntcli.weights.backups import backup_path, replace_with_backup, restore_base_mark
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.packed_tensors import packed_file_type
from nntcli.weights.safetensors import CHECKSUM_KEY
from nntcli.weights.saving import save_weights
from nntcli.weights.store import WeightStore, open_weights
from nntcli.wording import listed, size_text

MAX_LISTED = 5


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
    old = _weights_of_an_object(weights_path)
    if not old:
        _check_not_a_runs_save(model.spec, path, weights_path)
    start = device_start(model, weights, seed, listener)
    starts_from_old = bool(old and start.weights and start.weights.store.is_at(weights_path))
    taken = list(model.spec.read_paths)
    if start.weights and not starts_from_old:
        taken += start.weights.paths
    for file in paths:
        check_writable(file, taken)

    steps, notice = ExportedSteps(model, start.preparation), listener.notice
    kernels = KernelCache(target, notice, listener.progress)
    saved = _as_in_file(model.outline(with_state=steps.trains), model, start.preparation)
    built = build(prefix, steps, saved, start.constants, kernels)
    with Engine(model.threads, notice, progress=listener.progress) as engine:
        first = _as_in_file(start.first_values(model, engine), model, start.preparation)
        restore_base_mark(weights_path)
        save_weights(weights_path, first, Progress(), notice, with_checksum=True)
    replace_with_backup(header_path, built.header.encode(), notice)
    replace_with_backup(path, built.object_file, notice)
    if old and old.progress.iteration and not starts_from_old:
        notice(
            f"A program had trained the earlier {weights_path} for {old.progress.iteration:,} "
            f"step(s). To go on from there, export with --weights {backup_path(weights_path)}."
        )
    _notice_rounding(model.for_predicting(), start.preparation, path, notice)
    if steps.trains:
        _notice_end_of_learning(model, built, prefix, notice)
    notice(" ".join(_costs(built, prefix, model.threads)))


def _weights_of_an_object(path: Path) -> WeightStore | None:
    """The file, if an export or `net_save` wrote it. Only those have a checksum."""
    with suppress(InputError):  # it is missing or damaged
        store = open_weights(path)
        if CHECKSUM_KEY in store.metadata:
            return store
    return None


def _check_not_a_runs_save(spec: ModelSpec, path: Path, weights_path: Path) -> None:
    saves = filter(None, (spec.save_path, spec.model.save_best_path))
    if weights_path.exists() and weights_path.resolve() in map(Path.resolve, saves):
        cause = f"its weights would replace {weights_path}, which `train` saved"
        raise InputError(path, cause, "Choose another name, or another folder.")


def _costs(built: Built, prefix: str, threads: int) -> Iterator[str]:
    yield f"{prefix}_open takes {size_text(built.memory_bytes)} with {threads} thread(s)."
    if built.swap_file_bytes:
        yield f"Its swap file takes {size_text(built.swap_file_bytes)} on disk."
    if built.piece:
        yield f"A batch runs in pieces of {built.piece}, which changes its rounding."
    if built.slowdown > 1.05:
        yield f"Expect {built.slowdown:.1f} times the usual step time."


def _notice_end_of_learning(model: Model, built: Built, prefix: str, notice: Notice) -> None:
    """A run ends with its schedule, but a device may go on for years."""
    schedule = model.spec.schedule
    restarts = isinstance(schedule, Cosine) and schedule.decay_steps
    if isinstance(schedule, Linear) and not (restarts or schedule.min_learning_rate):
        notice(
            f"The learning rate falls to 0 over {schedule.decay_steps or built.schedule_steps:,} "
            f"calls of {prefix}_train, and then the model learns no more. To let it go on, "
            "set learning_rate_scheduler.min_learning_rate."
        )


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


def _as_in_file(checkpoint: Checkpoint, model: Model, preparation: Preparation) -> Checkpoint:
    """The device neither rounds nor packs, so the file has each weight as the steps read it."""
    types = {weight.name: packed_file_type(weight.view) for weight in model.graph.weights}
    return replace(checkpoint, file_types=types, preparation=preparation.to_json())
