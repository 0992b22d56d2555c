"""A folder of pictures as a data set."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nntcli.data.checks import check_class_names, fit_input
from nntcli.data.dataset import Column, Dataset
from nntcli.data.opening import Opened, Opening
from nntcli.data.pictures import open_pictures
from nntcli.errors import InputError


def open_picture_set(path: Path, opening: Opening) -> Opened:
    (port, *others), preparation = opening.ports.inputs, opening.preparation
    if others:
        cause = f"the model has {1 + len(others)} inputs, and pictures feed only one"
        raise InputError(path, cause, "Use an .npz with an array named after each.")
    has_classes = opening.labelled or opening.is_training
    known = preparation.classes or (_numbered_classes(path, opening) if has_classes else [])
    pictures = open_pictures(path, port, known, opening.listener, opening.files, has_classes)
    labels = opening.ports.labels if opening.labelled else []
    for label in labels:
        check_class_names(pictures.classes, label, path)
        if label.shape.size != label.shape.width:
            cause = f"a picture has one class, but [{label.layer}] outputs {label.shape}"
            raise InputError(path, cause, "Flatten its input.")
    inputs = [Column(fit_input(pictures.pixels, port))]
    dataset = Dataset(inputs, [Column(pictures.numbers) for _ in labels])
    preparation = replace(preparation, classes=pictures.classes or preparation.classes)
    return Opened(dataset, None, preparation, pictures.names())


def _numbered_classes(path: Path, opening: Opening) -> list[str]:
    """Folders named by the model's class numbers keep them, even if some are absent."""
    count = max((port.class_count for port in opening.ports.labels[:1]), default=0)
    with suppress(OSError, ValueError):  # it is no folder, or the classes have names
        folders = (each.name for each in path.iterdir() if each.is_dir())
        names = {int(name): name for name in folders if not name.startswith((".", "__"))}
        if all(0 <= number < count for number in names):
            return [names.get(number, str(number)) for number in range(count)]
    return []
