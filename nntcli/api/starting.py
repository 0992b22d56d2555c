"""The work of `nntcli init`: inspects a data set, and writes a model that can train on it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.load import SAMPLING_KEYS, load_spec
from nntcli.config.overrides import Override
from nntcli.config.source import (
    DATA_SECTIONS,
    SUGGESTED_SECTIONS,
    YAML_SUFFIXES,
    Entry,
    Origin,
    Section,
)
from nntcli.config.spec import ModelKeys
from nntcli.config.yaml import YAML
from nntcli.data.inspection import find_task
from nntcli.data.listener import Listener
from nntcli.data.sets import Sets, open_sets
from nntcli.data.task import Task, TaskKind
from nntcli.errors import InputError
from nntcli.exchange.description import Values
from nntcli.exchange.starters.choice import design_for
from nntcli.exchange.starters.design import rare_class_advice
from nntcli.exchange.starters.text import starter_text
from nntcli.graph.lowering import Mode
from nntcli.training.metrics import Metrics
from nntcli.training.model import Model
from nntcli.training.scoring import check_scored
from nntcli.training.start import check_sets
from nntcli.weights.atomic import check_suffix, check_writable, replace_text

SECTIONS = ("model", "optimizer", "learningratescheduler", *DATA_SECTIONS)


class InitRequest(NamedTuple):
    """The options of `init`."""

    keys: DataKeys  # of the training set
    task_kind: TaskKind | None
    overrides: list[Override]
    target: Path

    @classmethod
    def checked(
        cls,
        data: Path,
        label: str | None,
        task_kind: TaskKind | None,
        overrides: Sequence[Override],
        target: Path,
    ) -> "InitRequest":
        check_suffix(target, YAML_SUFFIXES, "to write")
        if target.exists() or target.is_symlink():
            raise InputError(target, "this file exists", "Choose another name with --output.")
        check_writable(target)
        overrides = list(map(_with_checked_section, overrides))
        return cls(_training_keys(data, label, overrides), task_kind, overrides, target)

    def entries(self, section: str) -> dict[str, Entry]:
        return {key: entry for name, key, entry in self.overrides if name == section}

    def beyond(self, task: Task) -> list[Override]:
        """The overrides that the task's own keys do not include. It may have extended those."""
        taken = {("train_set", key) for key in task.sets["train_set"]}
        return [each for each in self.overrides if (each.section, each.key) not in taken]


class Starter(NamedTuple):
    """What `init` has written."""

    task: Task
    remarks: Sequence[str] = ()  # sentences on what was chosen
    files: Sequence[Path] = ()  # that were written beside the model
    cut: int = 0  # the texts that are too long for it


def write_starter(request: InitRequest, listener: Listener) -> Starter:
    with hints_as_options():
        task = find_task(request.keys, request.task_kind, listener)
        overrides = request.beyond(task)
        design = design_for(task, as_values(overrides))
        text = starter_text(design, as_values(overrides), request.target.parent)
        check_trainable(text, overrides, request.target, listener)
    replace_text(request.target, text)
    advice = rare_class_advice(task, as_values(overrides))
    return Starter(task, [*task.remarks, *design.remarks, *advice])


@contextmanager
def hints_as_options() -> Iterator[None]:
    """There is no model file to edit yet, so an error's hint must speak of options."""
    try:
        yield
    except InputError as error:
        if not error.key_hint:
            raise
        raise InputError(error.where, error.cause, error.key_hint.as_options("train_set")) from None


def _with_checked_section(override: Override) -> Override:
    """Refuses an override of a layer, and moves SAMPLING_KEYS to the model section."""
    if override.section not in SECTIONS:
        cause = (
            f"init can set keys of {', '.join(SUGGESTED_SECTIONS)}, but not of '{override.section}'"
        )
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


def as_values(overrides: Sequence[Override]) -> dict[str, Values]:
    """Groups the overrides by section. Paths become Path values, to be written relative."""
    declared = DataKeys.declared() | ModelKeys.declared()
    sections: dict[str, Values] = {}
    for name, key, entry in overrides:
        text = entry.text
        is_path = text and key in declared and declared[key].type is Path
        section = "learning_rate_scheduler" if name == "learningratescheduler" else name
        sections.setdefault(section, {})[key] = Path(text).expanduser() if is_path else text
    return sections


def check_trainable(
    text: str, overrides: Sequence[Override], target: Path, listener: Listener
) -> Sets:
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
        check_scored(model.ports, sets.by_name)
    Metrics(model, sets.preparation, ["valid_set"]).monitored()
    return sets
