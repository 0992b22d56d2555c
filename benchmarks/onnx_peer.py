"""Do what `nntcli infer` does, with ONNX Runtime.

onnx_peer.py MODEL RECORDS BATCH BATCHES THREADS OUTPUT
"""

import json
import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime

from nntcli.system import peak_resident_bytes


def open_session(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def main(model, records, batch, batches, threads, output):
    session, batch, batches = open_session(model, int(threads)), int(batch), int(batches)
    (port,) = session.get_inputs()
    shape = port.shape[1:]
    rows = np.zeros((batch, Path(records).stat().st_size // (4 * batch * batches)), np.float32)
    inputs = rows[:, : np.prod(shape)]
    session.run(None, {port.name: inputs.reshape(batch, *shape)})  # its first run allocates
    start = perf_counter()
    with Path(records).open("rb") as source, Path(output).open("wb") as target:
        while source.readinto(rows):
            target.write(session.run(None, {port.name: inputs.reshape(batch, *shape)})[0])
    seconds = perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak_rss_bytes": peak_resident_bytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
