"""A batch norm that uses its moving statistics becomes part of the product before it."""

import pytest

from nntcli import Network, compiler
from nntcli.graph.lowering import Mode
from nntcli.graph.passes.folding import fold_normalizations
from nntcli.ops.product import Product
from tests.harness import check_against_reference, dense, model_text, runner_for, source

IMAGE = source("20:9:8")
NORM = {"name": "norm", "type": "batch_normalization"}
FROZEN = {"trainable": False}


def conv(name, size, **keys):
    keys = {"filters": 20, "kernel_size": [size, size], "padding": "same"} | keys
    return {"name": name, "type": "conv2d", **keys}


def is_folded(runner, mode):
    """Whether the batch norm is left with no work but on its vectors."""
    channels = runner.weights["norm:gamma"].size
    ops = runner.plans[mode].step.ops
    is_scaled = any(isinstance(op, Product) and getattr(op, "scale", None) for op in ops)
    forward = [op for op in ops if op.site == ("norm", "forward")]
    return is_scaled and [op.writes[0].size for op in forward] == [channels]


PRODUCTS = {
    "matrix product": [IMAGE, conv("product", 3, stride=[2, 2])],
    "no bias": [IMAGE, conv("product", 1, disable_bias=True)],
    "winograd": [IMAGE, conv("product", 3, filters=40)],
    "depthwise": [IMAGE, conv("product", 3, groups=20)],
    "wide groups": [IMAGE, conv("product", 1, groups=2, filters=40)],
    "dense": [source("1:2:7"), dense("product", 19)],
    "wide dense": [source("1:2:70"), dense("product", 90)],
    "one unit": [source(7), dense("product", 1)],
    "dense with a split sum": [source(5000), dense("product", 5)],
}


@pytest.mark.parametrize("layers", PRODUCTS.values(), ids=PRODUCTS)
def test_a_frozen_batch_norm_is_folded_and_passes_its_derivative(engine, layers):
    runner = runner_for(engine, *layers, NORM | FROZEN | {"activation": "relu"})
    assert all(is_folded(runner, mode) for mode in Mode)
    check_against_reference(runner)


def test_a_trained_batch_norm_is_folded_except_in_training(engine):
    runner = runner_for(engine, IMAGE, conv("product", 1), NORM)
    assert [is_folded(runner, mode) for mode in Mode] == [False, True, True]
    check_against_reference(runner)


@pytest.mark.parametrize("shortcut", ["first_norm", "shortcut_norm"])
def test_a_residual_block_is_one_product_for_each_convolution(engine, shortcut):
    layers = [IMAGE, conv("first", 1), NORM | {"name": "first_norm", "activation": "relu"}]
    layers += [conv("product", 3), NORM]
    if shortcut == "shortcut_norm":
        layers += [conv("shortcut", 1, input_layers="first_norm"), NORM | {"name": shortcut}]
    layers += [{"type": "addition", "input_layers": ["norm", shortcut], "activation": "relu"}]
    runner = runner_for(engine, *layers, {"type": "pooling2d", "pooling": "global_max"})
    image_size = runner.inputs[0].size
    _, *ops = (op for op in runner.plans[Mode.INFER].step.ops if op.writes[0].size == image_size)
    assert all(isinstance(op, Product) for op in ops)  # the first op transposes the input
    assert len(ops) == sum(layer["type"] == "conv2d" for layer in layers)
    check_against_reference(runner)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matrix product", "winograd", "wide dense"])
@pytest.mark.parametrize("types", ["BF16-FP32", "QINT8-FP32", "Q4_0-FP32"])
def test_folding_changes_only_float32_rounding_with_packed_weights(
    tmp_path, monkeypatch, random, name, types
):
    path = tmp_path / "model.yaml"
    path.write_text(model_text([*PRODUCTS[name], NORM], model={"model_tensor_type": types}))
    with Network(path) as network:
        weights = {key: random.random(w.shape) + 0.1 for key, w in network.get_weights().items()}
    x = random.normal(size=(3, *map(int, PRODUCTS[name][0]["input_shape"].split(":"))))

    def predictions():
        with Network(path) as network:
            network.set_weights(weights)
            return network.predict(x)

    folded = predictions()
    others = [each for each in compiler.PASSES if each is not fold_normalizations]
    monkeypatch.setattr(compiler, "PASSES", others)
    unfolded = predictions()
    assert 0 < abs(folded - unfolded).max() < 2e-6 * abs(unfolded).max()


UNFOLDED = {
    "the output has another reader": [
        *(IMAGE, conv("product", 1), NORM),
        {"type": "addition", "input_layers": ["norm", "product"]},
    ],
    "an activation comes between": [IMAGE, conv("product", 1, activation="tanh"), NORM],
    "the axis is not the filters'": [source("3:5:20"), conv("product", 1), NORM | {"axis": 3}],
    "the axis is not the units'": [source("6:2:4"), dense("product", 6), NORM],
    "the channels are reshaped": [
        *(source(7), dense("product", 12)),
        *({"type": "reshape", "target_shape": "1:3:4"}, NORM),
    ],
    "an adapter adds to the output": [source(7), dense("product", 5, lora_rank=2), NORM],
}


@pytest.mark.parametrize("layers", UNFOLDED.values(), ids=UNFOLDED)
def test_other_batch_norms_are_not_folded(engine, layers):
    runner = runner_for(engine, *layers)
    assert not is_folded(runner, Mode.INFER)
    check_against_reference(runner)
