"""Format 5: a checksum, and packed weights exactly as a run keeps them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nntcli.errors import InputError, RunError
from nntcli.graph.lowering import Mode
from nntcli.ops import packing
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Q4_0, QINT8
from nntcli.ops.tensor import Role, new_tensor
from nntcli.training.frozen import dtypes_of
from nntcli.training.instance import Instance
from nntcli.training.jobs import Job
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.loading import find_weights
from nntcli.weights.packed_tensors import packed_file_type
from nntcli.weights.packing import input_axis
from nntcli.weights.quantizing import dequantize, qint8_scales, quantize_q4_0, quantize_qint8
from nntcli.weights.safetensors import header_of
from nntcli.weights.saving import save_weights
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredValues
from nntcli.weights.values import ArrayValues, Values, blocks_of
from tests.weights.test_rounded_exports import FLOATS, exported, model_of
from tests.weights.test_weight_files import FORMAT_SAMPLES, flat, in_memory

pytestmark = pytest.mark.usefixtures("folder")

FILE = Path("net.safetensors")
SAMPLE = FORMAT_SAMPLES / "version_5.safetensors"
KINDS = ["BF16-BF16", "QINT8-FP32", "Q4_0-FP32"]
DTYPES = [BFLOAT16, QINT8, Q4_0]
SHAPES = {"wide": (70, 150), "tall": (4200, 5), "filter": (70, 19, 2, 3), "table": (150, 37)}


def file_type(name, shape, dtype):
    view = packing.pack(new_tensor(name, shape, Role.WEIGHT), dtype, name.startswith("table"))
    return packed_file_type(view)


def save(checkpoint, path=FILE):
    save_weights(Path(path), checkpoint, Progress(3, 70), print, False, with_checksum=True)
    return Path(path).read_bytes()


def rounded(array, kind):
    if kind.dtype is BFLOAT16:
        return BFLOAT16.decode(BFLOAT16.encode(array))
    axis = input_axis(kind.packed)
    if kind.dtype is QINT8:
        quantized = quantize_qint8(array, qint8_scales(ArrayValues(array), axis))
    else:
        quantized = quantize_q4_0(array, axis)
    return dequantize(quantized, kind.dtype, axis)


def with_right_checksum(content):
    """As docs/weights.md defines it."""
    start = content.index(b'"adler32":"') + len(b'"adler32":"')
    before, after = content[:start], content[start + 20 :]
    return before + b"%020d" % zlib.adler32(before + after) + after


def split(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_a_packed_weight_comes_back_whatever_the_constants_become(random, monkeypatch, name, dtype):
    array = np.float32(random.normal(0, 1, SHAPES[name]))
    with monkeypatch.context() as patch:
        for constant, size in {"CHUNK_VALUES": 99, "MATRIX_BLOCK": 24, "FILTER_BLOCK": 8}.items():
            patch.setattr(packing, constant, size)
        kind = file_type(name, array.shape, dtype)
    assert len(kind.packed.tensor.chunks) > 1
    content = save(Checkpoint(in_memory({name: array}), file_types={name: kind}))
    assert content == with_right_checksum(content)

    tensors, store, expected = load_file(FILE), open_weights(FILE), rounded(array, kind)
    shapes = {view.tensor.name: view.shape for view in kind.packed.tensor.stored}
    assert {key: each.shape for key, each in tensors.items()} == shapes
    assert store.weight_names == [name]
    reader = StoredValues(name, store.tensor(name), FLOAT32)
    for most in (100, 1000, 10**6):
        for block in blocks_of(array.shape, most):
            np.testing.assert_array_equal(reader.read(block), expected[block])
    if array.ndim == 2:
        np.testing.assert_equal(reader.read_part(range(3, 67), range(1, 4)), expected[3:67, 1:4])
    assert save(Checkpoint({name: reader}, file_types={name: kind}), "b.safetensors") == content


def test_the_header_needs_no_values_and_aligns_every_tensor():
    arrays = {"a": np.ones(3, "f2"), "b": np.ones((17, 3), "f4"), "c": np.ones(3, "f4")}
    types = {"b": file_type("b", (17, 3), QINT8)}
    content = save(Checkpoint(in_memory(arrays), file_types=types))
    outline = {name: Values(each.shape, each.dtype) for name, each in in_memory(arrays).items()}
    outline = Checkpoint(outline, file_types=types)
    (header, data), template = split(content), header_of(outline, Progress(3, 70), True)
    assert with_right_checksum(template + data) == content
    assert len(template) % 8 == 0
    assert next(iter(header.pop("__metadata__").items())) == ("nntcli_format", "5")
    assert all(e["data_offsets"][0] % (int(e["dtype"][1:]) // 8) == 0 for e in header.values())

    notes = {"iteration": f"{12:020}", "loss_scale": "0" * 20, "loss_scale_bits": "0" * 20}
    FILE.write_bytes(with_right_checksum(header_of(outline, Progress(), True, **notes) + data))
    assert open_weights(FILE).progress == Progress(iteration=12)
    assert open_weights(FILE).tensor("a").dtype is FLOAT16
    with safe_open(FILE, "numpy") as file:
        assert notes.items() <= file.metadata().items()


def sample():
    """What version_5.safetensors was saved from. Each type holds these values exactly."""

    def pattern(shape, lowest, step, axis):
        integers = lowest + (np.arange(np.prod(shape)).reshape(shape) * 7 + 3) % (-2 * lowest)
        np.moveaxis(integers, axis, 0)[::32] = lowest  # this sets each scale
        return np.float32(integers * step)

    packed = {
        "wide": (pattern((17, 66), -127, 0.25, 0), QINT8),
        "tall": (pattern((130, 2), -100, 0.5, 0), BFLOAT16),
        "filter": (pattern((2, 33, 1, 2), -8, 2, 1), Q4_0),
        "filter8": (pattern((3, 17, 2, 1), -127, 1, 1), QINT8),
        "table": (pattern((3, 33), -8, 0.125, 1), Q4_0),
    }
    types = {name: file_type(name, a.shape, t) for name, (a, t) in packed.items()}
    weights = {"half": np.float16([1, 2, 3]), "bias": np.float32([5, 6])}
    weights |= {name: array for name, (array, _) in packed.items()}
    moments = {"bias:m": np.float32([7, 8]), "bias:v": np.float32([9, 10])}
    return Checkpoint(in_memory(weights), "adam", in_memory(moments), file_types=types)


def test_the_released_format_still_opens():
    store, expected = open_weights(SAMPLE), sample()
    source = find_weights(store, expected)
    assert (source.progress, source.has_state) == (Progress(3, 70), True)
    np.testing.assert_equal(source.reader(expected).arrays(), expected.arrays())
    assert flat(source.reader(expected).moments) == flat(expected.moments)
    assert dtypes_of(source.tensors).keys() == {"half", "bias", "bias:m", "bias:v"}
    record = json.loads(store.metadata["packed"])
    assert [len(record[name]["chunks"]) for name in ("wide", "tall")] == [2, 2]


def test_any_changed_byte_is_refused(random):
    content = SAMPLE.read_bytes()
    places = [*range(100), *random.integers(100, len(content), 100), len(content) - 1]
    changes = [content[:n] + bytes([content[n] ^ 1]) + content[n + 1 :] for n in places]
    for changed in (*changes, content + b"\0", content[:-1]):
        FILE.write_bytes(changed)
        with pytest.raises(InputError, match=r"damaged|not a whole safetensors file"):
            open_weights(FILE)


def test_a_missing_checksum_is_refused():
    FILE.write_bytes(SAMPLE.read_bytes().replace(b"adler32", b"comment"))
    with pytest.raises(InputError, match="damaged: its checksum is missing"):
        open_weights(FILE)


def chunks(*spans):
    return {"chunks": [{"rows": rows, "columns": columns} for rows, columns in spans]}


BAD_RECORD = "record of its packed weights is damaged"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("wide", {"type": "float32"}, BAD_RECORD),
        ("wide", {"type": "q4_0"}, BAD_RECORD),
        ("wide", {"shape": [17, 67]}, BAD_RECORD),
        ("wide", {"shape": [17, 66, 1]}, BAD_RECORD),
        ("wide", {"shape": [17.0, 66]}, BAD_RECORD),
        ("wide", {"table": True}, BAD_RECORD),
        ("wide", {"block": 0}, BAD_RECORD),
        ("wide", {"block": 19}, BAD_RECORD),
        ("wide", {"block": 2**40}, "'wide:chunk0' is int32"),
        ("wide", chunks(), BAD_RECORD),
        ("wide", chunks(([0, 17], [0, 63]), ([0, 17], [63, 66])), BAD_RECORD),
        ("wide", chunks(([0, 17], [0, 48]), ([0, 17], [64, 66])), BAD_RECORD),
        ("wide", chunks(([0, 17], [0, 48]), ([0, 17], [48, 66])), "'wide:chunk0' is int32"),
        ("tall", chunks(([0, 127], [0, 2]), ([127, 130], [0, 2])), BAD_RECORD),
        ("tall", {"shape": [2**40, 2]} | chunks(([0, 2**40], [0, 2])), "'tall:chunk0' is int32"),
        ("tall", {"shape": [2**70, 2]} | chunks(([0, 2**70], [0, 2])), BAD_RECORD),
        ("tall", {"type": "qint8", "block": 4}, "'tall:scales' is missing"),
        ("filter", {"table": True}, BAD_RECORD),
        ("table", None, "'table:chunk0' holds words, but is not part of a packed weight"),
    ],
)
def test_an_inconsistent_record_is_refused(name, change, message):
    header, data = split(SAMPLE.read_bytes())
    record = json.loads(header["__metadata__"]["packed"])
    entry = record.pop(name)
    if change:
        record[name] = entry | change
    header["__metadata__"]["packed"] = json.dumps(record)
    text = json.dumps(header, separators=(",", ":")).encode()
    FILE.write_bytes(with_right_checksum(len(text).to_bytes(8, "little") + text + data))
    with pytest.raises(InputError, match=message):
        open_weights(FILE)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_cancels_a_packed_save(dtype):
    weights = in_memory({"w": np.full((16, 2), np.nan, "f4")})
    with pytest.raises((InputError, RunError), match="'w' holds NaN"):
        save(Checkpoint(weights, file_types={"w": file_type("w", (16, 2), dtype)}))
    assert not FILE.exists()


def save_as_a_run_keeps(kind, random):
    weights = model_of(kind).graph.weights
    arrays = {each.name: np.float32(random.normal(0, 0.3, each.view.shape)) for each in weights}
    save_file(arrays, FLOATS)
    types = {weight.name: packed_file_type(weight.view) for weight in weights}
    assert any(each.packed for each in types.values())
    save(Checkpoint(in_memory(arrays), file_types=types))


@pytest.mark.parametrize("kind", KINDS)
def test_exports_are_those_of_a_rounded_file(random, kind):
    save_as_a_run_keeps(kind, random)
    small = exported(kind)
    for other, name in ((kind, "a.safetensors"), ("FP32-FP32", "b.bin"), (kind, "c.onnx")):
        assert exported(other, name, FILE).read_bytes() == exported(other, name, small).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_run_keeps_the_words_of_the_file(random, engine, kind):
    save_as_a_run_keeps(kind, random)
    store, model = open_weights(FILE), model_of(kind)
    instance = Instance(engine, [Job(model, Mode.INFER, 6)], find_weights(store, model.outline()))
    header, data = split(FILE.read_bytes())
    for view in [view for weight in model.graph.weights for view in weight.stored]:
        start, end = header[view.tensor.name]["data_offsets"]
        assert instance.array(view).tobytes() == data[start:end]
