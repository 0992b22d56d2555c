"""The onnx package's own cases: each is imported rightly or refused, and none crashes."""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.exchange.onnx.importing.operators.registry import IMPORTERS

pytestmark = pytest.mark.usefixtures("folder")


def variants(case):
    """The case as it is; and as in a real model, with weights for all inputs but the first, and
    then also with one output."""
    inputs, outputs = (
        [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]
        for values in case.data_sets[0]
    )
    yield case.model, inputs, outputs
    are_tensors = all(isinstance(x, np.ndarray | np.generic) for x in inputs)
    if len(inputs) > 1 and are_tensors and len(case.model.graph.node) == 1:
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        for port, x in zip(model.graph.input[1:], inputs[1:], strict=True):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), port.name))
        model.ir_version = max(model.ir_version, 4)  # from which on a weight need not be an input
        del model.graph.input[1:]
        yield model, inputs[:1], outputs
        if len(outputs) > 1:
            del model.graph.output[1:]
            yield model, inputs[:1], outputs[:1]


def outcome(model, inputs, expected):
    onnx.save(model, "case.onnx")
    try:
        import_onnx(Path("case.onnx"), Path("case.yaml"), {}, None, lambda notice: None)
    except InputError as error:
        assert error.where == "case.onnx"
        return "refused"
    node = model.graph.node[0]
    layout = next((each.i for each in node.attribute if each.name == "layout"), 0)
    if node.op_type in ("RNN", "GRU", "LSTM") and not layout:  # the batch is not first there
        inputs, expected = ([np.moveaxis(x, -2, 0) for x in each] for each in (inputs, expected))
    used = {name for node in model.graph.node if node.op_type != "Shape" for name in node.input}
    ports = zip(model.graph.input, inputs, strict=True)
    samples = [x.astype(np.float32).reshape(len(x), -1) for port, x in ports if port.name in used]
    with Network("case.yaml", "case.safetensors", threads=1) as network:
        got = network.predict(*samples)
    for path in Path().glob("case.*"):
        path.unlink()
    for y, right in zip(got if isinstance(got, list) else [got], expected, strict=True):
        tolerance = 1e-4 if right.dtype.itemsize > 2 or right.dtype.kind in "iu" else 1e-2
        right = right.astype(np.float64).reshape(len(right), -1)
        y = y.reshape(len(y), -1)
        if y.shape != right.shape or not np.allclose(y, right, tolerance, tolerance, True):
            return "wrong"
    return "right"


@pytest.mark.slow
def test_each_case_is_right_or_refused():
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose
        cases = collect_testcases()
    names, shown = defaultdict(list), set()
    for case in cases:
        for model, inputs, outputs in variants(case):
            result = outcome(model, inputs, outputs)
            names[result].append(case.name)
            if result == "right":
                shown.update(node.op_type for node in model.graph.node)
    print({result: len(each) for result, each in names.items()})
    assert names["wrong"] == []
    # No case of these has a batch axis and a form that a layer has.
    assert set(filter(onnx.defs.has, IMPORTERS)) - shown <= {"Gather", "Mish", "Sum"}
