"""Writes arrays as raw records, so that they are checked and read like any data set."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nntcli.api.predictor import check_samples, with_channels_first
from nntcli.config.data_sets import STANDARDIZING_KEYS, DataKeys, DataSpec, Scaling
from nntcli.config.source import Origin, Section
from nntcli.config.spec import ModelSpec
from nntcli.data.ports import Port, Ports
from nntcli.data.stored import CHUNK_BYTES, float_type_for
from nntcli.errors import InputError

Samples = ArrayLike | tuple[ArrayLike, ...]
"""An array, or a tuple with one for each input or label."""

Batches = Iterable[tuple[Samples, Samples]]


def as_arrays(samples: Samples) -> list[NDArray[Any]]:
    return list(map(as_array, samples)) if type(samples) is tuple else [as_array(samples)]


def as_array(samples: Any) -> NDArray[Any]:
    try:
        array = np.asarray(samples)
    except ValueError:
        raise InputError("", "the rows of an array differ in length") from None
    if not array.ndim or array.dtype.kind not in "biuf":
        raise InputError("", f"this is no array of numbers: {reprlib.repr(samples)}")
    return array


def write_records(path: Path, batches: Batches, ports: Ports, dtype: str | None = None) -> str:
    """Returns their type: by default float32, or float64 if the first batch needs that.

    Whoever has the file open sees the new ones.
    """
    every = [*ports.inputs, *ports.labels][: len(ports.record_sizes)]
    rows = max(CHUNK_BYTES // (8 * sum(ports.record_sizes)), 1)
    with path.open("wb") as file:
        for batch in batches:
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise InputError(
                    "", "samples come with their labels", "Give x and y, or pairs of them."
                )
            arrays = as_arrays(batch[0]) + as_arrays(batch[1])
            if len(arrays) != len(every):
                names = ", ".join(port.layer for port in every)
                raise InputError("", f"{len(arrays)} arrays were given, for {names}")
            for first in range(0, max(map(len, arrays)), rows):
                parts = [array[first : first + rows] for array in arrays]
                fields = _fields(parts, every, len(ports.inputs))
                dtype = dtype or float_type_for(*(field.dtype for field in fields)).name
                file.write(np.concatenate(fields, axis=1, dtype=dtype).data)
            file.flush()  # or a child that the generator forks could write the buffer again
    return dtype or "float32"


def _fields(arrays: list[NDArray[Any]], ports: Sequence[Port], inputs: int) -> list[NDArray[Any]]:
    arrays = list(map(with_channels_first, arrays, ports))
    arrays[inputs:] = map(_as_rows, arrays[inputs:], ports[inputs:])
    for array, port in zip(arrays, ports, strict=True):
        check_samples(array, port, len(arrays[0]))
    return [array.reshape(len(array), -1) for array in arrays]


def _as_rows(labels: NDArray[Any], port: Port) -> NDArray[Any]:
    """Class numbers become one-hot."""
    classes = port.shape.width
    if not (
        port.takes_classes and labels.size * classes == len(labels) * port.shape.size > labels.size
    ):
        return labels
    rows: NDArray[np.bool_] = labels.reshape(len(labels), -1, 1) == np.arange(classes)
    for label in labels.ravel()[~rows.any(axis=2).ravel()][:1]:
        cause = f"the label {label} is not a class of [{port.layer}], which has {classes}"
        raise InputError("", cause, f"Number the classes from 0 to {classes - 1}.")
    return rows.reshape(len(labels), -1)


def with_records(
    spec: ModelSpec, paths: Mapping[str, Path], dtypes: Mapping[str, str]
) -> ModelSpec:
    """They replace the file's sets, and are scaled as its training set is."""
    data = {} if "train_set" in paths else dict(spec.data)
    for name, path in paths.items():
        blank = Section(name, Origin(name), spec.model_section.dialect)
        like = spec.data.get("train_set") or DataSpec(DataKeys(path=path), blank, Scaling(), blank)
        keys = DataKeys(path=path, **{key: getattr(like.keys, key) for key in STANDARDIZING_KEYS})
        stated = {
            key: entry for key, entry in like.section.entries.items() if key in Scaling.declared()
        }
        section = replace(blank, entries=stated if name == "train_set" else {})
        data[name] = replace(like, keys=keys, section=section, own_dtype=dtypes[name])
    share = spec.model.validation_split * ("valid_set" not in paths)
    return replace(spec, data=data, model=replace(spec.model, validation_split=share))
