"""Calls an exported model from Python, as a shared library."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nntcli.executable.status import Status
from tests.exchange.c.programs import link

BATCH = 8


def pointers(*arrays):
    addresses = (None if array is None else array.ctypes.data for array in arrays)
    return (ctypes.c_void_p * len(arrays))(*addresses)


class Batch:
    """For the model of conftest.py."""

    def __init__(self):
        random = np.random.default_rng(0)
        self.words = np.float32(random.integers(10, size=(BATCH, 4)))
        self.pixels = np.float32(random.normal(size=(BATCH, 32)))
        self.classes = np.float32(np.eye(3)[np.arange(BATCH) % 3])
        self.scores = np.zeros_like(self.classes)


class Library:
    """Loads the net.o of the current folder."""

    def __init__(self):
        self.c = ctypes.CDLL(link("net.o", output="libnet.so", flags=["-shared", "-Wl,-z,text"]))
        self.c.net_error.restype = ctypes.c_char_p

    def status_of_opening(self, path, threads=1):
        handle = ctypes.c_void_p(1)
        status = Status(self.c.net_open(ctypes.byref(handle), bytes(Path(path)), threads))
        assert bool(handle) == (status is Status.OK)
        self.c.net_close(handle)
        return status

    @contextmanager
    def open(self, path="net.safetensors", threads=2):
        handle = ctypes.c_void_p()
        assert self.c.net_open(ctypes.byref(handle), bytes(Path(path)), threads) == Status.OK
        try:
            yield Instance(self.c, handle)
        finally:
            self.c.net_close(handle)


class Instance:
    def __init__(self, c, handle):
        self.c, self.handle = c, handle

    def train(self, batch):
        inputs, labels = pointers(batch.words, batch.pixels), pointers(batch.classes)
        return Status(self.c.net_train(self.handle, inputs, labels, None))

    def predict(self, batch, samples=BATCH):
        inputs, outputs = pointers(batch.words, batch.pixels), pointers(batch.scores)
        return Status(self.c.net_predict(self.handle, samples, inputs, outputs))

    def save(self, path):
        return Status(self.c.net_save(self.handle, bytes(Path(path))))

    def state(self):
        """All that a save has: the weights, the statistics, the moments and the counters."""
        assert self.save("state.safetensors") is Status.OK
        return Path("state.safetensors").read_bytes()
