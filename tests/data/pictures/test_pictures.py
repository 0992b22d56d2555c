import os
import struct
import zlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from nntcli import system
from nntcli.config.values import Shape
from nntcli.data.cache import decoded
from nntcli.data.folders import set_folders
from nntcli.data.listener import Listener
from nntcli.data.pictures.conversion import open_pictures
from nntcli.data.pictures.decoding import describe, read_pixels
from nntcli.data.ports import Port
from nntcli.errors import InputError
from tests.harness import dense, model_text, nntcli, report, source

# Wider than high, and different in each corner.
CORNERS = np.array([[[250, 0, 0], [0, 200, 0]], [[0, 0, 150], [90, 90, 90]]], np.uint8)
UPRIGHT = CORNERS.repeat(16, 0).repeat(24, 1)


@pytest.fixture
def read(folder, monkeypatch):
    monkeypatch.setenv("NNTCLI_CACHE_DIR", str(folder / ".cache"))

    def opened(path, shape=(3, 32, 48), classes=None, labelled=False, notices=None):
        listener = Listener(notice=(notices if notices is not None else []).append)
        port = Port("x", Shape(*shape))
        source = Path(path) if isinstance(path, str) else list(map(Path, path))
        found = open_pictures(source, port, classes, listener, files, labelled)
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
        for channels in (1, 3):
            np.testing.assert_allclose(read(name, (channels, 16, 16))[0] - grey, 0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "dtype", "values", "white"),
    [
        ("a.png", "u2", [0, 1, 2, 120], 65535),
        ("a.pgm", "u2", [0, 1, 4095, 65535], 65535),
        ("a.tiff", ">u2", [0, 1, 4095, 65535], 65535),
        ("a.tiff", "i4", [-1000, 1, 70_000, 2**31 - 1], 65535),
        ("a.tiff", "f4", [-0.5, 1e-6, 2e-6, 3000], 1),
    ],
)
def test_deep_pictures_keep_their_precision(read, name, dtype, values, white):
    values = np.array(values, dtype).reshape(2, 2)
    save(name, values.repeat(100, 0).repeat(120, 1))
    for shape in ((1, 200, 240), (3, 8, 8), (4, 300, 20)):
        pixels = corners(read(name, shape)[0][0])
        np.testing.assert_allclose(pixels[..., 0], values.astype(float) * 255 / white, rtol=1e-6)
        assert (pixels[..., 1:3] == pixels[..., :1]).all()
        assert (pixels[..., 3:] == 255).all()


def test_a_12_bit_pgm_and_an_unsigned_32_bit_tiff(read):
    Path("a.pgm").write_bytes(b"P5 3 1 4095\n" + struct.pack(">3H", 1, 2, 4095))
    found = read("a.pgm", (1, 1, 3))[0].ravel()
    np.testing.assert_allclose(found * 4095 / 255, [1, 2, 4095], atol=0.04)
    save("a.tiff", np.array([[5, -1]], np.int32))
    signed, unsigned = (struct.pack("<HHIH", 339, 3, 1, kind) for kind in (2, 1))
    Path("a.tiff").write_bytes(Path("a.tiff").read_bytes().replace(signed, unsigned))
    np.testing.assert_allclose(read("a.tiff", (1, 1, 2))[0].ravel() * 257, [5, 2**32], rtol=1e-6)


def save_deep_colour(name, values):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = values.shape
    if name.endswith(".png"):
        rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
        header = struct.pack(">IIBB3x", width, height, 16, {3: 2, 4: 6}[channels])
        content = b"\x89PNG\r\n\x1a\n"
        for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"):
            content += (
                struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            )
    else:
        is_packed, strip = "packed" in name, values.astype("<u2").tobytes()
        strip = zlib.compress(strip) if is_packed else strip
        tags = {256: width, 257: height, 258: 16, 259: 8 if is_packed else 1, 262: 2, 273: 8}
        tags |= {277: channels, 278: height, 279: len(strip)}
        entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
        content = b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip
        content += struct.pack("<H", len(tags)) + entries + bytes(4)
    Path(name).write_bytes(content)


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "packed.tiff"])
def test_16_bit_colour_keeps_its_precision(read, random, name):
    values = random.integers(2**16, size=(5, 7, 3))
    save_deep_colour(name, values)
    np.testing.assert_allclose(read(name, (3, 5, 7))[0][0] * 257, values.transpose(2, 0, 1), 1e-6)
    grey = values @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(read(name, (1, 5, 7))[0][0, 0] * 257, grey, 1e-6)


def test_16_bit_alpha(read):
    save_deep_colour("a.png", np.array([[[100, 200, 300, 65535], [9000, 9000, 9000, 0]]]))
    on_white, mixed = read("a.png", (3, 1, 2))[0][0, :, 0].T, read("a.png", (4, 1, 1))[0].ravel()
    np.testing.assert_allclose(on_white * 257, [[100, 200, 300], [65535] * 3], 1e-6)
    np.testing.assert_allclose(mixed * 257, [100, 200, 300, 65535 / 2], 1e-6)


def test_only_a_set_with_a_deep_picture_is_stored_as_floats(read):
    save("set/a/0.png")
    save("set/b/2.png", 255 - UPRIGHT)
    before, _, found = read("set", (3, 7, 9), labelled=True)
    assert found.values.record_bytes == 3 * 7 * 9 + 4
    save("set/b/1.png", np.full((4, 4), 3, np.uint16))
    pixels, numbers, found = read("set", (3, 7, 9), labelled=True)
    assert (pixels[::2] == before).all()
    np.testing.assert_allclose(pixels[1], 3 / 257, rtol=1e-6)
    assert (numbers, list(found.names())[1]) == ([0, 1, 1], "set/b/1.png")


def test_a_picture_with_nan_is_named(read):
    save("a.tiff", np.array([[0, np.nan]], np.float32))
    with pytest.raises(InputError, match=r"a\.tiff: .* NaN"):
        read("a.tiff")


@pytest.mark.parametrize("orientation", range(1, 9))
def test_strips_give_the_bits_of_a_whole_picture(folder, random, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save("a.png", random.integers(256, size=(150, 230, 4), dtype=np.uint8), exif=exif)
    with Image.open("a.png") as picture:
        upright = ImageOps.exif_transpose(picture)
    assert describe("a.png") == (3, upright.height, upright.width)
    for size in ((40, 30), (300, 100), (170, 400), upright.size):
        pixels = read_pixels("a.png", Shape(4, size[1], size[0])).transpose(1, 2, 0)
        assert (pixels == upright.resize(size, Image.Resampling.BILINEAR)).all()


@pytest.mark.parametrize(
    "entry",
    [(0x011A, 2, 3, b"72\0\0"), (0x0128, 4, 1, b"\0\0\0\1"), (0x010F, 5, 1, b"\xff" * 4)],
    ids=["text for a fraction", "too large for its field", "beyond the end"],
)
def test_odd_exif_tags_do_not_matter(read, entry):
    entries = struct.pack("<HHIHxx", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", *entry)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    save("a.jpg", np.rot90(UPRIGHT), exif=exif, quality=100)
    np.testing.assert_allclose(corners(read("a.jpg")[0][0]), CORNERS, atol=3)
    assert describe("a.jpg") == (3, 32, 48)
    save("b.png", exif=b"Exif\0\0 no tags at all")
    assert (corners(read("b.png")[0][0]) == CORNERS).all()


def test_a_200_megapixel_jpeg_is_decoded_small(folder):
    """A flat picture's blocks all have the same bytes, so it is made by repeating them."""
    save("a.jpg", np.full((16, 16, 3), 128, np.uint8))
    content, block = Path("a.jpg").read_bytes(), b"\x28\xa2\x8a\x00"
    assert content.endswith(block + b"\xff\xd9")
    header = content[:-6].replace(b"\x08\0\x10\0\x10", struct.pack(">BHH", 8, 12240, 16320))
    Path("a.jpg").write_bytes(header + block * (765 * 1020) + content[-2:])

    def measure():
        before = system.resident_bytes()
        assert describe("a.jpg") == (1, 12240, 16320)
        assert (read_pixels("a.jpg", Shape(3, 32, 32)) == 128).all()
        return system.peak_resident_bytes() - before

    assert system.run_in_child(measure) < 30 << 20


def test_several_pictures_keep_their_order(read):
    for value, name in enumerate(["b.png", "set/a.png", "a.png"]):
        save(name, np.full((2, 2), value, np.uint8))
    pixels, _, found = read(["b.png", "set", "a.png", "b.png"], (1, 1, 1))
    assert pixels.ravel().tolist() == [0, 1, 2, 0]
    assert list(found.names()) == ["b.png", "set/a.png", "a.png", "b.png"]
    assert read(["a.png", "b.png"], (1, 1, 1))[0].ravel().tolist() == [2, 0]
    with pytest.raises(InputError, match=r"c\.png: there is no such file"):
        read(["a.png", "c.png"])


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


def test_a_path_to_sets_trains_on_the_classes_of_its_training_set(folder):
    for name in ("train/cat", "train/dog", "test/cat", "test/dog"):
        save(f"data/{name}/a.png")
    layers = [source("3:1:1") | {"flatten": True}, dense("y", 2, activation="softmax")]
    text = model_text(layers, model={"loss": "cross"}, train_set={"path": "data"})
    Path("model.yaml").write_text(text)
    assert "--set test_set.path=data/test" in nntcli("train").stderr
    scored = report("eval", "--set=test_set.path=data/test")
    assert [each["name"] for each in scored["classes"]] == ["cat", "dog"]
    assert "are data sets" in nntcli("eval", "--set=test_set.path=data", status=2).stderr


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


def test_any_damage_to_the_cache_is_found(read):
    def decode(file):
        file.write(b"values")
        return [12, os.getpid()]

    def entry(key="a"):
        with ExitStack() as files:
            file, notes = decoded(key, decode, files)
            return os.pread(file.fileno(), 6, 0), *notes

    first = entry()
    (path,) = Path(".cache/data").iterdir()
    good = path.read_bytes()
    entry("b")
    (other,) = set(path.parent.iterdir()) - {path}
    flipped = [good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(len(good))]
    for content in (*flipped, b"", good[:-1], good[1:], good + good, other.read_bytes()):
        path.write_bytes(content)
        rebuilt = entry()
        assert rebuilt[:2] == (b"values", 12)
        assert path.read_bytes() != content
        assert entry() == rebuilt != first
