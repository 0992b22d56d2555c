"""Opens all the data that a command needs, and prepares every set in the same way."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nntcli.config.data_sets import DataSpec
from nntcli.config.spec import ModelSpec
from nntcli.data.checks import fit_input
from nntcli.data.dataset import Column, Dataset
from nntcli.data.kinds import kind_of
from nntcli.data.listener import Listener
from nntcli.data.opening import Identifiers, Opened, Opening
from nntcli.data.ports import Ports
from nntcli.data.preparation import Preparation, Split
from nntcli.data.resizing import stated_resizing
from nntcli.data.scaling import Scale, affines, stated_scale
from nntcli.data.sources import open_files, open_set, source_of
from nntcli.data.statistics import measure_labels
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError
from nntcli.wording import listed

Resize = Callable[[Sequence[StoredArray]], Ports]
"""Returns the model's ports, after resizing it if those inputs have other sizes."""


class Sets(NamedTuple):
    by_name: dict[str, Dataset]
    preparation: Preparation


class Inputs(NamedTuple):
    dataset: Dataset
    names: Iterator[str] | None  # of the samples: a picture's path, or a table's line number
    preparation: Preparation
    identifiers: Identifiers | None


def open_sets(
    spec: ModelSpec,
    ports: Ports,
    names: Sequence[str],
    saved: Preparation | None,
    seed: int,
    listener: Listener,
    files: ExitStack,
) -> Sets:
    """Uses the preparation `saved` with the weights, or else derives one from the training set."""
    trains, split = "train_set" in names, _stated_split(spec, saved, seed)
    opening = Opening(ports, saved or _stated_preparation(spec, ports), listener, files)
    holds_out = "valid_set" in names and "valid_set" not in spec.data
    if holds_out and not trains:
        if saved and saved.split:
            split = saved.split
        else:
            listener.notice("The weights record no split, so they may have seen these samples.")
    sets, learnt = {}, None
    if trains or holds_out or (not saved and _depends_on_training_set(spec, ports)):
        training = _training_set(spec)
        learnt = open_set(training, opening._replace(is_training=True, split=split))
        held_out = learnt.held_out.fingerprint if learnt.held_out and holds_out else ""
        if not trains and saved and saved.held_out not in ("", held_out):
            cause = "the samples are not those of training, so the rows held out are not known"
            hint = "Score other samples with --set test_set.path=FILE."
            raise training.section.error("path", cause, hint)
        preparation = replace(learnt.preparation, split=split, held_out=held_out)
        if training.states_scaling:
            preparation = replace(preparation, scale=stated_scale(training), statistics=[])
        if (trains or not saved) and _standardizes_labels(training, opening.preparation):
            measured = _label_statistics(learnt.kept, preparation, ports, files)
            preparation = replace(preparation, label_statistics=measured)
        opening = opening._replace(preparation=preparation)
        sets["train_set"] = _scaled(learnt.kept, training, opening)
        if holds_out and learnt.held_out:
            sets["valid_set"] = _scaled(learnt.held_out, training, opening)
    for name in names:
        if name not in sets:
            opened = open_set(spec.data[name], opening)
            if learnt:
                _warn_of_shared_subjects(name, opened, learnt, listener)
            opening = opening._replace(preparation=opened.preparation)
            sets[name] = _scaled(opened.kept, spec.data[name], opening)
    return Sets({name: sets[name] for name in names}, opening.preparation)


def _warn_of_shared_subjects(name: str, own: Opened, training: Opened, listener: Listener) -> None:
    subjects = own.subjects()
    known = training.subjects() if subjects else {}
    if shared := [f"'{subject}'" for key, subject in subjects.items() if key in known]:
        listener.notice(
            f"{name} shares {len(shared):,} of its {len(subjects):,} subject(s) with train_set: "
            f"{listed(shared, 5)}. Its score may not hold for new ones."
        )


def open_inputs(
    paths: Sequence[Path],
    spec: ModelSpec,
    ports: Ports,
    saved: Preparation | None,
    listener: Listener,
    files: ExitStack,
    resize: Resize | None = None,
) -> Inputs:
    """Samples to predict: a file for each input, one table or .npz for all, or the test set."""
    if not paths and "test_set" not in spec.data:
        hint = "Name the samples with --input FILE."
        raise InputError(spec.path, "there is no test set to predict", hint)
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 - Path.exists raises for a very long name
            raise InputError(path, "there is no such file or folder")
    preparation = saved or usual_preparation(spec, ports, listener)
    opening = Opening(ports, preparation, listener, files, labelled=False)
    if not paths:
        opened = open_set(spec.data["test_set"], opening)
        opening = opening._replace(preparation=opened.preparation)
        dataset = _scaled(opened.kept, spec.data["test_set"], opening)
        return Inputs(dataset, opened.names, opened.preparation, opened.identifiers)
    parts = list(open_files(paths, spec, opening))
    first = parts[0]
    if first.kept.texts:  # they are the only input, and were checked as they were read
        return Inputs(first.kept, first.names, opening.preparation, first.identifiers)
    if any(kind_of(path) == "pictures" for path in paths):
        opening = opening._replace(preparation=preparation.for_pictures())
    arrays = [column.array for part in parts for column in part.kept.inputs]
    ports = resize(arrays) if resize else ports
    # A table's values were checked when it was decoded.
    checked = [
        array if array.lines else fit_input(array, port)
        for array, port in zip(arrays, ports.inputs, strict=True)
    ]
    index = _common_index(parts)
    dataset = Dataset(list(map(Column, checked, opening.preparation.affines(ports))), [], index)
    names = next((part.names for part in parts if part.names), None)
    identifiers = next((part.identifiers for part in parts if part.identifiers), None)
    return Inputs(dataset, names, opening.preparation, identifiers)


def _common_index(parts: Sequence[Opened]) -> StoredArray | None:
    """The windows that lie within one recording, which must be the same in each input's file."""
    first, *others = (part.kept for part in parts)
    for other in others:
        if (other.index and other.index.digest) != (first.index and first.index.digest):
            cause = f"its recordings start at other rows than those of {first.inputs[0].array.name}"
            raise InputError(other.inputs[0].array.name, cause, "Put all columns in one table.")
    return first.index


def usual_preparation(spec: ModelSpec, ports: Ports, listener: Listener) -> Preparation:
    """The preparation for weights that were saved without one, from the model file and its data."""
    if not _depends_on_training_set(spec, ports):
        return _stated_preparation(spec, ports)
    training, stated = spec.data["train_set"], _stated_preparation(spec, ports)
    has_head = any(port.head and port.head.may_standardize for port in ports.labels)
    labelled = has_head and _standardizes_labels(training, stated)
    with ExitStack() as files:
        opened = open_set(training, Opening(ports, stated, listener, files, labelled, True))
        if not labelled:
            return replace(opened.preparation, label_statistics={})
        measured = _label_statistics(opened.kept, opened.preparation, ports, files)
        return replace(opened.preparation, label_statistics=measured)


def _stated_preparation(spec: ModelSpec, ports: Ports) -> Preparation:
    """The preparation that the model file states by itself: the keys of its first set."""
    for data in spec.data.values():
        affines(data, ports)  # refuses, with its line, a scale that does not fit the inputs
        return Preparation(scale=stated_scale(data), resizing=stated_resizing(data.keys))
    return Preparation()


def _stated_split(spec: ModelSpec, saved: Preparation | None, seed: int) -> Split | None:
    if not spec.model.validation_split:
        return None
    if "valid_set" in spec.data:
        cause = "'validation_split' makes a validation set, but there is a valid_set too"
        raise spec.model_section.error("validation_split", cause, "Remove one of them.")
    seed = saved.split.seed if saved and saved.split else seed
    return Split(spec.model.validation_split, spec.model.split, seed)


def _training_set(spec: ModelSpec) -> DataSpec:
    if "train_set" not in spec.data:
        cause = "there is no training set to hold samples out of"
        raise InputError(spec.path, cause, "Name it with --set train_set.path=FILE.")
    return spec.data["train_set"]


def _depends_on_training_set(spec: ModelSpec, ports: Ports) -> bool:
    """Whether the training set has names or statistics that the other sets depend on."""
    if "train_set" not in spec.data:
        return False
    keys = spec.data["train_set"].keys
    has_names = source_of(keys.path, keys.type, ports).has_names
    return bool(keys.standardize) or (has_names and os.path.exists(keys.path))  # noqa: PTH110


def _standardizes_labels(training: DataSpec, before: Preparation) -> bool:
    """Not if the weights come with statistics, since they were trained in their labels' units."""
    keys = training.keys
    return bool(keys.standardize) and keys.standardize_labels and not before.statistics


def _label_statistics(
    kept: Dataset, preparation: Preparation, ports: Ports, files: ExitStack
) -> dict[str, Scale]:
    if preparation.table and preparation.statistics and len(ports.labels) == 1:
        scale, head = preparation.table.label_scale(preparation.statistics[0]), ports.labels[0].head
        if scale and head and head.may_standardize:
            return {head.layer: scale}
    return measure_labels(kept, ports.labels, files)


def _scaled(dataset: Dataset, data: DataSpec, opening: Opening) -> Dataset:
    if dataset.labels:
        dataset = dataset.with_labels_scaled(
            opening.preparation.label_affines(opening.ports.labels)
        )
    if data.states_scaling:
        return dataset.scaled(affines(data, opening.ports))
    if stated_scale(data) not in (None, opening.preparation.scale):
        opening.listener.notice(
            f"[{data.section.name}] is scaled as the weights were trained, not as train_set says."
        )
    if data.keys.standardize and not opening.preparation.statistics:
        cause = "'standardize' needs a training set, or weights that were trained with it"
        raise data.section.error("standardize", cause)
    return dataset.scaled(opening.preparation.affines(opening.ports))
