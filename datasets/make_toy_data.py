"""Make the small artificial data sets in toy/: python make_toy_data.py"""

from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent / "toy"
TOKENS, LENGTH = 24, 16


def counting(random: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """Counting modulo TOKENS by a step that only the first two tokens reveal."""
    starts, steps = random.integers(TOKENS, size=(count, 1)), random.integers(1, 7, (count, 1))
    tokens = ((starts + steps * np.arange(LENGTH + 1)) % TOKENS).astype(np.uint8)
    return {"x": tokens[:, :-1], "y": tokens[:, 1:]}


def turning(random: np.random.Generator, count: int) -> dict[str, np.ndarray]:
    """A point and an angle; where the point is after turning by it, and in which quadrant."""
    point = random.uniform(-1, 1, (count, 2)).astype(np.float32)
    angle = random.uniform(-np.pi / 2, np.pi / 2, count).astype(np.float32)
    turned = (point[:, 0] + 1j * point[:, 1]) * np.exp(1j * angle)
    return {
        "point": point,
        "angle": angle,
        "place": np.stack([turned.real, turned.imag], 1).astype(np.float32),
        "quadrant": (np.angle(turned) // (np.pi / 2) % 4).astype(np.uint8),
    }


def main() -> None:
    random = np.random.default_rng(0)
    for make in (counting, turning):
        for part, count in {"train": 2000, "test": 200}.items():
            np.savez_compressed(FOLDER / f"{make.__name__}_{part}.npz", **make(random, count))


if __name__ == "__main__":
    main()
