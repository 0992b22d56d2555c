"""Finds the pictures, classes and data sets in a folder, without opening any picture."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nntcli import system
from nntcli.data.cache import stamp
from nntcli.data.classes import in_order
from nntcli.errors import InputError

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
)
FOLDERS_HINT = "Put each class's pictures in a folder named after it."
# The memory to sort one name. Natural order may have to parse many numbers in it.
NAME_BYTES, CHARACTER_BYTES = 400, 20
SET_WORDS = {
    "train_set": {"train", "training"},
    "valid_set": {"val", "valid", "validation", "validate", "dev"},
    "test_set": {"test", "testing", "eval", "evaluation"},
}


Source = Path | Sequence[Path]
"""A picture or a folder; or several of them, which are read in the order given."""

Order = Callable[[Iterable[str]], Iterable[str]]
"""How a folder's names are listed: sorted by `in_order`, or unsorted by `iter` in no memory."""


class Survey(NamedTuple):
    """What a source holds. `stamp` changes whenever one of its pictures does."""

    total: int
    classes: dict[str, int]  # the folders that hold pictures, and how many
    skipped: int
    first_skipped: str
    stamp: str
    sorting_bytes: int  # the memory that it takes to list them in order


def is_pictures(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


def set_folders(path: Path) -> dict[str, Path]:
    """The folder of each data set, if `path` holds folders such as train/ and val/, not classes.

    A validation or test folder without class folders has no labels, and is left out.
    """
    sets: dict[str, Path] = {}
    has_others = False
    for folder in folders_in(path):
        if name := _set_named_by(folder):
            # Of train/ and train_extra/, the shorter name wins.
            sets[name] = min(folder, sets.get(name, folder), key=lambda f: (len(f.name), f.name))
        else:
            has_others = True
    if "train_set" not in sets:
        holds_classes = all(any(folders_in(folder)) for folder in sets.values())
        return sets if holds_classes and not has_others else {}
    # Beside car/ and bus/, train/ is a class, even if all three have folders of their own.
    if has_others and not (len(sets) > 1 and any(folders_in(sets["train_set"]))):
        return {}
    return {
        name: sets[name]
        for name in SET_WORDS
        if name in sets and (name == "train_set" or any(folders_in(sets[name])))
    }


def unwrapped(path: Path) -> Path:
    """Descends through folders that hold only one folder, as unpacked archives often do."""
    while len(folders := list(islice(folders_in(path), 2))) == 1:
        if folders[0].is_symlink() or not any(folders_in(folders[0])):
            break
        path = folders[0]
    return path


def _set_named_by(folder: Path) -> str | None:
    """Returns the data set that a folder's name suggests, if any.

    A longer name, such as seg_train or test_set, counts only if the folder has subfolders.
    """
    whole = folder.name.lower()
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(set|data|images|imgs)", r" \1", whole))
    for name, set_words in SET_WORDS.items():
        if set_words.intersection(words) and (len(words) == 1 or any(folders_in(folder))):
            return name
    return None


def folders_in(path: Path) -> Iterator[Path]:
    with suppress(OSError):  # it is not a folder, or `survey` will say why it cannot be read
        yield from (path / entry.name for entry in _entries(path) if entry.is_dir())


def name_of(source: Source) -> str:
    first, *others = _paths(source)
    return f"{first} and {len(others):,} more" if others else str(first)


def survey(source: Source, labelled: bool) -> Survey:
    for path in _paths(source):
        if not path.exists():
            raise InputError(path, "there is no such file")
    try:
        # Python would keep the memory that it takes to sort many classes.
        found = system.run_in_child(lambda: _survey(source, labelled))
    except OSError as error:
        where = error.filename or name_of(source)
        raise InputError(where, f"cannot read it: {error.strerror}") from None
    if not found.total and labelled:
        cause = "there are no pictures in folders below this one"
        raise InputError(name_of(source), cause, FOLDERS_HINT)
    if not found.total:
        raise InputError(name_of(source), "there are no pictures here")
    return found


def sample_paths(path: Path) -> Iterator[str]:
    return (name for name, _ in pictures_in(path, labelled=True))


def pictures_in(
    source: Source, labelled: bool, order: Order = in_order
) -> Iterator[tuple[str, str]]:
    """Yields each picture's path, and the top-level folder that it is in, or ""."""
    return (file for file in _files(source, order) if _is_picture(*file, labelled))


def _survey(source: Source, labelled: bool) -> Survey:
    counts: Counter[str] = Counter()
    skipped, first_skipped = 0, ""
    sorting_bytes = 0

    def measured(names: Iterable[str]) -> Iterator[str]:
        """Leaves them unsorted, and notes the memory that sorting them would take."""
        nonlocal sorting_bytes
        size = 0
        for name in names:
            size += NAME_BYTES + CHARACTER_BYTES * len(name)
            yield name
        sorting_bytes = max(sorting_bytes, size)

    def pictures() -> Iterator[str]:
        nonlocal skipped, first_skipped
        for name, folder in _files(source, measured):
            if _is_picture(name, folder, labelled):
                counts[folder] += 1
                yield name
            else:
                skipped, first_skipped = skipped + 1, min(name, first_skipped or name)

    digest = stamp(pictures())
    classes = {name: counts[name] for name in in_order(counts)}
    return Survey(counts.total(), classes, skipped, first_skipped, digest, sorting_bytes)


def _is_picture(name: str, folder: str, labelled: bool) -> bool:
    return name.lower().endswith(SUFFIXES) and bool(folder or not labelled)


def _paths(source: Source) -> Sequence[Path]:
    return [source] if isinstance(source, Path) else source


def _files(source: Source, order: Order) -> Iterator[tuple[str, str]]:
    for path in _paths(source):
        if not path.is_dir():
            yield str(path), ""
            continue
        for top in order(entry.name for entry in _entries(path)):
            if (path / top).is_dir():
                yield from ((name, top) for name in _files_below(str(path / top), order))
            else:
                yield str(path / top), ""


def _files_below(folder: str, order: Order) -> Iterator[str]:
    """Yields a folder's files, then its subfolders'. It follows no link to a folder."""
    for name in order(entry.name for entry in _entries(folder) if not entry.is_dir()):
        yield f"{folder}/{name}"
    below = (entry.name for entry in _entries(folder) if entry.is_dir(follow_symlinks=False))
    for name in order(below):
        yield from _files_below(f"{folder}/{name}", order)


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """Yields a folder's entries, without hidden ones."""
    with os.scandir(folder) as entries:
        yield from (each for each in entries if each.name[0] != "." and each.name != "__MACOSX")
