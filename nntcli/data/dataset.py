"""A data set: one checked array for each input and each label of a model."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nntcli.config.spec import DataSpec
from nntcli.data.checks import Port, fit_input, fit_label
from nntcli.data.readers import open_archive, open_array, open_records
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


def open_dataset(
    spec: DataSpec,
    inputs: Sequence[Port],
    labels: Sequence[Port],
    files: ExitStack,
    labelled: bool = True,
) -> Dataset:
    """Without `labelled`, labels are not read; raw records still have room for them."""
    path, wanted = spec.keys.path, labels if labelled else ()
    if not path.exists():
        hint = "A relative path in a model file starts at that file's folder."
        raise spec.section.error("path", f"there is no file {path}", hint)
    is_raw = _is_raw(path, spec.keys.type)
    if (is_raw or _is_archive(path)) and spec.keys.label_path:
        raise spec.section.error(
            "label_path", f"{path} holds its own labels", "Remove 'label_path'."
        )
    if is_raw:
        arrays = open_records(path, [port.shape.size for port in (*inputs, *labels)], files)
    elif len(inputs) > 1 or len(wanted) > 1:
        cause = (
            f"the model has {len(inputs)} inputs and {len(labels)} labels, and {path} one of each"
        )
        raise spec.section.error("path", cause, "Use raw records (.dat).")
    elif _is_archive(path):
        arrays = open_archive(path, ["x", "y"] if wanted else ["x"], files)
    else:
        arrays = [open_array(path, files)]
        if wanted and not spec.keys.label_path:
            raise spec.section.error("path", f"{path} has no labels", "Add 'label_path'.")
        if wanted and spec.keys.label_path:
            arrays.append(open_array(spec.keys.label_path, files))
    arrays = [array.readable_by_kernels(files) for array in arrays]
    return Dataset(
        [
            Column(fit_input(a, port), _affine(spec, port))
            for a, port in zip(arrays, inputs, strict=False)
        ],
        [
            Column(fit_label(a, port))
            for a, port in zip(arrays[len(inputs) :], wanted, strict=False)
        ],
    )


def open_inputs(
    paths: Sequence[Path],
    inputs: Sequence[Port],
    labels: Sequence[Port],
    scaled_like: DataSpec | None,
    files: ExitStack,
) -> Dataset:
    """Samples to predict: a file for each input."""
    columns = []
    for path, port in zip(paths, inputs, strict=True):
        if _is_raw(path):
            array = _open_raw_input(path, port, labels if len(inputs) == 1 else (), files)
        else:
            array = (
                open_archive(path, ["x"], files)[0]
                if _is_archive(path)
                else open_array(path, files)
            )
        array = fit_input(array.readable_by_kernels(files), port, may_be_one_sample=True)
        columns.append(Column(array, _affine(scaled_like, port) if scaled_like else None))
    return Dataset(columns, [])


def _open_raw_input(
    path: Path, port: Port, labels: Sequence[Port], files: ExitStack
) -> StoredArray:
    """Only its size tells whether a raw file's records have labels."""
    bare, labelled = [port.shape.size], [field.shape.size for field in (port, *labels)]
    size = path.stat().st_size if path.is_file() else 0
    fitting = [sizes for sizes in (bare, labelled) if size and size % (4 * sum(sizes)) == 0]
    if labels and len(fitting) == 2:
        raise InputError(
            path,
            f"its records may have {sum(bare)} values, or {sum(labelled)} with their labels",
            f"Save inputs alone as .npy; for labelled records use --set test_set.path={path}.",
        )
    return open_records(path, fitting[0] if fitting else bare, files)[0]


def _is_raw(path: Path, stated_type: str | None = None) -> bool:
    has_header = path.suffix.lower() in (".npy", ".npz", ".gz") or path.name.endswith("ubyte")
    return path.suffix.lower() in RAW_SUFFIXES or (stated_type == "file" and not has_header)


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def _affine(spec: DataSpec, port: Port) -> NDArray[np.float32] | None:
    scaling, channels = spec.scaling, port.shape.channels
    for key, values in (("mean", scaling.mean), ("std", scaling.std)):
        if len(values) not in (1, channels):
            cause = f"'{key}' has {len(values)} values, but [{port.layer}] takes {port.shape}"
            hint = "Give one value, or one for each channel. Write decimals with a point."
            raise spec.scaling_section.error(key, cause, hint)
    mean, std = np.broadcast_arrays(scaling.mean, scaling.std)
    affine = np.array([scaling.scale / std, -mean / std], np.float32)
    return None if (affine[0] == 1).all() and not affine[1].any() else affine
