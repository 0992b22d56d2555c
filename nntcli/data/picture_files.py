"""Decodes one picture. Only child processes import this, and with it Pillow."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from nntcli.config.values import Shape
from nntcli.errors import InputError

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
"""Pillow knows more, but hands some to other programs."""


def read_pixels(path: str, shape: Shape, mode: str) -> bytes:
    """Upright, on white, stretched to the shape; as C:H:W."""
    with _opened(path) as picture:
        picture.draft(None, (2 * max(shape[1:]),) * 2)  # a JPEG then decodes at a smaller size
        upright = _in_bytes(ImageOps.exif_transpose(picture))
        if upright.has_transparency_data and mode != "RGBA":
            white = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(white, upright.convert("RGBA"))
        sized = upright.convert(mode).resize((shape.width, shape.height), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(sized)).transpose(2, 0, 1).tobytes()


def describe(path: str) -> Shape:
    """As it is stored, but upright. A picture without colour has one channel."""
    with _opened(path) as picture:
        pixels = np.asarray(_in_bytes(ImageOps.exif_transpose(picture)).convert("RGB"))
        return Shape(3 if (pixels != pixels[..., :1]).any() else 1, *pixels.shape[:2])


def _in_bytes(picture: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit values at 255, and floats from 0 to 1 would all be black."""
    if not picture.mode.startswith(("I", "F")):
        return picture
    values = np.asarray(picture) * (255 if picture.mode == "F" else 1 / 257)
    if not 0 <= values.min() <= values.max() <= 255.5:
        raise ValueError("its values are neither 16-bit, nor floats from 0 to 1")
    return Image.fromarray(values.round().astype(np.uint8))


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as picture:
            yield picture
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is empty, damaged or of an unknown format" if is_unknown else error
        raise InputError(
            path, f"cannot read the picture: {reason}", "Replace or remove it."
        ) from None
