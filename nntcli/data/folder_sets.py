"""Opens a folder with a file for each sample, a picture or a sound, as a data set.

Its entry in the cache has a record for each file, of the values and then the class number. The
files' paths follow the records.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.checks import FLATTEN_HINT, check_class_names, fit_input
from nntcli.data.dataset import Column, Dataset
from nntcli.data.folders import Medium, Source, Survey, name_of, samples_in, set_folders, survey
from nntcli.data.listener import Listener
from nntcli.data.opening import Opened, Opening
from nntcli.data.ports import Port
from nntcli.data.stored import FLOAT32, StoredArray
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, check_room
from nntcli.wording import nearest

Record = tuple[NDArray[Any], int]
"""A sample's values, and its class number."""


class Samples(NamedTuple):
    values: StoredArray
    numbers: StoredArray  # each sample's class number; zeros without classes
    classes: list[str]

    def names(self) -> Iterator[str]:
        with open(self.values.file.fileno(), "rb", closefd=False) as file:
            file.seek(self.values.count * self.values.record_bytes)
            for _ in range(self.values.count):
                yield json.loads(file.readline())


class Listing(NamedTuple):
    """The files of a set, and the steps of decoding them that do not depend on their medium."""

    source: Source
    medium: Medium
    labelled: bool  # whether each subfolder is a class
    found: Survey
    classes: list[str]

    @property
    def where(self) -> str:
        return name_of(self.source)

    def check_room_to_sort(self) -> None:
        size = self.found.sorting_bytes
        check_room(Need(self.where, "listing its files", size, system.resident_bytes()))

    def records(self, read: Callable[[str], NDArray[Any]], listener: Listener) -> Iterator[Record]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        for done, (name, folder) in enumerate(self._files()):
            values = read(name)
            listener.progress(f"decoding {self.where}", done / self.found.total)
            yield values, numbers.get(folder, 0)
        listener.progress("", 1)

    def write_names(self, file: IO[bytes], sample_bytes: int) -> None:
        """Ends the entry, once the records are written."""
        if file.tell() != self.found.total * (sample_bytes + FLOAT32.itemsize):
            raise InputError(self.where, "the folder changed while it was read", "Try again.")
        file.writelines(f"{json.dumps(name)}\n".encode() for name, _ in self._files())

    def stored(self, file: IO[bytes], shape: Shape, dtype: np.dtype[Any], digest: str) -> Samples:
        size = shape.size * dtype.itemsize
        record_bytes, count = size + FLOAT32.itemsize, self.found.total
        values = StoredArray(self.where, file, 0, record_bytes, count, shape, dtype, digest)
        numbers = replace(values, start=size, shape=(), dtype=FLOAT32, digest=f"{digest}y")
        return Samples(values, numbers, self.classes)

    def _files(self) -> Iterator[tuple[str, str]]:
        return samples_in(self.source, self.medium, self.labelled)


Decode = Callable[[Source, Port, Sequence[str], bool], Samples]
"""Takes a source, the input that it feeds, the classes known so far, and whether it has classes."""


def open_folder_set(source: Source, medium: Medium, opening: Opening, decode: Decode) -> Opened:
    (port, *others), preparation = opening.ports.inputs, opening.preparation
    if others:
        cause = f"the model has {1 + len(others)} inputs, and {medium.noun}s feed only one"
        raise InputError(name_of(source), cause, "Use an .npz with an array named after each.")
    has_classes = opening.labelled or opening.is_training
    known = preparation.classes
    if has_classes and isinstance(source, Path):
        source = _folder_of_classes(source, opening)
        known = known or _numbered_classes(source, opening)
    samples = decode(source, port, known, has_classes)
    labels = opening.ports.labels if opening.labelled else []
    for label in labels:
        if label.shape.size != label.shape.width:
            cause = f"a {medium.noun} has one class, but [{label.layer}] outputs {label.shape}"
            raise InputError(name_of(source), cause, FLATTEN_HINT)
        check_class_names(samples.classes, label, name_of(source))
    inputs = [Column(fit_input(samples.values, port))]
    dataset = Dataset(inputs, [Column(samples.numbers) for _ in labels])
    preparation = replace(preparation, classes=samples.classes or preparation.classes)
    return Opened(dataset, None, preparation, samples.names())


def list_files(
    source: Source,
    medium: Medium,
    labelled: bool,
    classes: Sequence[str] | None,
    listener: Listener,
) -> Listing:
    """Classes are numbered as in `classes`, or else in the order of their names."""
    where, found = name_of(source), survey(source, medium, labelled)
    if found.other_medium:
        listener.notice(medium.mixing_notice(where))
    if found.skipped:
        which = "in a class's folder" if labelled else "of a known format"
        listener.notice(
            f"{where}: skipped {found.skipped:,} file(s) that are not {medium.noun}s {which}, "
            f"such as {found.first_skipped}."
        )
    known = list(classes or found.classes) if labelled else []
    if labelled and (unknown := found.classes.keys() - known):
        first = next(name for name in found.classes if name in unknown)
        raise InputError(Path(where, first), "the model knows no such class", nearest(first, known))
    return Listing(source, medium, labelled, found, known)


def write_records(file: IO[bytes], records: Iterable[Record], dtype: np.dtype[Any]) -> str | None:
    """Rewrites the file, and returns its checksum, or None if `dtype` would round a sample."""
    file.seek(0)
    checksum = 0
    for values, number in records:
        if not np.can_cast(values.dtype, dtype):
            return None
        for part in (np.ascontiguousarray(values, dtype).data, np.float32(number).tobytes()):
            file.write(part)
            checksum = crc32(part, checksum)
    return f"{checksum:08x}"


def _folder_of_classes(path: Path, opening: Opening) -> Path:
    """Returns the folder that holds the classes: `path`, or its train/ if it holds sets."""
    if not (sets := set_folders(path)):
        return path
    hint = " ".join(f"--set {name}.path={folder}" for name, folder in sets.items())
    if not (opening.is_training and "train_set" in sets):
        raise InputError(path, "its folders are data sets, not classes", f"Use {hint}.")
    opening.listener.notice(
        f"{path} holds data sets, so the training set is {sets['train_set']}. To name each: {hint}"
    )
    return sets["train_set"]


def _numbered_classes(path: Path, opening: Opening) -> list[str]:
    """If the folders are named 0, 1, 2 and so on, returns class names that keep those numbers.

    That holds even if some classes have no folder. Otherwise it returns an empty list.
    """
    count = max((port.class_count for port in opening.ports.labels[:1]), default=0)
    with suppress(OSError, ValueError):  # it is not a folder, or the classes have names
        folders = (each.name for each in path.iterdir() if each.is_dir())
        names = {int(name): name for name in folders if not name.startswith((".", "__"))}
        if all(0 <= number < count for number in names):
            return [names.get(number, str(number)) for number in range(count)]
    return []
