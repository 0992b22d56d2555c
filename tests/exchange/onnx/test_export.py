"""ONNX Runtime is the judge of both directions."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.exchange.onnx.export import EXPORTERS
from nntcli.layers.activation import FUNCTIONS
from nntcli.layers.layer import LAYER_TYPES
from tests.harness import ROOT, dense, model_text, nntcli, source
from tests.layers.test_layers import BIDIRECTIONAL_LAYERS, IMAGE_LAYERS
from tests.random_graphs import random_model

pytestmark = pytest.mark.usefixtures("folder")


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


def check_export(text, random, inputs=None):
    Path("model.yaml").write_text(text)
    with Network("model.yaml", threads=1) as network:
        weights = {n: random.normal(0, 0.5, w.shape) for n, w in network.get_weights().items()}
        network.set_weights({n: 0.5 + abs(w) if "variance" in n else w for n, w in weights.items()})
        inputs = inputs or [
            random.normal(size=(5, *port.shape)) for port in network._model.ports.inputs
        ]
        expected = predict(network, *inputs)
        network.export("model.onnx")
    onnx.checker.check_model("model.onnx", full_check=True)
    got = run_onnx("model.onnx", *inputs)
    assert [each.shape for each in got] == [each.shape for each in expected]
    assert_close(got, expected)
    assert_close(run_onnx("model.onnx", *(x[:1] for x in inputs)), [y[:1] for y in expected])
    assert_close(imported("model.onnx", *inputs), expected)
    assert Path("again.onnx").read_bytes() == Path("model.onnx").read_bytes()
    return inputs, expected


def test_every_layer_exports():
    assert {kind.type for kind in LAYER_TYPES.values()} == set(EXPORTERS)


@pytest.mark.parametrize("seed", range(1, 80, 2))
def test_random_models_go_there_and_back(random, seed):
    check_export(random_model(seed, dropout_rate=0.3), random)


@pytest.mark.parametrize(
    "layers",
    [
        *([source("2:9"), dense("a", 9, activation=name)] for name in FUNCTIONS),
        [source("2:3:4") | {"normalization": True, "standardization": "nntrainer"}],
        [source(5), {"type": "log_softmax"}, {"type": "rescale", "scale": 3, "offset": -1}],
        [source(5), {"type": "centroid_knn", "num_class": 6}],
        [
            source("2:3:4"),
            {"name": "w", "type": "weight", "dim": "4:5"},
            {"type": "matmul", "input_layers": "in,w"},
        ],
        [
            source("5:3"),
            {
                "type": "lstm",
                "unit": 4,
                "bidirectional": True,
                "return_sequences": True,
                "hidden_state_activation": "mish",
            },
        ],
        [source("5:3"), {"type": "gru", "unit": 4, "reset_after": False, "disable_bias": True}],
        [
            source(4),
            {
                "type": "zoneout_lstmcell",
                "unit": 4,
                "input_layers": "in,in,in",
                "cell_state_zoneout_rate": 0.3,
            },
        ],
        [source(4), {"type": "cast", "tensor_dtype": "fp16"}],
        *([source("2:5:7"), layer] for layer in IMAGE_LAYERS),
        *([source("5:3"), layer] for layer in BIDIRECTIONAL_LAYERS),
    ],
    ids=lambda layers: "-".join(map(str, layers[-1].values())),
)
def test_single_layers(random, layers):
    check_export(model_text(layers), random)


def test_indices_masks_and_lengths(random):
    layers = [
        source(4, "tokens"),
        {"name": "e", "type": "embedding", "in_dim": 7, "out_dim": 6},
        source("4:4", "mask"),
        {"name": "a", "type": "multi_head_attention", "input_layers": "e,e,e,mask", "num_heads": 2},
        source(1, "length"),
        dense("q", 3, "length", weight_initializer="zeros") | {"input_layers": "tokens"},
        {"type": "mol_attention", "unit": 2, "mol_k": 3, "input_layers": "q,a,q,length"},
    ]
    mask = np.where(random.random((3, 1, 4, 4)) < 0.6, -np.inf, 0)
    mask[0, 0, 1] = -np.inf
    lengths = np.float32([2, 3, 1]).reshape(3, 1, 1, 1)
    lengths[1] = np.int32(3).view(np.float32)
    check_export(model_text(layers), random, [random.random((3, 1, 1, 4)) * 7, mask, lengths])


@pytest.mark.parametrize("seed", range(2, 60, 2))
def test_convnets_import_from_their_operators_alone(random, seed):
    text = random_model(seed).replace('"normalization": true', '"normalization": false')
    inputs, expected = check_export(text, random)
    model = onnx.load("model.onnx")
    del model.metadata_props[:]
    onnx.save(model, "plain.onnx")
    assert_close(imported("plain.onnx", *inputs), expected)


def test_a_graph_that_was_edited_is_not_taken_from_its_metadata(random):
    inputs, expected = check_export(
        model_text([source(3), dense("a", 9, activation="relu")]), random
    )
    model = onnx.load("model.onnx")
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Tanh"
    onnx.save(model, "edited.onnx")
    assert_close(got := imported("edited.onnx", *inputs), run_onnx("edited.onnx", *inputs))
    assert got[0].min() < 0 == expected[0].min()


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


def test_a_table_model_takes_its_names_and_statistics_along():
    config, weights = ROOT / "configs" / "penguins.yaml", ("--weights", "w.safetensors")
    assert (
        " onnx"
        not in nntcli("train", config, "--save", weights[1], PYTHONPROFILEIMPORTTIME="1").stderr
    )
    nntcli("export", config, *weights, "--output", "p.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("p.onnx").metadata_props}
    assert json.loads(metadata["classes"]) == ["Adelie", "Chinstrap", "Gentoo"]
    gentoo = np.array([1, 0, 0, 46.1, 13.2, 211, 4500, 1, 0]).reshape(1, 1, 1, 9)
    assert run_onnx("p.onnx", gentoo)[0].ravel()[2] > 0.99
    nntcli("import", "p.onnx")
    Path("new.csv").write_text(
        "island,bill_length_mm,bill_depth_mm,flipper_length_mm,body_mass_g,sex\nBiscoe,46.1,13.2,211,4500,female\n"
    )
    assert (
        nntcli("infer", "--input", "new.csv").stdout
        == nntcli("infer", config, *weights, "--input", "new.csv").stdout
    )


def test_an_export_keeps_the_file_that_it_replaces(folder):
    Path("model.yaml").write_text(model_text([source(2), dense("a", 1)]))
    Path("model.onnx").write_bytes(b"the only copy")
    with Network("model.yaml") as network:
        network.export("model.onnx")
        network.export("model.onnx")
    assert [path.read_bytes() for path in folder.glob("*.earlier-*")] == [b"the only copy"]
