"""Decodes one picture. Only child processes import this module, and with it Pillow.

Pillow holds the whole decoded picture. Everything else is done a strip at a time, so that the
picture is never copied.
"""

import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile

from nntcli import system
from nntcli.config.augmentation import LUMA
from nntcli.config.values import Shape
from nntcli.data.pictures.decoding_memory import buffer_bytes, pixel_bytes, resizing_bytes, tiff_tag
from nntcli.data.pictures.strips import UPRIGHT_TRANSFORMS, Resizer, strips, upright_size
from nntcli.data.resizing import STRETCH, Resizing
from nntcli.errors import InputError
from nntcli.memory.allowance import Need, check_room

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
"""Pillow supports more formats, but for some of them it would run an external program."""
FORMAT_OF_SUFFIX = {"TIF": "TIFF", "PBM": "PPM", "PGM": "PPM", "PNM": "PPM"}
Image.MAX_IMAGE_PIXELS = 2**29  # its default is too low for phone cameras; it refuses twice this
DECODING_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    TypeError,
    LookupError,
    struct.error,
    RuntimeError,
)
"""The exceptions that Pillow raises for damaged files and tags."""

DECODING = "decoding this picture"
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
SWAPPED_RAW_MODES = {
    f"{bands};16{order}": f"{bands};16{opposite}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, opposite in ("BL", "LB", "NB")
}
"""Pillow reads only the high bytes of 16-bit colour. The opposite byte order gives the low ones."""

Floats = NDArray[np.float32]


def read_pixels(
    path: str,
    shape: Shape,
    check: Callable[[int], None] = lambda size: None,
    resizing: Resizing = STRETCH,
) -> NDArray[Any]:
    """Returns the picture as C:H:W: turned upright, composited on white, resized and padded.

    The values are bytes, or floats on the same scale if the picture has more than 8 bits. `check`
    is called with the memory needed before anything is decoded.
    """
    pixels: NDArray[Any]
    with _opened(path) as picture:
        check(_prepare(picture, shape, resizing))
        if _is_high_depth_grey(picture):
            pixels = _resize_floats(_high_depth_grey_strips, picture, shape, resizing)
        elif _is_16_bit_colour(picture):
            pixels = _resize_floats(_colour_strips_of_16_bits, picture, shape, resizing)
        else:
            pixels = _resize_bytes(picture, shape, resizing)
    return pixels if pixels.shape == shape else _padded(pixels, shape)


def _padded(pixels: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Centres the picture among zeros, which are black, or transparent in RGBA."""
    padded, (_, height, width) = np.zeros(shape, pixels.dtype), pixels.shape
    top, left = (shape.height - height) // 2, (shape.width - width) // 2
    padded[:, top : top + height, left : left + width] = pixels
    return padded


def needed_bytes(path: str, shape: Shape, resizing: Resizing) -> int:
    """The memory that `read_pixels` takes, judged from the file's header."""
    with _opened(path) as picture:
        return _prepare(picture, shape, resizing)


def describe(path: str) -> Shape:
    """Returns the picture's own shape when upright. One without colour has one channel."""
    with _opened(path) as picture:
        stored = picture.size
        size = _prepare(picture, Shape(3, 32, 32), STRETCH)
        check_room(Need(path, DECODING, size, system.resident_bytes()))
        width, height = upright_size(stored, _orientation(picture))
        has_colour = Image.getmodebase(picture.mode) != "L" and any(
            np.ptp(np.asarray(strip.convert("RGB")), axis=2).any() for strip in strips(picture, 1)
        )
        return Shape(3 if has_colour else 1, height, width)


@contextmanager
def _opened(path: str) -> Iterator[ImageFile]:
    # Pillow imports all its plugins, which take 3 MiB, unless the first format is the right one.
    suffix = path.rpartition(".")[2].upper()
    likely = FORMAT_OF_SUFFIX.get(suffix, suffix)
    formats = sorted(FORMATS, key=lambda name: name != likely)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats) as picture:
            yield picture
    except (*DECODING_ERRORS, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is empty, damaged or of an unknown format" if is_unknown else error
        raise InputError(
            path, f"cannot read the picture: {reason}", "Replace or remove it."
        ) from None


def _prepare(picture: ImageFile, shape: Shape, resizing: Resizing) -> int:
    """Lets a JPEG decode at a smaller size. Returns the memory that reading will then take."""
    buffers = buffer_bytes(picture)
    picture.draft(None, (2 * max(shape.height, shape.width, *resizing.size),) * 2)
    copies, planes = (2, shape.channels) if _is_16_bit_colour(picture) else (1, 1)
    return (
        buffers + copies * pixel_bytes(picture) + resizing_bytes(picture, shape, resizing, planes)
    )


def _orientation(picture: ImageFile) -> int:
    """Returns the EXIF orientation, or 1 (upright) if the tags cannot be read."""
    if picture.format in ("PNG", "TIFF"):
        picture.load()  # a PNG's tags may follow its pixels, and Pillow turns a TIFF as it loads
    with suppress(*DECODING_ERRORS):
        if (orientation := picture.getexif().get(Tag.Orientation, 1)) in UPRIGHT_TRANSFORMS:
            return int(orientation)
    return 1


def _resize_bytes(picture: ImageFile, shape: Shape, resizing: Resizing) -> NDArray[np.uint8]:
    orientation, mode = _orientation(picture), MODES[shape.channels]
    resizer = Resizer(picture.size, orientation, shape, resizing)
    # Resize with premultiplied alpha, so that transparent pixels do not tint their neighbours.
    mixing_mode = "RGBa" if mode == "RGBA" and resizer.changes_size else mode
    for strip in strips(picture, resizer.orientation):
        resizer.add([_converted(strip, mode).convert(mixing_mode)])
    (result,) = resizer.results()
    return np.atleast_3d(np.asarray(result.convert(mode))).transpose(2, 0, 1)


def _converted(strip: Image.Image, mode: str) -> Image.Image:
    if strip.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", strip.size, "white")
        strip = Image.alpha_composite(white, strip.convert("RGBA"))
    return strip.convert(mode)


def _resize_floats(
    read: Callable[[ImageFile, int], Iterator[Floats]],
    picture: ImageFile,
    shape: Shape,
    resizing: Resizing,
) -> Floats:
    """Like `_resize_bytes`, for strips of grey, RGB or RGBA floats in C:H:W order."""
    orientation = _orientation(picture)
    resizer = Resizer(picture.size, orientation, shape, resizing)
    for strip in read(picture, resizer.orientation):
        resizer.add([Image.fromarray(plane) for plane in _float_planes(strip, shape.channels)])
    planes = np.stack([np.asarray(result) for result in resizer.results()])
    if len(planes) == 4:
        np.divide(planes[:3], planes[3] / 255, out=planes[:3], where=planes[3] > 0)
        return planes
    # A fourth channel is opaque.
    pixels = np.full((shape.channels, *planes.shape[1:]), 255, np.float32)
    pixels[:3] = planes
    return pixels


def _float_planes(strip: Floats, channels: int) -> Floats:
    """Converts a strip to the model's channels. Grey stays one plane; alpha is premultiplied."""
    if len(strip) == 4:
        opacity = strip[3] / 255
        strip[:3] *= opacity
        if channels != 4:
            strip = strip[:3] + 255 * (1 - opacity)
    if len(strip) == 3 and channels == 1:
        strip = (strip * np.array(LUMA, np.float32)[:, None, None]).sum(axis=0, keepdims=True)
    return strip


def _is_high_depth_grey(picture: ImageFile) -> bool:
    return picture.mode.startswith(("I", "F"))


def _high_depth_grey_strips(picture: ImageFile, orientation: int) -> Iterator[Floats]:
    """Scales white, which is 65,535 in integers and 1 in floats, to 255, without clipping."""
    # Pillow reads a TIFF's unsigned 32-bit integers as signed ones.
    is_unsigned = picture.format == "TIFF" and 2 not in tiff_tag(picture, Tag.SampleFormat)
    for strip in strips(picture, orientation):
        values = np.asarray(strip)[None]
        if picture.mode == "I" and is_unsigned:
            values = values.view(np.uint32)
        floats = (values * 255 if picture.mode == "F" else values / 257).astype(np.float32)
        if not np.isfinite(floats).all():
            raise ValueError("some of its values are NaN, infinite or too large for float32")
        yield floats


def _is_16_bit_colour(picture: ImageFile) -> bool:
    return bool(picture.tile) and _raw_mode(picture.tile[0].args) in SWAPPED_RAW_MODES


def _raw_mode(arguments: Any) -> Any:
    """Returns the file's pixel layout, which is the decoder's first or only argument."""
    return arguments[0] if isinstance(arguments, tuple) else arguments


def _colour_strips_of_16_bits(high: ImageFile, orientation: int) -> Iterator[Floats]:
    """Decodes the picture a second time for its low bytes, and combines both halves."""
    with _opened(str(high.filename)) as low:
        for number, tile in enumerate(low.tile):
            swapped = SWAPPED_RAW_MODES[_raw_mode(tile.args)]
            arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            low.tile[number] = tile._replace(args=arguments)
        low.load()
        for pair in zip(strips(high, orientation), strips(low, orientation), strict=True):
            high_bytes, low_bytes = (np.asarray(strip, np.float32) for strip in pair)
            yield ((256 * high_bytes + low_bytes) / np.float32(257)).transpose(2, 0, 1)
