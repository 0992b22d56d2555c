"""Hands each file to the opener of its kind, which is imported only then: imports cost memory."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nntcli.config.data_sets import DataSpec, TableKeys
from nntcli.config.spec import ModelSpec
from nntcli.data.arrays.readers import array_names, peek_sample_size
from nntcli.data.dataset import Column, Dataset, open_arrays, open_input
from nntcli.data.kinds import kind_of, kind_of_set
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port, Ports
from nntcli.errors import InputError


def open_set(spec: DataSpec, opening: Opening) -> Opened:
    kind, ports, files = kind_of_set(spec), opening.ports, opening.files
    measures = opening.is_training and spec.keys.standardize and not opening.preparation.statistics
    if kind == "table":
        from nntcli.data.tables.samples import open_table

        return open_table(spec.keys.path, spec.keys, opening, measures=measures)
    if kind == "pictures":
        from nntcli.data.pictures.source import open_picture_set

        opened = open_picture_set(spec.keys.path, opening)
        whole, preparation, names = opened.kept, opened.preparation, opened.names
    else:
        whole = open_arrays(spec, ports, files, opening.labelled)
        preparation, names = opening.preparation, None
    kept, held_out = whole.rows, None
    if opening.split:
        from nntcli.data.splits import divide

        labels = whole.labels[0].array
        kept, held_out = divide(opening.split, range(whole.count), labels, ports.labels[0], files)
    if measures:
        from nntcli.data.statistics import measure_array

        pairs = zip(whole.inputs, ports.inputs, strict=True)
        statistics = [measure_array(column.array, kept, port, files) for column, port in pairs]
        preparation = replace(preparation, statistics=statistics)
    return Opened.of(whole, kept, held_out, preparation, names)


def open_files(paths: Sequence[Path], spec: ModelSpec, opening: Opening) -> Iterator[Opened]:
    """Samples to predict. Arrays are not yet checked, since the model may be resized for them."""
    ports, sets = opening.ports, list(spec.data.values())
    known = {data.keys.path.resolve(): data.keys for data in sets}
    check_input_count(paths, ports)
    if _are_several_pictures(paths, ports):
        from nntcli.data.pictures.source import open_picture_set

        yield open_picture_set(paths, opening)
        return
    for number, port in enumerate(ports.inputs):
        path = paths[number % len(paths)]
        own_keys = known.get(path.resolve())
        kind = kind_of(path, own_keys.type if own_keys else None)
        if kind == "table":
            from nntcli.data.tables.samples import open_table

            keys = own_keys or (sets[-1].keys if sets else TableKeys())
            yield open_table(path, keys, opening, only_input=None if len(paths) == 1 else number)
            if len(paths) == 1:
                return
        elif kind == "pictures":
            from nntcli.data.pictures.source import open_picture_set

            yield open_picture_set(path, opening._replace(ports=ports._replace(inputs=[port])))
        else:
            array = open_input(path, port, ports, bool(own_keys), opening.files)
            yield Opened(Dataset([Column(array)], []), None, opening.preparation)


def expected_label_sizes(spec: DataSpec | None, labels: Sequence[Port]) -> list[int]:
    """The number of values that each label has in a sample, judged without opening the data.

    Where that cannot be told, a label with classes is taken to hold class numbers.
    """
    sizes = [port.compact_size for port in labels]
    if spec is None:
        return sizes
    keys = spec.keys
    kind = kind_of(keys.path, keys.type)
    if kind == "records":
        return [port.shape.size for port in labels]
    if kind == "table" and len(keys.label) != sum(sizes):
        for number, port in enumerate(labels):
            if len(keys.label) >= port.shape.width:
                sizes[number] = port.shape.size
    with suppress(InputError):  # opening the data will say what is wrong
        for number, port in enumerate(labels):
            if kind == "archive":
                names = [port.layer, *array_names("y", spec.section.name)]
                sizes[number] = peek_sample_size(keys.path, names) or sizes[number]
            elif kind == "array" and keys.label_path:
                sizes[number] = peek_sample_size(keys.label_path) or sizes[number]
    return sizes


def check_input_count(paths: Sequence[Path], ports: Ports) -> None:
    """One table or archive may feed all inputs, and any number of pictures a single one."""
    if [*map(kind_of, paths)] in (["table"], ["archive"]) or _are_several_pictures(paths, ports):
        return
    check_count("--input", paths, [port.layer for port in ports.inputs])


def _are_several_pictures(paths: Sequence[Path], ports: Ports) -> bool:
    """Other files among them, as `photos/*` may name, are skipped with a notice."""
    return len(paths) > len(ports.inputs) == 1 and "pictures" in map(kind_of, paths)


def check_count(option: str, paths: Sequence[Path], layers: Sequence[str]) -> None:
    if paths and len(paths) != len(layers):
        hint = f"Give one for each of these, in order: {', '.join(layers)}."
        raise InputError(option, f"{len(paths)} given, but the model needs {len(layers)}", hint)
