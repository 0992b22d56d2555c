"""Opens a folder of pictures as a data set."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nntcli.data.checks import FLATTEN_HINT, check_class_names, fit_input
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.pictures.conversion import open_pictures
from nntcli.data.pictures.folders import Source, name_of, set_folders
from nntcli.data.resizing import STRETCH
from nntcli.errors import InputError


def open_picture_set(source: Source, opening: Opening) -> Opened:
    (port, *others), preparation = opening.ports.inputs, opening.preparation.for_pictures()
    if others:
        cause = f"the model has {1 + len(others)} inputs, and pictures feed only one"
        raise InputError(name_of(source), cause, "Use an .npz with an array named after each.")
    has_classes = opening.labelled or opening.is_training
    known = preparation.classes
    if has_classes and isinstance(source, Path):
        source = _folder_of_classes(source, opening)
        known = known or _numbered_classes(source, opening)
    resizing = preparation.resizing or STRETCH
    pictures = open_pictures(
        source, port, known, opening.listener, opening.files, has_classes, resizing
    )
    labels = opening.ports.labels if opening.labelled else []
    for label in labels:
        if label.shape.size != label.shape.width:
            cause = f"a picture has one class, but [{label.layer}] outputs {label.shape}"
            raise InputError(name_of(source), cause, FLATTEN_HINT)
        check_class_names(pictures.classes, label, name_of(source))
    inputs = [Column(fit_input(pictures.pixels, port))]
    dataset = Dataset(inputs, [Column(pictures.numbers) for _ in labels])
    preparation = replace(preparation, classes=pictures.classes or preparation.classes)
    return Opened(dataset, None, preparation, pictures.names())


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
