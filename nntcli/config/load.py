"""From a model file and the command line's overrides to a ModelSpec."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from nntcli.config.backbone import Splicer
from nntcli.config.data_sets import read_data_sets
from nntcli.config.ini import read_ini
from nntcli.config.optimizers import read_optimizer
from nntcli.config.overrides import Override, apply_overrides, inherit
from nntcli.config.source import (
    SPECIAL_SECTIONS,
    YAML_SUFFIXES,
    Document,
    Entry,
    Notice,
    Origin,
    Section,
    is_within,
    plain_name,
)
from nntcli.config.spec import ModelKeys, ModelSpec
from nntcli.config.unsupported import refuse_unsupported
from nntcli.errors import InputError
from nntcli.wording import nearest

SAMPLING_KEYS = ("validation_split", "split", "class_weight")
"""Of the model, but people also look for them in the training set."""

# NNTrainer's keys that change no result, each with the value that needs no notice.
INERT_MODEL_KEYS = {"type": "neuralnetwork", "tensor_format": "nchw", "tensor_type": "fp32"}


def load_spec(
    path: Path,
    overrides: Iterable[Override] = (),
    notice: Notice = lambda message: None,
    text: str | None = None,
) -> ModelSpec:
    """`text` is YAML that stands in for the file."""
    read = cache(partial(_read, notice=notice))
    document = _read(path, notice, text) if text else read(path)
    for_backbones = apply_overrides(document, overrides)
    document = document._replace(layers=Splicer(path, read, notice).splice(document.layers))
    for name, _, entry in apply_overrides(document, for_backbones):
        known = [*SPECIAL_SECTIONS, *(layer.name for layer in document.layers)]
        raise InputError(entry.origin, f"the model has no section '{name}'", nearest(name, known))
    if not document.layers:
        raise InputError(path, "the model has no layers")

    model, optimizer = (
        document.special.get(name) or Section(name, Origin(str(path)), document.dialect)
        for name in ("model", "optimizer")
    )
    for section in (model, *document.layers):
        refuse_unsupported(section)
    optimizer_keys, schedule = read_optimizer(model, optimizer, document.special, notice)
    training = document.special["train_set"].entries if "train_set" in document.special else {}
    for key in training.keys() & SAMPLING_KEYS:
        inherit(model, key, training.pop(key), notice)
    if (model_keys := _model_keys(model, notice)).freeze_before:
        _freeze_before(plain_name(model_keys.freeze_before), model, document.layers)
    return ModelSpec(
        path=path,
        model=model_keys,
        model_section=model,
        optimizer=optimizer_keys,
        schedule=schedule,
        data=read_data_sets(document.special, notice),
        layers=document.layers,
    )


def _read(path: Path, notice: Notice, text: str | None = None) -> Document:
    if path.suffix.lower() == ".ini" and not text:
        return read_ini(path, notice)
    if path.suffix.lower() in YAML_SUFFIXES or text:
        from nntcli.config.yaml import read_yaml

        return read_yaml(path, text)
    raise InputError(path, "a model file's name ends in .ini, .yaml or .yml")


def _model_keys(model: Section, notice: Notice) -> ModelKeys:
    for key, usual in INERT_MODEL_KEYS.items():
        if key in model.entries and model.entries[key].text.lower() != usual:
            notice(f"{model.origin_of(key)}: '{key}' has no effect.")
    keys = ModelKeys.parse(model, others=INERT_MODEL_KEYS)
    if keys.label_smoothing and keys.loss not in ("cross", "kld"):
        hint = "A cross_softmax or cross_sigmoid layer takes the key itself."
        raise model.error(
            "label_smoothing", "'label_smoothing' needs `loss = cross` or `kld`", hint
        )
    return keys


def _freeze_before(name: str, model: Section, layers: list[Section]) -> None:
    if not any(is_within(layer.name, name) for layer in layers):
        hint = nearest(name, (layer.name for layer in layers))
        raise model.error("freeze_before", f"there is no layer '{name}'", hint)
    for layer in takewhile(lambda layer: not is_within(layer.name, name), layers):
        layer.entries["trainable"] = Entry("false", model.origin_of("freeze_before"))
