"""Calls an exported model as a shared library, and compares it with nntcli's own runs.

Each array lies against a page that cannot be touched, and inputs and labels are read-only. So a
stray access ends the process.
"""

import ctypes
import mmap
import re
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

import numpy as np
from safetensors import deserialize

from nntcli import Network
from nntcli.api.runs import load_model, start_training
from nntcli.data.listener import Listener
from nntcli.executable.status import Status
from nntcli.ops.dividing import cut, round_up
from nntcli.training.start import TrainOptions
from tests.exchange.c.programs import export_object, link
from tests.kernels.bench import NO_ACCESS, protect

NUMBERS = count()  # the loader would take a library of the same path for the one that it has


def guarded(values, at_end, access=mmap.PROT_READ):
    """A float32 copy at the start or the end of its pages. There it is aligned only by chance."""
    size = round_up(4 * values.size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    inner = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
    array = inner.view(np.float32)[size // 4 - values.size if at_end else 0 :][: values.size]
    array[:] = values.ravel()
    protect(pages, NO_ACCESS)
    protect(inner, access)
    return array.reshape(values.shape)


def pointers(arrays):
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))


class Library:
    """An open instance of net.o. Its arrays have a row for each sample."""

    def __init__(self, weights="net.safetensors", threads=2):
        self.header = Path("net.h").read_text()
        self._code = ctypes.CDLL(link("net.o", output=f"net{next(NUMBERS)}.so", flags=["-shared"]))
        self._model, self._sides = ctypes.c_void_p(), cycle([True, False])
        self._loss = ctypes.c_float()
        self.open(weights, threads)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._code.net_close(self._model)

    def numbers(self, name):
        """Those of one of the header's macros."""
        found = re.search(rf"#define NET_{name} (.*)", self.header)
        return [int(number) for number in re.findall(r"\d+", found[1])] if found else []

    def open(self, weights, threads=2, status=Status.OK):
        self._code.net_close(self._model)
        result = self._code.net_open(ctypes.byref(self._model), weights.encode(), threads)
        assert Status(result) is status

    def save(self, path):
        assert Status(self._code.net_save(self._model, path.encode())) is Status.OK

    def predict(self, inputs, status=Status.OK):
        samples, at_end = len(inputs[0]), next(self._sides)
        given = [guarded(array, at_end) for array in inputs]
        outputs = [
            guarded(np.full((samples, size), np.nan), at_end, mmap.PROT_READ | mmap.PROT_WRITE)
            for size in self.numbers("OUTPUT_SIZES")
        ]
        result = self._code.net_predict(self._model, samples, pointers(given), pointers(outputs))
        assert Status(result) is status
        return outputs

    def train(self, inputs, labels, epochs=1, status=Status.OK):
        """Returns each step's loss."""
        sizes = [array[0].size for array in (*inputs, *labels)]
        assert sizes == self.numbers("INPUT_SIZES") + self.numbers("LABEL_SIZES")
        losses = []
        for batch in epochs * list(cut(len(inputs[0]), *self.numbers("BATCH_SIZE"))):
            x, y = ([array[batch] for array in each] for each in (inputs, labels))
            assert self.status_of_step(x, y) is status
            losses.append(self._loss.value)
        return losses

    def status_of_step(self, inputs, labels):
        at_end, loss = next(self._sides), ctypes.byref(self._loss)
        x, y = ([guarded(array, at_end) for array in each] for each in (inputs, labels))
        return Status(self._code.net_train(self._model, pointers(x), pointers(y), loss))


def open_model():
    return load_model(Path("model.yaml"), [], None, 1, print)


def write_records(random, samples):
    """Writes train.dat with samples that fit the model. Returns the inputs and the labels."""
    ports = open_model().ports
    inputs = [random.normal(size=(samples, port.shape.size)) for port in ports.inputs]
    for values, port in zip(inputs, ports.inputs, strict=True):
        if port.limits is not None:
            limits = np.broadcast_to(port.limits.ravel(), port.shape.size)
            is_index = np.isfinite(limits)
            values[:, is_index] = random.integers(limits[is_index], size=(samples, is_index.sum()))
    labels = []
    for port in ports.labels[:1] if ports.shares_label else ports.labels:
        values = random.random((samples, *port.shape))
        if port.has_classes:
            values = values == values.max(-1, keepdims=True)
        labels.append(values.reshape(samples, -1))
    inputs, labels = ([np.float32(array) for array in each] for each in (inputs, labels))
    np.hstack(inputs + labels).tofile("train.dat")
    return inputs, labels


def train_as_the_command(weights=None, seed=0):
    """`nntcli train --no-shuffle` in this process. Returns each epoch's loss."""
    options = TrainOptions(seed, False, weights and Path(weights), Path("trained.safetensors"))
    with ExitStack() as stack:
        run = start_training(open_model(), options, Listener(print), stack, lambda: False)
        return [epoch.train_loss for epoch in run.trainer.epochs()]


def tensors_of(path):
    return {name: bytes(each["data"]) for name, each in deserialize(Path(path).read_bytes())}


def check_training(net, inputs, labels, weights=None, seed=0):
    """The losses, the weights and the optimizer's state, which it saves as device.safetensors."""
    expected_losses = train_as_the_command(weights, seed)
    losses = np.reshape(net.train(inputs, labels, len(expected_losses)), (len(expected_losses), -1))
    np.testing.assert_allclose(losses.mean(axis=1), expected_losses, rtol=1e-12)
    net.save("device.safetensors")
    expected, actual = tensors_of("trained.safetensors"), tensors_of("device.safetensors")
    # The command leaves frozen weights in their base or unrounded, and the device has them packed.
    rounded = {weight.name for weight in open_model().graph.weights if weight.is_rounded}
    assert [name for name in expected.keys() - rounded if actual[name] != expected[name]] == []


def check_predictions(net, inputs, weights):
    with Network("model.yaml", weights, threads=1) as network:
        for samples in (len(inputs[0]), len(inputs[0]) - 1):
            given = [array[:samples] for array in inputs]
            expected = network.predict(*given)
            expected = expected if isinstance(expected, list) else [expected]
            for actual, values in zip(net.predict(given), expected, strict=True):
                np.testing.assert_array_equal(actual, np.float32(values).reshape(samples, -1))


def check_model(inputs, labels, weights=None, seed=0):
    """Exports model.yaml, whose training set must hold those samples in whole batches."""
    export_object(weights=weights, seed=seed)
    with Library() as net:
        check_training(net, inputs, labels, weights, seed)
        check_predictions(net, inputs, "trained.safetensors")
