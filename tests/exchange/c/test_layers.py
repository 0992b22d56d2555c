"""Every layer, alone and in random graphs, must train and predict from C with nntcli's bits."""

from pathlib import Path

import pytest

from nntcli.layers.layer import LAYER_TYPES
from nntcli.layers.loss import Labelled
from tests.exchange.c.library import Library, check_model, write_records
from tests.exchange.c.programs import export_object, needs
from tests.harness import dense, model_text, source
from tests.layers.test_ensembles import TABLE_MODEL
from tests.layers.test_every_type import CASES, KINDS
from tests.marks import sweep
from tests.random_graphs import random_model

pytestmark = needs("cc")

TRAIN_SET = {"path": "train.dat"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer(folder, random, kind):
    before, keys = CASES[kind]
    layers = [*before, {"name": "tested", "type": kind, **keys}]
    model = {"loss": "none" if issubclass(LAYER_TYPES[kind], Labelled) else "mse", "batch_size": 3}
    Path("model.yaml").write_text(model_text(layers, model=model, train_set=TRAIN_SET))
    check_model(*write_records(random, 6))


@pytest.mark.parametrize("seed", sweep(range(16), quick=2))
def test_a_random_graph(folder, random, seed):
    Path("model.yaml").write_text(random_model(seed, dropout_rate=0.2, train_set=TRAIN_SET))
    check_model(*write_records(random, 64), seed=seed)


def test_an_ensemble(folder, random):
    model = {"loss": "cross", "batch_size": 5}
    Path("model.yaml").write_text(model_text(TABLE_MODEL, model=model, train_set=TRAIN_SET))
    check_model(*write_records(random, 10))


FIRST_LAYERS = [
    ("1:1:37", {"type": "fully_connected", "unit": 3}),
    ("1:5:131", {"type": "fully_connected", "unit": 70}),
    ("3:9:11", {"type": "conv2d", "filters": 20, "kernel_size": 3, "stride": 2}),
    ("1:9:11", {"type": "conv2d", "filters": 5, "kernel_size": 5}),
    ("1:13:13", {"type": "conv2d", "filters": 1, "kernel_size": 3, "padding": "same"}),
    ("33:1:1", {"type": "conv2d", "filters": 17, "kernel_size": 1}),
    ("33:7:7", {"type": "conv2d", "filters": 33, "kernel_size": 3, "padding": "same"}),
    ("1:7:19", {"type": "lstm", "unit": 18}),
    ("1:11:18", {"type": "multi_head_attention", "num_heads": 2}),
]


@pytest.mark.parametrize(("shape", "layer"), sweep(FIRST_LAYERS, quick=1))
@pytest.mark.parametrize("batch", [1, 35])
def test_a_product_stays_within_the_array_that_it_reads(folder, random, shape, layer, batch):
    model = {"loss": "mse", "batch_size": batch}
    layers = [source(shape), layer]
    Path("model.yaml").write_text(model_text(layers, model=model, train_set=TRAIN_SET))
    check_model(*write_records(random, 2 * batch))


def test_unscaled_inputs_take_no_memory_in_the_instance(folder):
    layers = [source("1:1:4096"), dense("out", 1)]
    Path("model.yaml").write_text(model_text(layers, model={"loss": "mse", "batch_size": 256}))
    export_object()
    with Library() as net:
        shared_bytes, _ = net.numbers(r"MEMORY_BYTES\(threads\)")
    assert shared_bytes < 256 * 4096  # a quarter of a batch's bytes
