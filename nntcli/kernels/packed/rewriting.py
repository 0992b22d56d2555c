"""Rewrites an op that reads a packed weight into ops that read the weight's chunks.

Matrix products and lookups read the panels. Every other op gets an unpacked copy.
"""

from collections.abc import Iterator

from nntcli.kernels.packed.products import ChunkProducts, find_letters
from nntcli.kernels.packed.schedule import GatherPacked, plain_type, unpacked
from nntcli.ops.gather import Gather
from nntcli.ops.map import assign
from nntcli.ops.matmul import MatMul
from nntcli.ops.op import Op
from nntcli.ops.packing import PackedTensor, packed_reads
from nntcli.ops.tensor import Role, Tensor, new_tensor


def rewrite(op: Op) -> Iterator[Op]:
    weight, *others = packed_reads(op)
    if isinstance(op, Gather) and weight.is_table and weight.dtype.is_quantized:
        yield from _lookups(op, weight)
    elif isinstance(op, MatMul) and not op.b.size:  # for pixels that a strided filter never meets
        yield assign(op.out, 0)
    elif isinstance(op, MatMul) and not others and (letters := find_letters(op, weight)):
        yield from ChunkProducts(op, weight, letters).ops()
    else:
        yield from with_unpacked(op)


def with_unpacked(op: Op) -> Iterator[Op]:
    """Ops that make a plain copy of each packed weight, and then the op on those copies."""
    copies: dict[Tensor, Tensor] = {}
    for weight in packed_reads(op):
        shape, dtype = (weight.depth.size, weight.columns), plain_type(op, weight)
        matrix = new_tensor(f"{weight.name}:plain", shape, Role.WORKSPACE, dtype=dtype)
        for chunk in weight.chunks:
            yield unpacked(matrix.slice(0, chunk.rows).slice(1, chunk.columns), weight, chunk)
        if weight.is_table:
            table = new_tensor(f"{weight.name}:table", shape, Role.WORKSPACE, (1, 0), dtype)
            yield assign(table, matrix)
            matrix = table
        copies[weight] = matrix.tensor
    yield op.with_tensors(copies)


def _lookups(op: Gather, table: PackedTensor) -> Iterator[Op]:
    for chunk in table.chunks:
        yield GatherPacked(
            op.out,
            chunk.words,
            op.index,
            op.samples,
            first_entry=chunk.columns.start,
            entries=table.columns,
            scales=table.scales_of(chunk),
            dtype=table.dtype,
            depth=chunk.depth,
            columns=len(chunk.columns),
        )
