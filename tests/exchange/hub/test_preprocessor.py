"""preprocessor_config.json, and its results beside Transformers' own."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntcli import InputError
from nntcli.config.values import Shape
from nntcli.data.pictures.decoding import read_pixels
from nntcli.exchange.hub.preprocessor import read_preprocessor
from tests.marks import slow


def read(kind, **settings):
    path = Path("preprocessor_config.json")
    path.write_text(json.dumps({"image_processor_type": f"{kind}ImageProcessor", **settings}))
    return read_preprocessor(path)


CASES = [
    ("ViT", {}, (224, 224), []),
    ("ViT", {"size": {"height": 20, "width": 30}, "do_normalize": False}, (20, 30), []),
    ("DeiT", {}, (224, 224), [256, 256]),
    ("Bit", {}, (224, 224), [224]),
    ("Bit", {"size": 37, "crop_size": 30, "resample": 1, "rescale_factor": 0.01}, (30, 30), [37]),
    ("ConvNext", {"size": 224, "crop_pct": 0.9}, (224, 224), [248]),
    ("ConvNext", {}, (384, 384), []),
    ("MobileNetV2", {}, (224, 224), [256]),
]


@pytest.mark.parametrize(("kind", "settings", "size", "resized"), CASES, ids=str)
def test_sizes(folder, kind, settings, size, resized):
    preprocessor = read(kind, **settings)
    assert (preprocessor.size, preprocessor.resizing.size) == (size, resized)


@slow
def test_pixels_are_those_of_transformers(folder, random):
    transformers = pytest.importorskip("transformers")
    picture = Image.fromarray(random.integers(256, size=(301, 457, 3), dtype=np.uint8))
    picture.save("a.png")
    for kind, settings, size, _ in CASES:
        _, resizing, scale = read(kind, **settings)
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(".")
        expected = np.transpose(processor(picture)["pixel_values"][0], (1, 2, 0))
        pixels = read_pixels("a.png", Shape(3, *size), resizing=resizing).transpose(1, 2, 0)
        levels = (expected * scale.std + scale.mean) / scale.scale
        assert abs(levels - pixels).max() < 2.01 and abs(levels - pixels).mean() < 0.01, kind


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("Donut", {}, "image_processor_type"),
        ("Bit", {"size": {"shortest_edge": 224, "longest_edge": 300}}, "size.longest_edge"),
        ("Bit", {"crop_size": 300}, "crop_size"),
        ("Bit", {"do_resize": False}, "do_center_crop"),
        ("ViT", {"resample": 9}, "resample"),
        ("ViT", {"do_pad": True}, "do_pad"),
        ("ViT", {"image_std": [1, 0, 1]}, "image_std"),
        ("ViT", {"image_mean": "grey"}, "image_mean"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(folder, kind, settings, key):
    with pytest.raises(InputError, match=f"'{key}' is"):
        read(kind, **settings)
