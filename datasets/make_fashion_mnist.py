"""Cut the subset in fashion-mnist/ from the full set: python make_fashion_mnist.py [FOLDER]

FOLDER holds the four IDX files. By default it is where Debian's dataset-fashion-mnist puts them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
CLASSES = 10

# Each file's source, and which of each class's pictures it takes, in the source's order.
PARTS = {
    "train": ("train", slice(0, 800)),
    "valid": ("train", slice(800, 900)),
    "test": ("t10k", slice(0, 100)),
}


def read_idx(path: Path, header_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main(folder: Path) -> None:
    for name, (source, part) in PARTS.items():
        pictures = read_idx(folder / f"{source}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(folder / f"{source}-labels-idx1-ubyte.gz", 8)
        rows = np.sort([np.flatnonzero(labels == c)[part] for c in range(CLASSES)], axis=None)
        target = Path(__file__).parent / "fashion-mnist" / f"{name}.npz"
        np.savez_compressed(target, x=pictures[rows], y=labels[rows])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else DEBIAN_FOLDER))
