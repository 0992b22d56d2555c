import numpy as np
import pytest

from nntcli.ops.attention import Attend, AttendDerivative, Scoring
from nntcli.ops.dtypes import BFLOAT16, FLOAT32
from nntcli.ops.map import assign, noise
from tests import reference
from tests.kernels.bench import BFLOAT16_ROUNDING
from tests.marks import slow

# Batch, heads, queries, keys, and the widths of keys and values: around a vector and a tile.
SIZES = [(1, 1, 1, 1, 1, 1), (2, 3, 17, 5, 3, 20), (3, 3, 64, 72, 16, 16), (1, 2, 131, 150, 70, 9)]


def check_attention(
    bench, sizes, mask=None, is_causal=False, rate=0.0, dtype=FLOAT32, groups=None, lengths=None
):
    """`dtype` is both the storage and the precision. `lengths` are those of packed sequences."""
    batch, heads, queries, keys, key_width, value_width = sizes
    shape, scale, groups = (batch, heads, queries, keys), key_width**-0.5, groups or heads
    query, q = bench.normal(batch, queries, heads, key_width, dtype=dtype.name)
    key, k = bench.normal(batch, keys, groups, key_width, dtype=dtype.name)
    value, v = bench.normal(batch, keys, groups, value_width, dtype=dtype.name)
    out_grad, dy = bench.normal(batch, queries, heads, value_width, dtype=dtype.name)
    out, *grads = (bench.empty(*each.shape, dtype=dtype.name) for each in (dy, q, k, v))
    statistics = bench.empty(batch, heads, 2, queries)
    draws, drawn = noise("dropout", shape), bench.empty(*shape)
    given = None if mask is None else bench.given(mask).broadcast(shape)
    starts = bench.given(np.cumsum([0, *lengths]), dtype="int32") if lengths else None
    rounding = BFLOAT16_ROUNDING if dtype is BFLOAT16 else 0
    common = query, key, value, given, draws if rate else None, Scoring(scale, is_causal, rate)
    bench.run(
        assign(drawn, draws),
        Attend(*common, out, statistics, starts=starts, precision=dtype),
        AttendDerivative(
            *common, out, statistics, out_grad, *grads, starts=starts, precision=dtype
        ),
    )

    def check_product(view, formula, a, b, least_scale=1):
        """Each value of `a` may have been rounded, and so may the result."""
        wanted, bound = (
            np.einsum(formula, *factors).reshape(*view.shape[:3], -1, view.shape[3]).sum(3)
            for factors in ((a, b), (abs(a), abs(b)))
        )
        allowed = rounding * (bound * (1 + rounding) + abs(wanted))
        allowed += 1e-5 * max(abs(wanted).max(), least_scale)
        np.testing.assert_array_less(abs(bench.numbers(view) - wanted), allowed)
        assert not np.isnan(bench.numbers(view)).any()

    k, v = (each.repeat(heads // groups, 2) for each in (k, v))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores = scores if mask is None else np.float64(np.float32(scores + mask))
    scores = np.where(np.tri(queries, keys), scores, -np.inf) if is_causal else scores
    if lengths:
        slot = np.searchsorted(np.cumsum(lengths), range(queries), "right")
        scores = np.where((slot[:, None] == slot) & (slot < len(lengths)), scores, -np.inf)
    sees_any = np.isfinite(scores).any(-1, keepdims=True)
    weights = reference.softmax(np.where(sees_any, scores, 0)) * sees_any
    kept = (bench[drawn] >= np.float32(rate)) / (1 - rate)
    check_product(out, "bhqk,bkhd->bqhd", weights * kept, v, least_scale=1e-30)
    slopes = np.einsum("bqhd,bkhd->bhqk", dy, v) * kept
    deltas = np.einsum("bqhd,bqhd->bhq", dy, bench.numbers(out))  # of the output as it is stored
    slopes = weights * (slopes - deltas[..., None]) * scale
    check_product(grads[0], "bhqk,bkhd->bqhd", slopes, k)
    check_product(grads[1], "bhqk,bqhd->bkhd", slopes, q)
    check_product(grads[2], "bhqk,bqhd->bkhd", weights * kept, dy)


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attention_and_its_derivatives(bench, sizes, rate):
    check_attention(bench, sizes, rate=rate)


@pytest.mark.parametrize("length", [1, 19, 33, 64, 73, 97, 217])
def test_causal_attention(bench, length):
    check_attention(bench, (2, 1, length, length, 10, 12), is_causal=True)


@pytest.mark.parametrize(
    "shape", [(2, 3, 70, 160), (2, 1, 70, 160), (2, 3, 1, 160), (2, 1, 1, 160)]
)
def test_a_mask_may_hide_whole_tiles_and_whole_rows(bench, shape):
    mask = np.where(bench.random.random(shape) < 0.3, -np.inf, bench.random.normal(size=shape))
    mask[0, ..., :100], mask[1, 0, 0] = -np.inf, -np.inf
    check_attention(bench, (2, 3, 70, 160, 8, 8), np.float32(mask))


@pytest.mark.parametrize(("batch", "groups"), [(1, 1), (1, 3), (5, 2)])
def test_heads_that_share_keys_and_values(bench, batch, groups):
    check_attention(bench, (batch, 6, 101, 101, 10, 12), is_causal=True, rate=0.3, groups=groups)


@pytest.mark.parametrize("dtype", [FLOAT32, slow(BFLOAT16)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("lengths", [[150], [1, 131, 0, 15, 0], [3, 2] * 16, [0, 0]])
def test_packed_sequences_see_only_themselves(bench, lengths, is_causal, dtype):
    sizes = (1, 4, 150, 150, 17, 8)
    check_attention(bench, sizes, None, is_causal, 0.2, dtype, groups=2, lengths=lengths)


def attended(bench, query, key, value, **fields):
    batch, length, heads, _ = query.shape
    out, statistics = bench.empty(*query.shape), bench.empty(batch, heads, 2, length)
    inputs = map(bench.given, (query, key, value))
    bench.run(Attend(*inputs, None, None, Scoring(0.3, True, 0.0), out, statistics, **fields))
    return bench[out]


def test_a_packed_sequence_has_the_same_bits_wherever_it_lies(bench):
    own = bench.random.normal(size=(3, 1, 140, 2, 8))
    packed = np.full((3, 1, 200, 2, 8), np.nan)
    packed[:, :, 37:177] = own
    starts = bench.given([0, 37, 177, 190], dtype="int32")
    among_others = attended(bench, *packed, starts=starts)
    np.testing.assert_array_equal(among_others[:, 37:177], attended(bench, *own))
    assert not among_others[:, 190:].any()


@pytest.mark.parametrize(("first", "end"), [(0, 20), (7, 140), (131, 200)])
def test_queries_may_start_at_a_later_key(bench, first, end):
    query, key, value = bench.random.normal(size=(3, 2, 200, 2, 8))
    expected = attended(bench, query, key, value)[:, first:end]
    key[:, end:] = value[:, end:] = np.nan
    got = attended(bench, query[:, first:end], key, value, first_position=bench.given([first]))
    np.testing.assert_allclose(got, expected, atol=2e-6)


def test_a_row_of_huge_negative_scores_is_uniform_in_both_passes(bench):
    check_attention(bench, (1, 1, 9, 100, 4, 4), np.full((1, 1, 1, 100), np.float32(-1e12)))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [*SIZES, (8, 4, 130, 33, 33, 80)])
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attention_in_bfloat16(bench, sizes, rate):
    check_attention(bench, sizes, rate=rate, dtype=BFLOAT16)


@pytest.mark.slow
def test_masks_in_bfloat16(bench):
    mask = np.float32(np.where(bench.random.random((2, 1, 1, 73)) < 0.3, -np.inf, 0))
    check_attention(bench, (2, 1, 73, 73, 10, 12), mask, is_causal=True, dtype=BFLOAT16)
