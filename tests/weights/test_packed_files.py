"""Format 5: a checksum, and packed weights exactly as a run keeps them."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from nntcli.ops import packing
from nntcli.ops.dtypes import BFLOAT16, FLOAT16, FLOAT32, Q4_0, QINT8
from nntcli.ops.tensor import Role, new_tensor
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.packed_tensors import packed_file_type
from nntcli.weights.packing import input_axis
from nntcli.weights.quantizing import dequantize, qint8_scales, quantize_q4_0, quantize_qint8
from nntcli.weights.safetensors import header_of
from nntcli.weights.saving import save_weights
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredValues
from nntcli.weights.values import ArrayValues, Values, blocks_of
from tests.weights.test_weight_files import in_memory

pytestmark = pytest.mark.usefixtures("folder")

FILE = Path("net.safetensors")
DTYPES = [BFLOAT16, QINT8, Q4_0]
SHAPES = {"wide": (70, 150), "tall": (4200, 5), "filter": (70, 19, 2, 3), "table": (150, 37)}


def file_type(name, shape, dtype, has_squares=False):
    view = packing.pack(new_tensor(name, shape, Role.WEIGHT), dtype, name.startswith("table"))
    squares = new_tensor(f"{name}:squares", (1,), Role.CONTROL) if has_squares else None
    return packed_file_type(view, squares)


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
        kind = file_type(name, array.shape, dtype, has_squares=True)
    assert len(kind.packed.tensor.chunks) > 1
    content = save(Checkpoint(in_memory({name: array}), file_types={name: kind}))
    assert content == with_right_checksum(content)

    tensors, store, expected = load_file(FILE), open_weights(FILE), rounded(array, kind)
    assert tensors.pop(f"{name}:squares") == np.float32((np.float64(array) ** 2).sum())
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
