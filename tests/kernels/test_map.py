import numpy as np
import pytest

from nntcli.kernels.map.routine import TYPE_CODES
from nntcli.kernels.selection import find_transpositions
from nntcli.ops import formula
from nntcli.ops.dtypes import Kind
from nntcli.ops.formula import if_greater, value
from nntcli.ops.map import Map, assign, assign_all, positions
from nntcli.ops.step import Step
from tests.kernels.bench import EVERYWHERE, FLAT_SIZES


@pytest.mark.parametrize("size", FLAT_SIZES)
def test_arithmetic(bench, size):
    a, x = bench.normal(size)
    b, y = bench.normal(size)
    filled = bench.empty(size)
    mixed = bench.empty(size)
    term = if_greater(a, b, value(a) * b + 1, abs(value(b)) - a) / (2 + value(a) ** 2)
    op = assign_all({filled: 2.5, mixed: formula.minimum(1, term) + formula.floor(a)})
    assert isinstance(op, Map)
    bench.run(op)
    bench.check(filled, np.full(size, 2.5), tolerance=0)
    bench.check(
        mixed, np.minimum(1, np.where(x > y, x * y + 1, abs(y) - x) / (2 + x * x)) + np.floor(x)
    )


@pytest.mark.parametrize(
    "shape", [(2, 3, 5), (1, 700, 16), (9, 70, 48), (2, 3, 1300), (1, 33, 512)]
)
@pytest.mark.parametrize("kept", [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 1), (1, 1, 0)])
@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_broadcasting_and_strides(bench, shape, kept, layout):
    a, x = bench.normal(*shape, layout=layout)
    b, y = bench.normal(*(size**keep for size, keep in zip(shape, kept, strict=True)))
    out = bench.empty(*shape)
    bench.run(assign(out, (value(b) * 2 + 1) * a + positions(shape, 1) - positions(shape, 2)))
    _, rows, columns = np.indices(shape)
    bench.check(out, (2 * y + 1) * x + rows - columns)


def test_halves_convert_exactly_as_numpys(bench):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = np.float32(halves)
        between = (exact[:-1] + exact[1:]) / 2
        floats = np.concatenate(
            [
                exact,
                between,
                *(np.nextafter(between, np.float32(n)) for n in (0, 1e9)),
                EVERYWHERE,
                [65519, 65520],
            ],
            dtype=np.float32,
        )
        rounded = np.float16(floats)
    wide, narrow = bench.empty(halves.size), bench.empty(floats.size, dtype="float16")
    bench.run(
        assign(wide, bench.given(halves, dtype="float16")), assign(narrow, bench.given(floats))
    )
    np.testing.assert_array_equal(bench[wide], exact)
    np.testing.assert_array_equal(bench[narrow], rounded)


def test_bfloat16_is_the_upper_half_of_a_float32(bench):
    bits = np.arange(2**16, dtype=np.uint32)
    stored, wide = bench.empty(bits.size, dtype="bfloat16"), bench.empty(bits.size)
    narrow = bench.empty(3, dtype="bfloat16")
    bench.set(stored, bits)
    ties = bench.given([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20])
    bench.run(assign(wide, stored), assign(narrow, ties))
    np.testing.assert_array_equal(bench[wide].view(np.uint32), bits << 16)
    np.testing.assert_array_equal(bench[narrow], [0x3F80, 0x3F82, 0x3F81])


STORED_TYPES = [dtype.name for dtype in TYPE_CODES if dtype.kind is not Kind.VIRTUAL]


@pytest.mark.parametrize("dtype", STORED_TYPES)
@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
def test_every_type_is_stored_and_loaded(bench, dtype, layout):
    values = bench.random.integers(-100, 100, (9, 37))
    stored, out = bench.empty(9, 37, dtype=dtype, layout=layout), bench.empty(9, 37)
    mirrored, column = stored.slice(1, range(37)[::-1]), stored.slice(1, range(1))
    bench.run(assign(stored, bench.given(values)), assign(out, value(stored) * mirrored + column))
    bench.check(out, values * values[:, ::-1] + values[:, :1], tolerance=0)


def test_an_integer_loses_the_fraction(bench):
    out = bench.empty(4, dtype="int32")
    bench.run(assign(out, bench.given([0.9, 2.5, -2.5, 2.0**30])))
    np.testing.assert_array_equal(bench[out], [0, 2, -2, 2**30])


@pytest.mark.parametrize("layout", [(0, 1), (1, 0)])
def test_integers_are_copied_exactly(bench, layout):
    values = bench.random.integers(-(2**31), 2**31, (33, 40))
    # As float32, these would be rounded, denormal, or a signalling NaN.
    values[0, :5] = 2**24 + 1, 2**31 - 1, 1, -1, 0x7F800001
    out = bench.empty(33, 40, dtype="int32", layout=layout)
    copy = assign(out, bench.given(values, dtype="int32"))
    bench.run(*find_transpositions(Step([copy], [], [], [])).ops)
    np.testing.assert_array_equal(bench[out], values)


def test_a_type_that_the_interpreter_lacks_is_an_error(bench):
    with pytest.raises(TypeError, match="int64"):
        bench.run(assign(bench.empty(4), bench.empty(4, dtype="int64")))
