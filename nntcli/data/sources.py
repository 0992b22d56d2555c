"""The Source protocol, and the source for each kind of data.

Tables, pictures, sounds and text are imported only when one is opened, since imports cost memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from nntcli.config.data_sets import DataSpec, TableKeys
from nntcli.config.spec import ModelSpec
from nntcli.data.arrays.source import open_arrays, open_input, peek_label_size
from nntcli.data.dataset import Column, Dataset
from nntcli.data.kinds import MEDIA_KINDS, Kind, are_sounds, kind_of, kind_of_set, text_kind_of
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port, Ports
from nntcli.data.resizing import stated_resizing
from nntcli.errors import InputError


class InputFile(NamedTuple):
    """A file or folder of samples to predict."""

    path: Path
    only_input: int | None  # the model's input that it feeds, if it does not feed all
    keys: TableKeys  # those of the data set with this path, or else of the model's last set
    is_data_set: bool  # whether the model file names it, so that it has labels too


class Source(Protocol):
    """Turns one kind of data into arrays in files, which the loader then reads in batches."""

    has_names: bool
    """Whether a training set defines classes or categories, which the other sets must follow."""

    def open_set(self, spec: DataSpec, opening: Opening) -> Opened:
        """Opens and checks a data set. It also splits and measures it, if `opening` asks."""

    def open_to_predict(self, file: InputFile, opening: Opening) -> Opened:
        """The caller checks the arrays, since it may first resize the model for them."""

    def label_sizes(self, spec: DataSpec, labels: Sequence[Port]) -> list[int]:
        """The number of values that each label has in a sample, judged without reading the data."""


class ArraySource:
    has_names = False

    def open_set(self, spec: DataSpec, opening: Opening) -> Opened:
        whole = open_arrays(spec, opening.ports, opening.files, opening.labelled)
        return _split_and_measure(Opened(whole, None, opening.preparation), spec, opening)

    def open_to_predict(self, file: InputFile, opening: Opening) -> Opened:
        arrays = (
            open_input(file.path, port, opening.ports, file.is_data_set, opening.files)
            for port in _inputs_fed_by(file, opening.ports)
        )
        return Opened(Dataset(list(map(Column, arrays)), []), None, opening.preparation)

    def label_sizes(self, spec: DataSpec, labels: Sequence[Port]) -> list[int]:
        return [peek_label_size(spec, port) or port.compact_size for port in labels]


class TableSource:
    has_names = True

    def open_set(self, spec: DataSpec, opening: Opening) -> Opened:
        from nntcli.data.tables.samples import open_table
        from nntcli.data.tables.table_sets import listed_tables

        measures = _needs_statistics(spec, opening) and spec.keys.standardize
        paths = listed_tables(spec.keys.path, spec.keys.files)
        return open_table(paths, spec.keys, opening, measures)

    def open_to_predict(self, file: InputFile, opening: Opening) -> Opened:
        from nntcli.data.tables.samples import open_table

        return open_table(file.path, file.keys, opening, only_input=file.only_input)

    def label_sizes(self, spec: DataSpec, labels: Sequence[Port]) -> list[int]:
        """Labels are class numbers unless `label` lists a column for each class."""
        columns, sizes = len(spec.keys.label), [port.compact_size for port in labels]
        if spec.keys.reconstruct:
            return [port.shape.size for port in labels]
        if columns * (spec.keys.steps or 1) == sum(sizes):
            return sizes
        return [p.shape.size if columns >= p.shape.width else p.compact_size for p in labels]


class MediaSource:
    """Pictures or sounds, which have a file for each sample."""

    has_names = True

    def open_set(self, spec: DataSpec, opening: Opening) -> Opened:
        if resizing := stated_resizing(spec.keys):
            opening = opening._replace(preparation=replace(opening.preparation, resizing=resizing))
        return _split_and_measure(self.open_paths(spec.keys.path, opening), spec, opening)

    def open_to_predict(self, file: InputFile, opening: Opening) -> Opened:
        ports = opening.ports._replace(inputs=_inputs_fed_by(file, opening.ports))
        return self.open_paths(file.path, opening._replace(ports=ports))

    def label_sizes(self, spec: DataSpec, labels: Sequence[Port]) -> list[int]:
        return [port.compact_size for port in labels]

    def open_paths(self, paths: Path | Sequence[Path], opening: Opening) -> Opened:
        if are_sounds([paths] if isinstance(paths, Path) else paths, opening.ports):
            from nntcli.data.sound.source import open_sound_set

            return open_sound_set(paths, opening)
        from nntcli.data.pictures.source import open_picture_set

        return open_picture_set(paths, opening)


class TextSource(TableSource):
    """Texts to tokenize. Their labels, if they have any, are read as a table's are."""

    def __init__(self, kind: Kind, has_names: bool = True) -> None:
        self._kind, self.has_names = kind, has_names

    def open_set(self, spec: DataSpec, opening: Opening) -> Opened:
        from nntcli.data.text.source import open_texts

        opened = open_texts(spec.keys.path, self._kind, spec.keys, opening)
        return _split_and_measure(opened, spec, opening)._replace(identifiers=opened.identifiers)

    def open_to_predict(self, file: InputFile, opening: Opening) -> Opened:
        from nntcli.data.text.source import open_texts

        return open_texts(file.path, self._kind, file.keys, opening)


SOURCES: dict[Kind, Source] = {
    "records": ArraySource(),
    "archive": ArraySource(),
    "array": ArraySource(),
    "table": TableSource(),
    "pictures": MediaSource(),
    "sounds": MediaSource(),
    "json_lines": TextSource("json_lines"),
    "text": TextSource("text"),
}


def source_of(path: Path, stated_type: str | None, ports: Ports) -> Source:
    if kind := text_kind_of(path, stated_type, ports):
        return TextSource(kind, has_names=not ports.predicts_tokens)
    return SOURCES[kind_of(path, stated_type)]


def open_set(spec: DataSpec, opening: Opening) -> Opened:
    kind_of_set(spec)  # refuses a missing file, and keys for another kind
    return source_of(spec.keys.path, spec.keys.type, opening.ports).open_set(spec, opening)


def open_files(paths: Sequence[Path], spec: ModelSpec, opening: Opening) -> Iterator[Opened]:
    """Opens samples to predict, from paths that `check_input_count` has accepted."""
    if _are_several_media(paths, opening.ports):
        yield MediaSource().open_paths(paths, opening)
        return
    sets = list(spec.data.values())
    keys_by_path = {data.keys.path.resolve(): data.keys for data in sets}
    usual_keys = sets[-1].keys if sets else TableKeys()
    if _are_several_tables(paths, opening.ports):
        from nntcli.data.tables.samples import open_table

        yield open_table(paths, usual_keys, opening)
        return
    for number, path in enumerate(paths):
        keys = keys_by_path.get(path.resolve())
        only_input = number if len(paths) > 1 else None
        file = InputFile(path, only_input, keys or usual_keys, is_data_set=bool(keys))
        source = source_of(path, keys.type if keys else None, opening.ports)
        yield source.open_to_predict(file, opening)


def expected_label_sizes(spec: DataSpec | None, labels: Sequence[Port]) -> list[int]:
    """See `Source.label_sizes`. Without data, a label with classes is taken for class numbers."""
    if spec:
        with suppress(InputError, OSError):  # opening the data will say what is wrong
            return SOURCES[kind_of(spec.keys.path, spec.keys.type)].label_sizes(spec, labels)
    return [port.compact_size for port in labels]


def check_input_count(paths: Sequence[Path], ports: Ports, option: str = "--input") -> None:
    """One table or archive may feed all inputs, and any number of pictures or sounds one."""
    feeds_all = len(paths) == 1 and kind_of(paths[0]) in ("table", "archive")
    if not (feeds_all or _are_several_tables(paths, ports) or _are_several_media(paths, ports)):
        check_count(option, paths, [port.layer for port in ports.inputs])


def check_count(option: str, paths: Sequence[Path], layers: Sequence[str]) -> None:
    if paths and len(paths) != len(layers):
        hint = f"Give one for each of these, in order: {', '.join(layers)}."
        raise InputError(option, f"{len(paths)} given, but the model needs {len(layers)}", hint)


def _are_several_media(paths: Sequence[Path], ports: Ports) -> bool:
    """Other files may be among them, as with `photos/*`. Those are skipped with a notice."""
    return len(paths) > len(ports.inputs) == 1 and any(
        kind_of(path) in MEDIA_KINDS for path in paths
    )


def _are_several_tables(paths: Sequence[Path], ports: Ports) -> bool:
    is_one_input = len(paths) > len(ports.inputs) == 1 and not ports.tokenizer
    return is_one_input and all(kind_of(path) == "table" for path in paths)


def _inputs_fed_by(file: InputFile, ports: Ports) -> list[Port]:
    return ports.inputs if file.only_input is None else [ports.inputs[file.only_input]]


def _needs_statistics(spec: DataSpec, opening: Opening) -> bool:
    is_asked = bool(spec.keys.standardize)
    return opening.is_training and is_asked and not opening.preparation.statistics


def _split_and_measure(opened: Opened, spec: DataSpec, opening: Opening) -> Opened:
    """Holds out validation samples, and measures the others for `standardize`.

    This suits any source whose samples do not overlap.
    """
    whole, preparation = opened.kept, opened.preparation
    ports, files = opening.ports, opening.files
    kept, held_out = whole.rows, None
    if opening.split:
        from nntcli.data.splits import divide

        labels = (whole.labels or whole.inputs)[0].array  # a language model's texts have none
        kept, held_out = divide(opening.split, range(whole.count), labels, ports.labels[0], files)
    if _needs_statistics(spec, opening) and whole.texts:
        preparation = replace(preparation, statistics=[None])  # tokens are never scaled
    elif _needs_statistics(spec, opening):
        from nntcli.data.statistics import measure_array

        pairs = zip(whole.inputs, ports.inputs, strict=True)
        is_robust = spec.keys.standardize == "robust"
        statistics = [
            measure_array(column.array, kept, port, is_robust, files) for column, port in pairs
        ]
        preparation = replace(preparation, statistics=statistics)
    return Opened.of(whole, kept, held_out, preparation, opened.names)
