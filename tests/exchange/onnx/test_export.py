"""Exports are checked against ONNX Runtime, and must import back unchanged."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from nntcli import Network
from nntcli.graph.lowering import Mode
from nntcli.layers.activation import FUNCTIONS
from nntcli.layers.layer import LAYER_TYPES
from tests.exchange.onnx.graphs import assert_close, imported, predict, run_onnx
from tests.harness import ROOT, build, dense, model_text, nntcli, source
from tests.layers.test_attention import HEAD_KEYS
from tests.layers.test_every_type import CASES
from tests.layers.test_images import IMAGE_LAYERS
from tests.layers.test_recurrent import BIDIRECTIONAL_LAYERS
from tests.marks import sweep
from tests.random_graphs import random_model

pytestmark = pytest.mark.usefixtures("folder")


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


@pytest.mark.parametrize("kind", sorted({each.type for each in LAYER_TYPES.values()}))
def test_every_type_of_layer_exports(random, kind):
    before, keys = CASES[kind]
    text = model_text([*before, {"name": "tested", "type": kind, **keys}])
    inputs = []
    for port in build(text, mode=Mode.INFER).ports.inputs:
        # Numbers from 0 to 4 are also valid as the indices of a lookup.
        inputs.append(4 * random.random((5, *port.shape)))
    check_export(text, random, inputs)


@pytest.mark.parametrize("seed", sweep(range(1, 80, 2), quick=6))
def test_random_models_go_there_and_back(random, seed):
    check_export(random_model(seed, dropout_rate=0.3), random)


@pytest.mark.parametrize(
    "layers",
    [
        *([source("2:9"), dense("a", 9, activation=name)] for name in FUNCTIONS),
        [source("2:3:4") | {"normalization": True, "standardization": "nntrainer"}],
        [source(5), {"type": "log_softmax"}, {"type": "rescale", "scale": 3, "offset": -1}],
        [source(900), {"type": "log_mel", "sample_rate": 11025, "min_frequency": 62.5}],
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
        [source("2:4"), {"type": "ensemble_dense", "members": 3, "unit": 5}],
        [source(4), {"type": "cast", "tensor_dtype": "fp16"}],
        *([source("2:5:7"), layer] for layer in IMAGE_LAYERS),
        *([source("5:3"), layer] for layer in BIDIRECTIONAL_LAYERS),
        *(
            [source("9:16"), {"type": "multi_head_attention", "num_heads": 4, **keys}]
            for keys in HEAD_KEYS
        ),
        *([source("5:3"), {"type": "sequence_pooling", "pooling": p}] for p in ("first", "last")),
    ],
    ids=lambda layers: "-".join(map(str, layers[-1].values())),
)
def test_single_layers(random, layers):
    check_export(model_text(layers), random)


def test_blocks_share_their_tables_of_angles_and_their_causal_mask(random):
    attend = {"type": "multi_head_attention", "causal_mask": True, "rotary_base": 100}
    check_export(model_text([source("11:4"), attend, attend, attend]), random)
    tables = [each for each in onnx.load("model.onnx").graph.initializer if 11 in each.dims]
    assert len(tables) == 3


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


@pytest.mark.parametrize("seed", sweep(range(2, 60, 2), quick=4))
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


@pytest.mark.slow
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
