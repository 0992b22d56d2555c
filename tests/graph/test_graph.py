import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.ops.op import Phase
from tests.harness import Runner, build, dense, model_text


def ini(*layers, loss="none"):
    """Each layer is "name" for an input, or "name<source,source" for a dense layer or a sum."""
    text = f"[Model]\nloss={loss}\n"
    for name, _, sources in (layer.partition("<") for layer in layers):
        kind = "addition" if "," in sources else "fully_connected|unit=2" if sources else "input"
        text += f"[{name}]\ntype={kind}|" + (
            f"input_layers={sources}\n" if sources else "input_shape=2\n"
        )
    return build(text, suffix=".ini").graph


@pytest.mark.parametrize(
    ("layers", "order"),
    [
        (["in", "a<in", "b<in", "sum<a,b"], "in in/generated_out_0 b a sum"),
        (["in", "a<in", "b<a", "sum<b,in"], "in in/generated_out_0 a b sum"),
        (["x", "y", "fx<x", "fy<y", "sum<fx,fy"], "y fy x fx sum"),
        (["late<in", "in"], "in late"),
    ],
)
def test_execution_order_is_nntrainers(layers, order):
    assert list(ini(*layers).nodes) == order.split()


def test_an_ini_orders_labels_by_execution_and_outputs_as_written():
    graph = ini("x", "y", "h1<x", "h2<y", loss="mse")
    assert list(graph.nodes) == ["y", "h2", "mse1", "x", "h1", "mse0"]
    assert [node.name for node in graph.inputs + graph.losses] == ["y", "x", "mse1", "mse0"]
    assert [name for name, _ in graph.outputs] == ["mse0", "mse1"]


def test_rewrites_follow_a_layer_in_order():
    layers = [
        dense("a", 40, input_shape="2:3", activation="relu", flatten=True),
        {"type": "addition", "input_layers": "a,a"},
    ]
    assert list(build(model_text(layers)).graph.nodes) == [
        *("a", "a/activation_realized", "a/flatten_realized", "a/generated_out_0", "addition0")
    ]


def test_backward_work_is_done_only_for_trained_layers():
    layers = [
        dense("below", 40, input_shape=3, trainable=False),
        dense("trained", 40),
        dense("above", 40, trainable=False),
    ]
    step = build(model_text(layers, model={"loss": "mse"})).plan(Mode.TRAIN, 4).step
    backward = [tuple(op.site) for op in step.ops if op.site.phase is not Phase.FORWARD]
    assert list(dict.fromkeys(backward)) == [
        ("mse0", "calc_derivative"),
        ("above", "calc_derivative"),
        ("trained", "calc_gradient"),
        ("trained", "apply_gradient"),
        ("(all)", "apply_gradient"),
    ]


def test_views_and_fusion_leave_no_op_behind():
    layers = [
        dense("a", 40, input_shape="2:3", activation="relu", flatten=True, disable_bias=True),
        {"type": "dropout", "dropout_rate": 0.5},
        dense("b", 40, disable_bias=True),
    ]
    model = build(model_text(layers, model={"loss": "mse"}))
    assert [op.label for op in model.plan(Mode.INFER, 4).step.ops] == ["matmul(maximum)", "matmul"]
    updates = [
        op for op in model.plan(Mode.TRAIN, 4).step.ops if op.site.phase is Phase.APPLY_GRADIENT
    ]
    assert [op.label for op in updates] == ["matmul(update)", "matmul(update)", "finish_step"]


def test_permuting_between_images_and_rows_moves_nothing():
    conv = {"type": "conv2d", "filters": 20, "kernel_size": 1}
    layers = [
        conv | {"input_shape": "3:5:6"},
        {"type": "permute", "direction": "2,3,1"},
        dense("a", 24),
        {"type": "permute", "direction": "3,1,2"},
        conv,
    ]
    ops = build(model_text(layers, model={"loss": "mse"})).plan(Mode.TRAIN, 4).step.ops
    moves = [op.site.layer for op in ops if op.label in ("copy", "transpose")]
    assert moves == ["mse0", "conv2d1"], "only into the loss's planes, and back"


def test_a_deep_model_compiles():
    layers = [dense(f"n{n}", 40, input_shape=40 if n == 0 else None) for n in range(1500)]
    layers = [{key: value for key, value in layer.items() if value} for layer in layers]
    assert len(build(model_text(layers)).plan(Mode.INFER, 1).step.ops) == 1500


@pytest.mark.parametrize(
    ("initializer", "variance", "limit"),
    [
        ("lecun_normal", 1 / 180, None),
        ("he_normal", 2 / 180, None),
        ("xavier_normal", 2 / (180 + 900), None),
        ("lecun_uniform", 1 / 180, (3 / 180) ** 0.5),
        ("he_uniform", 2 / 180, (6 / 180) ** 0.5),
        ("pytorch_uniform", 1 / 540, (1 / 180) ** 0.5),
        ("xavier_uniform", 2 / (180 + 900), (6 / (180 + 900)) ** 0.5),
        ("ones", 1, 1),
        ("zeros", 0, 0),
        ("none", 0, 0),
    ],
)
def test_initializers(engine, initializer, variance, limit):
    layer = {"type": "conv2d", "input_shape": "20:3:3", "filters": 100, "kernel_size": 3}
    runner = Runner(build(model_text([layer | {"weight_initializer": initializer}])), engine, 1)
    initializers = [weight.initialize() for weight in runner.model.graph.weights]
    engine.load_ops(initializers, runner.manager.weight_pool).run()
    filters, bias = runner.weights.values()
    assert np.mean(filters**2) == pytest.approx(variance, rel=0.04)
    if limit is None:
        assert abs(filters).max() > 3 * variance**0.5
    else:
        assert abs(filters).max() == pytest.approx(limit, rel=0.002)
    assert not bias.any()
