"""Loads a model file and the command line's overrides into a ModelSpec."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from nntcli.config.backbone import Splicer, is_whole, unknown_layer_hint
from nntcli.config.data_sets import read_data_sets
from nntcli.config.ini import read_ini
from nntcli.config.mistakes import Mistakes
from nntcli.config.optimizers import SCHEDULE_KEYS, read_optimizer
from nntcli.config.overrides import Override, apply_overrides, inherit
from nntcli.config.source import (
    DATA_SECTIONS,
    SUGGESTED_SECTIONS,
    YAML_SUFFIXES,
    Document,
    Entry,
    Notice,
    Origin,
    Section,
    is_within,
    normalized_name,
)
from nntcli.config.spec import ModelKeys, ModelSpec
from nntcli.config.suggestions import suggest
from nntcli.config.values import Connection
from nntcli.errors import InputError

SAMPLING_KEYS = ("validation_split", "split", "class_weight", "augment")
"""Keys of the model section that are also accepted in train_set, where people often put them."""

# NNTrainer's keys that have no effect, with their defaults. Any other value gets a notice.
INERT_MODEL_KEYS = {"type": "neuralnetwork", "tensor_format": "nchw", "tensor_type": "fp32"}


def load_spec(
    path: Path,
    overrides: Iterable[Override] = (),
    notice: Notice = lambda message: None,
    text: str | None = None,
    check_layers: Callable[[list[Section], Section], object] = lambda layers, model: None,
) -> ModelSpec:
    """Reads the model file at `path`, or else `text`, which is YAML.

    The layers' own keys are normally parsed later, when the graph is built. If the rest of the file
    has mistakes, `check_layers` is called to raise the layers' mistakes now, so that all are
    reported together.
    """
    with Mistakes(str(path)) as mistakes:
        document = _document(path, overrides, notice, text, mistakes)
        special, layers = document.special, document.layers
        model, optimizer = (
            special.get(name) or Section(name, Origin(str(path)), document.dialect)
            for name in ("model", "optimizer")
        )
        training = special["train_set"].entries if "train_set" in special else {}
        for key in training.keys() & SAMPLING_KEYS:
            inherit(model, key, training.pop(key), notice)
        with mistakes.collecting():
            optimizer_keys, schedule = read_optimizer(model, optimizer, special, notice)
        with mistakes.collecting():
            model_keys = _with_numbered_names(_model_keys(model, notice), layers)
        with mistakes.collecting():
            data = read_data_sets(special, notice)
        if is_whole(layers):
            with mistakes.collecting():
                _freeze_before(model, layers)
        if mistakes:
            _check_sections_separately(model, optimizer, special, mistakes)
            check_layers(layers, model)
    return ModelSpec(
        path=path,
        model=model_keys,
        model_section=model,
        optimizer=optimizer_keys,
        schedule=schedule,
        data=data,
        layers=layers,
    )


def _document(
    path: Path, overrides: Iterable[Override], notice: Notice, text: str | None, mistakes: Mistakes
) -> Document:
    """Reads the file's sections, expands its backbones and applies the overrides."""
    read = cache(partial(_read, notice=notice, mistakes=mistakes))
    document = _read(path, notice, mistakes, text) if text else read(path)
    if not (document.layers or mistakes):
        mistakes.add(InputError(path, "the model has no layers"))
    for_backbones = apply_overrides(document, overrides)
    layers = Splicer(path, read, notice, mistakes).splice(document.layers)
    document = document._replace(layers=layers)
    for name, _, entry in apply_overrides(document, for_backbones):
        if is_whole(layers):
            names = (each for layer in layers for each in (layer.name, layer.unnumbered_name))
            known = [*SUGGESTED_SECTIONS, *dict.fromkeys(filter(None, names))]
            hint = suggest("section", name, known, document.dialect).hint
            mistakes.add(InputError(entry.origin, f"the model has no section '{name}'", hint))
    return document


def _read(path: Path, notice: Notice, mistakes: Mistakes, text: str | None = None) -> Document:
    if path.suffix.lower() == ".ini" and not text:
        return read_ini(path, notice, mistakes)
    if path.suffix.lower() in YAML_SUFFIXES or text:
        from nntcli.config.yaml import read_yaml

        return read_yaml(path, mistakes, text)
    raise InputError(path, "a model file's name must end in .ini, .yaml or .yml")


def _check_sections_separately(
    model: Section, optimizer: Section, special: dict[str, Section], mistakes: Mistakes
) -> None:
    """Finds more mistakes by reading each section without those that it depends on.

    Otherwise a mistake in the optimizer would hide one in the schedule, and a mistake in one data
    set would hide those in the next.
    """
    rates = {key: entry for key, entry in optimizer.entries.items() if key in SCHEDULE_KEYS}
    rates_only = replace(optimizer, entries=rates, is_partial=True)
    partial_sections = {name: replace(each, is_partial=True) for name, each in special.items()}
    with mistakes.collecting():
        read_optimizer(model, rates_only, partial_sections, lambda message: None)
    for name in DATA_SECTIONS:
        if name in special:
            with mistakes.collecting():
                read_data_sets({name: special[name]}, lambda message: None)


def _model_keys(model: Section, notice: Notice) -> ModelKeys:
    for key, default in INERT_MODEL_KEYS.items():
        if key in model.entries and model.entries[key].text.lower() != default:
            notice(f"{model.origin_of(key)}: '{key}' has no effect.")
    keys = ModelKeys.parse(model, inert=INERT_MODEL_KEYS)
    if keys.label_smoothing and keys.loss not in ("cross", "kld"):
        hint = "With a cross_softmax or cross_sigmoid layer, set the key on that layer."
        raise model.error(
            "label_smoothing", "'label_smoothing' needs `loss = cross` or `kld`", hint
        )
    return keys


def _with_numbered_names(keys: ModelKeys, layers: list[Section]) -> ModelKeys:
    """Names the repeats themselves, so that the keys also hold once the blocks are written out."""
    owners = [layer for layer in layers if layer.type != "identity"]  # not a block's own output
    fresh = (Connection(each) for name, _ in keys.fresh for each in _repeats_of(name, owners))
    first_trained = keys.freeze_before
    if first_trained:
        first_trained = _repeats_of(normalized_name(first_trained), layers)[0]
    return replace(keys, fresh=tuple(fresh), freeze_before=first_trained)


def _repeats_of(name: str, layers: list[Section]) -> list[str]:
    """For `block/gate`, those are `block0/gate`, `block1/gate` and so on. Other names stay."""
    repeats = (each.numbered(name) for each in layers if is_within(each.name, each.numbered(name)))
    return list(dict.fromkeys(repeats)) or [name]


def _freeze_before(model: Section, layers: list[Section]) -> None:
    """Sets `trainable = false` on every layer before the one that `freeze_before` names."""
    entry = model.entries.get("freeze_before")
    name = normalized_name(entry.text) if entry else ""
    if not name:
        return
    before = list(takewhile(lambda layer: not is_within(layer.name, layer.numbered(name)), layers))
    if len(before) == len(layers):
        hint = unknown_layer_hint(name, layers)
        raise model.error("freeze_before", f"there is no layer '{name}'", hint)
    for layer in before:
        layer.entries["trainable"] = Entry("false", model.origin_of("freeze_before"))
