"""Rewrites a step so that tensors wait in a file while nothing uses them.

Each stay in the arena is a tensor of its own, so the planner needs to know nothing of this.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from nntcli.kernels.schedule import WIDEST_VECTOR, schedule_of
from nntcli.kernels.selection import as_transposition
from nntcli.kernels.swap.schedule import read_seconds
from nntcli.memory.pool import ALIGNMENT
from nntcli.ops.dividing import cut, even_share
from nntcli.ops.dtypes import INT32
from nntcli.ops.flow import Gap
from nntcli.ops.gather import Gather
from nntcli.ops.map import Map, assign
from nntcli.ops.op import Op, Phase, Site
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapInRows, SwapOut
from nntcli.ops.tensor import Role, Tensor, View

STAGED_VALUES = 2**18
"""Values that have to be converted or transposed are read about this many at a time."""


class Stream(NamedTuple):
    """A lasting tensor and its place in a file, as views of one shape.

    A weight's own file may have another layout and type. Such a place is only read.
    """

    weight: View
    stored: View


Absent = Mapping[Tensor, Stream | None]
"""The lasting tensors that are in memory only while they are used. Without a stream, the tensor
itself is given a place in the swap file."""


def swap(step: Step, gaps: Iterable[Gap], absent: Absent) -> Step:
    """Tensors leave the arena during the `gaps`, and `absent` ones between steps too."""
    returns: dict[Tensor, set[int]] = {tensor: set() for tensor in absent}
    for gap in gaps:
        returns.setdefault(gap.tensor, set()).add(gap.before)
    reads: dict[int, list[Op]] = defaultdict(list)  # that go before the op at a position
    writes: dict[int, list[Op]] = defaultdict(list)  # that go after it
    copies: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)
    for tensor, starts in returns.items():
        stays, is_absent = _stays(step.flow.uses(tensor), starts), tensor in absent
        place = tensor if is_absent else replace(tensor, role=Role.SWAPPED, original=tensor)
        view, stored = absent.get(tensor) or Stream(tensor.flat, place.flat)
        writers = set(step.flow.writes(tensor))
        for stay in stays:
            if is_absent or stay is not stays[0]:
                view = view._replace(tensor=replace(tensor, original=tensor))
                rows = _read_rows(step.ops[stay[0]], view, stored) if len(stay) == 1 else None
                # The index has to be in the arena before the rows are read.
                if rows and rows.index.tensor not in returns:
                    reads[stay[0]].append(rows)
                else:
                    reads[stay[0]] += _read(view, stored)
                for position in stay:
                    copies[position][tensor] = view.tensor
            changes = writers.intersection(stay)
            if changes and (is_absent or stay is not stays[-1]):
                # Right after the last change, while the values are cached.
                writes[max(changes)].append(SwapOut(stored, view))
    ops: list[Op] = []
    for position, op in enumerate(step.ops):
        site = Site(op.site.layer, Phase.SWAP)
        if position == 0:  # placeholders are filled before it
            ops += [write.placed(site) for write in writes[-1]]
        ops += [read.placed(site) for read in reads[position]]
        ops.append(op.with_tensors(copies[position]))
        ops += [write.placed(site) for write in writes[position]]
    return step.with_ops(ops)


def seconds_to_read(tensor: Tensor, reader: Op) -> float:
    """For bringing a tensor into the arena for that op alone."""
    rows = _read_rows(reader, tensor.flat, tensor.flat)
    return schedule_of(rows).seconds if rows else read_seconds(tensor.bytes)


def look_ahead(step: Step, distance: int) -> Step:
    """Each read asks for the one that comes `distance` later, in this step or the next."""
    reads = [(position, op) for position, op in enumerate(step.ops) if type(op) is SwapIn]
    distance = min(distance, len(reads) - 1)
    if distance <= 0:
        return step
    writes: dict[View, list[int]] = defaultdict(list)
    for position, op in enumerate(step.ops):
        if isinstance(op, SwapOut):
            writes[op.place].append(position)
    ops = list(step.ops)
    for number, (position, read) in enumerate(reads):
        later, upcoming = reads[(number + distance) % len(reads)]
        # What is written in between will be in the page cache anyway.
        is_cached = any(_is_between(write, position, later) for write in writes[upcoming.place])
        if upcoming.place.is_dense and not is_cached:
            ops[position] = replace(read, upcoming=upcoming.place)
    return step.with_ops(ops)


def through_arena(
    op: Op, swapped: Collection[Tensor], room: int
) -> Iterator[tuple[list[Op], list[Tensor]]]:
    """Runs an elementwise op between steps, in parts whose `swapped` tensors fit in `room`.

    Yields the ops of each part, and the tensors that they need in the arena.
    """
    if not swapped:
        yield [op], []
        return
    assert isinstance(op, Map) and op.is_flat
    value_bytes = sum(tensor.dtype.bytes_of(1) for tensor in swapped)
    part_size = max(room // value_bytes // ALIGNMENT, 1) * ALIGNMENT
    for part in cut(op.outputs[0].size, part_size):
        places = {tensor: tensor.flat.slice(0, part) for tensor in swapped}
        copies = {t: place.like(t.name, Role.WORKSPACE) for t, place in places.items()}
        reads = [SwapIn(copies[v.tensor], places[v.tensor]) for v in op.reads if v.tensor in copies]
        writes = [
            SwapOut(places[v.tensor], copies[v.tensor]) for v in op.writes if v.tensor in copies
        ]
        piece = op.with_views(partial(_flat_part, part=part, copies=copies))
        yield [*reads, piece, *writes], [copy.tensor for copy in copies.values()]


def _flat_part(view: View, part: range, copies: Mapping[Tensor, View]) -> View:
    return copies.get(view.tensor) or view.reshape(-1).slice(0, part)


def _is_between(position: int, first: int, last: int) -> bool:
    """If `last` is not after `first`, it is in the next step."""
    if first < last:
        return first < position < last
    return position > first or position < last


def _stays(uses: list[int], starts: Collection[int]) -> list[list[int]]:
    """The positions of a tensor's uses, in the groups during which it stays in the arena."""
    stays: list[list[int]] = []
    for position in uses:
        if position in starts or not stays:
            stays.append([])
        stays[-1].append(position)
    return stays


def _read_rows(op: Op, view: View, stored: View) -> SwapInRows | None:
    """For a lookup in the view's tensor: the op that reads only its rows, if that is quicker."""
    if not (isinstance(op, Gather) and op.table.tensor in (view.tensor, view.tensor.original)):
        return None
    planes, _, index_width = op.index.shape
    picks_rows = planes == index_width == 1 and op.index.tensor.dtype is INT32
    is_plain_copy = view.tensor.dtype is stored.tensor.dtype and view.is_row_major
    if not (picks_rows and is_plain_copy and stored.is_row_major and op.table.is_whole):
        return None
    rows, row_entries = op.table_rows
    read = SwapInRows(
        view.reshape(rows, -1),
        stored.reshape(rows, -1),
        index=op.index,
        first_entry=op.first_entry,
        row_entries=row_entries,
        entries=op.entries or rows * row_entries,
    )
    return read if schedule_of(read).seconds < read_seconds(view.tensor.bytes) else None


def _read(view: View, stored: View) -> Iterator[Op]:
    staged = stored.like(f"{view.tensor.name}:staged", Role.WORKSPACE)
    if view.walks_like(staged) and view.tensor.dtype is stored.tensor.dtype:
        yield SwapIn(view, stored)
        return
    rows = view.shape[0]
    most_rows = max(STAGED_VALUES * rows // view.size, 1)
    for part in cut(rows, even_share(rows, most_rows, WIDEST_VECTOR)):
        place = stored.slice(0, part)
        staged = place.like(staged.tensor.name, Role.WORKSPACE)
        yield SwapIn(staged, place)
        yield as_transposition(assign(view.slice(0, part), staged))
