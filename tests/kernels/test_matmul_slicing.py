"""A product that is cut into slices gives the same bits as the whole."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from nntcli.kernels.matmul.schedule import tuned
from nntcli.kernels.matmul.slicing import slice_product
from nntcli.kernels.schedule import schedule_of
from nntcli.ops.dtypes import BFLOAT16
from nntcli.ops.formula import PRODUCT, maximum
from nntcli.ops.map import assign, assign_all
from nntcli.ops.matmul import matmul
from nntcli.ops.tensor import Role
from nntcli.ops.update import ApplyGradient, Coefficients

ROW_MAJOR, COLUMN_MAJOR = (0, 1), (1, 0)

# Rows, depth, columns and b's layout.
PRODUCTS = {
    "packed": (70, 1300, 330, ROW_MAJOR),
    "transposed": (70, 1300, 130, COLUMN_MAJOR),
    "in place": (20, 700, 200, ROW_MAJOR),
    "partial sums": (9, 20001, 70, ROW_MAJOR),
    "streaming": (2, 2100, 300, ROW_MAJOR),
    "one row": (1, 1100, 512, ROW_MAJOR),
    "one row in parts, with a packed end": (1, 4102, 130, ROW_MAJOR),
    "one row by columns": (1, 530, 1101, COLUMN_MAJOR),
    "thin": (131, 1300, 3, ROW_MAJOR),
    "thin only when sliced": (131, 200, 67, ROW_MAJOR),
}


def cuts(*names):
    return [(name, letter) for name in names for letter in ("rd" if name == "thin" else "rcd")]


def random_parts(random, length):
    """They start at multiples of 64, and the last is as short as it can be."""
    starts = np.arange(64, length, 64)
    chosen = {*random.permutation(starts)[:4].tolist(), *starts[-1:].tolist()}
    return [range(*ends) for ends in pairwise([0, *sorted(chosen), length])]


def on_copies(op, tensors):
    """Ops that give `op` dense copies of its views of those tensors, as a memory budget does."""
    copies = {v: v.like("copy", Role.WORKSPACE) for v in op.views if v.tensor in tensors}
    yield from (assign(copy, view) for view, copy in copies.items())
    yield op.with_views(lambda view: copies.get(view, view))
    yield from (assign(view, copies[view]) for view in op.writes if view in copies)


def check_slices(bench, whole, letter, results, copied, parts=None):
    product, *rest = schedule_of(whole).expand()
    bench.run(whole)
    expected = [bench[view] for view in results]

    factors = list(zip((product.a, product.b), product.letters[1:], strict=True))
    view, axis = next((view, word.index(letter)) for view, word in factors if letter in word)
    parts = parts or random_parts(bench.random, view.shape[axis])
    pieces = slice_product(product, letter, parts)
    ops = [op for piece in pieces for op in on_copies(piece, {v.tensor for v in copied})]
    bench.run(*ops, *rest)
    for result, values in zip(results, expected, strict=True):
        assert np.isfinite(values).all()
        assert bench[result].tobytes() == values.tobytes()

    touched = []
    for own in (v for piece in pieces for v in piece.views if v.tensor is view.tensor):
        first = own.offset // view.strides[axis]
        last = first + own.shape[axis] - 1
        touched += [number for number, part in enumerate(parts) if first in part and last in part]
        assert first in parts[touched[-1]] and last in parts[touched[-1]]
    assert touched == sorted(touched) and len(set(touched)) == len(parts)


def factors(bench, rows, depth, columns, layout=ROW_MAJOR, dtype="float32"):
    a, _ = bench.normal(rows, depth, dtype=dtype)
    b, _ = bench.normal(depth, columns, layout=layout, dtype=dtype)
    return a, b


def test_the_products_take_every_strategy(bench):
    summations = []
    for rows, depth, columns, layout in PRODUCTS.values():
        a, b = bench.empty(rows, depth), bench.empty(depth, columns, layout=layout)
        product, *_ = schedule_of(matmul("rc <- rd, dc", bench.empty(rows, columns), a, b)).expand()
        summations.append((schedule_of(product).summation, depth))
    assert any(summation.is_by_columns for summation, _ in summations)
    assert any(summation.thin_run for summation, _ in summations)
    assert any(summation.one_row_depth == depth for summation, depth in summations)
    assert any(0 < s.one_row_depth < depth and s.parts > 1 for s, depth in summations)
    assert any(s.parts > 1 and not s.is_streaming for s, _ in summations)


@pytest.mark.parametrize(("name", "letter"), cuts(*PRODUCTS))
def test_a_product_with_a_bias(bench, name, letter):
    rows, _, columns, _ = PRODUCTS[name]
    (a, b), (bias, _) = factors(bench, *PRODUCTS[name]), bench.normal(1, columns)
    out = bench.empty(rows, columns)
    check_slices(bench, matmul("rc <- rd, dc", out, a, b, bias), letter, [out], [a, b])


@pytest.mark.parametrize(("name", "letter"), cuts("transposed", "thin"))
def test_halves_and_an_epilogue(bench, name, letter):
    rows, _, columns, _ = PRODUCTS[name]
    a, b = factors(bench, *PRODUCTS[name], dtype="float16")
    (out, _), half = bench.normal(rows, columns), bench.empty(rows, columns, dtype="float16")
    epilogue = assign_all({out: maximum(0, PRODUCT + out), half: PRODUCT})
    whole = replace(matmul("rc <- rd, dc", out, a, b), epilogue=epilogue)
    check_slices(bench, whole, letter, [out, half], [b])


@pytest.mark.parametrize("letter", "rcd")
def test_bfloat16_keeps_its_own_partial_sums(bench, letter):
    """At this shape, float32 would take another number of them."""
    (a, b), out = factors(bench, 300, 4096, 512), bench.empty(300, 512)
    whole = matmul("rc <- rd, dc", out, a, b).with_precision(BFLOAT16)
    check_slices(bench, whole, letter, [out], [a, b])


@pytest.mark.parametrize("letter", "rcd")
def test_a_fused_update(bench, letter):
    a, b = factors(bench, 200, 600, 150)
    (weight, _), (first, _) = bench.normal(200, 150), bench.normal(200, 150)
    second, gradient = bench.given(bench.random.random((200, 150))), bench.empty(200, 150)
    coefficients = bench.given(Coefficients(0.1, 0.01, 0.9, 0.1, 0.8, 0.2, 1e-3))
    update = ApplyGradient(weight, gradient, coefficients, 0.5, first, second)
    whole = matmul("rc <- rd, dc", gradient, a, b).with_update(update)
    check_slices(bench, whole, letter, [weight, first, second], [weight, first, second])


def test_an_output_with_gaps_and_parts_shorter_than_a_block(bench):
    a, b = factors(bench, 40, 900, 50)
    out = bench.normal(40, 80)[0].slice(1, range(10, 60))
    whole = matmul("rc <- rd, dc", out, a, b, accumulate=True)
    parts = [range(start, min(start + 64, 900)) for start in range(0, 900, 64)]
    check_slices(bench, whole, "d", [out], [b], parts)


def test_a_weight_that_is_updated_is_summed_in_two_parts(bench):
    a, b = factors(bench, 64, 1000, 70)
    whole = tuned(matmul("rc <- rd, dc", out := bench.empty(64, 70), a, b), is_b_updated=True)
    assert schedule_of(whole).wanted_parts == 2
    check_slices(bench, whole, "d", [out], [b])


def test_one_of_several_summed_letters_is_refused(bench):
    a, b = bench.empty(5, 3, 128), bench.empty(3, 128, 7)
    whole = matmul("rc <- rtd, tdc", bench.empty(5, 7), a, b)
    assert slice_product(whole, "d", [range(64), range(64, 128)]) == []
