"""Reads preprocessor_config.json, which says how pictures are resized, cropped and scaled."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from nntcli.config.data_sets import ResizeFilter
from nntcli.config.values import LARGEST_FLOAT, Shape
from nntcli.data.resizing import Resizing
from nntcli.data.scaling import Scale
from nntcli.exchange.hub.settings import Settings

FILTERS: dict[int, ResizeFilter] = {
    0: "nearest",
    1: "lanczos",
    2: "bilinear",
    3: "bicubic",
    4: "box",
    5: "hamming",
}
"""By Pillow's number."""

VIT = {
    "do_resize": True,
    "size": 224,
    "resample": 2,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
CROPPED = VIT | {"do_center_crop": True, "crop_size": 224, "size": 256}
BY_SHORTER_SIDE = {"default_to_square": False}  # that is then what a single `size` means
CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
DEFAULTS: dict[str, Mapping[str, Any]] = {
    "ViT": VIT,
    "DeiT": CROPPED | {"resample": 3},
    "Bit": CROPPED | BY_SHORTER_SIDE | CLIP_STATISTICS | {"size": 224, "resample": 3},
    "ConvNext": VIT | BY_SHORTER_SIDE | {"size": 384, "resample": 3, "crop_pct": 224 / 256},
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), CROPPED | BY_SHORTER_SIDE),
}
"""Those of Transformers' classes, by the start of their names."""

CONVNEXT_STRETCHES_FROM = 384


class Preprocessor(NamedTuple):
    size: tuple[int, int] | None  # the height and width of its results, unless it resizes nothing
    resizing: Resizing
    scale: Scale

    def resizing_for(self, shape: Shape) -> Resizing:
        """For an input of another size, only the filter applies."""
        return self.resizing if self.size == shape[1:] else Resizing(filter=self.resizing.filter)


def read_preprocessor(path: Path) -> Preprocessor:
    settings = Settings.read(path)
    key = "image_processor_type"
    if not settings.get(key):
        key = "feature_extractor_type"  # in older files
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(settings.get(key) or "ViT"))
    if kind not in DEFAULTS:
        raise settings.unsupported(key, f"It supports those of {', '.join(DEFAULTS)}.")
    stated = {key: value for key, value in settings.values.items() if value is not None}
    settings = Settings(stated, path).with_defaults(DEFAULTS[kind])
    settings.require("do_pad", False)
    size, resized = _sizes(settings, kind)
    resizing = Resizing(resized, settings.choice("resample", FILTERS))
    return Preprocessor(size, resizing, _scale(settings))


def _sizes(settings: Settings, kind: str) -> tuple[tuple[int, int] | None, list[int]]:
    """The size of the results, and `Resizing.size`."""
    if not settings.flag("do_resize"):
        settings.require("do_center_crop", False, hint="It crops only after resizing.")
        return None, []
    resized = _size(settings, "size", is_square=settings.get("default_to_square") is not False)
    size = resized[0], resized[-1]
    if kind == "ConvNext":
        is_cropped = size[0] < CONVNEXT_STRETCHES_FROM
        resized = [int(size[0] / settings.positive("crop_pct"))] if is_cropped else list(size)
    if settings.flag("do_center_crop"):
        cropped = _size(settings, "crop_size", is_square=True)
        size = cropped[0], cropped[-1]
    if not Resizing(resized).covers(Shape(1, *size)):
        key = "crop_size" if settings.flag("do_center_crop") else "crop_pct"
        raise settings.unsupported(key, "It pads no picture to be larger than its 'size'.")
    return size, [] if resized == list(size) else resized


def _size(settings: Settings, key: str, is_square: bool) -> list[int]:
    """The shorter side, or the height and the width."""
    if isinstance(settings.get(key), int) and not is_square:
        return [settings.count(key)]
    if not isinstance(settings.get(key), dict):
        return list(settings.pair(key))
    size = settings.section(key)
    for limit in ("longest_edge", "max_height", "max_width"):
        size.require(limit)
    if size.get("shortest_edge"):
        return [size.count("shortest_edge")]
    return [size.count("height"), size.count("width")]


def _scale(settings: Settings) -> Scale:
    factor = settings.positive("rescale_factor") if settings.flag("do_rescale") else 1.0
    if not settings.flag("do_normalize"):
        return Scale(factor, [0.0], [1.0])
    mean, std = _numbers(settings, "image_mean"), _numbers(settings, "image_std")
    if min(std) <= 0:
        raise settings.invalid("image_std", "above 0")
    return Scale(factor, mean, std)


def _numbers(settings: Settings, key: str) -> list[float]:
    value = settings.get(key)
    numbers = value if isinstance(value, list) else [value]
    if not (numbers and all(type(n) in (int, float) and abs(n) <= LARGEST_FLOAT for n in numbers)):
        raise settings.invalid(key, "a number, or one for each channel")
    return list(map(float, numbers))
