"""Time the picture reader's modes and `augment` at two sizes each, and print Markdown tables.

The times are those of one thread, and the reader's are CPU time. `benchmarks/run fine_tuning` has
the cost of `augment` beside ResNet-18.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from timeit import repeat

import numpy as np
from compare import report_in
from PIL import Image, ImageOps

from nntcli.config.values import Shape
from nntcli.data.pictures.decoding import read_pixels
from nntcli.data.resizing import Resizing

SIDE = 224
PHOTO_SIZES = (1280, 960), (4048, 3036)
PILLOWS_MODES = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}
INPUT_SHAPES = Shape(1, 28, 28), Shape(3, 64, 64), Shape(3, 202, 202)
SAMPLES = 320  # the starter's batches have 32


def write_picture(path, width, height, channels=3, seed=0):
    """Smooth noise, which compresses about as well as a photo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(
        256, size=(height // 8, width // 8, 3), dtype="u1"
    )
    picture = Image.fromarray(coarse).resize((width, height))
    picture.convert("RGB" if channels == 3 else "L").save(path, compress_level=1)


def milliseconds(work):
    return 1e3 * min(repeat(work, timer=process_time, repeat=3, number=1))


def with_pillow(path, mode):
    with Image.open(path) as picture:
        return np.asarray(PILLOWS_MODES[mode](picture, (SIDE, SIDE), Image.Resampling.BILINEAR))


def reader_rows(path, width, height):
    write_picture(path, width, height)
    for mode in PILLOWS_MODES:
        read = partial(read_pixels, str(path), Shape(3, SIDE, SIDE), resizing=Resizing(mode=mode))
        own, library = milliseconds(read), milliseconds(partial(with_pillow, path, mode))
        yield f"| {path.suffix}, {width} x {height} | {mode} | {own:.1f} | {library:.1f} |"


def augmentation_row(folder, shape):
    """Profiles the starter that `init` writes, at that input shape."""
    for number in range(SAMPLES):
        path = folder / "pictures" / str(number % 2) / f"{number}.png"
        write_picture(path, shape.width, shape.height, shape.channels, number)

    report_in(folder, "init pictures")
    options = f"--epochs 4 --threads 1 --no-save --profile --set input.input_shape={shape}"
    rows = report_in(folder, f"train {options}")["profile"]
    step = sum(row["seconds_per_step"] for row in rows)
    # The input layer has no ops of its own.
    own = sum(row["seconds_per_step"] for row in rows if row["layer"] == "input")
    per_value = 1e9 * own / (32 * shape.size)
    return f"| {shape} | {1e3 * step:.2f} | {1e3 * own:.3f} | {own / step:.1%} | {per_value:.2f} |"


def main():
    with TemporaryDirectory() as name:
        print(f"| File | `resize_mode` | ms to {SIDE} x {SIDE} | ms with Pillow's own function |")
        print("|---|---|--:|--:|")
        for suffix in "jpg", "png":
            for size in PHOTO_SIZES:
                print(*reader_rows(Path(name, f"photo.{suffix}"), *size), sep="\n")
        print("\n| Input | ms for the starter's step | ms for `augment` | Share | ns for a value |")
        print("|---|--:|--:|--:|--:|")
        for shape in INPUT_SHAPES:
            print(augmentation_row(Path(name, str(shape.height)), shape))


if __name__ == "__main__":
    main()
