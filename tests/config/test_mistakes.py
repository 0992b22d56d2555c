"""All of a model file's mistakes are reported at once, in order."""

import pickle
import re
from pathlib import Path

import pytest

from nntcli.errors import InputError
from tests.config.messages import (
    CONV,
    PICTURE,
    load,
    places,
    refusal,
)
from tests.harness import dense, model_text, nntcli, source

pytestmark = pytest.mark.usefixtures("backbone")


WRONG_YAML = """layers:
  - {name: in, type: input, input_shape: 4}
  - {name: a, type: Dense, units: 3, activation: silu}
  - {name: b, type: fully_connected, unit: many, input_layers: [nobody]}
  - {name: c, type: conv2d, filters: 2, kernel_size: 3,3,3}
  - {name: d, type: addition, input_layers: [a, b, c], trainable: perhaps}
modle: {epochs: 0}
optimizer: {type: adamm, learning_rate: fast}
learning_rate_scheduler: {type: exponential, decay_rate: 0.5, decay_step: 9}
train_set: {path: t.npz, window: 0}
test_set: {pth: t.npz}
"""

WRONG_INI = """[Modle]
epochs = 3
[in]
type = input
input_shape = 4
[a]
type = MaxPool2d
strides = 2
[b]
type = fully_connected
unit: 3
input_layers = aa
[Scheduler]
type = linear
[Optimizer]
lr = 1
"""


def test_all_mistakes_are_reported_in_file_order():
    message = refusal(WRONG_YAML, "b.flatten=2", "e.unit=1")
    lines = [f"m.yaml:{n}" for n in (3, 3, 3, 4, 4, 5, 6, 7, 7, 8, 8, 9, 10, 11)]
    assert places(message)[:-2] == lines
    assert set(places(message)[-2:]) == {"--set b.flatten=2", "--set e.unit=1"}


def test_each_branchs_first_shape_mistake_is_reported():
    layers = [
        PICTURE,
        CONV | {"kernel_size": 9},
        CONV | {"name": "downstream", "kernel_size": 9},
        {"name": "other", "type": "reshape", "target_shape": "1:1:7", "input_layers": "in"},
        dense("huge", 2**30, "in"),
        {"type": "addition", "input_layers": "downstream,other,huge"},
    ]
    assert places(refusal(model_text(layers))) == ["m.yaml:3", "m.yaml:5", "m.yaml:6"]


def test_a_command_reports_the_sections_and_the_layers_together():
    Path("model.yaml").write_text(WRONG_YAML)
    lines = re.findall(r"model.yaml:(\d+)", nntcli("plan", status=2).stderr)
    assert sorted(set(map(int, lines))) == list(range(3, 12))


def test_all_mistakes_of_an_ini_are_reported():
    message = refusal(WRONG_INI, suffix=".ini")
    assert places(message) == [f"m.ini:{n}" for n in (1, 7, 8, 11, 12, 13, 16)]
    assert "Use 'pooling2d' with `pooling = max`." in message
    assert "Did you mean [learningratescheduler]?" in message


def test_several_mistakes_are_one_error_that_can_be_pickled():
    with pytest.raises(InputError) as caught:
        load(WRONG_YAML)
    assert caught.value.exit_status == 2
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_mistake_in_a_repeated_block_is_reported_once():
    Path("block.yaml").write_text(model_text([dense("a", 2, colour="red"), dense("b", 2, "lost")]))
    blocks = [{"backbone": "block.yaml", "unroll_for": 40} for _ in range(3)]
    message = refusal(model_text([source(2), *blocks, dense("z", 0)]))
    assert places(message) == ["m.yaml:6", "block.yaml:2", "block.yaml:3"]


def test_a_missing_backbone_does_not_make_its_layers_unknown():
    layers = [{"backbone": "lost.yaml"}, dense("a", 0, "inner"), {"backbone": "gone.yaml"}]
    message = refusal(model_text(layers, model={"freeze_before": "inner"}), "inner.unit=1")
    assert places(message) == ["m.yaml:2", "m.yaml:3", "m.yaml:4"]


def test_the_report_is_bounded():
    layers = [dense(f"a{n}", 0) for n in range(500)]
    *lines, last = refusal(model_text([source(2), *layers])).splitlines()
    assert places("\n".join(lines)) == [f"m.yaml:{n}" for n in range(3, 33)]
    assert last.startswith("There are more mistakes")


def test_failing_backbones_are_not_expanded_without_end():
    for depth in range(12):
        layers = [{"backbone": f"b{depth + 1}.yaml"}] * 20
        Path(f"b{depth}.yaml").write_text(model_text(layers))
    assert "b12.yaml does not exist" in refusal(model_text([{"backbone": "b0.yaml"}]))


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("- flatten", "Write `{type: flatten}`."),
        ("- {type:flatten}", "with a space after the colon."),
        ("- fully_connected: {unit: 3}", "A layer's keys cannot be nested"),
        ("- {type: flatten\n- {type: flatten}", "the bracket or quote on line 3 is closed."),
    ],
)
def test_yaml_that_is_shaped_wrongly(line, hint):
    (message,) = refusal(f"{model_text([PICTURE])}\n{line}").splitlines()
    assert hint in message
