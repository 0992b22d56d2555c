"""Lookups by index; `nntcli.ops.gather` has the shapes. Indices are truncated."""

from nntcli.kernels.access import load, load_one, store, store_one
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.kernels.movement import copy_span, zero_span
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import share
from nntcli.kernels.vector import first_lane
from nntcli.ops.gather import Lookup


@helper
def entry_at(index: Floats, entries: int) -> int:
    """-1 for an index that is out of range."""
    number = first_lane(load_one(index))
    return int(number) if 0 <= number < entries else -1


@kernel
def gather(
    task: int,
    out: Floats,
    table: Floats,
    index: Floats,
    bad_index: Ints,
    samples: int,
    lookup: Lookup,
    task_rows: int,
) -> None:
    """out[plane, pick] = table[plane, index[plane, pick]]"""
    planes, entries, picks, width, index_width = lookup
    start, end = share(task, task_rows, planes * picks)
    for row in range(start, end):
        plane = table + row // picks * entries * width
        for j in range(index_width):
            entry = entry_at(index + (row * index_width + j), entries)
            if entry < 0:
                entry, bad_index[0], bad_index[1] = 0, entries, row * samples // (planes * picks)
            if index_width < width:
                copy_span(out + row * width, plane + entry * width, width)
            else:
                store_one(out + (row * width + j), load_one(plane + (entry * width + j)))


@kernel
def scatter(
    task: int, table: Floats, values: Floats, index: Floats, lookup: Lookup, task_rows: int
) -> None:
    """table[plane, entry] = the sum of values[plane, pick] where index[plane, pick] is entry"""
    planes, entries, picks, width, index_width = lookup
    start, end = share(task, task_rows, planes * entries)
    zero_span(table + start * width, (end - start) * width)
    for row in range(start // entries * picks, ((end - 1) // entries + 1) * picks):
        first = row // picks * entries
        for j in range(index_width):
            entry = entry_at(index + (row * index_width + j), entries)
            if entry < 0 or not start <= first + entry < end:
                continue
            target, source = table + ((first + entry) * width + j), values + (row * width + j)
            if index_width == width:
                store_one(target, load_one(target) + load_one(source))
                continue
            for i in range(0, width, LANES):
                store(
                    target + i, load(target + i, width - i) + load(source + i, width - i), width - i
                )
