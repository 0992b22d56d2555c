"""Writes ONNX graphs, and runs them in ONNX Runtime and in nntcli."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.config.load import load_spec
from nntcli.config.values import Shape


def run_onnx(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options)
    ports = zip(session.get_inputs(), inputs, strict=True)
    kinds = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    return session.run(None, {port.name: x.astype(kinds[port.type]) for port, x in ports})


def predict(network, *inputs):
    outputs = network.predict(*inputs)
    return outputs if isinstance(outputs, list) else [outputs]


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.size == b.size
        np.testing.assert_allclose(
            a.ravel(), b.ravel(), atol=1e-4 * max(1, abs(b[b > -1e38]).max())
        )


def imported(path, *inputs, shape=None):
    for old in Path().glob("back.*"):
        old.unlink()
    import_onnx(Path(path), Path("back.yaml"), {}, shape, print)
    with Network("back.yaml", "back.safetensors", threads=1) as network:
        network.export("again.onnx")
        return predict(network, *inputs)


def write_graph(path, shape, steps, opset=17, kind=TensorProto.FLOAT):
    """Each step is an operator, its inputs and its attributes. `None` is the last result."""
    nodes, constants = [], []
    for number, (op, inputs, attributes) in enumerate(steps):
        names = []
        for k, each in enumerate(inputs):
            if isinstance(each, np.ndarray | np.generic | list):
                array = np.asarray(each, np.float32 if isinstance(each, np.ndarray) else None)
                constants.append(
                    numpy_helper.from_array(
                        array,
                        each := f"m{number}.{'bias' if k > 1 else 'weight'}{k if k > 2 else ''}",
                    )
                )
            last = f"v{number - 1}" if number else "x"
            names.append(last if each is None else each)
        nodes.append(helper.make_node(op, names, [f"v{number}"], f"node{number}", **attributes))
    ends = [helper.make_empty_tensor_value_info(f"v{len(steps) - 1}")]
    graph = helper.make_graph(
        nodes, "g", [helper.make_tensor_value_info("x", kind, shape)], ends, constants
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])
    onnx.save(onnx.shape_inference.infer_shapes(model, data_prop=True), path)


def step(kind, *inputs, **attributes):
    """Applied to the last result."""
    return kind, [None, *inputs], attributes


def layer_types():
    return [section.type for section in load_spec(Path("back.yaml")).layers]


def predict_at_another_size(x):
    """As `infer` does. None if that size is refused."""
    text = Path("back.yaml").read_text()
    old = load_spec(Path("back.yaml")).layers[0].entries["input_shape"].text
    new = text.replace(f"input_shape: {old}", f"input_shape: {Shape.of(x.shape[1:])}")
    Path("other.yaml").write_text(new)
    try:
        with Network("other.yaml", "back.safetensors", threads=1) as network:
            return [network.predict(x)]
    except InputError as error:
        assert "is right only for" in error.cause
        return None
