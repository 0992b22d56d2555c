"""A C program must train and predict as nntcli does, bit for bit."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import nntcli

pytestmark = needs("cc")

MODEL = """
model: {loss: cross, batch_size: 16, epochs: 2, save_path: trained.safetensors}
optimizer: {learning_rate: 0.03}
train_set: {path: train.dat, scale: 0.1}
layers:
  - {name: hidden, type: fully_connected, input_shape: 4, unit: 12}
  - {type: batch_normalization, activation: relu}
  - {type: dropout, dropout_rate: 0.1}
  - {name: out, type: fully_connected, unit: 3, activation: softmax}
"""


def test_training_gives_the_bits_of_the_command(folder, random):
    Path("model.yaml").write_text(MODEL)
    records = np.hstack([10 * random.normal(size=(48, 4)), np.eye(3)[np.arange(48) % 3]])
    np.float32(records).tofile("train.dat")
    export_object()
    link()
    drive("open net.safetensors 2 train train.dat 6 save device.safetensors")
    nntcli("train", "model.yaml", "--no-shuffle")
    expected, actual = load_file("trained.safetensors"), load_file("device.safetensors")
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].tobytes() == values.tobytes(), name
