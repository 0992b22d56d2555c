"""Incremental inference, other sizes, and indices."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.training.incremental import Incremental
from tests.harness import ROOT, Runner, build, dense, model_text, nntcli, report, source
from tests.marks import sweep
from tests.random_graphs import random_model

EMBEDDED = [source(9), {"name": "e", "type": "embedding", "in_dim": 11, "out_dim": 8}]
SELF_ATTENTION = {
    "name": "a",
    "type": "multi_head_attention",
    "input_layers": "p,p,p",
    "num_heads": 2,
}
TRANSFORMER = [
    *EMBEDDED,
    {"name": "p", "type": "positional_encoding", "max_timestep": 9},
    SELF_ATTENTION | {"causal_mask": True},
    {"type": "addition", "input_layers": "a,p"},
    {"type": "layer_normalization", "axis": 3},
    dense("out", 11, activation="softmax"),
]
CROSS_ATTENTION = SELF_ATTENTION | {"input_layers": "in,memory,memory"}
SEQUENCE_MODELS = [
    [source("9:4"), {"type": "positional_encoding", "max_timestep": 9, "distribute": True}],
    TRANSFORMER,
    [
        *TRANSFORMER[:3],
        SELF_ATTENTION | {"causal_mask": True, "lora_rank": 2},
        dense("out", 11, tied_to="e", lora_rank=2),
    ],
    [
        source("9:4"),
        dense("q", 4),
        {"type": "attention", "input_layers": "q,in", "causal_mask": True},
    ],
    [source("9:4"), source("3:6", "memory"), CROSS_ATTENTION],
    [source("9:4"), source("3:6", "memory"), CROSS_ATTENTION | {"rotary_base": 10}],
    [
        *EMBEDDED,
        *({"type": kind, "unit": 5, "return_sequences": True} for kind in ("lstm", "gru", "rnn")),
    ],
]


@pytest.mark.parametrize("layers", SEQUENCE_MODELS)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("cuts", [range(10), [0, 4, 5, 8, 9]])
def test_increments_equal_the_full_forward_pass(engine, layers, batch, cuts):
    runner = Runner(build(model_text(layers)), engine, batch)
    (whole,), (sequence, *others) = runner.step(Mode.INFER)[1], runner.inputs
    parts = Incremental(runner.model, engine, 9, {b - a for a, b in pairwise(cuts)}, [batch])
    for weight in runner.model.graph.weights:
        parts.array(weight.view)[...] = runner.weights[weight.name]
    axis = 3 if sequence.shape[2] == 1 else 2
    for start, end in [*pairwise(cuts)] * 2:  # the second time, over the first one's caches
        (got,) = parts.run(start, [sequence.take(range(start, end), axis), *others])
        np.testing.assert_allclose(got, whole[:, :, start:end], atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (SELF_ATTENTION | {"input_layers": "e,e,e"}, "it sees later positions. Use `causal_mask"),
        ({"type": "lstm", "unit": 2, "bidirectional": True}, "it looks at later positions"),
        ({"type": "reduce_mean", "axis": 2}, "reduce_mean combines different positions"),
    ],
)
def test_a_model_that_looks_ahead_is_refused(engine, layer, message):
    with pytest.raises(InputError, match=message):
        Incremental(build(model_text([*EMBEDDED, layer])), engine, 9, [1], [1])


def test_a_summary_cannot_be_joined_to_its_sequence(engine):
    layers = [
        *EMBEDDED,
        {"name": "s", "type": "gru", "unit": 8},
        {"type": "add", "input_layers": "e,s"},
    ]
    with pytest.raises(InputError, match="a summary of later ones"):
        Incremental(build(model_text(layers)), engine, 9, [1], [1])


@pytest.mark.parametrize("seed", sweep(range(2000, 2040), quick=6))
def test_a_row_alone_equals_that_row_in_a_batch(engine, seed):
    model = build(random_model(seed), mode=Mode.INFER)
    together, alone = Runner(model, engine, 50), Runner(model, engine, 1)
    alone.inputs = [values[31:32] for values in together.inputs]
    for whole, row in zip(together.step(Mode.INFER)[1], alone.step(Mode.INFER)[1], strict=True):
        np.testing.assert_allclose(row, whole[31:32], atol=1e-5)


def test_the_transformer_example_learns_to_count(folder):
    model, weights = ROOT / "configs" / "counting.yaml", ("--weights", "w.safetensors")
    assert report("train", model, "--save", weights[1])["test"]["accuracy"] > 0.93
    assert (
        nntcli("infer", model, *weights, "--prompt", "2,7", "--generate", 6).stdout
        == "2 7 12 17 22 3 8 13\n"
    )
    np.save("prompts", [[0, 1, 2], [20, 23, 2], [5, 9, 13]])
    nntcli(
        "infer",
        model,
        *weights,
        "--input",
        "prompts.npy",
        "--generate",
        2,
        "--output",
        "out.npy",
        "--batch-size",
        2,
    )
    assert np.load("out.npy")[:, 3:].tolist() == [[3, 4], [5, 8], [17, 21]]
    assert (
        "'max_timestep' is 16"
        in nntcli("infer", model, *weights, "--prompt", "1", "--generate", 17, status=2).stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "epochs", "accuracy"), [("fashion_rows", 3, 0.75), ("two_heads", 60, 0.95)]
)
def test_the_other_examples_learn(name, epochs, accuracy):
    result = report("train", ROOT / "configs" / f"{name}.yaml", "--no-save", "--epochs", epochs)
    assert result["test"]["accuracy"] > accuracy


@pytest.mark.parametrize(
    ("shape", "other", "layer"),
    sweep(
        [
            ("2:6:6", (2, 9, 11), {"type": "conv2d", "filters": 3, "kernel_size": 3}),
            ("1:6:4", (15, 4), {"type": "gru", "unit": 3, "return_sequences": True}),
        ],
        quick=1,
    ),
)
def test_other_sizes_are_planned_anew_with_the_same_weights(folder, random, shape, other, layer):
    text = model_text([source(shape), layer], model={"loss": "mse"}, train_set={"path": "data.npz"})
    Path("model.yaml").write_text(text)
    (x_port,), (y_port,), *_ = build(text).ports
    x = random.normal(size=(5, *other))
    small = x.reshape(5, -1, *other[-2:])[:, :, : x_port.shape[1], : x_port.shape[2]]
    np.savez("data", x=small, y=np.zeros((5, *y_port.shape)))
    np.save("large", x)
    nntcli("train")
    nntcli("infer", "--input", "data.npz", "--output", "small.npy")
    assert (
        "[in] is planned for"
        in nntcli("infer", "--input", "large.npy", "--output", "out.npy").stderr
    )
    np.testing.assert_allclose(
        np.load("out.npy")[:, :, : y_port.shape[1], : y_port.shape[2]],
        np.load("small.npy"),
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("between", "row", "message"),
    sweep(
        [
            ([], [2, 0, 0], None),
            ([], [0, 5, 0], "data.npz[x], row 38: the value 5 is not an index from 0 to 4"),
            ([], [-1, 0, 0], "row 38: the value -1 is not an index from 0 to 2"),
            (
                [{"type": "pow", "exponent": 2}],
                [2, 0, 0],
                "row 38: an index that the model receives or works out is not from 0 to 2",
            ),
        ],
        quick=2,
    ),
)
def test_an_index_out_of_range_is_refused_with_its_row(folder, between, row, message):
    layers = [
        source(3),
        *between,
        {"name": "s", "type": "split", "axis": 3},
        {"name": "a", "type": "embedding", "in_dim": 3, "out_dim": 1, "input_layers": "s(0)"},
        {"name": "b", "type": "embedding", "in_dim": 5, "out_dim": 1, "input_layers": "s(1)"},
        {"type": "addition", "input_layers": "a,b,s(2)"},
    ]
    Path("model.yaml").write_text(
        model_text(layers, model={"loss": "mse"}, train_set={"path": "data.npz"})
    )
    x = np.tile([1, 1, -99.0], (50, 1))
    x[37] = row
    np.savez("data", x=x, y=np.zeros(50))
    assert (message or "") in nntcli("train", status=2 if message else 0).stderr


def test_a_mask_may_hold_minus_infinity_and_one_label_feeds_every_head(folder, random):
    attend = SELF_ATTENTION | {"input_layers": "in,in,in,mask"}
    layers = [source("3:4"), source("3:3", "mask"), attend, dense("h1", 2), dense("h2", 2, "a")]
    Path("model.yaml").write_text(
        model_text(layers, model={"loss": "mse"}, train_set={"path": "data.npz"})
    )
    x, y = random.normal(size=(7, 12)), random.normal(size=(7, 6))
    mask = np.where(random.random((7, 9)) < 0.5, -np.inf, 0)
    np.savez("data", **{"in": x, "mask": mask, "y": y})
    np.float32(np.hstack([x, mask, y])).tofile("data.dat")
    raw = "--set=train_set.path=data.dat", "--set=model.label_layers=h1"
    assert (
        report("train")["epochs"][0]["train_loss"]
        == report("train", *raw)["epochs"][0]["train_loss"]
        > 0
    )
    np.savez("data", **{"in": x - np.inf, "mask": mask, "y": y})
    assert "row 1: the value -inf is not a finite" in nntcli("train", status=2).stderr
