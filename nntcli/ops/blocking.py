"""For the ops whose schedules have not moved yet. `kernels/matmul/blocking.py` replaces it."""

from nntcli.ops.dividing import WIDEST_VECTOR

TILE_ROWS = 6
WIDEST_PANEL = 64
WANTED_TASKS = 8
THIN_COST = 4


def is_thin(columns: int, run: int) -> bool:
    return THIN_COST * columns <= min(run, WIDEST_VECTOR) and 2 * run > WIDEST_VECTOR
