"""Which type each weight and each output gets. Nothing here runs a kernel."""

import pytest

from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.graph.lowering import Lowering, Mode
from nntcli.graph.updates import scales_loss
from nntcli.ops.tensor import Role
from tests.harness import PLAIN_SGD, build, dense, model_text, source

FROZEN = {"trainable": False}


def model_of(types, *layers, mode=None):
    model = {"loss": "mse", "model_tensor_type": types}
    return build(model_text(layers, model=model, optimizer=PLAIN_SGD), mode=mode)


def weight_types(model):
    """Of those that are not float32."""
    types = {
        weight.name: f"{'packed ' if weight.stored else ''}{weight.view.tensor.dtype}"
        for weight in model.graph.weights
    }
    return {name: dtype for name, dtype in types.items() if dtype != "float32"}


def output_types(model):
    return {name: node.dtype.name for name, node in model.graph.nodes.items()}


def conv(name, **keys):
    return {"name": name, "type": "conv2d", "filters": 16, "kernel_size": 1, **keys}


def embedding(name, **keys):
    return {"name": name, "type": "embedding", "in_dim": 1000, "out_dim": 16, **keys}


MIXED = (
    source("3:1:16"),
    conv("first"),
    {"name": "norm", "type": "batch_normalization"},
    conv("full"),
    conv("grouped", groups=4),
    conv("up", type="conv2dtranspose"),
    {"name": "rows", "type": "reshape", "target_shape": "1:16:16"},
    {"name": "lstm", "type": "lstm", "unit": 16},
    dense("adapted", 8, lora_rank=2),
    dense("narrow", 4),
)
PACKABLE = ("full:filter", "lstm:weight_ih", "adapted:weight")
OTHER_FACTORS = (
    *("first:filter", "grouped:filter", "up:filter", "lstm:weight_hh"),
    *("adapted:loraA", "adapted:loraB", "narrow:weight"),
)


@pytest.mark.parametrize("mode", [Mode.EVALUATE, Mode.INFER])
@pytest.mark.parametrize(
    ("types", "packed", "plain"),
    [
        ("FP32-BF16", None, None),
        ("BF16-FP32", "bfloat16", "bfloat16"),
        ("QINT8-BF16", "qint8", "bfloat16"),
        ("Q4_0-FP32", "q4_0", None),
    ],
)
def test_a_run_that_does_not_train_rounds_its_matrices_and_filters(types, packed, plain, mode):
    expected = {name: f"packed {packed}" for name in PACKABLE if packed}
    expected |= {name: plain for name in OTHER_FACTORS if plain}
    assert weight_types(model_of(types, *MIXED, mode=mode)) == expected


@pytest.mark.parametrize(("types", "frozen"), [("BF16-BF16", "bfloat16"), ("QINT8-BF16", "qint8")])
def test_trained_weights_and_their_gradients_are_float32(types, frozen):
    model = model_of(types, *MIXED)
    assert weight_types(model) == {"adapted:weight": f"packed {frozen}"}
    assert not model.optimizer.copies and not scales_loss(model.graph)
    ops = Lowering(model.graph, Mode.TRAIN, 2, model.optimizer.apply_gradient).step().ops
    tensors = {view.tensor for op in ops for view in op.writes}
    assert {t.dtype.name for t in tensors if t.role is Role.GRADIENT} == {"float32"}
    assert {op.precision.name for op in ops if hasattr(op, "precision")} == {"bfloat16"}


def test_with_float16_activations_a_trained_matrix_is_float16():
    model = model_of("QINT8-FP16", source(16), dense("a", 16, **FROZEN), dense("b", 2))
    assert weight_types(model) == {"a:weight": "packed qint8", "b:weight": "float16"}
    assert scales_loss(model.graph) and not model.outline().bin_dtypes


def test_a_layers_own_keys_replace_the_models_weight_type():
    layers = dense("a", 16), dense("b", 16, weight_dtype="Q4_0"), dense("c", 16, packed=False)
    assert weight_types(model_of("QINT8-BF16", source(16), *layers, mode=Mode.INFER)) == {
        "a:weight": "packed qint8",
        "b:weight": "packed q4_0",
        "c:weight": "packed bfloat16",
    }


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (FROZEN, {"a:weight": "packed qint8"}),
        ({}, {}),
        (FROZEN | {"weight_dtype": "FP32"}, {}),
        (FROZEN | {"weight_dtype": "Q4_0"}, {}),
    ],
)
def test_a_shared_weight_is_rounded_only_if_all_its_layers_agree(keys, expected):
    layers = dense("a", 16, **FROZEN), dense("b", 16, shared_from="a", **keys), dense("head", 2)
    model = model_of("QINT8-FP32", source(16), *layers)
    assert weight_types(model) == expected
    first, second = (model.graph.nodes[name].weights["weight"].view for name in "ab")
    assert first == second


@pytest.mark.parametrize(
    ("types", "keys", "expected"),
    [
        ("QINT8-FP32", FROZEN, "packed qint8"),
        ("BF16-BF16", FROZEN, "bfloat16"),
        ("Q4_0-FP32", {}, None),
    ],
)
def test_a_tied_layer_has_its_embeddings_table(types, keys, expected):
    layers = embedding("table", **keys), dense("a", 16), dense("head", 1000, tied_to="table")
    model = model_of(types, source(4), *layers)
    assert weight_types(model).get("table:Embedding") == expected
    nodes = model.graph.nodes
    assert nodes["head"].weights["weight"] is nodes["table"].weights["Embedding"]


def test_a_resized_model_has_the_same_packed_tensors():
    model = model_of("QINT8-FP32", source("1:4:16"), dense("a", 16), mode=Mode.INFER)
    (weight, _), (same, _) = (
        model.graph.weights,
        model.resized({"in": Shape(1, 9, 16)}).graph.weights,
    )
    assert weight.stored and same.stored == weight.stored
    assert {view.tensor for view in weight.stored} <= set(model.lasting_tensors)
    assert weight.view.tensor not in model.lasting_tensors


def test_layers_that_an_index_comes_from_stay_float32():
    offsets = {"name": "offsets", "type": "weight", "dim": 16, **FROZEN}
    total = {"name": "sum", "type": "addition", "input_layers": "a,offsets"}
    layers = (
        source(16),
        dense("a", 16, **FROZEN),
        offsets,
        total,
        embedding("table"),
        dense("head", 2),
    )
    model = model_of("QINT8-BF16", *layers, mode=Mode.INFER)
    assert [name for name, dtype in output_types(model).items() if dtype != "float32"] == ["table"]
    assert set(weight_types(model)) == {"table:Embedding", "head:weight"}
    assert model.graph.nodes["a"].precision.name == "float32"


def test_columns_that_are_joined_with_bfloat16_are_not_rounded():
    layers = (
        *(source(1, "category"), embedding("table"), source(3, "numbers")),
        {"name": "joined", "type": "concat", "input_layers": "table,numbers"},
        {"name": "norm", "type": "batch_normalization"},
        dense("head", 1),
    )
    types = output_types(model_of("BF16-BF16", *layers))
    assert [name for name, dtype in types.items() if dtype == "bfloat16"] == ["table", "norm"]


def test_a_constant_is_not_rounded_and_widens_nothing():
    layers = (
        source(4),
        {"name": "mean", "type": "weight", "dim": 4},
        {"name": "centred", "type": "subtract", "input_layers": "in,mean"},
        dense("a", 4),
        {"name": "shifted", "type": "add", "input_layers": "a,mean"},
        dense("head", 1),
    )
    types = output_types(model_of("BF16-BF16", *layers))
    assert [name for name, dtype in types.items() if dtype == "bfloat16"] == ["a", "shifted"]


@pytest.mark.parametrize("mode", [Mode.TRAIN, Mode.INFER])
def test_results_are_float32_from_the_last_layer_with_weights(mode):
    layers = source(4), dense("a", 4), dense("b", 4, activation="softmax")
    types = output_types(model_of("BF16-BF16", *layers, mode=mode))
    assert [name for name, dtype in types.items() if dtype == "bfloat16"] == ["a"]


def test_an_inner_layers_outputs_are_handed_out_as_float32():
    model = model_of("BF16-BF16", source(4), dense("a", 4), dense("b", 4), mode=Mode.INFER)
    (output,) = model.ending_at("a").step(Mode.INFER, 2).outputs
    assert output.tensor.dtype.name == "float32"


@pytest.mark.parametrize(
    ("types", "keys", "hint"),
    [
        ("QINT4-FP16", {}, "The quantized types are QINT8 and Q4_0, as in QINT8-FP32"),
        ("Q4_K-FP32", {}, "The quantized types are QINT8 and Q4_0"),
        ("QINT8-UINT16", {}, "The quantized types are QINT8 and Q4_0"),
        ("mixed_bfloat16", {}, "Use 'bf16-bf16'"),
        ("int8", {}, "Use 'qint8-fp32'"),
        ("FP32-FP32", {"weight_dtype": "torch.bfloat16"}, "Use 'bf16'"),
        ("FP32-FP32", {"weight_dtype": "Q8_0"}, "The quantized types are QINT8 and Q4_0"),
        ("FP32-FP32", {"type": "cast", "tensor_dtype": "QINT8"}, "use BF16 or FP16"),
    ],
)
def test_other_types_are_refused_with_the_name_to_use(types, keys, hint):
    with pytest.raises(InputError, match=hint):
        model_of(types, source(4), {"name": "a", "type": "identity", **keys}, dense("b", 4))
