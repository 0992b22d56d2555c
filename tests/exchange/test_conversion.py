"""Between INI and YAML."""

import configparser
from pathlib import Path

import numpy as np
import pytest

from nntcli.api.exporting import export
from nntcli.config.load import load_spec
from nntcli.data.listener import Listener
from nntcli.graph.lowering import Mode
from nntcli.training.model import Model
from nntcli.training.settings import model_settings
from tests.harness import ROOT, Runner, nntcli, report
from tests.marks import sweep
from tests.random_graphs import random_model

TRAPS = """
[Model]
loss = mse
[a]
type = input
input_shape = 2:4:4
standardization = true
[b]
type = pooling2d
pooling = max
pool_size = 2,2
input_shape = 2:5:5
[both]
type = concat
input_layers = a,b
[norm]
type = batch_normalization
[drop]
type = dropout
[first]
type = fully_connected
unit = 2
weight_regularizer = l2norm
[second]
type = fully_connected
unit = 3
input_layers = both
"""


def converted(path, suffix, notices=None):
    target = Path("out", f"{len(list(Path().glob('out/*')))}{suffix}")
    target.parent.mkdir(exist_ok=True)
    model = Model(load_spec(path), Mode.INFER, 1)
    export(
        model, None, [target], "keep", Listener() if notices is None else Listener(notices.append)
    )
    return target


def behaviour(path, engine):
    model = Model(load_spec(path), None, engine.threads)
    runner = Runner(model, engine, 3)
    losses = [runner.step()[0] for _ in range(2)]
    ports = [port.layer for port in model.ports.inputs + model.ports.labels]
    weights = [(name, values.tobytes()) for name, values in runner.weights.items()]
    return model.spec.model.batch_size, ports, losses, weights


@pytest.mark.parametrize(
    "source",
    ["traps", *sweep(range(20), quick=4), "counting.yaml", "two_heads.yaml", "fashion.ini"],
)
def test_a_conversion_changes_no_bit(folder, engine, source):
    if source == "traps":
        (path := Path("model.ini")).write_text(TRAPS)
    elif isinstance(source, int):
        (path := Path("model.yaml")).write_text(random_model(source, dropout_rate=0.2))
    else:
        path = ROOT / "configs" / source
    expected = behaviour(path, engine)
    for suffix in (".yaml", ".ini", ".yaml"):
        path = converted(path, suffix)
        assert behaviour(path, engine) == expected


@pytest.mark.parametrize("rule", ["replace", "add"])
def test_a_conversion_keeps_what_a_layers_decay_means(folder, engine, rule):
    (path := Path("model.yaml")).write_text(
        f"""
        model: {{loss: mse}}
        optimizer: {{type: adamw, weight_decay: 0.5, layer_decay: {rule}}}
        layers: [{{type: fully_connected, input_shape: 3, unit: 2, weight_decay: 0}}]
        """
    )
    expected = behaviour(path, engine)
    for suffix in (".ini", ".yaml"):
        path = converted(path, suffix)
        assert behaviour(path, engine) == expected


def test_what_nntrainer_lacks_stands_where_it_does_not_look(folder):
    source, notices = ROOT / "configs" / "penguins.yaml", []
    ini = converted(source, ".ini", notices)
    preamble, _, sections = ini.read_text().partition("\n[")
    parser = configparser.ConfigParser()
    parser.read_string(f"[{sections}")
    assert parser.sections() == [
        "model",
        "optimizer",
        "LearningRateScheduler",
        "penguin",
        "hidden",
        "species",
    ]
    assert dict(parser["model"]) == {"loss": "cross", "batch_size": "16", "epochs": "20"}
    assert "model.validation_split = 0.2" in preamble
    assert "train_set.standardize" in notices[0]
    for path in (ini, converted(ini, ".yaml")):
        spec, original = load_spec(path), load_spec(source)
        differing = (
            model_settings(spec, 0, True).items() ^ model_settings(original, 0, True).items()
        )
        assert all(key.endswith("regularizer_constant") for key, _ in differing)  # of none
        assert spec.data_paths[0].samefile(original.data_paths[0])


def test_an_ini_has_nntrainers_spelling_and_says_what_it_cannot_run(folder):
    Path("model.yaml").write_text(
        """
        train_set: {path: "a #1.dat"}
        layers:
        - {name: c, type: conv2d, filters: 2, kernel_size: 3, groups: 1, input_shape: 2x6x6,
           flatten: Yes}
        - {name: r, type: reshape, target_shape: "2:-1:4"}
        - {name: d, type: conv2d, filters: 2, kernel_size: 1, groups: 2, activation: relu6}
        """
    )
    lines = converted(Path("model.yaml"), ".ini", notices := []).read_text().splitlines()
    wanted = "kernel_size = 3,3", "input_shape = 2:6:6", "flatten = true", "target_shape = 2:4:4"
    assert {*wanted, "type = file", 'path = "../a #1.dat"', "batch_size = 32"} <= {*lines}
    assert "groups = 1" not in lines
    assert notices == [
        f"NNTrainer cannot run [d], which has `{s}`." for s in ("groups = 2", "activation = relu6")
    ]


def test_an_ini_says_that_nntrainer_lacks_the_layers_of_a_transformer(folder):
    Path("model.yaml").write_text(
        """
        layers:
        - {name: n, type: rms_normalization, input_shape: 1x3x4}
        - {name: a, type: multi_head_attention, input_layers: n, num_heads: 2, rotary_base: 100}
        - {name: b, type: multi_head_attention, input_layers: [a, a, a], num_heads: 2}
        """
    )
    converted(Path("model.yaml"), ".ini", notices := [])
    assert notices == [
        "NNTrainer cannot run [n], which has `type = rms_normalization`.",
        "NNTrainer cannot run [a], which has `input_layers = n`.",
        "NNTrainer cannot run [a], which has `rotary_base = 100`.",
    ]


def test_a_bidirectional_summary_keeps_its_meaning(folder):
    keys = "type = lstm", "unit = 2", "bidirectional = true", "input_shape = 1:3:2"
    Path("a.ini").write_text("\n".join(["[Model]", "[l]", *keys]))
    Path("b.yaml").write_text(f"layers: [{{name: l, {', '.join(keys).replace(' =', ':')}}}]")
    assert "reverse_summary: last_step" in converted(Path("a.ini"), ".yaml", []).read_text()
    assert "reverse_summary" not in converted(Path("a.ini"), ".ini", []).read_text()
    setting = "reverse_summary = whole_sequence"
    assert setting in converted(Path("b.yaml"), ".ini", notices := []).read_text()
    assert notices == [f"NNTrainer cannot run [l], which has `{setting}`."]


@pytest.mark.slow
def test_weights_for_nntrainer(folder):
    config = ROOT / "configs" / "two_heads.yaml"
    nntcli("train", config, "--epochs", 1, "--save", "w.safetensors")
    nntcli("export", config, "--weights", "w.safetensors", "--output", "m.ini", "--output", "m.bin")
    count = report("compile", config)["parameters"]
    assert np.fromfile("m.bin", np.float32).size == count + 2
    expected = report("infer", config, "--weights", "w.safetensors")["predictions"]
    assert report("infer", "m.ini", "--weights", "m.bin")["predictions"] == expected
    for output in ("m.ini", "m.txt", "nowhere/m.yaml"):
        nntcli("export", "m.ini", "--output", output, status=2)


def test_an_export_loses_no_model(folder):
    Path("base.yaml").write_text(base := "layers: [{type: input, input_shape: 3}]  # mine")
    Path("other.yaml").write_text(base)
    Path("model.yaml").write_text("layers: [{backbone: base.yaml}]")
    assert "another file of this command" in nntcli("export", "--output=base.yaml", status=2).stderr
    nntcli("export", "--output=other.yaml")
    assert Path("base.yaml").read_text() == Path("other.earlier-1.yaml").read_text() == base
