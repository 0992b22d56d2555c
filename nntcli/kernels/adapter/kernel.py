"""Applies a LoRA adapter to a few rows. It reads both matrices in the order of their memory."""

from nntcli.kernels.access import load, store
from nntcli.kernels.adapter.schedule import AdapterSizes
from nntcli.kernels.language import Floats, kernel
from nntcli.kernels.movement.kernel import zero_span
from nntcli.kernels.rowwise.kernel import dot, prefetch_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share


@kernel
def apply_adapter(
    task: int, out: Floats, x: Floats, a: Floats, b: Floats, scale: float, sizes: AdapterSizes
) -> None:
    """out[rows, outputs] = scale * x[rows, inputs] @ a[rank, inputs].T @ b[rank, outputs]"""
    inputs, rank, outputs, task_columns = sizes
    row, block = divmod(task, pieces(outputs, task_columns))
    start, end = share(block, task_columns, outputs)
    sums = out + row * outputs
    zero_span(sums + start, end - start)
    for k in range(rank):
        terms = b + k * outputs
        prefetch_span(a + (k + 1) * inputs, inputs)
        prefetch_span(terms + start, end - start)
        factor = scale * dot(x + row * inputs, a + k * inputs, inputs)
        for j in range(start, end, LANES):
            store(sums + j, load(sums + j, end - j) + factor * load(terms + j, end - j), end - j)
