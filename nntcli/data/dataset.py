"""A data set: one checked array for each input and each label of a model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import DataSpec
from nntcli.data.arrays.readers import (
    array_names,
    names_in_archive,
    open_archive,
    open_array,
    open_records,
    require_file,
)
from nntcli.data.checks import fit_input, fit_label, fits, is_channels_last
from nntcli.data.kinds import kind_of, kind_of_set
from nntcli.data.ports import Port, Ports
from nntcli.data.scaling import Affine, affines
from nntcli.data.stored import Rows, StoredArray
from nntcli.errors import InputError
from nntcli.ops.loss import UNSCORED


@dataclass(frozen=True)
class Column:
    array: StoredArray
    affine: Affine | None = None


@dataclass(frozen=True)
class Dataset:
    inputs: list[Column]
    labels: list[Column]
    index: StoredArray | None = None  # the rows that belong to it, if not all do

    def __post_init__(self) -> None:
        first, *others = (column.array for column in self.inputs + self.labels)
        for array in others:
            if array.count != first.count:
                cause = f"it has {array.count:,} samples, but {first.name} has {first.count:,}"
                raise InputError(array.name, cause)

    @property
    def count(self) -> int:
        return (self.index or self.inputs[0].array).count

    @property
    def rows(self) -> Rows:
        return self.index or range(self.count)

    @property
    def fingerprint(self) -> str:
        """Differs for other samples, order or scaling, but not for a copy of the same files."""
        checksum = crc32(self.index.checksum.encode()) if self.index else 0
        for column in self.inputs + self.labels:
            checksum = crc32(column.array.checksum.encode(), checksum)
            if column.affine is not None:
                with np.errstate(over="ignore"):
                    checksum = crc32(column.affine.astype(np.float32).tobytes(), checksum)
        return f"{self.count}:{checksum:08x}"

    @property
    def label_sizes(self) -> list[int]:
        return [column.array.size for column in self.labels]

    def class_counts(self, port: Port, label: int = 0) -> NDArray[np.float64]:
        """How often each class occurs in one of the labels. A soft label counts by its shares."""
        counts, array = np.zeros(port.class_count), self.labels[label].array
        for chunk in array.chunks_at(self.rows):
            if array.size < port.shape.size:
                numbers = chunk[chunk != UNSCORED].astype(np.intp)
                counts += np.bincount(numbers, minlength=len(counts))
            else:
                sums = chunk.reshape(-1, port.shape.width).sum(axis=0, dtype=np.float64)
                counts += sums if len(sums) > 1 else [chunk.size - sums[0], sums[0]]
        return counts

    def select(self, rows: Rows) -> "Dataset":
        """Of the arrays' samples."""
        if not isinstance(rows, range):
            return replace(self, index=rows)
        inputs, labels = (
            [replace(column, array=column.array.take(rows)) for column in columns]
            for columns in (self.inputs, self.labels)
        )
        return Dataset(inputs, labels)

    def scaled(self, scaling: Sequence[Affine | None]) -> "Dataset":
        return replace(self, inputs=list(map(Column, (c.array for c in self.inputs), scaling)))

    def with_labels_scaled(self, scaling: Sequence[Affine | None]) -> "Dataset":
        return replace(self, labels=list(map(Column, (c.array for c in self.labels), scaling)))


def open_dataset(spec: DataSpec, ports: Ports, files: ExitStack, labelled: bool = True) -> Dataset:
    """Arrays or raw records, scaled as the model file says."""
    return open_arrays(spec, ports, files, labelled).scaled(affines(spec, ports))


def _check_unread_layers(path: Path, labels: list[Port], shared_names: list[str]) -> None:
    """Of an archive that has the labels of some outputs, but not of one that may be unmeant."""
    if not any(port.unread for port in labels):
        return
    require_file(path)
    names = names_in_archive(path)
    lacking = [port for port in labels if names.isdisjoint([port.layer, *shared_names])]
    for port in lacking:
        if port.unread and len(lacking) < len(labels):
            raise InputError(path, f"there is no array '{port.layer}'", port.unread_hint)


def open_arrays(spec: DataSpec, ports: Ports, files: ExitStack, labelled: bool) -> Dataset:
    """Without `labelled`, labels are not read; raw records still have room for them."""
    path, labels = spec.keys.path, ports.labels if labelled else []
    count = len(ports.inputs)
    if kind_of_set(spec) == "records":
        advice = ports.labels[0].unread_hint if ports.labels else ""
        arrays = open_records(
            path, spec.own_sizes or ports.record_sizes, files, spec.own_dtype, advice
        )
    elif kind_of(path) == "archive":
        x, y = (array_names(letter, spec.section.name) for letter in "xy")
        _check_unread_layers(path, labels, y)
        names = [[port.layer, *x] if count == 1 else [port.layer] for port in ports.inputs]
        arrays = open_archive(path, names + [[port.layer, *y] for port in labels], files)
    elif count > 1:
        cause = f"the model has {count} inputs, and {path} one array"
        raise spec.section.error("path", cause, "Use an .npz with an array named after each.")
    elif labels and not spec.keys.label_path:
        raise spec.section.error("path", f"{path} has no labels", "Add 'label_path'.")
    else:
        arrays = [
            open_array(each, files) for each in (path, labels and spec.keys.label_path) if each
        ]
    # Raw records have room for labels that are not read, and one label may feed every head.
    label_arrays = arrays[count:] + arrays[-1:] * (count + len(labels) - len(arrays))
    return Dataset(
        [
            Column(fit_input(_readable(array, port, files, port.takes_integers), port))
            for array, port in zip(arrays, ports.inputs, strict=False)
        ],
        [
            Column(fit_label(_readable_label(array, port, files), port))
            for array, port in zip(label_arrays, labels, strict=False)
        ],
    )


def open_input(
    path: Path, port: Port, ports: Ports, has_labels: bool, files: ExitStack
) -> StoredArray:
    """Samples to predict, not yet checked. `has_labels` settles it for raw records."""
    if kind_of(path) == "records":
        return _open_raw_input(path, port, ports, has_labels, files)
    array = (
        open_archive(path, [[port.layer, *array_names("x", "test_set")]], files)[0]
        if kind_of(path) == "archive"
        else open_array(path, files)
    )
    # The axis that counts the samples may be left out for one, if its axes are the input's.
    whole = (array.count, *array.shape)
    channels, height, width = port.shape
    is_one = [size for size in whole if size > 1] == [size for size in port.shape if size > 1]
    if is_one or (whole == (height, width, channels) and not fits(array.shape, port.shape)):
        array = array.as_one_sample()
    return _readable(array, port, files, port.takes_integers)


def _readable_label(array: StoredArray, port: Port, files: ExitStack) -> StoredArray:
    return _readable(array, port, files, port.takes_integers and port.are_class_numbers(array.size))


def _readable(array: StoredArray, port: Port, files: ExitStack, as_integers: bool) -> StoredArray:
    if is_channels_last(array.shape, port.shape):
        array = array.with_channels_first(files)
    return array.readable_by_kernels(files, as_integers)


def _open_raw_input(
    path: Path, port: Port, ports: Ports, has_labels: bool, files: ExitStack
) -> StoredArray:
    """Otherwise, only its size tells whether a raw file's records have labels."""
    layouts = [[port.shape.size], ports.record_sizes][has_labels : 1 + (len(ports.inputs) == 1)]
    size = path.stat().st_size if path.is_file() else 0
    fitting = [sizes for sizes in layouts if size and size % (4 * sum(sizes)) == 0]
    if len(fitting) == 2:
        raise InputError(
            path,
            f"its records may have {sum(layouts[0])} values, or {sum(layouts[1])} with labels",
            f"Save inputs alone as .npy; for labelled records use --set test_set.path={path}.",
        )
    return open_records(path, (fitting or layouts or [[port.shape.size]])[0], files)[0]
