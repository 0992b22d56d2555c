import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nntcli.config.values import Shape
from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.pictures import open_pictures, set_folders
from nntcli.data.ports import Port
from nntcli.errors import InputError

# Wider than high, and different in each corner.
CORNERS = np.array([[[250, 0, 0], [0, 200, 0]], [[0, 0, 150], [90, 90, 90]]], np.uint8)
UPRIGHT = CORNERS.repeat(16, 0).repeat(24, 1)


@pytest.fixture
def read(folder, monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", str(folder / ".cache"))

    def opened(path, shape=(3, 32, 48), classes=None, labelled=False, notices=None):
        listener = Listener(notice=(notices if notices is not None else []).append)
        port = Port("x", Shape(*shape))
        found = open_pictures(Path(path), port, classes, listener, files, labelled)
        pixels, numbers = (np.concatenate([c for _, c in a.chunks()]) for a in found[:2])
        return pixels.reshape(-1, *shape), numbers.ravel().tolist(), found

    with ExitStack() as files:
        yield opened


def save(path, pixels=UPRIGHT, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def corners(pixels):
    height, width = pixels.shape[1:]
    return pixels[:, height // 4 :: height // 2, width // 4 :: width // 2].transpose(1, 2, 0)


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.bmp", "a.gif", "a.tiff", "a.webp", "a.ppm"])
@pytest.mark.parametrize("shape", [(3, 32, 48), (3, 8, 8), (3, 100, 60)])
def test_any_format_and_size_becomes_the_input(read, name, shape):
    save(name, quality=100)
    np.testing.assert_allclose(corners(read(name, shape)[0][0]), CORNERS, atol=3)


@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK", "YCbCr"])
def test_any_colour_mode(read, mode):
    save("a.tiff", Image.fromarray(UPRIGHT).convert(mode, palette=Image.Palette.ADAPTIVE))
    np.testing.assert_allclose(corners(read("a.tiff")[0][0]), CORNERS, atol=3)


def test_grey_of_any_depth(read):
    grey = np.arange(256).reshape(16, 16)
    for name, pixels in {
        "8.png": grey.astype(np.uint8),
        "16.png": (257 * grey).astype(np.uint16),
        "float.tiff": (grey / 255).astype(np.float32),
    }.items():
        save(name, pixels)
        assert (read(name, (1, 16, 16))[0] == grey).all()
        assert (read(name, (3, 16, 16))[0] == grey).all()


def test_what_is_transparent_lies_on_white(read):
    drawing = np.zeros((2, 2, 4), np.uint8)
    drawing[0, :, 3] = 255
    save("a.png", drawing)
    assert read("a.png", (1, 2, 2))[0].ravel().tolist() == [0, 0, 255, 255]


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(read, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save("a.jpg", np.rot90(UPRIGHT, turns), exif=exif, quality=100)
    np.testing.assert_allclose(corners(read("a.jpg")[0][0]), CORNERS, atol=3)


def test_folders_are_classes_and_stray_files_get_a_notice(read):
    for name in ("10/a.png", "2/deeper/b.png", "2/a.png", "Cat/a.png", "loose.png", ".git/a.png"):
        save(f"set/{name}")
    Path("set/2/notes.txt").touch()
    Path("set/2/._a.png").touch()
    Path("set/empty").mkdir()
    for _ in ("decoded", "cached"):
        _, numbers, found = read("set", labelled=True, notices=(notices := []))
        assert (found.classes, numbers) == (["2", "10", "Cat"], [0, 0, 1, 2])
        assert list(found.names())[:2] == ["set/2/a.png", "set/2/deeper/b.png"]
        assert "skipped 2 file(s)" in notices[0]
    assert read("set", classes=["Cat", "Dog", "10", "2"], labelled=True)[1] == [3, 3, 2, 0]
    with pytest.raises(InputError, match="set/Cat: the model knows no such class"):
        read("set", classes=["2", "10", "cats"], labelled=True)


@pytest.mark.parametrize(
    ("folders", "sets"),
    [
        ("train/a val/a test/a", {"train_set": "train", "valid_set": "val", "test_set": "test"}),
        ("Training/a TESTING/a .git", {"train_set": "Training", "test_set": "TESTING"}),
        ("seg_train/a seg_test/a seg_pred", {"train_set": "seg_train", "test_set": "seg_test"}),
        ("train/a validation/a notes", {"train_set": "train", "valid_set": "validation"}),
        ("train/a test", {"train_set": "train"}),
        ("train test", {"train_set": "train"}),
        ("train car bus", {}),
        ("train/red car/red", {}),
        ("train test car", {}),
        ("toy_train test_tube", {}),
    ],
)
def test_folders_named_like_sets_are_sets(folder, folders, sets):
    for name in folders.split():
        (folder / name).mkdir(parents=True)
    assert set_folders(folder) == {name: folder / own for name, own in sets.items()}


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_picture_is_named(read, kept):
    save("set/a/good.jpg")
    content = Path("set/a/good.jpg").read_bytes()
    Path("set/a/bad.jpg").write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match=r"set/a/bad\.jpg: cannot read the picture"):
        read("set", labelled=True)
    assert not list(Path(".cache/data").iterdir())


def test_the_cache_notices_a_change_that_keeps_size_and_time(read):
    save("a.bmp")
    before, status = read("a.bmp")[0], Path("a.bmp").stat()
    save("a.bmp", 255 - UPRIGHT)
    os.utime("a.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (read("a.bmp")[0] == 255 - before).all()


def test_the_cache_decodes_once_and_drops_what_was_used_longest_ago(read, monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_LIMIT", "2500")

    def child(key, size=1000):
        def decode(file):
            file.write(bytes(size))
            return os.getpid()

        with ExitStack() as files:
            entry = decoded(key, decode, files)
            assert os.pread(entry.file.fileno(), size, 0) == bytes(size)
            return entry.notes

    first, second = child("a"), child("b")
    assert child("a") == first != os.getpid()
    child("c"), child("too large", 3000)
    assert child("a") == first
    assert child("b") != second
    for path in Path(".cache/data").iterdir():
        os.truncate(path, 1004)
    assert child("a") != first
