"""The keys of resizing, against Pillow's resizing, cropping and padding of the whole picture."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntcli import InputError, Network
from nntcli.config.values import Shape
from nntcli.data.pictures.decoding import read_pixels
from nntcli.data.resizing import Resizing
from tests.harness import dense, model_text, nntcli, source


def expected_pixels(picture, size, resampling, height, width):
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    cropped = picture.resize(size, resampling).crop((left, top, left + width, top + height))
    return np.asarray(cropped, float).transpose(2, 0, 1)


def noise(random, width, height):
    return Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("name", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("stored", "size", "resized"),
    [
        ((301, 200), [32], (48, 32)),
        ((90, 411), [32], (32, 146)),
        ((11, 17), [31], (31, 47)),
        ((32, 41), [32], (32, 41)),
        ((120, 70), [30, 35], (35, 30)),
        ((120, 70), [], (28, 24)),
    ],
    ids=str,
)
def test_a_picture_is_resized_and_cropped(folder, random, name, stored, size, resized):
    picture = noise(random, *stored)
    picture.save("a.png")
    pixels = read_pixels("a.png", Shape(3, 24, 28), resizing=Resizing(size, name))
    differences = pixels - expected_pixels(picture, resized, Image.Resampling[name.upper()], 24, 28)
    assert abs(differences).max() <= 1 and np.mean(differences != 0) < 0.01


@pytest.mark.parametrize(
    ("stored", "mode", "resized"),
    [
        ((301, 200), "crop", (36, 24)),
        ((9, 41), "crop", (28, 128)),
        ((56, 48), "crop", (28, 24)),
        ((301, 200), "pad", (28, 19)),
        ((9, 41), "pad", (5, 24)),
        ((900, 2), "pad", (28, 1)),
    ],
    ids=str,
)
def test_a_picture_keeps_its_proportions(folder, random, stored, mode, resized):
    picture = noise(random, *stored)
    picture.save("a.png")
    pixels = read_pixels("a.png", Shape(3, 24, 28), resizing=Resizing(mode=mode))
    if mode == "pad":
        canvas = Image.new("RGB", (28, 24))
        corner = (28 - resized[0]) // 2, (24 - resized[1]) // 2
        canvas.paste(picture.resize(resized, Image.Resampling.BILINEAR), corner)
        picture, resized = canvas, canvas.size
    expected = expected_pixels(picture, resized, Image.Resampling.BILINEAR, 24, 28)
    np.testing.assert_allclose(pixels, expected, atol=1)


@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535)])
def test_padding_is_transparent_at_any_depth(folder, white):
    Image.fromarray(np.full((4, 8), white)).save("a.png")
    pixels = read_pixels("a.png", Shape(4, 4, 4), resizing=Resizing(mode="pad"))
    np.testing.assert_allclose(pixels, np.broadcast_to([[0], [255], [255], [0]], (4, 4, 4)))


def test_a_picture_is_turned_upright_first(folder, random):
    picture, tags = noise(random, 90, 50), Image.Exif()
    tags[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save("a.png", exif=tags)
    pixels = read_pixels("a.png", Shape(3, 8, 8), resizing=Resizing([10]))
    expected = expected_pixels(picture, (18, 10), Image.Resampling.BILINEAR, 8, 8)
    np.testing.assert_allclose(pixels, expected, atol=1)


LAYERS = [source("3:4:4"), {"type": "flatten"}, dense("head", 2, activation="softmax")]


@pytest.fixture
def pictures(folder, random):
    for name in ("pictures/a", "pictures/b"):
        Path(name).mkdir(parents=True)
        noise(random, 30, 20).save(f"{name}/1.png")
    training = {"path": "pictures", "scale": 0.002, "resize": 6, "resize_filter": "bicubic"}
    Path("model.yaml").write_text(model_text(LAYERS, model={"loss": "cross"}, train_set=training))


def test_the_resizing_stays_with_the_weights_and_is_inherited(pictures):
    nntcli("train", "--save=base.safetensors")
    keys = {"loss": "cross", "pretrained": "base.safetensors", "fresh": "head"}
    Path("tuned.yaml").write_text(model_text(LAYERS, model=keys, train_set={"path": "pictures"}))
    nntcli("train", "tuned.yaml")
    nntcli("infer", "tuned.yaml", "--input=pictures/a/1.png", "--output=out.npy")
    pixels = expected_pixels(Image.open("pictures/a/1.png"), (9, 6), Image.Resampling.BICUBIC, 4, 4)
    with Network("tuned.yaml", "tuned.safetensors") as network:
        expected = network.predict(pixels[None])
    np.testing.assert_allclose(np.load("out.npy").ravel(), expected.ravel(), atol=1e-3)


def test_the_mode_stays_with_the_weights(pictures):
    padding = {"train_set.resize": "", "train_set.resize_mode": "pad", "train_set.scale": 1}
    with Network("model.yaml", settings=padding) as network:
        network.fit()
        network.export("padded.safetensors")
    Path("bare.yaml").write_text(model_text(LAYERS))
    options = "--weights=padded.safetensors", "--layer=in", "--output=out.npy"
    nntcli("infer", "bare.yaml", "--input=pictures/a/1.png", *options)
    assert np.load("out.npy").reshape(3, 4, 4).any(axis=(0, 2)).tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train_set.resize_mode": "pad"}, "both say how"),
        ({"train_set.resize": 3}, "resized to 3 are too small"),
        ({"train_set.path": "data.npz"}, "'resize' is for pictures"),
    ],
)
def test_a_resizing_that_cannot_apply_is_refused(pictures, settings, message):
    np.savez("data.npz", x=np.zeros((2, 3, 4, 4)), y=[0, 1])
    with pytest.raises(InputError, match=message):
        Network("model.yaml", settings=settings).fit()
