import numpy as np
import pytest

from nntcli.ops.attention import Attend, AttendDerivative, Scoring
from nntcli.ops.map import assign, noise
from tests import reference

# Batch, heads, queries, keys, and the widths of keys and values: around a vector and a tile.
SIZES = [(1, 1, 1, 1, 1, 1), (2, 3, 17, 5, 3, 20), (3, 3, 64, 72, 16, 16), (1, 2, 131, 150, 70, 9)]


def check_attention(bench, sizes, mask=None, is_causal=False, rate=0.0):
    batch, heads, queries, keys, key_width, value_width = sizes
    shape, scale = (batch, heads, queries, keys), key_width**-0.5
    query, q = bench.normal(batch, queries, heads, key_width)
    key, k = bench.normal(batch, keys, heads, key_width)
    value, v = bench.normal(batch, keys, heads, value_width)
    out_grad, dy = bench.normal(batch, queries, heads, value_width)
    out, statistics = bench.empty(*dy.shape), bench.empty(batch, heads, 2, queries)
    grads = [bench.empty(*each.shape) for each in (q, k, v)]
    draws, drawn = noise("dropout", shape), bench.empty(*shape)
    given = None if mask is None else bench.given(mask).broadcast(shape)
    common = query, key, value, given, draws if rate else None, Scoring(scale, is_causal, rate)
    bench.run(
        assign(drawn, draws),
        Attend(*common, out, statistics),
        AttendDerivative(*common, out, statistics, out_grad, *grads),
    )

    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores = scores if mask is None else np.float64(np.float32(scores + mask))
    scores = np.where(np.tri(queries, keys), scores, -np.inf) if is_causal else scores
    sees_any = np.isfinite(scores).any(-1, keepdims=True)
    weights = reference.softmax(np.where(sees_any, scores, 0)) * sees_any
    kept = (bench[drawn] >= np.float32(rate)) / (1 - rate)
    bench.check(out, np.einsum("bhqk,bkhd->bqhd", weights * kept, v), 1e-5)
    slopes = np.einsum("bqhd,bkhd->bhqk", dy, v) * kept
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True)) * scale
    expected = (
        np.einsum("bhqk,bkhd->bqhd", slopes, k),
        np.einsum("bhqk,bqhd->bkhd", slopes, q),
        np.einsum("bhqk,bqhd->bkhd", weights * kept, dy),
    )
    for grad, wanted in zip(grads, expected, strict=True):
        np.testing.assert_allclose(
            bench[grad], wanted, rtol=0, atol=1e-5 * max(abs(wanted).max(), 1)
        )


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("rate", [0.0, 0.3])
def test_attention_and_its_derivatives(bench, sizes, rate):
    check_attention(bench, sizes, rate=rate)


@pytest.mark.parametrize("length", [1, 19, 64, 73, 217])
def test_causal_attention(bench, length):
    check_attention(bench, (2, 1, length, length, 10, 12), is_causal=True)


@pytest.mark.parametrize(
    "shape", [(2, 3, 70, 160), (2, 1, 70, 160), (2, 3, 1, 160), (2, 1, 1, 160)]
)
def test_a_mask_may_hide_whole_tiles_and_whole_rows(bench, shape):
    mask = np.where(bench.random.random(shape) < 0.3, -np.inf, bench.random.normal(size=shape))
    mask[0, ..., :100], mask[1, 0, 0] = -np.inf, -np.inf
    check_attention(bench, (2, 3, 70, 160, 8, 8), np.float32(mask))


def test_a_row_of_huge_negative_scores_is_uniform_in_both_passes(bench):
    check_attention(bench, (1, 1, 9, 100, 4, 4), np.full((1, 1, 1, 100), np.float32(-1e12)))
