"""A data set: one checked array for each input and each label of a model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.config.data_sets import DataSpec
from nntcli.data.checks import fit_input, fit_label
from nntcli.data.ports import Port, Ports
from nntcli.data.readers import open_archive, open_array, open_records
from nntcli.data.scaling import affines
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError

RAW_SUFFIXES = (".dat", ".raw", ".bin")


@dataclass(frozen=True)
class Column:
    array: StoredArray
    affine: NDArray[np.float32] | None = None  # each channel's factor, then each one's offset


@dataclass(frozen=True)
class Dataset:
    inputs: list[Column]
    labels: list[Column]

    def __post_init__(self) -> None:
        first, *others = (column.array for column in self.inputs + self.labels)
        for array in others:
            if array.count != first.count:
                cause = f"it has {array.count:,} samples, but {first.name} has {first.count:,}"
                raise InputError(array.name, cause)

    @property
    def count(self) -> int:
        return self.inputs[0].array.count

    @property
    def fingerprint(self) -> str:
        """Differs for other samples, or another order, but not for a copy of the same files."""
        checksum = 0
        for column in self.inputs + self.labels:
            for _, chunk in column.array.chunks():
                checksum = crc32(np.ascontiguousarray(chunk).data, checksum)
        return f"{self.count}:{checksum:08x}"


def open_dataset(spec: DataSpec, ports: Ports, files: ExitStack, labelled: bool = True) -> Dataset:
    """Without `labelled`, labels are not read; raw records still have room for them."""
    path, labels = spec.keys.path, ports.labels if labelled else []
    if not path.exists():
        hint = "A relative path in a model file starts at that file's folder."
        raise spec.section.error("path", f"there is no file {path}", hint)
    is_raw, count = _is_raw(path, spec.keys.type), len(ports.inputs)
    if (is_raw or _is_archive(path)) and spec.keys.label_path:
        raise spec.section.error(
            "label_path", f"{path} holds its own labels", "Remove 'label_path'."
        )
    if is_raw:
        arrays = open_records(path, ports.record_sizes, files)
    elif _is_archive(path):
        names = [(port.layer, "x")[: 1 + (count == 1)] for port in ports.inputs]
        arrays = open_archive(path, names + [(port.layer, "y") for port in labels], files)
    elif count > 1:
        cause = f"the model has {count} inputs, and {path} one array"
        raise spec.section.error("path", cause, "Use an .npz with an array named after each.")
    elif labels and not spec.keys.label_path:
        raise spec.section.error("path", f"{path} has no labels", "Add 'label_path'.")
    else:
        arrays = [
            open_array(each, files) for each in (path, labels and spec.keys.label_path) if each
        ]
    arrays = [array.readable_by_kernels(files) for array in arrays]
    arrays += arrays[-1:] * (count + len(labels) - len(arrays))  # one label feeds every head
    return Dataset(
        input_columns(arrays[:count], ports, spec),
        [
            Column(fit_label(array, port))
            for array, port in zip(arrays[count:], labels, strict=False)
        ],
    )


def input_columns(
    arrays: Sequence[StoredArray], ports: Ports, scaled_like: DataSpec | None
) -> list[Column]:
    scaling = affines(scaled_like, ports) if scaled_like else [None] * len(arrays)
    return list(map(Column, map(fit_input, arrays, ports.inputs), scaling))


def open_input(
    path: Path, port: Port, ports: Ports, has_labels: bool, files: ExitStack
) -> StoredArray:
    """Samples to predict, not yet checked. `has_labels` settles it for raw records."""
    if _is_raw(path):
        return _open_raw_input(path, port, ports, has_labels, files)
    array = (
        open_archive(path, [(port.layer, "x")], files)[0]
        if _is_archive(path)
        else open_array(path, files)
    )
    # The axis that counts the samples may be left out for one, if its axes are the input's.
    whole = (array.count, *array.shape)
    if [size for size in whole if size > 1] == [size for size in port.shape if size > 1]:
        array = array.as_one_sample()
    return array.readable_by_kernels(files)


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


def _is_raw(path: Path, stated_type: str | None = None) -> bool:
    has_header = path.suffix.lower() in (".npy", ".npz", ".gz") or path.name.endswith("ubyte")
    return path.suffix.lower() in RAW_SUFFIXES or (stated_type == "file" and not has_header)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"
