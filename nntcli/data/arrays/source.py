"""Opens raw records, .npz archives, and .npy or IDX arrays as data sets."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from nntcli.config.data_sets import DataSpec
from nntcli.data.arrays.readers import (
    array_names,
    names_in_archive,
    open_archive,
    open_array,
    open_records,
    peek_sample_size,
    require_file,
)
from nntcli.data.checks import fit_input, fit_label, fits, is_channels_last
from nntcli.data.dataset import Column, Dataset
from nntcli.data.kinds import kind_of, kind_of_set
from nntcli.data.ports import Port, Ports
from nntcli.data.scaling import affines
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError


def open_dataset(spec: DataSpec, ports: Ports, files: ExitStack, labelled: bool = True) -> Dataset:
    """Like `open_arrays`, and scaled as the model file says."""
    return open_arrays(spec, ports, files, labelled).scaled(affines(spec, ports))


def open_arrays(spec: DataSpec, ports: Ports, files: ExitStack, labelled: bool) -> Dataset:
    """Opens and checks an array for each input and, if `labelled`, for each label."""
    label_ports = ports.labels if labelled else []
    arrays = _open_unchecked(spec, ports, label_ports, files)
    inputs, labels = arrays[: len(ports.inputs)], arrays[len(ports.inputs) :]
    if len(labels) == 1:  # one label may feed every output
        labels *= len(label_ports)
    return Dataset(
        [
            Column(fit_input(_readable(array, port, files, port.takes_integers), port))
            for array, port in zip(inputs, ports.inputs, strict=True)
        ],
        [
            Column(fit_label(_readable_label(array, port, files), port))
            for array, port in zip(labels, label_ports, strict=False)
        ],
    )


def _open_unchecked(
    spec: DataSpec, ports: Ports, labels: list[Port], files: ExitStack
) -> list[StoredArray]:
    """The inputs, then the labels. Raw records always have their labels, even if none is wanted."""
    path, kind = spec.keys.path, kind_of_set(spec)
    if kind == "records":
        advice = ports.labels[0].unread_hint if ports.labels else ""
        sizes = spec.own_sizes or ports.record_sizes
        return open_records(path, sizes, files, spec.own_dtype, advice)
    if kind == "archive":
        x_names = array_names("x", spec.section.name) if len(ports.inputs) == 1 else []
        y_names = array_names("y", spec.section.name)
        _check_unread_layers(path, labels, y_names)
        wanted = [[port.layer, *x_names] for port in ports.inputs]
        wanted += [[port.layer, *y_names] for port in labels]
        return open_archive(path, wanted, files)
    if len(ports.inputs) > 1:
        cause = f"the model has {len(ports.inputs)} inputs, and {path} one array"
        raise spec.section.error("path", cause, "Use an .npz with an array named after each.")
    if not labels:
        return [open_array(path, files)]
    if not spec.keys.label_path:
        raise spec.section.error("path", f"{path} has no labels", "Add 'label_path'.")
    return [open_array(path, files), open_array(spec.keys.label_path, files)]


def _check_unread_layers(path: Path, labels: list[Port], shared_names: list[str]) -> None:
    """Explains a missing label if its layer may have become an output by mistake."""
    if not any(port.unread for port in labels):
        return
    require_file(path)
    names = names_in_archive(path)
    lacking = [port for port in labels if names.isdisjoint([port.layer, *shared_names])]
    for port in lacking:
        if port.unread and len(lacking) < len(labels):
            raise InputError(path, f"there is no array '{port.layer}'", port.unread_hint)


def peek_label_size(spec: DataSpec, port: Port) -> int | None:
    """The number of values in a sample's label, if the file's format or header tells it."""
    keys = spec.keys
    kind = kind_of(keys.path, keys.type)
    if kind == "records":
        return port.shape.size
    if kind == "archive":
        return peek_sample_size(keys.path, [port.layer, *array_names("y", spec.section.name)])
    return peek_sample_size(keys.label_path) if keys.label_path else None


def open_input(
    path: Path, port: Port, ports: Ports, has_labels: bool, files: ExitStack
) -> StoredArray:
    """Opens samples to predict, without checking them. `has_labels` matters for raw records."""
    kind = kind_of(path)
    if kind == "records":
        return _open_raw_input(path, port, ports, has_labels, files)
    if kind == "archive":
        (array,) = open_archive(path, [[port.layer, *array_names("x", "test_set")]], files)
    else:
        array = open_array(path, files)
    if _is_one_sample(array, port):
        array = array.as_one_sample()
    return _readable(array, port, files, port.takes_integers)


def _is_one_sample(array: StoredArray, port: Port) -> bool:
    """Whether the array lacks the axis that counts samples, because it has the input's own axes."""
    whole = (array.count, *array.shape)
    if [size for size in whole if size > 1] == [size for size in port.shape if size > 1]:
        return True
    channels, height, width = port.shape
    return whole == (height, width, channels) and not fits(array.shape, port.shape)


def _open_raw_input(
    path: Path, port: Port, ports: Ports, has_labels: bool, files: ExitStack
) -> StoredArray:
    """Unless the records are known to have labels, only the file's size can tell."""
    layouts: list[Sequence[int]] = []
    if not has_labels:
        layouts.append([port.shape.size])
    if len(ports.inputs) == 1:
        layouts.append(ports.record_sizes)
    size = path.stat().st_size if path.is_file() else 0
    fitting = [sizes for sizes in layouts if size and size % (4 * sum(sizes)) == 0]
    if len(fitting) == 2:
        raise InputError(
            path,
            f"its records may have {sum(layouts[0])} values, or {sum(layouts[1])} with labels",
            f"Save inputs alone as .npy; for labelled records use --set test_set.path={path}.",
        )
    # If none fits, opening the file with the likeliest layout explains why.
    candidates = fitting or layouts or [[port.shape.size]]
    return open_records(path, candidates[0], files)[0]


def _readable_label(array: StoredArray, port: Port, files: ExitStack) -> StoredArray:
    return _readable(array, port, files, port.takes_integers and port.are_class_numbers(array.size))


def _readable(array: StoredArray, port: Port, files: ExitStack, as_integers: bool) -> StoredArray:
    if is_channels_last(array.shape, port.shape):
        array = array.with_channels_first(files)
    return array.readable_by_kernels(files, as_integers)
