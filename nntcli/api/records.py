"""Writes arrays as raw records, so that they are checked and read like any data set."""

import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nntcli.api.predictor import check_samples, with_channels_first
from nntcli.api.text_records import are_texts, write_texts
from nntcli.config.data_sets import STANDARDIZING_KEYS, DataKeys, DataSpec, Scaling
from nntcli.config.source import Origin, Section
from nntcli.config.spec import ModelSpec
from nntcli.data.arrays.source import open_dataset
from nntcli.data.checks import class_number_problem, is_not_a_class
from nntcli.data.ports import Port, Ports
from nntcli.data.preparation import Preparation
from nntcli.data.stored import CHUNK_BYTES, float_type_for
from nntcli.errors import InputError
from nntcli.ops.gather import EXACT_INDICES
from nntcli.training.model import Model

Samples = ArrayLike | tuple[ArrayLike, ...] | Collection[str | Mapping[str, Any]]
"""An array, a tuple with one array for each input or label, or texts."""

Batches = Iterable[tuple[Samples, Samples]]


def as_arrays(samples: Samples) -> list[NDArray[Any]]:
    return list(map(as_array, samples)) if type(samples) is tuple else [as_array(samples)]


def as_array(samples: Any) -> NDArray[Any]:
    try:
        array = np.asarray(samples)
    except ValueError:
        raise InputError("", "the rows of an array differ in length") from None
    if not array.ndim or array.dtype.kind not in "biuf":
        raise InputError("", f"this is not an array of numbers: {reprlib.repr(samples)}")
    return array


class RecordFormat(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]  # of the fields: each input, then each label


def write_records(
    path: Path, batches: Batches, ports: Ports, form: RecordFormat | None = None
) -> RecordFormat:
    """Unless a format is given, the first batch decides it: float32, or float64 if it needs that.

    The file is rewritten in place, so whoever has it open sees the new records.
    """
    every = [*ports.inputs, *ports.labels][: len(ports.record_sizes)]
    rows = max(CHUNK_BYTES // (8 * sum(ports.record_sizes)), 1)
    with path.open("wb") as file:
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                cause = "each batch must be a pair of samples and their labels"
                raise InputError("", cause, "Give x and y, or pairs of them.")
            arrays = as_arrays(batch[0]) + as_arrays(batch[1])
            if len(arrays) != len(every):
                names = ", ".join(port.layer for port in every)
                raise InputError("", f"{len(arrays)} arrays were given, for {names}")
            for first in range(0, max(map(len, arrays)), rows):
                parts = [array[first : first + rows] for array in arrays]
                fields = _fields(parts, every, len(ports.inputs))
                form = form or _format_of(fields)
                fields = list(map(_with_size, fields, form.sizes, every))
                file.write(np.concatenate(fields, axis=1, dtype=form.dtype).data)
            file.flush()  # or a child that the generator forks could write the buffer again
    return form or RecordFormat("float32", tuple(ports.record_sizes))


def _format_of(fields: list[NDArray[Any]]) -> RecordFormat:
    dtype = float_type_for(*(field.dtype for field in fields))
    return RecordFormat(dtype.name, tuple(field.shape[1] for field in fields))


def _fields(arrays: list[NDArray[Any]], ports: Sequence[Port], inputs: int) -> list[NDArray[Any]]:
    """The checked arrays, with a row for each sample."""
    fields, count = [], len(arrays[0])
    for number, (array, port) in enumerate(zip(arrays, ports, strict=True)):
        if number >= inputs and len(array) and port.are_class_numbers(array[0].size):
            one_per_row = port._replace(shape=port.shape._replace(width=1))
            field = _class_numbers(array, port)
            check_samples(field.reshape(len(field), *one_per_row.shape), one_per_row, count)
        else:
            field = with_channels_first(array, port)
            check_samples(field, port, count)
        fields.append(field.reshape(count, -1))
    return fields


def _class_numbers(labels: NDArray[Any], port: Port) -> NDArray[Any]:
    if (is_bad := is_not_a_class(port, labels)).any():
        cause, hint = class_number_problem(port)
        raise InputError("", f"the label {labels[is_bad][0]} {cause}", hint)
    # As int64, they would make the whole record float64.
    return labels.astype(np.float32 if port.shape.width <= EXACT_INDICES else np.float64)


def _with_size(field: NDArray[Any], size: int, port: Port) -> NDArray[Any]:
    """A label in the form of the first batch's: class numbers, or one-hot rows."""
    if field.shape[1] == size:
        return field
    if field.shape[1] < size and (field >= 0).all():
        one_hot: NDArray[np.bool_] = field[:, :, None] == np.arange(port.shape.width)
        return one_hot.reshape(len(field), size)
    cause = f"the labels of [{port.layer}] are class numbers in some batches, but not in others"
    raise InputError("", cause, "Give them in one form.")


def write_set(model: Model, name: str, batches: Any, folder: Path, known: Preparation) -> DataSpec:
    """Writes a data set to a file in that folder: its texts, or else its batches of arrays."""
    match batches:
        case [(texts, labels)] if are_texts(texts):
            data = _own_data_set(model.spec, name, folder / f"{name}.jsonl")
            return write_texts(data, texts, labels, known)
    data = _own_data_set(model.spec, name, folder / f"{name}.dat")
    dtype, sizes = write_records(data.keys.path, batches, model.ports)
    return replace(data, own_dtype=dtype, own_sizes=sizes)


def replace_train_set(model: Model, batches: Batches) -> None:
    data = model.spec.data["train_set"]
    before = data.keys.path.stat().st_size
    if not data.own_dtype:
        raise InputError("", "a function can give only arrays", "Give the texts as one list.")
    form = RecordFormat(data.own_dtype, data.own_sizes)
    write_records(data.keys.path, batches, model.ports, form)
    if data.keys.path.stat().st_size != before:
        raise InputError("", "each epoch must have as many samples as the first")
    with ExitStack() as files:
        open_dataset(data, model.ports, files)  # checks the new samples


def _own_data_set(spec: ModelSpec, name: str, path: Path) -> DataSpec:
    """A set in a file that the program's samples go to. It is scaled as the training set is."""
    blank = Section(name, Origin(name), spec.model_section.dialect)
    like = spec.data.get("train_set") or DataSpec(DataKeys(path=path), blank, Scaling(), blank)
    keys = DataKeys(path=path, **{key: getattr(like.keys, key) for key in STANDARDIZING_KEYS})
    stated = {
        key: entry for key, entry in like.section.entries.items() if key in Scaling.declared()
    }
    section = replace(blank, entries=stated if name == "train_set" else {})
    return replace(like, keys=keys, section=section)


def with_own_sets(spec: ModelSpec, sets: Mapping[str, DataSpec]) -> ModelSpec:
    """A training set replaces all of the model file's sets, and another only its namesake."""
    kept = {} if "train_set" in sets else spec.data
    share = 0.0 if "valid_set" in sets else spec.model.validation_split
    return replace(spec, data={**kept, **sets}, model=replace(spec.model, validation_split=share))
