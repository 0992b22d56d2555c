"""Finds the pictures or sounds, classes and data sets in a folder, without opening any file."""

import os
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nntcli import system
from nntcli.data.cache import stamp
from nntcli.data.classes import in_order
from nntcli.errors import InputError


class Medium(NamedTuple):
    """A kind of data that has a file for each sample."""

    noun: str
    suffixes: tuple[str, ...]

    @property
    def folders_hint(self) -> str:
        return f"Put each class's {self.noun}s in a folder named after it."

    def mixing_notice(self, where: object) -> str:
        return f"{where} mixes pictures and sounds. Only the {self.noun}s are read."

    def has(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes)


PICTURES = Medium(
    "picture",
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
        *(".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
    ),
)
SOUNDS = Medium(
    "sound", (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff")
)
# A glance at a folder reads this many entries of each folder in it, and of that many folders.
GLANCED_ENTRIES, GLANCED_FOLDERS = 200, 50
# The memory to sort one name. Natural order may have to parse many numbers in it.
NAME_BYTES, CHARACTER_BYTES = 400, 20
SET_WORDS = {
    "train_set": {"train", "training"},
    "valid_set": {"val", "valid", "validation", "validate", "dev"},
    "test_set": {"test", "testing", "eval", "evaluation"},
}


Source = Path | Sequence[Path]
"""A file or a folder; or several of them, which are read in the order given."""

Order = Callable[[Iterable[str]], Iterable[str]]
"""How a folder's names are listed: sorted by `in_order`, or unsorted by `iter` in no memory."""


class Survey(NamedTuple):
    """What a source holds. `stamp` changes whenever one of its samples does."""

    total: int
    classes: dict[str, int]  # the folders that hold samples, and how many
    skipped: int
    first_skipped: str
    stamp: str
    sorting_bytes: int  # the memory that it takes to list them in order
    other_medium: int  # the skipped files that are sounds among pictures, or the reverse


def glance(path: Path) -> Iterator[str]:
    """Yields the names of some files in and below a folder. It is quick however many there are."""
    waiting = deque([str(path)])
    for turn in range(GLANCED_FOLDERS):
        if not waiting:
            return
        # The newest folder leads down to files, and the oldest leads to other parts of the tree.
        folder = waiting.popleft() if turn % 4 == 0 else waiting.pop()
        with suppress(OSError):  # opening the data will say why it cannot be read
            entries = list(islice(_entries(folder), GLANCED_ENTRIES))
            yield from (entry.name for entry in entries if not entry.is_dir())
            waiting += [entry.path for entry in entries if entry.is_dir()]


def set_folders(path: Path, needs_classes: bool = True) -> dict[str, Path]:
    """The folder of each data set, if `path` holds folders such as train/ and val/, not classes.

    With `needs_classes`, a validation or test folder without class folders has no labels, and is
    left out.
    """

    def has_labels(folder: Path) -> bool:
        return not needs_classes or any(folders_in(folder))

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
    if has_others and not (len(sets) > 1 and has_labels(sets["train_set"])):
        return {}
    return {
        name: sets[name]
        for name in SET_WORDS
        if name in sets and (name == "train_set" or has_labels(sets[name]))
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


def survey(source: Source, medium: Medium, labelled: bool) -> Survey:
    for path in _paths(source):
        if not path.exists():
            raise InputError(path, "there is no such file")
    try:
        # Python would keep the memory that it takes to sort many classes.
        found = system.run_in_child(lambda: _survey(source, medium, labelled))
    except OSError as error:
        where = error.filename or name_of(source)
        raise InputError(where, f"cannot read it: {error.strerror}") from None
    if not found.total and _has_only_other_files(source):
        cause = f"there are no pictures or sounds here, only files such as {found.first_skipped}"
        hint = "Convert pictures to JPEG or PNG, and sounds to WAV or FLAC."
        raise InputError(name_of(source), cause, hint)
    if not found.total and labelled:
        cause = f"there are no {medium.noun}s in folders below this one"
        raise InputError(name_of(source), cause, medium.folders_hint)
    if not found.total:
        raise InputError(name_of(source), f"there are no {medium.noun}s here")
    return found


def sample_paths(path: Path, medium: Medium) -> Iterator[str]:
    return (name for name, _ in samples_in(path, medium, labelled=True))


def samples_in(
    source: Source, medium: Medium, labelled: bool, order: Order = in_order
) -> Iterator[tuple[str, str]]:
    """Yields each sample's path, and the top-level folder that it is in, or ""."""
    return (file for file in _files(source, order) if _is_sample(*file, medium, labelled))


def _survey(source: Source, medium: Medium, labelled: bool) -> Survey:
    counts: Counter[str] = Counter()
    skipped, first_skipped = 0, ""
    sorting_bytes = other_medium = 0
    other = SOUNDS if medium is PICTURES else PICTURES

    def measured(names: Iterable[str]) -> Iterator[str]:
        """Leaves them unsorted, and notes the memory that sorting them would take."""
        nonlocal sorting_bytes
        size = 0
        for name in names:
            size += NAME_BYTES + CHARACTER_BYTES * len(name)
            yield name
        sorting_bytes = max(sorting_bytes, size)

    def samples() -> Iterator[str]:
        nonlocal skipped, first_skipped, other_medium
        for name, folder in _files(source, measured):
            if _is_sample(name, folder, medium, labelled):
                counts[folder] += 1
                yield name
            else:
                skipped, first_skipped = skipped + 1, min(name, first_skipped or name)
                other_medium += other.has(name)

    digest = stamp(samples())
    classes = {name: counts[name] for name in in_order(counts)}
    return Survey(
        counts.total(), classes, skipped, first_skipped, digest, sorting_bytes, other_medium
    )


def _has_only_other_files(source: Source) -> bool:
    """Whether its folders have files, but only in formats that are not read, such as a phone's."""
    names = [name for path in _paths(source) for name in glance(path)]
    return bool(names) and not any(PICTURES.has(name) or SOUNDS.has(name) for name in names)


def _is_sample(name: str, folder: str, medium: Medium, labelled: bool) -> bool:
    return medium.has(name) and bool(folder or not labelled)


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
