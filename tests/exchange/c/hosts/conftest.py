"""One small model, exported once in each of its forms."""

import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.exchange.c.programs import export_object

MODEL = """
model: {loss: cross, batch_size: 8, epochs: 1, input_layers: [words, pixels]}
optimizer: {type: adam, learning_rate: 0.01}
train_set: {path: train.dat, scale: 0.5}
layers:
  - {name: words, type: input, input_shape: 4}
  - {name: table, type: embedding, in_dim: 10, out_dim: 4, trainable: false}
  - {name: meanings, type: flatten}
  - {name: pixels, type: input, input_shape: "2:4:4"}
  - {name: filters, type: conv2d, filters: 4, kernel_size: [2, 2]}
  - {name: norm, type: batch_normalization, activation: relu}
  - {name: features, type: flatten}
  - {name: both, type: concat, axis: 3, input_layers: [meanings, features]}
  - {name: hidden, type: fully_connected, unit: 8, activation: relu}
  - {name: out, type: fully_connected, unit: 3, activation: softmax}
"""
FORMS = {
    "plain": (),
    "swapping": ("hidden.unit=256", "table.in_dim=5000", "model.fsu=true"),
    "budget": ("hidden.unit=2048", "table.in_dim=100000", "model.memory_budget=6MiB"),
}


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    @cache
    def folder_of(form, target):
        with chdir(tmp_path_factory.mktemp(form)):
            Path("model.yaml").write_text(MODEL)
            values = np.random.default_rng(0).integers(10, size=(16, 4 + 32))
            np.float32(np.hstack([values, np.eye(3)[np.arange(16) % 3]])).tofile("train.dat")
            export_object("model.yaml", *FORMS[form], threads=3, target=target)
            return Path.cwd()

    return folder_of


@pytest.fixture
def place(exports, folder):
    """Puts a form's net.o, net.h and net.safetensors in the test's folder."""

    def copy(form="plain", target=None):
        shutil.copytree(exports(form, target), folder, dirs_exist_ok=True)

    return copy
