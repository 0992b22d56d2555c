"""Rotates and resizes a picture a strip at a time, so that there is never a second copy of it."""

from collections.abc import Iterator

from PIL import Image

from nntcli.config.values import Shape
from nntcli.data.resizing import Resizing

Size = tuple[int, int]
"""The width, then the height."""

STRIP_PIXELS = 2**14
UPRIGHT_TRANSFORMS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)  # the upright rows are stored as columns
FROM_THE_END = (3, 4, 7, 8)  # the top row is stored last
# For each orientation, the one that gives the transpose of the upright picture.
THEN_TRANSPOSED = {1: 5, 2: 8, 3: 7, 4: 6, 5: 1, 6: 4, 7: 3, 8: 2}


def upright_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation in SIDEWAYS else size


def strips(picture: Image.Image, orientation: int) -> Iterator[Image.Image]:
    """Yields the upright picture a few rows at a time, from the top."""
    width, height = upright_size(picture.size, orientation)
    for start, end in _row_spans(width, height):
        first, last = (
            (height - end, height - start) if orientation in FROM_THE_END else (start, end)
        )
        box = (first, 0, last, width) if orientation in SIDEWAYS else (0, first, width, last)
        strip = picture.crop(box)
        yield (
            strip.transpose(UPRIGHT_TRANSFORMS[orientation])
            if orientation in UPRIGHT_TRANSFORMS
            else strip
        )


def _row_spans(width: int, height: int) -> Iterator[tuple[int, int]]:
    rows = max(STRIP_PIXELS // width, 1)
    return ((top, min(top + rows, height)) for top in range(0, height, rows))


def _centre(side: int, resized: int, cropped: int) -> tuple[float, float]:
    """Where along a side of the picture lies the part that is left after resizing and cropping."""
    start = (resized - cropped) // 2
    return start * side / resized, (start + cropped) * side / resized


class Resizer:
    """Resizes strip by strip, with exactly the result of Pillow's two-pass `resize`.

    The first pass here always runs along the rows of the strips, which must be cut with
    `self.orientation`. Where Pillow would start with the columns, that orientation transposes the
    picture.

    What a crop would remove is never computed. Pillow then places its filter in float32, so a few
    values may differ by 1 from those of resizing first. Padding is left to the caller.
    """

    def __init__(self, stored: Size, orientation: int, shape: Shape, resizing: Resizing) -> None:
        width, height = upright_size(stored, orientation)
        new_width, new_height = resizing.resized(width, height, shape)
        shape = Shape(shape.channels, min(shape.height, new_height), min(shape.width, new_width))
        self.changes_size = (width, height) != (new_width, new_height)
        self._filter = Image.Resampling[resizing.filter.upper()]
        across = _centre(width, new_width, shape.width)
        down = _centre(height, new_height, shape.height)
        self._is_transposed = height - new_height > max(2 * (width - new_width), 0)
        if self._is_transposed:
            self.orientation, self._size = THEN_TRANSPOSED[orientation], (shape.height, shape.width)
            across, down = down, across
        else:
            self.orientation, self._size = orientation, (shape.width, shape.height)
        self._across, self._down = across, down
        self.halfway_size = self._size[0], upright_size(stored, self.orientation)[1]
        self._halfway: list[Image.Image] = []
        self._top = 0

    def add(self, planes: list[Image.Image]) -> None:
        """Resizes the next strip. It is one image, or one for each channel if it holds floats."""
        if not self._halfway:
            self._halfway = [Image.new(plane.mode, self.halfway_size) for plane in planes]
        width, (left, right) = self._size[0], self._across
        for plane, halfway in zip(planes, self._halfway, strict=True):
            for start, end in _row_spans(width, plane.height):  # enlarged rows need smaller strips
                rows = plane.crop((0, start, plane.width, end))
                box = (left, 0, right, rows.height)
                resized = rows.resize((width, rows.height), self._filter, box)
                halfway.paste(resized, (0, self._top + start))
        self._top += planes[0].height

    def results(self) -> Iterator[Image.Image]:
        top, bottom = self._down
        for halfway in self._halfway:
            result = halfway.resize(self._size, self._filter, (0, top, halfway.width, bottom))
            yield result.transpose(Image.Transpose.TRANSPOSE) if self._is_transposed else result
