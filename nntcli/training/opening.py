"""Gets a training run its files and its data, refusing early all that would fail later."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nntcli.config.source import Notice
from nntcli.config.spec import ModelSpec
from nntcli.data.listener import Listener
from nntcli.data.sets import Sets, open_sets
from nntcli.errors import InputError
from nntcli.training.model import Model
from nntcli.training.options import TrainOptions
from nntcli.training.run_files import latest_of, targets_of
from nntcli.training.settings import SAMPLES, check_same, data_settings, model_settings
from nntcli.training.start import inherited_preparation, start_of
from nntcli.weights.atomic import check_writable
from nntcli.weights.lock import Claim
from nntcli.weights.saving import check_target, read_preparation


def open_run(
    model: Model, options: TrainOptions, listener: Listener, files: ExitStack
) -> tuple[TrainOptions, Sets]:
    """The options come back complete. Until `files` closes, no other run can write this one's."""
    spec = model.spec
    check_sets(spec, listener.notice)
    options = _claim_files(spec, options, listener.notice, files)
    resumed = latest_of(options.resume_from) if options.resume_from else None
    settings = model_settings(spec, options.seed, options.shuffle)
    if resumed:  # before the data, whose errors would hide that this is another model
        check_same(resumed, settings, but=SAMPLES)
    names, start = ["train_set", *spec.scored_sets], start_of(model, options.weights)
    saved = read_preparation(resumed) if resumed else inherited_preparation(model, start)
    sets = open_sets(spec, model.ports, names, saved, options.seed, listener, files)
    _check_batch_norm(model, sets.by_name["train_set"].count)
    if resumed or options.save_path or options.save_best_path:
        settings |= data_settings(sets.by_name)
    if resumed:
        check_same(resumed, settings)
    return replace(options, preparation=sets.preparation, settings=settings), sets


def check_sets(spec: ModelSpec, notice: Notice) -> None:
    if "train_set" not in spec.data:
        hint = "Add a train_set section with a 'path', or use --set train_set.path=FILE."
        raise InputError(spec.path, "there is no training data", hint)
    if "valid_set" in spec.scored_sets:
        return
    for key in ("patience", "monitor"):
        if getattr(spec.model, key):
            hint = "Add a valid_set section, or `validation_split = 0.1`."
            raise spec.model_section.error(key, f"'{key}' needs a validation set", hint)
    if spec.model.save_best_path:
        notice(f"{spec.model.save_best_path} is not written: there is no validation set.")


def _check_batch_norm(model: Model, samples: int) -> None:
    """From one value a channel, it would never learn its statistics. NNTrainer allows it."""
    if (
        min(samples, model.spec.model.batch_size) > 1
        or not model.spec.model_section.dialect.is_strict
    ):
        return
    for node in model.batch_norms:
        if node.input_shapes[0].size == node.weights["gamma"].view.size:
            cause = "cannot normalize a batch of one sample"
            hint = "Use a `batch_size` of 2 or more, `layer_normalization`, or `trainable = false`."
            raise node.section.error("type", cause, hint)


def _claim_files(
    spec: ModelSpec, options: TrainOptions, notice: Notice, files: ExitStack
) -> TrainOptions:
    taken = spec.read_paths
    claims: dict[Path, Claim] = {}
    for path in filter(None, reversed(targets_of(spec, options))):
        check_target(path, [*taken, *claims])
        claims[path] = Claim(path, files)
    if log := options.log_path:
        read = filter(None, (options.weights, options.resume_from))
        check_writable(log, [*taken, *claims, *read])
        Claim(log, files)
    if (old := options.resume_from) and old in claims and claims[old].is_superseded:
        notice(f"A new run was killed before it had replaced {old}; that run starts again.")
        options = replace(options, resume_from=None)
    for claim in () if options.resume_from else claims.values():
        claim.supersede()
    return options
