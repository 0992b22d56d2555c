"""A small classifier and its data, for the tests that run whole commands."""

import sys
from pathlib import Path

import numpy as np

MODEL = """
model: {loss: cross, batch_size: 16, epochs: 4}
optimizer: {learning_rate: 0.03}
train_set: {path: train.npz, scale: 0.1}
valid_set: {path: test.npz}
test_set: {path: test.npz}
layers:
  - {name: hidden, type: fully_connected, input_shape: 4, unit: 12}
  - {type: batch_normalization, activation: relu}
  - {type: dropout, dropout_rate: 0.1}
  - {name: out, type: fully_connected, unit: 3, activation: softmax}
"""
COMMAND = [sys.executable, "-m", "nntcli"]

ERRATIC = "--set=optimizer.learning_rate=3", "--epochs=9"
"""With these, the best epoch is not the last."""


def write_project(distance=40):
    """The `distance` between the classes; their noise is 10."""
    Path("model.yaml").write_text(MODEL)
    random = np.random.default_rng(0)
    for name, count in {"train": 203, "test": 50}.items():
        y = np.arange(count) % 3
        np.savez(name, x=10 * random.normal(size=(count, 4)) + distance * np.eye(3, 4)[y], y=y)


def files_in(folder):
    """Hidden ones too."""
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}
