"""The strategy for so few columns that vectors run along the depth instead: dot products."""

from nntcli.kernels.access import load, store_one, value_at
from nntcli.kernels.lanes import SUFFIX
from nntcli.kernels.language import VECTOR, Builder, Vector, call_llvm, helper, instruction
from nntcli.kernels.matmul.block import Block
from nntcli.kernels.matmul.blocking import TILE_ROWS
from nntcli.kernels.matmul.matrices import shifted
from nntcli.kernels.matmul.tile import Gathered, Matrix
from nntcli.kernels.target import LANES
from nntcli.kernels.vector import splat, sum_lanes


@instruction
def add_product(build: Builder, total: Vector, a: Vector, b: Vector) -> Vector:
    """LLVM would fuse `total + a * b` for only some rows, whose bits then depend on their place."""
    return call_llvm(build, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, total)


@helper
def pack_thin(b: Block) -> None:
    """b.packed[columns, depth] = b transposed."""
    for j in range(b.columns):
        for k in range(b.depth):
            source = b.values + (b.offsets[k] + j * b.column_stride)
            store_one(b.packed + (j * b.depth + k), value_at(source))


@helper
def multiply_thin(b: Block, sums: Matrix, before: Matrix, a: Gathered, rows: int, run: int) -> None:
    """Along the depth, `a` lies in runs of `run` consecutive values."""
    depth = b.depth
    first_end = min(run - b.first_k % run, depth)
    for i in range(0, rows, TILE_ROWS):
        starts = a.rows + i
        r0, r1, r2, r3, r4, r5 = starts[0], starts[1], starts[2], starts[3], starts[4], starts[5]
        for j in range(b.columns):
            s0 = s1 = s2 = s3 = s4 = s5 = splat(0)
            k, run_end = 0, first_end
            while k < depth:
                lanes = min(run_end - k, LANES)
                left, right = a.values + a.depth[k], load(b.packed + (j * depth + k), lanes)
                s0 = add_product(s0, load(left + r0, lanes), right)
                s1 = add_product(s1, load(left + r1, lanes), right)
                s2 = add_product(s2, load(left + r2, lanes), right)
                s3 = add_product(s3, load(left + r3, lanes), right)
                s4 = add_product(s4, load(left + r4, lanes), right)
                s5 = add_product(s5, load(left + r5, lanes), right)
                k += lanes
                run_end = min(run_end + run, depth) if k == run_end else run_end
            for row, total in enumerate((s0, s1, s2, s3, s4, s5)):
                if i + row < rows:
                    so_far = shifted(before, i + row, j).start[0]
                    shifted(sums, i + row, j).start[0] = so_far + sum_lanes(total)
