"""Token numbers stay integers from the file to the lookup."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from nntcli import InputError, Network
from nntcli.data.arrays.source import open_dataset
from nntcli.graph.lowering import Mode
from tests.harness import build, check_against_reference, dense, model_text, runner_for, source

LARGE = 2**24 + 1  # float32 rounds it


def table(name="table", entries=9, **keys):
    return {"name": name, "type": "embedding", "in_dim": entries, "out_dim": 1, **keys}


def two_tables(second):
    split = {"name": "ids", "type": "split", "axis": 3}
    join = {"type": "addition", "input_layers": "a,b"}
    return [source(2), split, table("a", input_layers="ids(0)"), second, join]


BOTH_LOOKED_UP = two_tables(table("b", input_layers="ids(1)"))
GATHER = {"type": "gather", "axis": 3, "input_layers": "x,i"}


@pytest.mark.parametrize(
    ("layers", "dtypes"),
    [
        ([table(input_shape=3)], ["int32"]),
        ([source("1:3:1"), {"type": "flatten"}, table()], ["int32"]),
        (BOTH_LOOKED_UP, ["int32"]),
        ([source(4, "x"), source(2, "i"), GATHER], ["float32", "int32"]),
        (two_tables(dense("b", 1, "ids(1)")), ["float32"]),
        ([source(3) | {"normalization": True}, table()], ["float32"]),
        ([source(3), dense("computed", 2, trainable=False), table()], ["float32"]),
    ],
)
def test_only_inputs_of_nothing_but_indices_are_integers(layers, dtypes):
    step = build(model_text(layers)).step(Mode.INFER, 2)
    assert [view.tensor.dtype.name for view in step.inputs] == dtypes


def test_tables_behind_a_split_of_integers_learn(engine):
    check_against_reference(runner_for(engine, *BOTH_LOOKED_UP))


@pytest.mark.parametrize("dtype", ["<i8", "<i4", ">i4", "<u4", "<f8"])
def test_large_indices_are_read_exactly(folder, reader, dtype):
    np.savez("a.npz", x=np.array([[5], [LARGE]], dtype), y=np.zeros(2))
    layers = [table(entries=LARGE + 1, input_shape=1)]
    loaded = reader.train(None, model_text(layers, model={"loss": "mse"}), path="a.npz")
    assert loaded.x == [[5], [LARGE]]


def test_an_index_beside_real_numbers_must_fit_float32(folder, reader):
    layers = two_tables(dense("b", 1, "ids(1)"))
    layers[2]["in_dim"] = LARGE + 1
    with pytest.raises(InputError, match=f"line 3, column 'a': the value {LARGE} is not an index"):
        reader.train(f"a,b,y\n5,0.5,1\n{LARGE},0.5,2\n", model_text(layers, model={"loss": "mse"}))


def test_the_fingerprint_is_the_same_for_integers_and_floats(folder):
    layers, fingerprints = [table(input_shape=2), dense("out", 3, activation="softmax")], set()
    for dtype in ("<i8", "<i4", "<u2", "<f4", "<f8"):
        np.savez("a.npz", x=np.array([[5, 8]], dtype), y=np.array([[0, 2]], dtype))
        data = {"path": str(Path("a.npz").absolute())}
        model = build(model_text(layers, model={"loss": "cross"}, train_set=data))
        with ExitStack() as files:
            dataset = open_dataset(model.spec.data["train_set"], model.ports, files)
            fingerprints.add(dataset.fingerprint)
    assert len(fingerprints) == 1


def test_predict_takes_every_index_of_a_large_table_and_no_other(folder):
    Path("model.yaml").write_text(model_text([source(1), table(entries=LARGE + 1)]))
    with Network("model.yaml") as network:
        rows = network.get_weights()["table:Embedding"][[0, LARGE], 0].tolist()
        assert network.predict([[0], [LARGE]]).ravel().tolist() == rows
        assert network.predict([[0.9], [LARGE + 0.9]]).ravel().tolist() == rows
        for index in (LARGE + 1, 2**32 + 1, -0.5, np.nan, 1e30):
            with pytest.raises(InputError, match=f"sample 1: .* from 0 to {LARGE}"):
                network.predict([[0], [index]])
