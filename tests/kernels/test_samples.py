import numpy as np
import pytest

from nntcli.executable.format import FILE_SPAN
from nntcli.ops.samples import Encoding, ReadSamples


def read(bench, path, stored, columns, picks, affine=None, dtype="float32"):
    out, failed = bench.empty(len(picks), columns, dtype=dtype), bench.given([0], dtype="int64")
    path.write_bytes(b"header" + stored.tobytes())
    encoding = Encoding[stored.dtype.name.upper()]
    with path.open("rb") as file:
        where = file.fileno() * FILE_SPAN + 6, stored[0].nbytes, stored[0].size, encoding
        bench.run(ReadSamples(out, failed, bench.given(picks, dtype="int64"), affine, *where))
    return out, bench[failed][0]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize("plane", [1, 5, 16, 6000])
def test_read_samples_scales_each_channel(bench, tmp_path, dtype, plane):
    stored = bench.random.integers(0, 256, (50, 3, plane)).astype(dtype)
    picks, (factor, offset) = bench.random.permutation(50)[:37], bench.random.normal(size=(2, 3))
    affine = bench.given(np.array([factor, offset]).view(np.int64), dtype="int64")
    out, failed = read(bench, tmp_path / "data", stored, 3 * plane, picks, affine)
    bench.check(out, (stored[picks] * factor[:, None] + offset[:, None]).reshape(37, -1))
    assert not failed


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
@pytest.mark.parametrize(("positions", "classes"), [(1, 2), (1, 40), (21, 3)])
def test_read_samples_expands_classes(bench, tmp_path, dtype, positions, classes):
    stored = bench.random.integers(0, classes, (20, positions))
    out, _ = read(bench, tmp_path / "data", stored.astype(dtype), positions * classes, range(20))
    bench.check(out, np.eye(classes)[stored].reshape(20, -1), tolerance=0)


def test_read_samples_reports_a_file_that_changed(bench, tmp_path):
    stored = np.float32([[0], [7], [1]])
    assert read(bench, tmp_path / "data", stored, 1, [0, 5])[1] == 6
    assert read(bench, tmp_path / "data", stored, 3, [0, 1, 2])[1] == 2


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (np.uint8, [0, 7, 255]),
        (np.float32, [-100, 2.75, 2**24 + 2]),
        (np.float64, [-100, 2.75, 2**24 + 1, 2**31 - 1]),
        (np.int32, [-100, 2**24 + 1, 2**31 - 1]),
        (np.int64, [-100, 2**24 + 1, 2**31 - 1]),
    ],
)
@pytest.mark.parametrize("columns", [1, 5000])
def test_read_samples_gives_exact_integers(bench, tmp_path, dtype, values, columns):
    stored, picks = bench.random.choice(values, (20, columns)).astype(dtype), range(19, 0, -1)
    out, failed = read(bench, tmp_path / "data", stored, columns, picks, dtype="int32")
    assert bench[out].tolist() == stored[picks].astype(int).tolist()
    assert not failed
