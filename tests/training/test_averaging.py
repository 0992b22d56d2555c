"""`average_decay`: training is as without it, and all else sees the average of its weights."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli import Network
from nntcli.graph.lowering import Mode
from nntcli.ops.controls import LOSS_SCALE
from tests.exchange.c.programs import drive, export_object, link, needs
from tests.harness import Runner, build, dense, exact, model_text, nntcli, report, source
from tests.marks import slow, sweep
from tests.random_graphs import random_model
from tests.reference import run_graph

DECAY = 0.4  # the warm-up reaches it at the sixth step
AVERAGING = f"optimizer.average_decay={DECAY}"
HALF = "model.model_tensor_type=fp16-fp16"
NETWORK = [
    source(20),
    dense("a", 20, weight_regularizer="l2norm", weight_regularizer_constant=0.01),
    {"name": "norm", "type": "batch_normalization", "activation": "tanh"},
    dense("twin", 20, shared_from="a", trainable=False),
    dense("b", 3),
]


def state_of(runner):
    return {copy.tensor.name: exact(runner.array(copy)) for copy in runner.model.optimizer.copies}


def check_against_plain_run(engine, text, *settings):
    """Returns the runner that averages, and the averages in float64."""
    plain, averaging = (Runner(build(text, *settings, *s), engine, 5) for s in ([], [AVERAGING]))
    expected = plain.weights
    for step in range(8):
        assert averaging.step(poison=step == 0)[0] == plain.step()[0]
        decay, masters = min(DECAY, (1 + step) / (10 + step)), state_of(plain)
        for name, weight in plain.weights.items():
            latest = masters.get(f"{name}:master", weight)
            expected[name] = decay * expected[name] + (1 - decay) * latest
    state, averages = state_of(averaging), averaging.weights
    for weight in plain.model.graph.weights:
        name, average = weight.name, state.get(f"{weight.name}:average", averages[weight.name])
        assert np.array_equal(state.get(f"{name}:raw", averages[name]), plain.weights[name]), name
        np.testing.assert_allclose(average, expected[name], rtol=1e-6, atol=1e-6, err_msg=name)
        assert np.array_equal(averages[name], average.astype(weight.view.tensor.dtype.numpy))
    return averaging, expected


@pytest.mark.parametrize(
    "settings",
    [
        [],
        ["optimizer.type=sgd", "model.clip_grad_by_norm=0.1"],
        ["model.lora_rank=2"],
        ["model.freeze_before=b"],
        slow([HALF]),
        slow(["model.model_tensor_type=fp16-fp32"]),
        slow(["model.model_tensor_type=bf16-bf16"]),
    ],
    ids=" ".join,
)
def test_the_weights_hold_the_average_of_a_plain_runs(engine, settings):
    layers = NETWORK[:3] + NETWORK[4:] if "model.lora_rank=2" in settings else NETWORK
    text = model_text(layers, model={"loss": "mse"}, optimizer={"learning_rate": 0.05})
    check_against_plain_run(engine, text, *settings)


@pytest.mark.parametrize("seed", sweep(range(5001, 5017), quick=2))
def test_any_model_is_averaged_and_evaluated_with_its_averages(engine, seed):
    text = random_model(seed, optimizer={"learning_rate": 0.02})
    runner, averages = check_against_plain_run(engine, text)
    expected, _ = run_graph(runner.model.graph, averages, runner.inputs, runner.labels, False)
    assert runner.step(Mode.EVALUATE)[0] == pytest.approx(expected, rel=1e-4)


def test_averaging_adds_no_pass_over_a_trained_weight():
    text = model_text([source(20), dense("a", 30), dense("b", 3)], model={"loss": "mse"})
    plain, averaging = (build(text, *s).step(Mode.TRAIN, 8).ops for s in ([], [AVERAGING]))
    assert [op.label for op in averaging] == [op.label for op in plain]


@pytest.mark.slow
def test_a_step_that_overflows_leaves_the_averages(engine):
    runner = Runner(build(model_text(NETWORK, model={"loss": "mse"}), HALF, AVERAGING), engine, 8)
    runner.step()  # so that the averages differ from the raw weights
    before, runner.array(LOSS_SCALE)[0] = runner.weights | state_of(runner), 1e9
    runner.step()
    np.testing.assert_equal(runner.weights | state_of(runner), before)


@pytest.fixture
def project(folder, random):
    np.savez("data", x=random.normal(size=(24, 20)), y=random.normal(size=(24, 3)))
    sections = {
        "model": {"loss": "mse", "batch_size": 4, "epochs": 2},
        "optimizer": {"learning_rate": 0.05, "average_decay": 0.9},
        "train_set": {"path": "data.npz"},
        "test_set": {"path": "data.npz"},
    }
    Path("model.yaml").write_text(model_text(NETWORK, **sections))


@pytest.mark.usefixtures("project")
def test_a_save_has_the_averages_as_its_weights():
    tested = report("train")["test"]["loss"]
    saved = load_file("model.safetensors")
    for name in ("a:weight", "norm:moving_mean"):
        assert not np.allclose(saved[name], saved[f"optimizer:{name}:raw"])
    with Network(
        "model.yaml", "model.safetensors", settings={"optimizer.average_decay": 0}
    ) as reader:
        assert reader.evaluate().loss == pytest.approx(tested, rel=1e-6)


@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("suffix", "setting"),
    [("safetensors", "optimizer.type=sgd"), ("safetensors", HALF), ("bin", "optimizer.type=adam")],
)
def test_resuming_gives_the_same_bits(suffix, setting):
    nntcli("train", "--set", setting, "--save", f"whole.{suffix}")
    for epochs in (1, 2):
        nntcli(
            "train", "--set", setting, "--save", f"parts.{suffix}", "--resume", "--epochs", epochs
        )
    native = "bin.safetensors" if suffix == "bin" else suffix
    np.testing.assert_equal(load_file(f"parts.{native}"), load_file(f"whole.{native}"))


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_new_run_starts_from_the_averages():
    nntcli("train", "--save", "first.safetensors")
    nntcli("train", "--weights", "first.safetensors", "--set", "optimizer.learning_rate=0")
    first, second = load_file("first.safetensors"), load_file("model.safetensors")
    for name in ("a:weight", "optimizer:a:weight:raw"):
        assert np.array_equal(second[name], first["a:weight"])


@needs("cc")
@pytest.mark.slow
@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("settings", [[], [HALF]], ids=["float32", "float16"])
def test_a_c_program_averages_resumes_and_predicts_as_the_command_does(random, settings):
    records = np.float32(random.normal(size=(24, 23)))
    records.tofile("train.dat")
    records[:, :20].tofile("inputs.dat")
    export_object("model.yaml", *settings)
    link()
    drive("open net.safetensors 2 train train.dat 6 save half.safetensors")
    drive(
        "open half.safetensors 2 train train.dat 6 save device.safetensors predict inputs.dat 24 y"
    )
    types = ["--set", HALF] if HALF in settings else []
    nntcli("train", "--no-shuffle", "--set", "train_set.path=train.dat", *types)
    np.testing.assert_equal(load_file("device.safetensors"), load_file("model.safetensors"))
    with Network("model.yaml", "model.safetensors") as network:
        expected = network.predict(records[:, :20]).ravel()
    np.testing.assert_allclose(np.fromfile("y", np.float32), expected, atol=0.01 if types else 1e-5)
