"""From some data to a starter model that is known to train on it."""

import re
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
from nntcli.training.opening import check_sets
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
    overrides = list(map(_in_its_section, overrides))
    try:
        task = find_task(_training_keys(data, label, overrides), task_kind, listener)
        # The task has taken in some of the stated keys, and has added to them.
        taken = {("train_set", key) for key in task.sets["train_set"]}
        overrides = [each for each in overrides if (each.section, each.key) not in taken]
        text = starter_text(task, _as_values(overrides), target.parent)
        _check_trains(text, overrides, target, listener)
    except InputError as error:
        raise _with_options_for_keys(error) from None
    with replacing(target) as file:
        file.write(text.encode(errors="surrogateescape"))
    return task


def _in_its_section(override: Override) -> Override:
    if override.section not in SECTIONS:
        cause = f"init sets keys of {', '.join(SECTIONS)}, and none of '{override.section}'"
        raise InputError(override.entry.origin, cause, "Edit the file that it writes.")
    return override._replace(section="model") if override.key in SAMPLING_KEYS else override


def _training_keys(data: Path, label: str | None, overrides: Sequence[Override]) -> DataKeys:
    entries = {key: entry for name, key, entry in overrides if name == "train_set" and entry.text}
    if "path" in entries:
        raise InputError(entries["path"].origin, "DATA is the training set", "Leave this out.")
    entries["path"] = Entry("DATA", Origin("DATA"))
    keys = DataKeys.parse(Section("train_set", Origin("--set"), YAML, entries), Scaling.declared())
    # Unlike keys, DATA may be the current folder, and --label may be a name with a comma.
    return replace(keys, path=data, label=(label,) if label else keys.label)


def _as_values(overrides: Sequence[Override]) -> dict[str, Values]:
    """Paths start at the current folder, and are written from the model's."""
    declared = DataKeys.declared() | ModelKeys.declared()
    sections: dict[str, Values] = {}
    for name, key, entry in overrides:
        text = entry.text
        is_path = text and key in declared and declared[key].type is Path
        sections.setdefault(name, {})[key] = Path(text).expanduser() if is_path else text
    return sections


def _check_trains(
    text: str, overrides: Sequence[Override], target: Path, listener: Listener
) -> None:
    """Opens the data as `train` will, which then finds it in the cache.

    The text has the overrides already. They are given again so that a mistake is blamed on its
    option, not on a line of a file that is never written.
    """
    model = Model(load_spec(target, overrides, text=text), Mode.TRAIN, threads=1)
    names = ["train_set", *model.spec.scored_sets]
    check_sets(model.spec, listener.notice)
    with ExitStack() as files:
        quiet = Listener(progress=listener.progress)  # `train` will give the notices
        sets = open_sets(model.spec, model.ports, names, None, 0, quiet, files)
    Metrics(model, sets.preparation, ["valid_set"]).monitored()


def _with_options_for_keys(error: InputError) -> InputError:
    """There is no model file yet in which to follow a hint."""
    keys = "|".join(DataKeys.declared())
    hint = re.sub(rf"`({keys}) = ([^`]+)`", r"`--set train_set.\1=\2`", error.hint)
    hint = hint.replace("Set `--set", "Use `--set").replace("set `--set", "use `--set")
    if named := re.findall(rf"'({keys})'", hint):
        hint += f" Give such a key as --set train_set.{named[-1]}=VALUE."
    return error if hint == error.hint else InputError(error.where, error.cause, hint)
