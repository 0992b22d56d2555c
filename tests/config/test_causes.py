"""A message names the true cause of a mistake, not the place where it shows."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.config.messages import BASE, CONV, CROSS, FLATTEN, HEAD, PICTURE, POOL, load, refusal
from tests.harness import dense, model_text, nntcli, source
from tests.marks import sweep

pytestmark = pytest.mark.usefixtures("backbone")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([PICTURE, CONV, HEAD | {"flatten": True}], ":4: .* belongs before the first fully_conn"),
        ([PICTURE, CONV, HEAD, FLATTEN], ":5: .* belongs before the first fully_connected"),
        ([PICTURE, CONV, POOL | {"activation": "softmax"}], "flatten layer before the softmax"),
        (
            [PICTURE, CONV, dense("a", 9), dense("b", 1), {"type": "cross_softmax"}],
            r"\[a\] works on each row of 4:6:6. Put a flatten layer before it",
        ),
        (
            [
                PICTURE,
                CONV,
                source(4, "more"),
                {"type": "concat", "input_layers": "conv,more"},
                HEAD,
            ],
            r"Flatten \[conv\] first",
        ),
        ([PICTURE, FLATTEN, CONV, HEAD], r"It was flattened at \[flat\]"),
        ([source("28:28:1"), CONV, FLATTEN, HEAD], "'input_shape' should be 1:28:28"),
        ([PICTURE, CONV | {"input_shape": "1:8:8"}, HEAD], ":3: .* Remove 'input_shape'"),
        ([PICTURE, CONV, FLATTEN | {"input_layers": "in"}, HEAD], r"\[conv\] is read by no layer"),
        ([PICTURE, BASE, HEAD], r"^m.yaml:3: .* not connected to \[in\].* `input_layers: in`"),
        ([BASE], "^m.yaml:2: .* Add `activation: softmax` to the backbone"),
        ([BASE, HEAD | {"input_layers": "base"}], "That is a backbone, .* 'image' to 'fc'"),
        ([BASE, HEAD | {"input_layers": "pool"}], "A backbone is used whole"),
        ([BASE | {"scope": True}, HEAD | {"input_layers": "fc"}], "Did you mean 'base/fc'"),
    ],
)
def test_the_true_cause_is_named(layers, message):
    assert re.search(message, refusal(model_text(layers, model=CROSS)))


@pytest.mark.parametrize(
    ("shape", "layer", "result"),
    [
        ("2:1:9", {"type": "gru", "unit": 5}, (1, 1, 5)),
    ],
)
def test_the_permutation_that_is_advised_fits(shape, layer, result):
    (direction,) = re.findall(r"direction: (.*)`", refusal(model_text([source(shape), layer])))
    graph = load(model_text([source(shape), {"type": "permute", "direction": direction}, layer]))
    assert graph.shape_of(graph.outputs[0]) == result


@pytest.mark.parametrize("model", [{"loss": "mse"}, {}])
def test_an_unconnected_backbone_is_refused_whatever_the_loss(model):
    front = [PICTURE, CONV | {"name": "stem", "filters": 1, "padding": "same"}]
    assert "Add `input_layers: stem`" in refusal(model_text([*front, BASE], model=model))
    assert len(load(model_text([*front, BASE | {"input_layers": "stem"}], model=model)).inputs) == 1
    meant = model | {"input_layers": "in,image"}
    assert len(load(model_text([*front, BASE], model=meant)).inputs) == 2
    joined = {"type": "concat", "input_layers": "more,fc"}
    assert len(load(model_text([source(2, "more"), BASE, joined], model=model)).inputs) == 2


@pytest.mark.parametrize("path", sweep(["y.npz", "named.npz", "t.csv", "t.dat"], quick=1))
@pytest.mark.parametrize(
    ("branch", "name"),
    [(BASE | {"input_layers": "in"}, "the backbone that ends in [fc]"), (CONV, "[conv]")],
)
def test_labels_that_miss_an_unread_branch_name_it(path, branch, name):
    x, y = np.ones((3, 64), np.float32), np.ones((3, 1), np.float32)
    np.savez("y.npz", x=x, y=y)
    np.savez("named.npz", x=x, out=y)
    header = ",".join(f"c{number}" for number in range(65))
    np.savetxt("t.csv", np.hstack([x, y]), delimiter=",", header=header, comments="")
    np.hstack([x, y]).tofile("t.dat")
    layers = [PICTURE, branch, FLATTEN | {"input_layers": "in"}, dense("out", 1)]
    text = model_text(layers, model={"loss": "mse"}, train_set={"path": path})
    Path("model.yaml").write_text(text)
    message = nntcli("train", status=2).stderr
    assert f"No layer reads {name}" in message
    assert "flatten" not in message


def test_an_ini_may_have_a_backbone_beside_another_network():
    text = "[model]\nloss=mse\n[in]\ntype=input\ninput_shape=2\n{}[base]\nbackbone=base.yaml"
    assert len(load(text.format("[a]\ntype=fully_connected\nunit=1\n"), suffix=".ini").inputs) == 2
    assert "Add `input_layers = in`" in refusal(text.format(""), suffix=".ini")


def test_a_backbone_that_reads_another_copys_layer_gets_a_notice():
    block = [dense("a", 2), dense("b", 2), {"type": "addition", "input_layers": "a,b"}]
    Path("block.yaml").write_text(model_text(block))
    notices = []
    load(model_text([source(2), *[{"backbone": "block.yaml"}] * 2]), notice=notices.append)
    (notice,) = notices
    assert notice.startswith("m.yaml:4: the name 'a' is taken")
    assert notice.endswith("`scope: true`.")
