"""Trains with an executable and nothing else: run_from_file.py EXECUTABLE BATCHES RESULT"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

from nntcli.errors import RunError
from nntcli.executable.format import PoolKind
from nntcli.runtime.loading import Runtime
from nntcli.runtime.pools import FilePool


def stored_bytes(loaded, port):
    pool = loaded.pools[port.location.pool]
    size = np.dtype(port.storage).itemsize * np.prod(port.shape)
    if isinstance(pool, FilePool):
        return os.pread(pool.descriptor, size, port.location.offset)
    return pool.pages[port.location.offset : port.location.offset + size]


def main(path, batches_path, result_path):
    executable, batches = pickle.loads(Path(path).read_bytes()), np.load(batches_path)
    with Runtime(threads=2) as runtime, tempfile.TemporaryFile() as swap_file:
        files = {}
        for pool in executable.pools:
            if pool.kind is PoolKind.FILE:
                swap_file.truncate(pool.size)
                files[pool] = FilePool(swap_file, RunError("", "the swap file failed"))
        loaded = runtime.load(executable, files)
        clock, loss = (loaded.array(executable.tensors[name]) for name in ("clock", "loss"))
        clock[0] = batches["seed"]
        loaded.program("initialize weights").run()
        step, losses = loaded.program(f"train {batches['inputs'].shape[1]}"), []
        for inputs, labels in zip(batches["inputs"], batches["labels"], strict=True):
            loaded.array(step.entry.inputs[0])[...] = inputs
            loaded.array(step.entry.labels[0])[...] = labels
            step.run()
            losses.append(loss[0])
        tensors = {}
        for name, port in executable.tensors.items():
            values = np.frombuffer(stored_bytes(loaded, port), port.storage)
            strides = [stride * values.itemsize for stride in port.strides]
            tensors[name] = np.ndarray(port.shape, values.dtype, values, 0, strides)
    np.savez(result_path, losses=losses, **tensors)
    print(*(name for name in sys.modules if name.startswith("nntcli.")))


if __name__ == "__main__":
    main(*sys.argv[1:])
