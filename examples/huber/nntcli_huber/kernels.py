"""Only nntcli's compiler imports this, so a run still never loads Numba."""

from nntcli.kernels.access import load, store
from nntcli.kernels.language import Floats, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import maximum, minimum


@kernel
def huber_terms(
    task: int,
    costs: Floats,
    slopes: Floats,
    x: Floats,
    targets: Floats,
    delta: float,
    rows: int,
    columns: int,
    task_rows: int,
) -> None:
    """All views are [rows, columns]. Each parameter takes the op's member of the same name."""
    start, end = share(task, task_rows * columns, rows * columns)
    for i in range(start, end, LANES):
        error = load(x + i, end - i) - load(targets + i, end - i)
        slope = minimum(delta, maximum(-delta, error))
        store(slopes + i, slope, end - i)
        store(costs + i, slope * (error - slope * 0.5), end - i)
