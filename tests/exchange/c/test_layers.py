"""Every layer, alone and in random graphs, must train and predict from C with nntcli's bits."""

from pathlib import Path

import pytest

from nntcli.layers.layer import LAYER_TYPES
from nntcli.layers.loss import Labelled
from tests.exchange.c.library import check_model, write_records
from tests.exchange.c.programs import needs
from tests.harness import model_text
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
