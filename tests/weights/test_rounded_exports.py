"""What `export` writes for a bfloat16 or quantized model, and how those files load."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nntcli import Network
from nntcli.api.exporting import export
from nntcli.api.importing import import_onnx
from nntcli.api.weights import saved_weights
from nntcli.data.listener import Listener
from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredValues
from nntcli.weights.values import blocks_of
from tests.exchange.onnx.graphs import run_onnx
from tests.harness import build, dense, model_text, source
from tests.weights.test_weight_files import FORMAT_SAMPLES

pytestmark = pytest.mark.usefixtures("folder")

FLOATS, SMALL = Path("floats.safetensors"), Path("small.safetensors")
SAMPLE = FORMAT_SAMPLES / "version_4.safetensors"
QUANTIZED = ["QINT8-FP32", "Q4_0-FP32"]
LAYERS = [
    source(3),
    {"name": "embed", "type": "embedding", "in_dim": 21, "out_dim": 37},
    {"type": "lstm", "name": "lstm", "unit": 35, "return_sequences": True},
    {"type": "reshape", "target_shape": "35:1:3"},
    {"name": "conv", "type": "conv2d", "filters": 11, "kernel_size": "1,3", "padding": "same"},
    {"type": "flatten"},
    dense("fc", 37, lora_rank=2),
    dense("next", 21, tied_to="embed"),
]
INPUT_AXES = {"embed:Embedding": 1, "lstm:weight_ih": 0, "conv:filter": 1, "fc:weight": 0}
TOKENS = np.arange(18, dtype=np.float32).reshape(6, 1, 1, 3)


def model_of(kind, *settings):
    return build(model_text(LAYERS), f"model.model_tensor_type={kind}", *settings, mode=Mode.INFER)


def exported(kind, path=SMALL, weights=FLOATS, lora="keep", **options):
    export(model_of(kind), weights, [Path(path)], lora, Listener(), **options)
    return Path(path)


def loaded(path, kind="FP32-FP32", *settings):
    model = model_of(kind, *settings)
    return saved_weights(model, path, print).reader(model.outline()).arrays()


@pytest.fixture
def floats(random):
    shapes = {name: each.shape for name, each in model_of("FP32-FP32").outline().weights.items()}
    arrays = {name: np.float32(random.normal(0, 0.3, shape)) for name, shape in shapes.items()}
    save_file(arrays, FLOATS)
    return arrays


def as_documented(path):
    """Dequantizes a file with the safetensors library, following docs/weights.md."""
    tensors = load_file(path)
    with safe_open(path, "numpy") as file:
        record = json.loads(file.metadata()["quantized"])
    for name, entry in record.items():
        integers, scales, shape = tensors[name], tensors.pop(f"{name}:scales"), entry["shape"]
        if entry["type"] == "q4_0":
            halves = np.column_stack([integers % 16, integers // 16]).ravel().astype(int)
            integers = np.where(halves > 7, halves - 16, halves)[: np.prod(shape)].reshape(shape)
            scales = scales.take(np.arange(shape[entry["axis"]]) // 32, entry["axis"])
        tensors[name] = np.float32(integers) * scales
    return tensors, {name: entry["axis"] for name, entry in record.items()}


@pytest.mark.parametrize(("kind", "step"), [("QINT8-FP32", 1 / 254), ("Q4_0-FP32", 1 / 8)])
def test_a_quantized_file_is_as_documented_and_loses_nothing_more(floats, kind, step):
    tensors, axes = as_documented(exported(kind))
    assert axes == INPUT_AXES
    for name, array in floats.items():
        error = abs(tensors[name] - array).max()
        assert 0 < error <= 1.001 * step * abs(array).max() if name in axes else error == 0
    np.testing.assert_equal(loaded(SMALL), tensors)
    assert exported(kind, "again.safetensors", SMALL).read_bytes() == SMALL.read_bytes()


def test_a_bfloat16_file_keeps_its_biases_and_an_old_format(floats):
    store, arrays = open_weights(exported("BF16-BF16")), loaded(SMALL)
    assert store.metadata["nntcli_format"] == "1"
    assert [store.tensor(f"conv:{name}").dtype for name in ("filter", "bias")] == [
        BFLOAT16,
        FLOAT32,
    ]
    np.testing.assert_allclose(arrays["conv:filter"], floats["conv:filter"], rtol=2**-8)


@pytest.mark.parametrize("kind", ["BF16-BF16", *QUANTIZED])
def test_the_float_weights_are_not_lost(floats, kind):
    with pytest.raises(InputError, match="would replace another file"):
        exported(kind, FLOATS)
    np.testing.assert_equal(loaded(exported(kind, "whole.bin")), floats)
    np.testing.assert_equal(load_file(exported(kind, unrounded=True)), floats)
    exported(kind)
    np.testing.assert_equal(load_file("small.earlier-1.safetensors"), floats)


def test_adapters_are_merged_before_rounding(floats):
    merged = load_file(exported("FP32-FP32", "merged.safetensors", lora="merge"))["fc:weight"]
    tensors, _ = as_documented(exported("QINT8-FP32", lora="merge"))
    assert (abs(tensors["fc:weight"] - merged) <= abs(merged).max(0) / 253.9).all()


@pytest.mark.parametrize("kind", ["BF16-BF16", "QINT8-FP32", "Q4_0-FP16"])
def test_adapters_fit_their_base_in_a_model_of_any_type(floats, kind):
    base = f"model.pretrained={FLOATS.absolute()}"
    arrays = loaded(exported(kind, lora="only"), "FP32-FP32", base)
    np.testing.assert_equal(arrays["conv:filter"], floats["conv:filter"])
    assert loaded(exported("FP32-FP32", lora="only"), kind, base).keys() == floats.keys()


def test_a_weight_that_is_too_large_is_refused_by_name(floats):
    floats["fc:weight"][3, 4] = 1e6
    save_file(floats, FLOATS)
    with pytest.raises(InputError, match=r"'fc:weight' holds .* 1e\+06, which is too large"):
        exported("Q4_0-FP32")
    assert not SMALL.exists()


@pytest.mark.parametrize("most", [1, 5, 50, 1000])
def test_the_released_format_is_read_in_blocks_of_any_size(most):
    store, (tensors, _) = open_weights(SAMPLE), as_documented(SAMPLE)
    np.testing.assert_equal(tensors["a:weight"][:2], [[-127 / 4, 127], [-126 / 4, 126]])
    np.testing.assert_equal(tensors["d:filter"][0, [0, 1, 32], 0, 0], [-4, -3.5, -16])
    assert sorted(store.weight_names) == sorted(tensors)
    for name, expected in tensors.items():
        reader = StoredValues(name, store.tensor(name), FLOAT32)
        for block in blocks_of(expected.shape, most):
            np.testing.assert_equal(reader.read(block), expected[block])


def test_shards_may_part_a_weight_from_its_scales():
    tensors, places = load_file(SAMPLE), {}
    for shard, has_scales in (("1.safetensors", False), ("2.safetensors", True)):
        own = {name: each for name, each in tensors.items() if ("scales" in name) == has_scales}
        save_file(own, shard, open_weights(SAMPLE).metadata)
        places |= dict.fromkeys(own, shard)
    Path("index.json").write_text(json.dumps({"weight_map": places}))
    stored = open_weights(Path("index.json")).tensor("d:filter")
    expected = as_documented(SAMPLE)[0]["d:filter"]
    np.testing.assert_equal(StoredValues("d:filter", stored, FLOAT32).read_all(), expected)


@pytest.mark.parametrize(
    ("change", "record", "message"),
    [
        ({"a:weight:scales": None}, None, "'a:weight:scales' is missing"),
        ({"a:weight": None}, None, "'a:weight' is missing"),
        ({"a:weight:scales": np.ones(2, "f4")}, None, r"float32 \(2,\), not float32 \(1, 2\)"),
        ({"a:weight:scales": np.ones((1, 2), "f8")}, None, "stored as F64"),
        ({"a:weight:scales": np.float32([[1, np.nan]])}, None, "NaN or infinity"),
        ({"a:weight:scales": np.float32([[1, 3e38]])}, None, "NaN or infinity"),
        ({"a:weight": np.ones((33, 2), "f4")}, None, r"float32 \(33, 2\), not qint8"),
        ({}, "", "does not say how they are quantized"),
        ({}, "[1]", "record of its quantized weights is damaged"),
        ({}, '{"a:weight": {"type": "qint8", "axis": 2, "shape": [33, 2]}}', "is damaged"),
    ],
)
def test_a_damaged_file_is_refused(change, record, message):
    tensors = {name: a for name, a in (load_file(SAMPLE) | change).items() if a is not None}
    notes = {} if record is None else {"quantized": record}
    save_file(tensors, SMALL, open_weights(SAMPLE).metadata | notes)
    with pytest.raises(InputError, match=message):
        StoredValues("a:weight", open_weights(SMALL).tensor("a:weight"), FLOAT32).read_all()


@pytest.mark.parametrize(("kind", "tolerance"), [("QINT8-FP32", 1e-4), ("Q4_0-FP32", 0.02)])
def test_quantized_onnx_is_small_runs_and_imports(floats, kind, tolerance):
    """ONNX Runtime quantizes the activations that meet a 4-bit matrix."""
    small = exported(kind, "small.onnx")
    onnx.checker.check_model(small, full_check=True)
    merged = load_file(exported(kind, lora="merge"))
    assert small.stat().st_size < 1.5 * sum(array.nbytes for array in merged.values())
    import_onnx(small, Path("back.yaml"), {}, None, print)
    np.testing.assert_equal(load_file("back.safetensors"), as_documented(SMALL)[0])
    back = build(Path("back.yaml").read_text(), mode=Mode.INFER)
    export(back, Path("back.safetensors"), [Path("plain.onnx")], "keep", Listener())
    (got,), (expected,) = run_onnx(small, TOKENS), run_onnx("plain.onnx", TOKENS)
    np.testing.assert_allclose(got, expected, atol=tolerance * abs(expected).max())


def test_a_bfloat16_model_exports_the_float32_graph(floats):
    assert (
        exported("BF16-BF16", "a.onnx").read_bytes() == exported("FP32-FP32", "b.onnx").read_bytes()
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BF16-BF16", *QUANTIZED])
def test_a_rounded_file_predicts_exactly_as_the_float_one(floats, kind):
    Path("model.yaml").write_text(model_text(LAYERS, model={"model_tensor_type": kind}))
    with Network("model.yaml", FLOATS, threads=1) as network:
        expected = network.predict(TOKENS)
        network.export(SMALL)
    with Network("model.yaml", SMALL, threads=1) as network:
        np.testing.assert_equal(network.predict(TOKENS), expected)
