"""Lookups by index, and their gradients; `nntcli.ops.gather` has the shapes."""

from nntcli.kernels.access import index_at, load, store_one, value_at
from nntcli.kernels.gather.schedule import Lookup
from nntcli.kernels.language import Floats, Indices, Ints, helper, kernel
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.reduction.kernel import accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share


@helper
def checked_entry(
    index: Indices, i: int, lookup: Lookup, bad_index: Ints, first_sample: int, sample_count: int
) -> int:
    """index[i] - first_entry. An index outside the whole table is reported, and taken for 0."""
    entry = index_at(index + i, lookup.index_limit)
    if entry < 0:
        pick, picks = i // lookup.index_width, lookup.planes * lookup.picks
        entry, bad_index[0] = 0, lookup.index_limit
        bad_index[1] = first_sample + pick * sample_count // picks
    return entry - lookup.first_entry


@kernel
def gather(
    task: int,
    out: Floats,
    table: Floats,
    index: Indices,
    bad_index: Ints,
    first_sample: int,
    sample_count: int,
    lookup: Lookup,
    task_rows: int,
) -> None:
    """out[plane, pick] = table[plane, index[plane, pick] - first_entry], if the table has that."""
    planes, entries, picks, width, index_width, limit, first_entry, plane_stride = lookup
    start, end = share(task, task_rows, planes * picks)
    for plane in range(start // picks, pieces(end, picks)):
        source = table + plane * plane_stride
        first, last = max(start, plane * picks), min(end, (plane + 1) * picks)
        while width == 1 and first < last:  # a quicker loop for single values, until one is unusual
            entry = index_at(index + first, limit) - first_entry
            if not 0 <= entry < entries:
                break
            store_one(out + first, value_at(source + entry))
            first += 1
        column = 0
        for i in range(first * index_width, last * index_width):
            entry = checked_entry(index, i, lookup, bad_index, first_sample, sample_count)
            if 0 <= entry < entries:
                if index_width < width:
                    copy_span(out + i * width, source + entry * width, width)
                else:
                    store_one(out + i, value_at(source + (entry * width + column)))
            column = column + 1 if column + 1 < width else 0


@kernel
def scatter(
    task: int,
    table: Floats,
    values: Floats,
    index: Indices,
    lookup: Lookup,
    task_rows: int,
    adds: bool,
) -> None:
    """table[plane, entry] = the sum of values[plane, pick] whose index is first_entry + entry.

    With `adds`, the sums are added to the table.
    `gather` has already reported any index that is out of range, so here it is skipped.
    """
    planes, entries, picks, width, index_width, limit, first_entry, plane_stride = lookup
    start, end = share(task, task_rows, planes * entries)
    for plane in range(start // entries, pieces(end, entries)):
        sums = table + plane * plane_stride
        first, last = max(start - plane * entries, 0), min(end - plane * entries, entries)
        if not adds:
            zero_span(sums + first * width, (last - first) * width)
        if width == 1:  # a quicker loop for single values
            for pick in range(plane * picks, (plane + 1) * picks):
                entry = index_at(index + pick, limit) - first_entry
                if 0 <= entry < entries:
                    sums[entry] += value_at(values + pick)
            continue
        for pick in range(plane * picks, (plane + 1) * picks):
            source = values + pick * width
            if index_width == width:
                for j in range(width):
                    entry = index_at(index + (pick * width + j), limit) - first_entry
                    if 0 <= entry < entries:
                        sums[entry * width + j] += value_at(source + j)
                continue
            entry = index_at(index + pick, limit) - first_entry
            if first <= entry < last:
                for j in range(0, width, LANES):
                    accumulate(
                        sums + (entry * width + j), load(source + j, width - j), width - j, False
                    )
