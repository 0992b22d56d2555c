from itertools import permutations

import numpy as np
import pytest

from nntcli.ops.map import assign
from nntcli.ops.movement import Pad, Transpose


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 5, 7), (3, 33, 17, 16), (2, 70, 1, 900)])
@pytest.mark.parametrize("order", list(permutations((1, 2, 3))))
def test_copy_between_layouts(bench, shape, order):
    source, values = bench.normal(*shape, layout=(0, *order))
    plain, back = bench.empty(*shape), bench.empty(*shape, layout=(0, *order))
    copies = [Transpose(plain, source), Transpose(back, plain)]
    bench.run(*(op if op.is_possible else assign(op.out, op.source) for op in copies))
    bench.check(plain, values, tolerance=0)
    bench.check(back, values, tolerance=0)


@pytest.mark.parametrize("part", [range(1), range(3, 22), range(1, 30, 2), range(29, -1, -1)])
def test_copy_to_a_slice_leaves_the_rest(bench, part):
    (whole, expected), (source, values) = bench.normal(700, 30), bench.normal(700, len(part))
    bench.run(assign(whole.slice(1, part), source))
    expected[:, list(part)] = values
    bench.check(whole, expected, tolerance=0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 17), (40, 30, 33)])
def test_pad(bench, shape):
    source, values = bench.normal(*shape)
    expected = np.pad(values, ((0, 0), (2, 1), (18, 3)))
    out = bench.empty(*expected.shape)
    bench.run(Pad(out, source, top=2, left=18))
    bench.check(out, expected, tolerance=0)
