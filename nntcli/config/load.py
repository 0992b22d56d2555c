"""From a model file and the command line's overrides to a ModelSpec."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from nntcli.config.backbone import splice_backbones
from nntcli.config.ini import read_ini
from nntcli.config.keys import choose
from nntcli.config.overrides import Override, apply_overrides
from nntcli.config.source import (
    DATA_SECTIONS,
    SPECIAL_SECTIONS,
    Document,
    Entry,
    Notice,
    Origin,
    Section,
)
from nntcli.config.spec import (
    OPTIMIZERS,
    SCHEDULES,
    DataKeys,
    DataSpec,
    ModelKeys,
    ModelSpec,
    OptimizerKeys,
    Scaling,
    ScheduleKeys,
    Sgd,
)
from nntcli.errors import InputError, nearest

SCHEDULE_KEYS = ("learning_rate", "decay_rate", "decay_steps")
OLD_OPTIMIZER_KEYS = (*SCHEDULE_KEYS, "beta1", "beta2", "epsilon")
OLD_DATA_KEYS = {"traindata": "train_set", "validdata": "valid_set", "testdata": "test_set"}

# NNTrainer's keys that cannot be honoured, each with the value that means "off", if it has one.
UNSUPPORTED_MODEL_KEYS = {
    "save_best_path": "",
    "clip_grad_by_norm": "",
    "loss_scale": "1",
    "fsu": "false",
}


def load_spec(
    path: Path, overrides: Iterable[Override] = (), notice: Notice = lambda message: None
) -> ModelSpec:
    read = cache(partial(_read, notice=notice))
    document = read(path)
    for_backbones = apply_overrides(document, overrides)
    document = document._replace(layers=splice_backbones(document.layers, path, read, notice))
    for name, _, entry in apply_overrides(document, for_backbones):
        known = [*SPECIAL_SECTIONS, *(layer.name for layer in document.layers)]
        raise InputError(entry.origin, f"the model has no section '{name}'", nearest(name, known))
    if not document.layers:
        raise InputError(path, "the model has no layers")

    model, optimizer = (
        document.special.get(name) or Section(name, Origin(str(path)), document.dialect)
        for name in ("model", "optimizer")
    )
    _move_old_optimizer_keys(model, optimizer, notice)
    optimizer_keys = choose(optimizer, OPTIMIZERS, "optimizer", default="adam").parse(
        optimizer, others=("type", *SCHEDULE_KEYS)
    )
    scheduler = document.special.get("learningratescheduler")
    return ModelSpec(
        path=path,
        model=_model_keys(model),
        model_section=model,
        optimizer=optimizer_keys,
        schedule=_schedule(optimizer, optimizer_keys, scheduler, notice),
        data=_data_sets(document.special, notice),
        layers=document.layers,
    )


def _read(path: Path, notice: Notice) -> Document:
    if path.suffix.lower() == ".ini":
        return read_ini(path, notice)
    if path.suffix.lower() in (".yaml", ".yml"):
        from nntcli.config.yaml import read_yaml

        return read_yaml(path)
    raise InputError(path, "a model file's name ends in .ini, .yaml or .yml")


def _model_keys(model: Section) -> ModelKeys:
    for key, off in UNSUPPORTED_MODEL_KEYS.items():
        if key in model.entries and model.entries[key].text.lower() != off:
            raise model.error(key, f"'{key}' is not supported", "Remove it.")
    return ModelKeys.parse(model, others=(*UNSUPPORTED_MODEL_KEYS, "fsu_path", "fsu_lookahead"))


def _move_old_optimizer_keys(model: Section, optimizer: Section, notice: Notice) -> None:
    """NNTrainer's older files describe the optimizer in [Model]."""
    for key, new_key in {"optimizer": "type", **{key: key for key in OLD_OPTIMIZER_KEYS}}.items():
        if entry := model.entries.pop(key, None):
            _inherit(optimizer, new_key, entry, notice)


def _inherit(section: Section, key: str, entry: Entry, notice: Notice) -> None:
    """Give a section a key from elsewhere. Its own wins, except over the command line."""
    own = section.entries.setdefault(key, entry)
    if entry.origin.is_command_line:
        section.entries[key] = entry
    elif own.text != entry.text and not own.origin.is_command_line:
        notice(f"{entry.origin}: '{key}' is ignored; the one at {own.origin} counts.")


def _schedule(
    optimizer: Section, optimizer_keys: OptimizerKeys, scheduler: Section | None, notice: Notice
) -> ScheduleKeys:
    section = scheduler or replace(optimizer, entries={})
    for key in SCHEDULE_KEYS:
        if key in optimizer.entries:
            _inherit(section, key, optimizer.entries[key], notice)
    usual_rate = "1e-4" if isinstance(optimizer_keys, Sgd) else "1e-3"
    section.entries.setdefault("learning_rate", Entry(usual_rate, section.origin))
    implied = (
        "exponential" if section.entries.keys() & {"decay_rate", "decay_steps"} else "constant"
    )
    return choose(section, SCHEDULES, "schedule", implied).parse(section, others=("type",))


def _data_sets(special: dict[str, Section], notice: Notice) -> dict[str, DataSpec]:
    sections = _old_data_sets(special["dataset"], notice) if "dataset" in special else {}
    sections |= {name: special[name] for name in DATA_SECTIONS if name in special}
    scaling_keys = Scaling.declared().keys()
    sets = {}
    for name, section in sections.items():
        keys = DataKeys.parse(section, others=scaling_keys)
        # A model that was trained on scaled values gives nonsense for unscaled ones.
        source = (
            section if section.entries.keys() & scaling_keys else sections.get("train_set", section)
        )
        sets[name] = DataSpec(keys, section, Scaling.parse(source, DataKeys.declared()), source)
    return sets


def _old_data_sets(dataset: Section, notice: Notice) -> dict[str, Section]:
    sections = {}
    for key, entry in dataset.entries.items():
        if name := OLD_DATA_KEYS.get(key):
            sections[name] = Section(name, entry.origin, dataset.dialect, {"path": entry})
        elif key not in ("buffersize", "buffer_size"):
            notice(f"{entry.origin}: [DataSet] ignores '{key}'.")
    return sections
