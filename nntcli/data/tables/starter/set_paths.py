"""Finds for `init` the training, validation and test sets in a folder of tables."""

from contextlib import ExitStack
from pathlib import Path

from nntcli.data.folders import SET_WORDS, folders_in, set_folders, unwrapped
from nntcli.data.listener import Listener
from nntcli.data.tables.columns import label_positions
from nntcli.data.tables.source import Source
from nntcli.data.tables.table_sets import TABLES, open_tables


def set_paths(path: Path) -> dict[str, Path]:
    """They may be folders such as train/ and test/, or files such as train.csv and test.csv."""
    if not path.is_dir():
        return {"train_set": path}
    path = unwrapped(path)
    files = {
        name: file
        for name, words in SET_WORDS.items()
        for file in sorted(path.glob("*.*"))
        if file.stem.lower() in words and any(medium.has(file.name) for medium in TABLES)
    }
    found = set_folders(path, needs_classes=False)
    folders = {name: unwrapped(each) for name, each in found.items()}
    for sets in (folders, files if len(files) > 1 else {}):  # train.csv may be beside bus.csv
        if "train_set" in sets:
            return sets
    return {"train_set": path}


def has_labels(path: Path, training: Source) -> bool:
    """A competition's test set has none, so it cannot be scored."""
    labels = [training.layout.names[position] for position in label_positions(training)]
    if labels == ["folder"] and not any(folders_in(path)):
        return False
    with ExitStack() as files:
        source = open_tables(path, training.keys, Listener(), files)
    return all(map(source.find, labels))
