"""Lookups by index; `nntcli.ops.gather` has the shapes. Indices are truncated."""

from nntcli.kernels.access import load, store_one, value_at
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement.kernel import copy_span, zero_span
from nntcli.kernels.reduction.kernel import accumulate
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import pieces, share
from nntcli.ops.gather import Lookup


@helper
def entry_at(index: Floats, limit: int) -> int:
    """-1 for an index that is out of range."""
    number = value_at(index)
    return int(number) if 0 <= number < limit else -1


@kernel
def gather(
    task: int,
    out: Floats,
    table: Floats,
    index: Floats,
    bad_index: Ints,
    first_sample: int,
    sample_count: int,
    lookup: Lookup,
    task_rows: int,
) -> None:
    """out[plane, pick] = table[plane, index[plane, pick]]"""
    planes, entries, picks, width, index_width, limit = lookup
    start, end = share(task, task_rows, planes * picks)
    for plane in range(start // picks, pieces(end, picks)):
        source = table + plane * entries * width
        first, last = max(start, plane * picks), min(end, (plane + 1) * picks)
        column = 0
        while width == 1 and first < last:  # single values, with no time for other tests
            entry = entry_at(index + first, limit)
            if entry < 0:
                break
            store_one(out + first, value_at(source + entry))
            first += 1
        for i in range(first * index_width, last * index_width):
            entry = entry_at(index + i, limit)
            if entry < 0:
                entry, bad_index[0] = 0, limit
                bad_index[1] = first_sample + i // index_width * sample_count // (planes * picks)
            if index_width < width:
                copy_span(out + i * width, source + entry * width, width)
            else:
                store_one(out + i, value_at(source + (entry * width + column)))
                column = column + 1 if column + 1 < width else 0


@kernel
def scatter(
    task: int, table: Floats, values: Floats, index: Floats, lookup: Lookup, task_rows: int
) -> None:
    """table[plane, entry] = the sum of values[plane, pick] where index[plane, pick] is entry.

    `gather` has reported any index that is out of range; here it only has to stay in the table.
    """
    planes, entries, picks, width, index_width, limit = lookup
    start, end = share(task, task_rows, planes * entries)
    for plane in range(start // entries, pieces(end, entries)):
        own = table + plane * entries * width
        first, last = max(start - plane * entries, 0), min(end - plane * entries, entries)
        zero_span(own + first * width, (last - first) * width)
        if width == 1:  # with no time for a loop over columns
            for pick in range(plane * picks, (plane + 1) * picks):
                own[max(entry_at(index + pick, limit), 0)] += value_at(values + pick)
            continue
        for pick in range(plane * picks, (plane + 1) * picks):
            source = values + pick * width
            if index_width == width:
                for j in range(width):
                    entry = max(entry_at(index + (pick * width + j), limit), 0)
                    own[entry * width + j] += value_at(source + j)
                continue
            entry = entry_at(index + pick, limit)
            if first <= entry < last:
                for j in range(0, width, LANES):
                    accumulate(
                        own + (entry * width + j), load(source + j, width - j), width - j, False
                    )
