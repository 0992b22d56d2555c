"""Whole networks as other tools write them, and the report of what cannot be imported."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto

from nntcli import InputError
from tests.exchange.onnx.graphs import assert_close, imported, run_onnx, write_graph
from tests.harness import nntcli

pytestmark = pytest.mark.usefixtures("folder")


def mobile_net(w):
    """As PyTorch writes one, with x.view(x.size(0), -1) at its end."""
    return [
        ("Conv", [None, w(8, 3, 3, 3), w(8)], {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        ("Clip", [None, np.array(0), np.array(6)], {}),
        ("Conv", [None, w(8, 1, 3, 3)], {"group": 8, "auto_pad": "SAME_UPPER"}),
        ("BatchNormalization", [None, w(8), w(8), w(8), abs(w(8)) + 0.5], {"epsilon": 0.01}),
        ("Add", [None, "v1"], {}),
        ("MaxPool", [None], {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}),
        ("ReduceMean", [None], {"axes": [-1, -2]}),
        ("Shape", [None], {"end": 1}),
        ("Concat", [None, [-1]], {"axis": 0}),
        ("Reshape", ["v6", None], {}),
        ("Gemm", [None, w(5, 8), w(5)], {"transB": 1, "alpha": 0.5, "beta": 2.0}),
    ]


@pytest.mark.parametrize(
    ("shape", "steps"),
    [
        ((3, 12, 12), mobile_net),
        (
            (6,),
            lambda w: [
                ("MatMul", [None, w(6, 4)], {}),
                ("Add", [w(4), None], {}),
                ("Div", [w(1, 4), None], {}),
                ("LogSoftmax", [None], {}),
            ],
        ),
        (
            (2, 9),
            lambda w: [
                ("Conv", [None, w(4, 2, 3)], {"dilations": [2], "pads": [2, 0]}),
                ("Relu", [None], {}),
                ("Sigmoid", [None], {}),
                ("AveragePool", [None], {"kernel_shape": [2]}),
                ("Transpose", [None], {"perm": [0, 2, 1]}),
                ("LayerNormalization", [None, w(4)], {}),
                ("Softmax", [None], {}),
            ],
        ),
        (
            (2, 4, 4),
            lambda w: [
                ("ConvTranspose", [None, w(2, 3, 2, 2)], {"strides": [2, 2]}),
                ("Tanh", [None], {}),
                ("Concat", [None, "v0"], {"axis": 1}),
                ("Mul", [None, w(6, 1, 1)], {}),
                ("GlobalMaxPool", [None], {}),
                ("Flatten", [None], {}),
            ],
        ),
    ],
)
def test_graphs_as_others_write_them(random, shape, steps):
    write_graph("net.onnx", ["batch", *shape], steps(lambda *sizes: random.normal(size=sizes)))
    x = 3 * random.normal(size=(3, *shape))
    assert_close(imported("net.onnx", x.reshape(3, -1)), run_onnx("net.onnx", x))


def test_an_embedding_and_an_open_size(random):
    steps = [("Gather", [random.normal(size=(9, 4)), None], {}), ("ReduceSum", [None, [1]], {})]
    write_graph("net.onnx", [1, "length"], steps, kind=TensorProto.INT64)
    x = random.integers(9, size=(1, 5))
    with pytest.raises(InputError, match="--input-shape"):
        imported("net.onnx", x)
    assert_close(imported("net.onnx", x, shape=(1, 1, 5)), run_onnx("net.onnx", x))
    write_graph("net.onnx", [1, 4], steps, kind=TensorProto.INT64)
    with pytest.raises(InputError, match="has the fixed size 4"):
        imported("net.onnx", x, shape=(1, 1, 5))


def test_only_the_operator_at_fault_is_named():
    pool = {"kernel_shape": [2, 2], "dilations": [2, 2]}
    steps = [
        ("MaxPool", [None], pool),
        ("Unsqueeze", [None, [1]], {}),
        ("Transpose", [None], {"perm": [0, 2, 1, 3, 4]}),
        ("Flatten", [None], {}),
    ]
    write_graph("net.onnx", [1, 4, 7, 7], steps)
    listed = nntcli("import", "net.onnx", status=2).stderr
    assert "MaxPool with dilation" in listed
    assert "Flatten" not in listed


@pytest.mark.slow
def test_all_that_cannot_be_mapped_is_listed_and_nothing_is_written():
    steps = [
        ("Erf", [None], {}),
        ("Elu", [None], {"alpha": 0.2}),
        ("Erf", [None], {}),
        ("Softmax", [None], {"axis": 0}),
        ("Resize", [None, "", np.array([1, 1, 2, 2])], {"mode": "cubic"}),
        ("Reshape", [None, [-1, 4]], {}),
    ]
    write_graph("net.onnx", ["batch", 2, 4, 4], steps)
    lines = nntcli("import", "net.onnx", status=2).stderr.splitlines()
    assert [line.removeprefix("Error: net.onnx: no layer can run ") for line in lines] == [
        "Erf: node0, node2",
        "Elu with alpha = 0.2: node1",
        "Softmax along the batch: node3",
        "Resize with the mode cubic: node4",
        "Reshape that moves the batch axis: node5",
    ]
    for content in (b"", b"not a model", Path("net.onnx").read_bytes()[:-9]):
        Path("net.onnx").write_bytes(content)
        assert "not a valid ONNX model" in nntcli("import", "net.onnx", status=2).stderr
    assert [path.name for path in Path().iterdir()] == ["net.onnx"]


@pytest.mark.slow
def test_scaling_stays_with_the_weights_through_the_commands(random):
    write_graph(
        "net.onnx", ["batch", 3, 12, 12], mobile_net(lambda *sizes: random.normal(size=sizes))
    )
    nntcli("import", "net.onnx", "--mean", "1,2", status=2)
    nntcli("import", "net.onnx", "--scale", 0.01, "--mean", "0.4,0.5,0.6", "--std", 0.25)
    np.save("x.npy", x := random.integers(256, size=(4, 3, 12, 12), dtype=np.uint8))
    expected = run_onnx("net.onnx", (x * 0.01 - np.reshape([0.4, 0.5, 0.6], (3, 1, 1))) / 0.25)
    nntcli("infer", "--input", "x.npy", "--output", "y.npy")
    nntcli("export", "--output", "out.onnx")
    for got in ([np.load("y.npy")], run_onnx("out.onnx", x), imported("out.onnx", x)):
        assert_close(got, expected)
    Path("model.yaml").write_text(edited := Path("model.yaml").read_text() + "# mine\n")
    nntcli("import", "net.onnx", status=2)
    assert Path("model.yaml").read_text() == edited
