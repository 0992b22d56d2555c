"""Products with so few columns that their vectors had better run along the depth."""

from nntcli.kernels.access import load
from nntcli.kernels.language import Floats, helper
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.target import LANES
from nntcli.kernels.vector import splat, sum_lanes


@helper
def multiply_thin(
    sums: Matrix,
    initial: Matrix,
    a: Gathered,
    packed: Floats,
    height: int,
    columns: int,
    depth: int,
    runs: tuple[int, int],
) -> None:
    """sums[height, columns] = initial + a[height, depth] @ packed[columns, depth] transposed.

    The depth of `a` lies in runs of consecutive values: `runs` is their length, and how far into
    the first it starts.
    """
    run, into_run = runs
    for i in range(0, height, TILE_ROWS):
        rows = a.rows + i
        r0, r1, r2, r3, r4, r5 = rows[0], rows[1], rows[2], rows[3], rows[4], rows[5]
        for j in range(columns):
            s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
            k, end = 0, min(run - into_run, depth)
            while k < depth:
                lanes = min(end - k, LANES)
                left, right = a.values + a.depth[k], load(packed + (j * depth + k), lanes)
                s0 += load(left + r0, lanes) * right
                s1 += load(left + r1, lanes) * right
                s2 += load(left + r2, lanes) * right
                s3 += load(left + r3, lanes) * right
                s4 += load(left + r4, lanes) * right
                s5 += load(left + r5, lanes) * right
                k += lanes
                end = min(end + run, depth) if k == end else end
            for row, total in enumerate((s0, s1, s2, s3, s4, s5)):
                if i + row < height:
                    before = shifted(initial, i + row, j).start[0]
                    shifted(sums, i + row, j).start[0] = before + sum_lanes(total)
