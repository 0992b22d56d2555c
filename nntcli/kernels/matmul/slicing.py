"""Cuts a matrix product into several that together give exactly the same bits.

The kernel sums each block of the depth from zero, and adds the block's total to the running sums.
So the bits depend on where those blocks start, and on the strategy that multiplies them. Each slice
keeps both, in a `Summation`.
"""

from collections.abc import Iterator
from dataclasses import replace

from nntcli.kernels.matmul.schedule import MatMulSchedule, Summation, tuned
from nntcli.kernels.schedule import schedule_of
from nntcli.ops.dividing import ceil_div, cut
from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign
from nntcli.ops.matmul import MatMul, slice_along
from nntcli.ops.op import Op
from nntcli.ops.tensor import Role, Tensor, View


def slice_product(op: MatMul, letter: str, parts: list[range]) -> list[Op]:
    """Ops that do the work of an expanded `op`, for one of the `parts` of `letter` after another.

    The parts are in order and cover the letter. Each new op touches the old one's views only within
    one part, so any of those slices may be replaced by a copy with the same order of axes. Along
    the summed letter, some ops touch none of them, and belong with the op before.

    Returns no ops if the product cannot be cut along that letter.
    """
    schedule = _schedule_of(op)
    out_letters, a_letters, _ = op.letters
    if letter in out_letters:
        if not _can_slice_bias(schedule, letter):
            return []
        return [_output_slice(op, letter, part, schedule.summation) for part in parts]
    if letter not in a_letters or op.a.shape[a_letters.index(letter)] != schedule.sizes.depth:
        return []  # with several summed letters, a range of one is not a range of the depth
    return [piece.placed(op.site) for piece in _depth_slices(schedule, letter, parts)]


def block_starts(op: MatMul) -> list[int]:
    """The places along the depth where a slice can start without splitting a block."""
    schedule = _schedule_of(op)
    block_depth = schedule.summation.block_depth
    return [start for chain in _chains(schedule) for start in chain[::block_depth]]


def _schedule_of(op: MatMul) -> MatMulSchedule:
    """That of the op's own method. The bfloat16 method has other blocks than float32's."""
    schedule = schedule_of(op)
    assert isinstance(schedule, MatMulSchedule)
    return schedule


def _chains(schedule: MatMulSchedule) -> list[range]:
    """The depth of each partial sum. A product that is not split has one."""
    depth = schedule.sizes.depth
    return cut(depth, ceil_div(depth, schedule.summation.parts))


def _can_slice_bias(schedule: MatMulSchedule, letter: str) -> bool:
    """A bias or a scale that runs along the letter must run along nothing else."""
    op = schedule.op
    vector = op.bias or op.scale
    if not vector or letter not in op.letters[2]:
        return True
    size = op.out.shape[op.letters[0].index(letter)]
    return schedule.sizes.batch == 1 and vector.size == size == max(vector.shape)


def _output_slice(op: MatMul, letter: str, part: range, summation: Summation) -> MatMul:
    def like_out(view: View) -> View:
        return slice_along(view, op.letters[0], letter, part)

    def like_columns(vector: View | None) -> View | None:
        if vector and letter in op.letters[2]:
            return vector.slice(vector.shape.index(vector.size), part)
        return vector

    piece = replace(
        op.with_factors_sliced(letter, part),
        epilogue=op.epilogue.with_views(like_out),
        bias=like_columns(op.bias),
        scale=like_columns(op.scale),
        initial=like_out(op.initial) if op.initial else None,
        first_moment=like_out(op.first_moment) if op.first_moment else None,
        second_moment=like_out(op.second_moment) if op.second_moment else None,
        average=like_out(op.average) if op.average else None,
    )
    return tuned(piece, summation=summation)


def _depth_slices(schedule: MatMulSchedule, letter: str, parts: list[range]) -> Iterator[Op]:
    op, summation = schedule.op, schedule.summation
    for number, chain in enumerate(_chains(schedule)):
        if op.is_split:
            out = op.out._replace(offset=op.out.offset + number * summation.part_stride)
            bias = op.bias if number == 0 else None
            whole = replace(op, epilogue=assign(out, PRODUCT), bias=bias, is_split=False)
        else:
            whole = op
        sums = whole.out if _schedule_of(whole).plain_out else _running_sums(whole.out)
        for blocks in _cut_at_blocks(chain, parts, summation.block_depth):
            piece = whole.with_factors_sliced(letter, blocks)
            shares = [share for part in parts if (share := _overlap(part, blocks))]
            if len(shares) > 1:
                copies, piece = _with_factors_copied(piece, letter, blocks, shares)
                yield from copies
            # The sums start from the bias, unless it must wait for the scale at their end.
            if blocks.start > chain.start:
                piece = replace(piece, initial=sums, bias=whole.bias if op.scale else None)
            if blocks.stop < chain.stop:
                piece = _storing(piece, sums)
            one_row_depth = max(summation.one_row_depth - blocks.start, 0)
            yield tuned(piece, summation=summation._replace(parts=1, one_row_depth=one_row_depth))


def _cut_at_blocks(chain: range, parts: list[range], block_depth: int) -> list[range]:
    """Ranges of whole blocks. Each lies within one part, or is one block that a part starts in."""
    ends = {chain.stop}
    for part in parts:
        if part.start in chain:
            into_block = (part.start - chain.start) % block_depth
            ends.add(part.start - into_block)
            if into_block:
                ends.add(min(part.start - into_block + block_depth, chain.stop))
    stops = sorted(ends - {chain.start})
    return list(map(range, [chain.start, *stops], stops))


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _with_factors_copied(
    op: MatMul, letter: str, block: range, shares: list[range]
) -> tuple[list[Op], MatMul]:
    """Ops that copy a block of a and b, one part's share at a time, and the op on the copies."""
    a, b = (v.like(f"{v.tensor.name}:block{block.start}", Role.WORKSPACE) for v in (op.a, op.b))
    copies: list[Op] = []
    for share in shares:
        within = range(share.start - block.start, share.stop - block.start)
        for copy, source, letters in ((a, op.a, op.letters[1]), (b, op.b, op.letters[2])):
            target = slice_along(copy, letters, letter, within)
            copies.append(assign(target, slice_along(source, letters, letter, within)))
    return copies, replace(op, a=a, b=b)


def _running_sums(out: View) -> View:
    """Float32, with the output's strides even if those leave gaps."""
    lowest, highest = out.reach
    tensor = Tensor(f"{out.tensor.name}:sums", highest - lowest + 1, Role.WORKSPACE)
    return out._replace(tensor=tensor, offset=out.offset - lowest)


def _storing(op: MatMul, sums: View) -> MatMul:
    """The op without its scale, its epilogue or its update."""
    if op.scale:
        op = replace(op, scale=None, bias=None)
    op = replace(op, coefficients=None, first_moment=None, second_moment=None, average=None)
    return replace(op, epilogue=assign(sums, PRODUCT))
