"""Do what `nntcli infer` does, with a runtime of ONNX files.

onnx_peers.py onnxruntime|openvino MODEL RECORDS BATCH BATCHES THREADS OUTPUT
"""

import json
import os
import sys
from math import prod
from pathlib import Path
from time import perf_counter

import numpy as np

from nntcli.system import peak_resident_bytes

WARM_UP_RUNS = 3

# Both runtimes would report their use to their makers. OpenVINO does without this package.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


def open_session(path, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(path, options)


def inputs_in(rows, shape):
    """A view of the records without their labels."""
    return rows[:, : prod(shape)].reshape(len(rows), *shape)


def onnxruntime_step(path, threads, rows):
    session = open_session(path, threads)
    (port,) = session.get_inputs()
    inputs = {port.name: inputs_in(rows, port.shape[1:])}
    return lambda: session.run(None, inputs)[0]


def openvino_step(path, threads, rows):
    """At its default precision, which is bfloat16 on a CPU that has instructions for it."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    inputs = inputs_in(rows, [size.get_length() for size in model.input().partial_shape[1:]])
    model.reshape(list(inputs.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or else it may use fewer threads
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    is_in_place = inputs.flags.c_contiguous
    if is_in_place:
        request.set_input_tensor(openvino.Tensor(inputs, shared_memory=True))
    own_inputs = request.get_input_tensor().data

    def step():
        if not is_in_place:
            own_inputs[...] = inputs
        return request.infer(share_outputs=True)[0]

    return step


STEPS = {"onnxruntime": onnxruntime_step, "openvino": openvino_step}


def main(peer, model, records, batch, batches, threads, output):
    batch, batches = int(batch), int(batches)
    rows = np.zeros((batch, Path(records).stat().st_size // (4 * batch * batches)), np.float32)
    step = STEPS[peer](model, int(threads), rows)
    for _ in range(WARM_UP_RUNS):
        step()
    start = perf_counter()
    with Path(records).open("rb") as source, Path(output).open("wb") as target:
        while source.readinto(rows):
            target.write(step())
    seconds = perf_counter() - start
    print(json.dumps({"seconds": seconds, "peak_rss_bytes": peak_resident_bytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
