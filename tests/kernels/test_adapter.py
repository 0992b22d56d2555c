import pytest

from nntcli.ops.adapter import ApplyAdapter


@pytest.mark.parametrize(
    ("rows", "inputs", "rank", "outputs"), [(1, 1, 1, 1), (1, 70, 8, 33), (3, 17, 5, 301)]
)
def test_an_adapter_on_a_few_rows(bench, rows, inputs, rank, outputs):
    x, x_values = bench.normal(rows, inputs)
    a, a_values = bench.normal(inputs, rank, layout=(1, 0))
    b, b_values = bench.normal(rank, outputs)
    out = bench.empty(rows, outputs)
    bench.run(ApplyAdapter(out, x, a, b, 1.5))
    bench.check(out, 1.5 * x_values @ a_values @ b_values)
