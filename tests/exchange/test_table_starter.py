"""The starter for tables: what it learns unedited, how it scales, and its advice."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from nntcli import Network
from nntcli.api.starting import InitRequest, write_starter
from nntcli.config.overrides import parse_override
from nntcli.config.values import Shape
from nntcli.data.listener import Listener
from nntcli.data.task import Target, Task
from nntcli.exchange.starters.choice import design_for
from nntcli.exchange.starters.text import starter_text
from tests.exchange.onnx.graphs import run_onnx
from tests.harness import build, write_columns

pytestmark = pytest.mark.usefixtures("folder")


def init(data, *settings):
    overrides = list(map(parse_override, settings))
    request = InitRequest.checked(Path(data), None, None, overrides, Path("model.yaml"))
    return write_starter(request, Listener())


@pytest.mark.slow
def test_it_finds_a_narrow_peak_despite_outliers_and_exports(random):
    x = random.uniform(-1, 1, (1500, 3)).astype(np.float32)
    y = 1000 + 50 * (abs(x[:, 0] - 0.3) < 0.05) + 10 * x[:, 1]
    x[::50, 2] = 1e30
    np.savez("rows.npz", x=x[:1000], y=y[:1000])
    init("rows.npz")
    with Network("model.yaml", threads=1) as network:
        network.fit()
        predicted = network.predict(x[1000:]).ravel()
        network.export("model.onnx")
    assert np.sqrt(np.mean((predicted - y[1000:]) ** 2)) < 0.4 * y.std()
    (exported,) = run_onnx("model.onnx", x[1000:, None, None])
    np.testing.assert_allclose(exported.ravel(), predicted, atol=0.01)


@pytest.mark.slow
def test_balancing_finds_more_of_a_rare_class(random):
    y = random.random(3000) < 0.04
    x = random.normal(size=(3000, 2)) + y[:, None]
    np.savez("rows.npz", x=x[:2000], y=y[:2000].astype(int))
    recalls = []
    for weighing in ("none", "balanced"):
        Path("model.yaml").unlink(missing_ok=True)
        init("rows.npz", f"model.class_weight={weighing}", "model.epochs=5")
        with Network("model.yaml", threads=1) as network:
            network.fit()
            recalls.append(network.predict(x[2000:][y[2000:]]).argmax(-1).mean())
    assert recalls[0] < 0.3 < 0.6 < recalls[1]


@pytest.mark.parametrize(
    ("samples", "width"),
    [(2, 1), (150, 4), (30_000, 100), (300, 50_000), (10**6, 30), (10**5, 2000)],
)
def test_the_work_and_the_weights_are_bounded(samples, width):
    sets = {"train_set": {"path": Path("rows.npz")}}
    design = design_for(Task(samples, Shape(1, 1, width), Target(2), sets, {}), {})
    model = build(starter_text(design, {}, Path()))
    weights = sum(weight.view.size for weight in model.graph.weights)
    assert weights < max(2.1e6, 130 * width)  # one member needs a weight from each input
    assert weights * samples * model.spec.model.epochs < 7e11


@pytest.mark.parametrize(
    ("rare", "frequencies"), [(44, []), (45, [5]), (800, [100]), (5000, [512])]
)
def test_an_embedding_is_as_fine_as_the_rows_of_other_classes_allow(rare, frequencies):
    counts, sets = {"no": 5000, "yes": rare}, {"train_set": {}}
    task = Task(5000 + rare, Shape(1, 1, 3), Target(2), sets, {}, class_counts=counts)
    layers = yaml.safe_load(starter_text(design_for(task, {}), {}, Path()))["layers"]
    assert [each["max_frequency"] for each in layers if "numbers" in each] == frequencies


def test_another_loss_gets_no_label_smoothing(random):
    np.savez("rows.npz", x=random.normal(size=(50, 3)), y=np.arange(50) % 2)
    init("rows.npz", "model.loss=mse")
    assert "label_smoothing" not in Path("model.yaml").read_text()


@pytest.mark.parametrize(
    "setting",
    [
        "optimizer.type=sgd",
        "optimizer.type=adam",
        "learning_rate_scheduler.type=constant",
        "learning_rate_scheduler.warmup_steps=5",
        "model.validation_split=0",
    ],
)
def test_a_setting_rules_out_the_keys_that_contradict_it(random, setting):
    np.savez("rows.npz", x=random.normal(size=(50, 3)), y=random.normal(size=50))
    init("rows.npz", setting)
    section, key = setting.partition("=")[0].split(".")
    assert key in yaml.safe_load(Path("model.yaml").read_text())[section]


@pytest.mark.parametrize("form", ["names", "numbers", "array", "one-hot"])
@pytest.mark.parametrize(("rare", "is_advised"), [(18, True), (19, False)])
def test_a_rare_class_gets_advice(random, form, rare, is_advised):
    x, y = random.normal(size=(200, 2)), random.permutation(200) < rare
    data, name = "t.csv" if form in ("names", "numbers") else "t.npz", "1"
    if form == "names":
        name, spellings = "fraud", np.where(np.arange(200) % 4, "fraud", "FRAUD")
        write_columns(data, {"x": x[:, 0], "y": np.where(y, spellings, "fine")})
    elif form == "numbers":
        write_columns(data, {"x": x[:, 0], "y": y.astype(int)})
    else:
        np.savez(data, x=x, y=np.eye(2)[y.astype(int)] if form == "one-hot" else y.astype(int))
    remarks = " ".join(init(data).remarks)
    assert (f"The class '{name}' is rare: {rare} of 200." in remarks) == is_advised
    Path("model.yaml").unlink()
    assert not init(data, "model.class_weight=balanced").remarks
