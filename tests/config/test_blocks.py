from pathlib import Path

import numpy as np
import pytest

from nntcli.config.load import load_spec
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.model import Model
from tests.harness import PLAIN_SGD, Runner, build, dense, model_text, source

RESIDUAL = """
[x]
type = input
[inner]
type = fully_connected
unit = 4
[outer]
type = fully_connected
unit = 4
[sum]
type = addition
input_layers = outer, x
"""
CELL = [
    source(3, "x"),
    source(5, "h"),
    source(5, "c"),
    {"name": "cell", "type": "lstmcell", "unit": 5, "input_layers": "x,h,c"},
]


def load(*layers):
    Path("block.ini").write_text(RESIDUAL)
    Path("cell.yaml").write_text(model_text(CELL))
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD))
    return Model(load_spec(Path("model.yaml")), None, 3)


def same_training(engine, model, twin):
    runners = [Runner(each, engine, 3) for each in (model, twin)]
    pairs = list(
        zip(*([w for w in r.model.graph.weights if w.is_trained] for r in runners), strict=True)
    )
    for weight in model.graph.weights:
        runners[0].array(weight.view)[...] *= weight.is_trained  # zero states
    for own, other in pairs:
        runners[1].array(other.view)[...] = runners[0].array(own.view)
    runners[1].inputs, runners[1].labels = runners[0].inputs, runners[0].labels
    assert runners[0].step()[0] == pytest.approx(runners[1].step()[0], rel=1e-5)
    for own, other in pairs:
        np.testing.assert_allclose(
            runners[0].array(own.view), runners[1].array(other.view), rtol=1e-4, atol=1e-5
        )


def test_a_block_is_written_once_and_used_eight_times(folder, engine):
    blocks = [
        {
            "name": f"b{n}",
            "backbone": "block.ini",
            "scope": True,
            "activation": "tanh",
            "inner.unit": n + 1,
        }
        for n in range(8)
    ]
    written, last = [source(4)], "in"
    for n in range(8):
        written += [
            dense(f"i{n}", n + 1),
            dense(f"o{n}", 4),
            {
                "name": f"s{n}",
                "type": "addition",
                "input_layers": [f"o{n}", last],
                "activation": "tanh",
            },
        ]
        last = f"s{n}"
    model = load(source(4), *blocks)
    assert model.graph.weights[-1].name == "b7/outer:bias"
    same_training(
        engine, model, build(model_text(written, model={"loss": "mse"}, optimizer=PLAIN_SGD))
    )


def test_blocks_take_inputs_and_can_share_their_weights(folder):
    twins = [
        {"name": n, "backbone": "block.ini", "shared_from": "twin", "input_layers": f"{n}_in"}
        for n in "ab"
    ]
    model = load(
        source(4, "a_in"), source(4, "b_in"), *twins, {"type": "subtract", "input_layers": "a,b"}
    )
    assert [weight.name for weight in model.graph.weights][::2] == [
        "twin/inner:weight",
        "twin/outer:weight",
    ]


@pytest.mark.parametrize("as_sequence", [False, True])
def test_an_unrolled_cell_is_the_sequence_layer(folder, engine, as_sequence):
    loop = {
        "name": "loop", "backbone": "cell.yaml", "unroll_for": 6, "input_is_sequence": "x",
        "recurrent_input": "h,c", "recurrent_output": "cell(0),cell(1)", "as_sequence": as_sequence,
    }  # fmt: skip
    layers = [source("6:3"), {"type": "lstm", "unit": 5, "return_sequences": as_sequence}]
    model = load(source("6:3"), loop)
    assert len(model.plan(Mode.INFER, 1).step.outputs) == 1
    same_training(
        engine, model, build(model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD))
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"iner.unit": 2}, "the backbone has no layer 'iner'. Did you mean 'inner'?"),
        ({"scope": True, "input_layers": "in,in"}, "the block has only these inputs: x"),
        ({"unroll_for": 2, "recurrent_input": "y", "recurrent_output": "sum"}, "'y' cannot be in"),
        ({"unroll_for": 10**9}, "at most 10,000 layers"),
    ],
)
def test_mistakes(folder, keys, message):
    with pytest.raises(InputError, match=message):
        load(source(4), {"name": "b", "backbone": "block.ini", **keys})


def test_a_block_can_share_an_outer_layers_weights(folder):
    block = {"name": "b", "backbone": "block.ini", "scope": True, "inner.shared_from": "first"}
    names = {weight.name for weight in load(source(4), dense("first", 4), block).graph.weights}
    assert names == {"first:weight", "first:bias", "b/outer:weight", "b/outer:bias"}


def test_an_unscoped_backbone_takes_an_input_and_keeps_its_own_activation(folder):
    keys = {"input_layers": "first", "sum.activation": "relu", "activation": "tanh"}
    nodes = load(source(4), dense("first", 4), {"backbone": "block.ini", **keys}).graph.nodes
    assert nodes["x"].needs_derivative
    assert nodes["sum/activation_realized"].function == "relu"
