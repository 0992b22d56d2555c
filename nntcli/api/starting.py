"""The work of `nntcli init`: inspects a data set, and writes a model that can train on it."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.load import SAMPLING_KEYS, load_spec
from nntcli.config.overrides import Override
from nntcli.config.source import DATA_SECTIONS, YAML_SUFFIXES, Entry, Origin, Section
from nntcli.config.spec import ModelKeys
from nntcli.config.yaml import YAML
from nntcli.data.inspection import find_task
from nntcli.data.listener import Listener
from nntcli.data.sets import open_sets
from nntcli.data.task import Task, TaskKind
from nntcli.errors import InputError
from nntcli.exchange.description import Values
from nntcli.exchange.starter import starter_text
from nntcli.graph.lowering import Mode
from nntcli.training.metrics import Metrics
from nntcli.training.model import Model
from nntcli.training.start import check_sets
from nntcli.weights.atomic import check_suffix, check_writable, replacing

SECTIONS = ("model", "optimizer", *DATA_SECTIONS)


def write_starter(
    data: Path,
    label: str | None,
    task_kind: TaskKind | None,
    overrides: Sequence[Override],
    target: Path,
    listener: Listener,
) -> Task:
    check_suffix(target, YAML_SUFFIXES, "to write")
    if target.exists() or target.is_symlink():
        raise InputError(target, "this file exists", "Choose another name with --output.")
    check_writable(target)
    overrides = list(map(_with_checked_section, overrides))
    try:
        task = find_task(_training_keys(data, label, overrides), task_kind, listener)
        # The task's own keys already include these overrides, and may have extended them.
        taken = {("train_set", key) for key in task.sets["train_set"]}
        overrides = [each for each in overrides if (each.section, each.key) not in taken]
        text = starter_text(task, _as_values(overrides), target.parent)
        _check_trainable(text, overrides, target, listener)
    except InputError as error:
        if not error.key_hint:
            raise
        # There is no model file to edit yet, so the hint must speak of options.
        hint = error.key_hint.as_options("train_set")
        raise InputError(error.where, error.cause, hint) from None
    with replacing(target) as file:
        file.write(text.encode(errors="surrogateescape"))
    return task


def _with_checked_section(override: Override) -> Override:
    """Refuses an override of a layer, and moves SAMPLING_KEYS to the model section."""
    if override.section not in SECTIONS:
        cause = f"init can set keys of {', '.join(SECTIONS)}, but not of '{override.section}'"
        raise InputError(override.entry.origin, cause, "Edit the file that it writes.")
    return override._replace(section="model") if override.key in SAMPLING_KEYS else override


def _training_keys(data: Path, label: str | None, overrides: Sequence[Override]) -> DataKeys:
    entries = {key: entry for name, key, entry in overrides if name == "train_set" and entry.text}
    if "path" in entries:
        raise InputError(entries["path"].origin, "DATA is the training set", "Remove this option.")
    entries["path"] = Entry("DATA", Origin("DATA"))
    keys = DataKeys.parse(Section("train_set", Origin("--set"), YAML, entries), Scaling.declared())
    # These two bypass the parser, which would refuse "." as a path and split a name at its commas.
    return replace(keys, path=data, label=(label,) if label else keys.label)


def _as_values(overrides: Sequence[Override]) -> dict[str, Values]:
    """Groups the overrides by section. Paths become Path values, to be written relative."""
    declared = DataKeys.declared() | ModelKeys.declared()
    sections: dict[str, Values] = {}
    for name, key, entry in overrides:
        text = entry.text
        is_path = text and key in declared and declared[key].type is Path
        sections.setdefault(name, {})[key] = Path(text).expanduser() if is_path else text
    return sections


def _check_trainable(
    text: str, overrides: Sequence[Override], target: Path, listener: Listener
) -> None:
    """Opens the data as `train` will, which also leaves it in the cache for `train`.

    The text already contains the overrides. They are applied again so that an error points at the
    option, not at a line of a file that is never written.
    """
    model = Model(load_spec(target, overrides, text=text), Mode.TRAIN, threads=1)
    names = ["train_set", *model.spec.scored_sets]
    check_sets(model.spec, listener.notice)
    with ExitStack() as files:
        quiet = Listener(progress=listener.progress)  # `train` will give the notices
        sets = open_sets(model.spec, model.ports, names, None, 0, quiet, files)
    Metrics(model, sets.preparation, ["valid_set"]).monitored()
