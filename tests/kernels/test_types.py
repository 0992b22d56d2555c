"""A type that a kernel lacks is an error, and is never read as float32."""

import subprocess
import sys

import pytest

from nntcli.ops.loss import CountScored
from nntcli.ops.rowwise import Softmax


def test_linking_refuses_integers_for_floats(bench):
    with pytest.raises(TypeError, match=r"softmax takes float32 for 'x', but .* is int32"):
        bench.run(Softmax(bench.empty(2, 3), bench.empty(2, 3, dtype="int32")))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_linking_refuses_other_types_for_int32(bench, dtype):
    with pytest.raises(TypeError, match=f"takes int32 for 'labels', but .* is {dtype}"):
        bench.run(CountScored(bench.empty(1), bench.empty(4, dtype=dtype)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("softmax.x=int4", "cannot take int4 for 'x', only: float32, float16, bfloat16"),
        ("count_scored.labels=float16", "cannot take float16 for 'labels', only: int32"),
        ("count_scored.count=float16", "does not compile with count=float16"),
    ],
)
def test_building_refuses_a_type_that_the_kernel_cannot_load(tmp_path, variant, message):
    command = [sys.executable, "-m", "nntcli.kernels", tmp_path, variant]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and message in done.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())
