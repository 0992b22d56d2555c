"""Opens a folder of pictures as a data set."""

from collections.abc import Sequence

from nntcli.data.folder_sets import Samples, open_folder_set
from nntcli.data.folders import PICTURES, Source
from nntcli.data.opening import Opened, Opening
from nntcli.data.pictures.conversion import open_pictures
from nntcli.data.ports import Port
from nntcli.data.resizing import STRETCH


def open_picture_set(source: Source, opening: Opening) -> Opened:
    preparation = opening.preparation.for_pictures()
    resizing, listener, files = preparation.resizing or STRETCH, opening.listener, opening.files

    def decode(source: Source, port: Port, classes: Sequence[str], labelled: bool) -> Samples:
        return open_pictures(source, port, classes, listener, files, labelled, resizing)

    return open_folder_set(source, PICTURES, opening._replace(preparation=preparation), decode)
