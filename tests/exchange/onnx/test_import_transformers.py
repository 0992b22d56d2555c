"""Transformers are imported as the ordinary layers where those compute the same, and only there."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from nntcli import InputError, Network
from nntcli.api.importing import import_onnx
from nntcli.config.load import load_spec
from nntcli.config.values import Shape
from nntcli.exchange.onnx.importing.patterns.layouts import Layout
from nntcli.layers.rotary import RotatingLayer
from tests.exchange.onnx.graphs import (
    assert_close,
    imported,
    layer_types,
    predict_at_another_size,
    run_onnx,
    step,
    write_graph,
)
from tests.exchange.onnx.tiny_transformers import (
    FREQUENCIES,
    HEAD_WIDTH,
    LENGTH,
    MAX_LENGTH,
    PADDING_TOKEN,
    VOCABULARY,
    Decoder,
    write_encoder,
)

pytestmark = pytest.mark.usefixtures("folder")

SHAPE = Shape(1, 1, LENGTH)
DECODER_LAYERS = [
    *("input", "embedding", "rms_normalization", "multi_head_attention", "addition"),
    *("fully_connected", "fully_connected", "multiply", "fully_connected", "addition"),
    "fully_connected",
]


def texts(random, count=6, length=LENGTH):
    return random.integers(PADDING_TOKEN + 1, VOCABULARY, (count, length))


def expected(x, batch="n", other_input=1):
    """ONNX Runtime's outputs, in batches of the file's size. The other input has one value."""
    parts = np.split(x, 1 if batch == "n" else len(x) // batch)
    outputs = [run_onnx("net.onnx", part, np.full_like(part, other_input))[0] for part in parts]
    return [np.concatenate(outputs)]


def check(random, decoder):
    decoder.write(random)
    x = texts(random)
    assert_close(imported("net.onnx", x, shape=SHAPE), expected(x, decoder.batch))


def keys_of(layer_type):
    *_, section = (each for each in load_spec(Path("back.yaml")).layers if each.type == layer_type)
    return {key: entry.text for key, entry in section.entries.items()}


@pytest.mark.parametrize(("batch", "opset"), [("n", 18), (1, 18), (2, 18), ("n", 23), (1, 23)])
def test_a_decoder_becomes_the_ordinary_layers(random, batch, opset):
    check(random, Decoder(batch, opset))
    assert layer_types() == DECODER_LAYERS
    assert keys_of("fully_connected")["tied_to"] == "embedding"
    assert "fixed_shape" not in keys_of("input")


def test_a_decoder_generates(random):
    check(random, Decoder())
    tokens = texts(random, 1, 4)
    with Network("back.yaml", "back.safetensors", threads=1) as network:
        generated = list(network.generate(tokens[0].tolist(), 8))
    logits = expected(np.array([[*tokens[0], *generated]]))[0][0]
    assert generated == logits[3:-1].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "keys",
    [
        {"rotary_base": 12345, "rotary_scaling": "linear", "rotary_factor": 2.5},
        {
            "rotary_base": 500000,
            "rotary_scaling": "llama3",
            "rotary_factor": 8,
            "rotary_original_length": 512,
        },
    ],
)
def test_the_keys_of_a_rotation_are_found_from_its_tables(random, keys):
    frequencies = RotatingLayer(**keys).frequencies(HEAD_WIDTH)
    check(random, Decoder(frequencies=tuple(frequencies), scale=0.2, hiding_score=-1e4))
    stated = {key: str(value) for key, value in (keys | {"score_scale": 0.2}).items()}
    assert stated.items() <= keys_of("multi_head_attention").items()


@pytest.mark.parametrize(
    "difference",
    [
        {"window": 4},
        {"window": 4, "opset": 23},
        {"window": LENGTH - 1, "batch": 1},
        {"window": LENGTH},  # it shows only in a longer text
        {"hiding_score": -3.0},
        {"group_axis": 1, "batch": 2},
        {"amplitude": 1.1},
        {"frequencies": tuple(FREQUENCIES * [1, 1.001, 1, 1])},
        {"negates_first_half": True},
        {"key_epsilon": 0.1},
    ],
    ids=lambda difference: "-".join(difference),
)
def test_other_attention_becomes_general_layers_for_one_length(random, difference):
    check(random, Decoder(**difference))
    assert "multi_head_attention" not in layer_types()
    assert predict_at_another_size(texts(random, length=5)) is None


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_pooling_follows_the_length(random, pooling):
    check(random, Decoder(pooling=pooling))
    assert keys_of("sequence_pooling")["pooling"] == pooling
    x = texts(random, length=5)
    assert_close(predict_at_another_size(x), expected(x))


@pytest.mark.parametrize("batch", ["n", 1, 2])
def test_an_encoder_becomes_the_ordinary_layers(random, batch):
    write_encoder(random, batch)
    x = texts(random)
    assert_close(imported("net.onnx", x, shape=SHAPE), expected(x, batch, other_input=0))
    assert layer_types() == [
        *("input", "embedding", "positional_embedding", "layer_normalization"),
        *("multi_head_attention", "addition", "fully_connected", "fully_connected"),
        "sequence_pooling",
    ]
    if batch == "n":  # the whole table of positions is kept
        x = texts(random, length=MAX_LENGTH - PADDING_TOKEN - 1)
        assert_close(predict_at_another_size(x), expected(x, other_input=0))


def test_a_notice_says_what_was_assumed(random):
    write_encoder(random, "n")
    import_onnx(Path("net.onnx"), Path("back.yaml"), {}, SHAPE, (notices := []).append)
    (notice,) = notices
    assert "'token_type_ids' is all zeros and the padding token 1 does not occur" in notice


def test_what_only_resembles_gelu_is_refused(random):
    write_encoder(random, "n", gelu_divisor=1.415)
    with pytest.raises(InputError, match="no layer can run Erf: v"):
        imported("net.onnx", shape=SHAPE)


def test_the_mask_is_known_by_its_name(random):
    Decoder().write(random)
    text = onnx.printer.to_text(onnx.load("net.onnx"))
    x = texts(random)
    onnx.save(
        onnx.parser.parse_model(text.replace("attention_mask", '"attention_mask.1"')), "a.onnx"
    )
    assert_close(imported("a.onnx", x, shape=SHAPE), expected(x))
    onnx.save(onnx.parser.parse_model(text.replace("attention_mask", "other")), "b.onnx")
    with pytest.raises(InputError, match="inputs that are named attention_mask"):
        imported("b.onnx", shape=SHAPE)


def test_a_cache_of_keys_is_refused(random):
    Decoder().write(random)
    model = onnx.load("net.onnx")
    cache = onnx.helper.make_tensor_value_info("past_key_values.0.key", 1, ["n", 2, "past", 8])
    model.graph.input.append(cache)
    onnx.save(model, "net.onnx")
    with pytest.raises(InputError, match="use_cache=False"):
        imported("net.onnx", shape=SHAPE)


@pytest.mark.parametrize("window", [None, 4], ids=["ordinary", "general"])
def test_training_changes_every_weight_but_the_constants(random, window):
    check(random, Decoder(window=window))
    settings = {"model.loss": "mse", "model.batch_size": 6, "optimizer.type": "sgd"}
    with Network("back.yaml", "back.safetensors", settings=settings, threads=1) as network:
        before = network.get_weights()
        network.fit(texts(random), random.normal(size=(6, LENGTH, VOCABULARY)), epochs=1)
        for name, after in network.get_weights().items():
            assert np.isfinite(after).all()
            assert np.array_equal(after, before[name]) == name.startswith("constant"), name


def test_a_norm_over_the_channels_of_a_picture(random):
    gamma, beta = random.normal(size=(2, 3, 1, 1))
    steps = [
        *(step("ReduceMean", axes=[1]), ("Sub", ["x", None], {}), step("Mul", "v1")),
        *(step("ReduceMean", axes=[1]), step("Add", np.array(1e-3)), step("Sqrt")),
        *(("Div", ["v1", None], {}), step("Mul", gamma), step("Add", beta)),
    ]
    write_graph("net.onnx", ["n", 3, 3, 3], steps)
    x = random.normal(size=(2, 3, 3, 3))
    assert_close(imported("net.onnx", x), run_onnx("net.onnx", x))
    assert layer_types() == ["input", "layer_normalization"]


def test_values_may_pass_through_five_axes(random):
    steps = [
        step("Reshape", [0, 2, 3, 2, 4]),
        step("Transpose", perm=[0, 2, 1, 3, 4]),
        step("Reshape", [0, 6, 2, 4]),
    ]
    write_graph("net.onnx", ["n", 6, 2, 4], steps)
    x = random.normal(size=(3, 6, 2, 4))
    assert_close(imported("net.onnx", x), run_onnx("net.onnx", x))


def test_a_layout_follows_values_as_numpy_moves_them(random):
    for _ in range(100):
        array, layout = np.arange(128), Layout.contiguous([128])
        for _ in range(3):
            shape = 2 ** random.multinomial(array.size.bit_length() - 1, [0.25] * 4)
            order, axis = random.permutation(4).tolist(), random.integers(4)
            array = array.reshape(shape).transpose(order)
            layout = layout.reshaped(shape.tolist()).transposed(order)
            if array.shape[axis] == 1:
                array = array.repeat(2, axis)
                layout = layout.expanded(array.shape)
            elif len(layout.axes[axis]) == 1:
                kept = range(array.shape[axis] // 2, array.shape[axis])
                array, layout = array.take(kept, axis), layout.sliced(axis, kept)
        places = np.array(layout.offset)
        for run in layout.runs:
            places = np.add.outer(places, np.arange(run.size) * run.stride)
        assert layout.shape == array.shape
        assert places.ravel().tolist() == array.ravel().tolist()
