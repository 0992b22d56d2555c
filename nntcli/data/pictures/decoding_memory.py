"""Upper bounds on the memory that Pillow takes for a picture that is open but not yet loaded."""

import os
from math import prod

from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from nntcli.config.values import Shape
from nntcli.data.pictures.strips import STRIP_PIXELS, Resizer
from nntcli.data.resizing import Resizing

STRIP_BYTES_PER_PIXEL = 64  # for all the copies of a strip
ROW_BYTES = 8  # Pillow keeps a pointer to each row
NARROW_MODE_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16B": 2}
CODE_BYTES = 6 << 20  # the plugins, libraries and tables that decoding brings into memory
CANVAS_BYTES_PER_PIXEL = {"WEBP": 13, "AVIF": 14, "GIF": 1}
"""What these decoders hold besides Pillow's own copy, as measured."""


def pixel_bytes(picture: ImageFile) -> int:
    """Pillow pads a pixel of two or three channels to four bytes."""
    size = NARROW_MODE_BYTES.get(picture.mode, 4)
    return (size * picture.width + ROW_BYTES) * picture.height


def buffer_bytes(picture: ImageFile) -> int:
    """The decoder's memory besides the pixels. Call it before `draft` shrinks a JPEG."""
    size = CODE_BYTES + 64 * picture.width
    if picture.format in CANVAS_BYTES_PER_PIXEL:
        size += CANVAS_BYTES_PER_PIXEL[picture.format] * prod(picture.size)
        size += 2 * _file_bytes(picture) + CODE_BYTES // 2
    elif picture.format == "TIFF":
        size += _tiff_bytes(picture)
    elif picture.info.get("progressive"):
        size += _coefficient_bytes(picture)
    elif any(tile[0] in Image.DECODERS for tile in picture.tile):
        size += 3 * pixel_bytes(picture)  # decoders written in Python gather pixels in a bytearray
        if picture.tile[0][0] == "ppm_plain":
            size += 32 * min(_file_bytes(picture), 2**20)  # it splits up to 1 MiB into words
    return size


def resizing_bytes(picture: ImageFile, shape: Shape, resizing: Resizing, planes: int) -> int:
    """The memory for the strips, the picture between the two passes, and the result."""
    # Whether it is stored sideways may be known only once it is loaded.
    sizes = [
        Resizer(picture.size, orientation, shape, resizing).halfway_size for orientation in (1, 5)
    ]
    halfway = max((4 * width + ROW_BYTES) * height for width, height in sizes)
    strip = min(max(STRIP_PIXELS, *picture.size), max(map(prod, [picture.size, *sizes])))
    result = 12 * shape.height * shape.width + 8 * shape.size
    return STRIP_BYTES_PER_PIXEL * strip + planes * halfway + result


def tiff_tag(picture: ImageFile, tag: Tag) -> tuple[int, ...]:
    value = picture.tag_v2.get(tag, ())  # type: ignore[attr-defined]
    return value if isinstance(value, tuple) else (value,)


def _file_bytes(picture: ImageFile) -> int:
    return os.path.getsize(picture.filename)  # noqa: PTH202


def _coefficient_bytes(picture: ImageFile) -> int:
    """A progressive JPEG keeps 16 bits for each stored sample, however small it is decoded."""
    samplings = [across * down for _, across, down, _ in picture.layer]  # type: ignore[attr-defined]
    padded = (picture.width + 32) * (picture.height + 32)
    return int(2 * padded * sum(samplings) // max(*samplings, 1))


def _tiff_bytes(picture: ImageFile) -> int:
    """The memory for one strip or tile, and for a second copy if the picture is rotated."""
    tile = tiff_tag(picture, Tag.TileWidth) + tiff_tag(picture, Tag.TileLength)
    (width,), (height,) = (tiff_tag(picture, tag) for tag in (Tag.ImageWidth, Tag.ImageLength))
    pixels = prod(tile) if tile else width * min((height, *tiff_tag(picture, Tag.RowsPerStrip)))
    size = pixels * max(sum(tiff_tag(picture, Tag.BitsPerSample)) // 8, 4)
    if picture.tile[0][0] == "libtiff":
        size += _file_bytes(picture)  # libtiff maps the whole file
    elif len(picture.tile) == 1:
        size = 0  # it is read a little at a time
    if picture.getexif().get(Tag.Orientation, 1) != 1:
        size += pixel_bytes(picture)
    return size
