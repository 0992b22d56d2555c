"""Sorts a table's rows into recordings, and finds the runs of rows that a window may cover.

A recording is the rows of one file that agree in `subject` and `recording`. A run is a part of a
recording without a break in time. All work is done on files, in memory that grows only with the
number of recordings.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise, repeat
from typing import IO, Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from nntcli.data.cache import decoded
from nntcli.data.listener import Listener
from nntcli.data.preparation import Clock, DateOrder, Grouping, Recipe
from nntcli.data.stored import FILE_SHIFT, INT64, Cursor, StoredArray, spool
from nntcli.data.tables.cells import as_name, folded, is_missing
from nntcli.data.tables.clocks import find_clock, in_steps, time_order, times_in
from nntcli.data.tables.columns import matches_by_name, positions_without_names
from nntcli.data.tables.parsing import Parsed, record_type
from nntcli.data.tables.source import Block, Source
from nntcli.errors import InputError, KeyHint

MAX_DISORDER = 0.1  # the share of the rows whose time may repeat or go back
MIN_STEP = 0.6  # of the training set's; a shorter usual step is another sampling rate
CLOCK_ROWS = 2**16  # from which the usual step is found

MARK = np.dtype(
    [
        ("row", INT64),  # in the order of the files
        ("line", INT64),
        ("time", np.float64),
        ("recording", INT64),
        ("group", INT64),  # its subject, or else its recording
        ("first", INT64),  # where its recording starts, once the rows are sorted
        ("end", INT64),  # and where it ends
        ("run", INT64),  # where its run starts
    ]
)
Marks = NDArray[np.void]


class Breaks(NamedTuple):
    """The rows of one kind that start a new run."""

    total: int = 0
    line: int = 0  # of the first


class Recordings(NamedTuple):
    marks: StoredArray  # a MARK for each row, in sorted order
    grouping: Grouping  # with its clock
    recordings: int
    groups: int
    is_reordered: bool
    gaps: Breaks
    disorder: Breaks  # rows whose time repeats or goes back

    def chunks(self) -> Iterator[tuple[NDArray[np.int64], Marks]]:
        """Yields the numbers and the marks of a few sorted rows at a time."""
        for first, chunk in self.marks.chunks():
            yield np.arange(first, first + len(chunk)), chunk[:, 0]


def grouping_for(source: Source, recipe: Recipe | None, is_training: bool) -> Grouping:
    """Returns the grouping by the source's own names. Only a training set needs all its columns."""
    keys, names = source.keys, source.layout.names
    grouping = Grouping(keys.subject or "", list(keys.recording), keys.time or "")
    if recipe and recipe.grouping and not (is_training and grouping != Grouping()):
        grouping = recipe.grouping
    places = None
    if recipe and not is_training and not matches_by_name(source, recipe):
        places = positions_without_names(source, recipe, {each.name for each in recipe.features})

    def own(name: str, key: str) -> str:
        if name and is_training:
            return names[source.position(name, f"for '{key}'")]
        if places is not None:
            return names[places[name]] if name in places else ""
        return next((names[place] for place in source.find(name)), "")

    time = own(grouping.time, "time")
    return Grouping(
        subject=own(grouping.subject, "subject"),
        recording=[name for each in grouping.recording if (name := own(each, "recording"))],
        time=time,
        max_gap=keys.max_gap or grouping.max_gap,
        clock=grouping.clock if time and not is_training else None,
    )


def find_recordings(
    source: Source, parsed: Parsed, grouping: Grouping, listener: Listener, files: ExitStack
) -> Recordings:
    """Marks the parsed rows, through the cache. All of the grouping's columns must exist."""
    lines = parsed.values.lines
    assert lines

    def write(file: IO[bytes]) -> list[Any]:
        with ExitStack() as own:
            reader = _Reader(source, grouping, listener)
            unsorted = _marks_in(spool(reader.read(lines), own), lines.count)
            is_reordered = _sort(unsorted, reader.count, file)
        marks, clock = _marks_in(file, lines.count), grouping.clock
        if grouping.time:
            clock = _clock_of(source, marks, clock, reader.order)
        breaks = _mark_runs(marks, clock, grouping.max_gap)
        return [clock and vars(clock), reader.count, reader.groups, is_reordered, *breaks]

    stated = source.keys.date_order, source.keys.case_sensitive
    key = "recordings", source.key, stated, lines.exact_checksum, grouping
    file, (clock, recordings, groups, is_reordered, gaps, disorder) = decoded(key, write, files)
    marks = _marks_in(file, lines.count)
    checksum = 0
    for _, chunk in marks.chunks():
        checksum = crc32(chunk.tobytes(), checksum)
    return Recordings(
        replace(marks, name=parsed.values.name, digest=f"{checksum:08x}"),
        replace(grouping, clock=clock and Clock(**clock)),
        recordings,
        groups,
        is_reordered,
        Breaks(*gaps),
        Breaks(*disorder),
    )


def subjects_in(source: Source, column: str, files: ExitStack) -> dict[str, str]:
    """Returns the names in the column of subjects, if there is one, by their `_identity`."""

    def read(file: object) -> dict[str, str]:
        position = source.position(column, "")
        cells = {cell for block in source.blocks(Listener()) for cell in block.column(position)}
        return {_identity(source, name): name for name in sorted(map(as_name, cells)) if name}

    key = "subjects", source.key, column, source.keys.case_sensitive
    return dict(decoded(key, read, files).notes) if column else {}


def _identity(source: Source, name: str) -> str:
    """Different spellings are one name, as those of a category are."""
    return name if source.keys.case_sensitive else folded(name)


def check_order(source: Source, found: Recordings) -> None:
    """Refuses times that are mostly out of order. A few are only breaks, as when clocks change."""
    if found.disorder.total > max(MAX_DISORDER * found.marks.count, 1):
        where = source.place(found.disorder.line, found.grouping.time)
        cause = f"the time repeats or goes back, here and in {found.disorder.total - 1:,} more rows"
        template = (
            "If the table has several series, name the columns that tell them apart in {}. "
            "Otherwise sort it by time; or if its times are too coarse, list them in {} instead."
        )
        raise InputError(where, cause, KeyHint(template, "recording", "identifiers"))


def check_lengths(found: Recordings, span: int, listener: Listener) -> None:
    """Refuses a set in which no run holds a sample, and reports the runs that do not."""
    longest = short_runs = short_rows = 0
    for lengths in run_lengths(found):
        short = lengths[lengths < span]
        longest = max(longest, lengths.max(initial=0))
        short_runs, short_rows = short_runs + len(short), short_rows + int(short.sum())
    if longest < span:
        cause = f"a sample takes {span} rows, but the longest recording has {longest}"
        hint = KeyHint("Use a shorter {}.", "window")
        if found.gaps.total:
            hint = KeyHint(
                "Use a shorter {}, or allow the gaps in time with {}.", "window", "max_gap"
            )
        elif found.is_reordered and not found.grouping.time:
            hint = KeyHint("If the recordings' rows alternate, name a column in {}.", "time")
        raise InputError(found.marks.name, cause, hint)
    if short_runs:
        listener.notice(
            f"{found.marks.name}: left out {short_rows:,} row(s), in {short_runs:,} stretch(es) "
            f"shorter than the {span} rows that a sample takes."
        )


def report_breaks(source: Source, found: Recordings, listener: Listener) -> None:
    kinds = {
        "gap(s) in time": (found.gaps, " `max_gap` allows longer steps."),
        "time(s) that repeat or go back": (found.disorder, ""),
    }
    for kind, (breaks, advice) in kinds.items():
        if breaks.total:
            listener.notice(
                f"{source.path}: no window crosses its {breaks.total:,} {kind}, the first "
                f"before {source.line_name(breaks.line)}.{advice}"
            )


def sorted_rows(parsed: Parsed, found: Recordings, files: ExitStack) -> Parsed:
    """Returns the parsed rows in the order of the marks."""
    values = parsed.values
    if not found.is_reordered:
        return parsed

    def write(file: IO[bytes]) -> None:
        size, descriptor = record_type(values.size).itemsize, values.file.fileno()
        for _, marks in found.chunks():
            for start, end in _stretches(marks["row"]):
                place = values.start + size * int(marks["row"][start])
                for done in range(0, size * (end - start), size * 64):  # a row may be very wide
                    wanted = min(size * 64, size * (end - start) - done)
                    file.write(os.pread(descriptor, wanted, place + done))

    key = f"{values.digest} {found.marks.digest}"
    file = decoded(("sorted rows", key), write, files).file
    return parsed.stored_in(file, values.count, crc32(key.encode()))


def carried_forward(parsed: Parsed, found: Recordings, files: ExitStack) -> Parsed:
    """Fills each empty cell of the sorted rows with the last value in its recording, if any."""
    values = parsed.values

    def write(file: IO[bytes]) -> None:
        cursor = Cursor(marks for _, marks in found.chunks())
        last = np.full((1, values.size), np.nan)
        for first, chunk in values.chunks():
            marks, rows = cursor.take(len(chunk)), np.concatenate([last, chunk])
            is_known = ~np.isnan(rows)
            is_known[1:][marks["first"] == np.arange(first, first + len(chunk))] = True
            known = np.maximum.accumulate(is_known * np.arange(len(rows))[:, None])
            records = np.empty(len(chunk), record_type(values.size))
            records["values"] = np.take_along_axis(rows, known, axis=0)[1:]
            records["line"], last = marks["line"], records["values"][-1:]
            file.write(records.tobytes())

    key = f"carried {values.digest} {found.marks.digest}"
    return parsed.stored_in(decoded(key, write, files).file, values.count, crc32(key.encode()))


def window_starts(
    found: Recordings,
    span: int,
    hop: int,
    files: ExitStack,
    is_wanted: Callable[[NDArray[np.int64], Marks], NDArray[np.bool_]] | None = None,
) -> StoredArray:
    """Returns the first rows of the samples of `span` rows that lie within one run.

    `is_wanted` gets some first rows and the marks of those samples, and chooses among them.
    """
    count = checksum = 0

    def starts() -> Iterator[bytes]:
        nonlocal count, checksum
        for rows, marks in found.chunks():
            firsts = rows - span + 1
            is_chosen = (firsts >= marks["run"]) & ((firsts - marks["run"]) % hop == 0)
            if is_wanted:
                is_chosen &= is_wanted(firsts, marks)
            content = firsts[is_chosen].tobytes()
            count, checksum = count + int(is_chosen.sum()), crc32(content, checksum)
            yield content

    file = spool(starts(), files)
    digest = f"{count} {checksum:08x}"
    return StoredArray(found.marks.name, file, 0, INT64.itemsize, count, (), INT64, digest)


def run_lengths(found: Recordings) -> Iterator[NDArray[np.int64]]:
    """Yields the lengths of the runs, a few at a time."""
    last = 0
    for rows, marks in found.chunks():
        starts = np.append(last, rows[(marks["run"] == rows) & (rows > 0)])
        yield np.diff(starts)
        last = starts[-1]
    yield np.array([found.marks.count - last])


class _Numbers(dict[Any, int]):
    """Numbers its keys in order of first appearance."""

    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


class _Reader:
    """Reads each row's recording, subject and time."""

    def __init__(self, source: Source, grouping: Grouping, listener: Listener) -> None:
        self._source, self._listener, self._has_subject = source, listener, bool(grouping.subject)
        self._positions = [source.position(name, "") for name in grouping.names]
        self._time = source.position(grouping.time, "") if grouping.time else None
        self.order: DateOrder | None = None
        if self._time is not None:
            self.order = time_order(source, self._time, grouping.clock, listener)
        self._recordings, self._subjects = _Numbers(), _Numbers()

    @property
    def count(self) -> int:
        return len(self._recordings)

    @property
    def groups(self) -> int:
        return len(self._subjects) or self.count

    def read(self, lines: StoredArray) -> Iterator[bytes]:
        """Yields the marks of the rows on those lines. Other rows were dropped as incomplete."""
        wanted, done = lines.values(), 0
        following = next(wanted)
        for whole in self._source.blocks(self._listener):
            rows = []
            for row, line in enumerate(whole.lines):
                if line == following:
                    rows.append(row)
                    following = next(wanted, -1)
            if rows:
                marks = self._marks(whole if len(rows) == len(whole.lines) else whole.take(rows))
                marks["row"], done = np.arange(done, done + len(rows)), done + len(rows)
                yield marks.tobytes()

    def _marks(self, block: Block) -> Marks:
        marks = np.zeros(len(block.lines), MARK)
        marks["line"] = block.lines
        if self._time is not None:
            marks["time"] = times_in(self._source, block, self._time, self.order)
        names = [self._names(block, position) for position in self._positions]
        keys = zip(repeat(block.lines[0] >> FILE_SHIFT, len(marks)), *names, strict=True)
        marks["group"] = marks["recording"] = list(map(self._recordings.__getitem__, keys))
        if self._has_subject:
            marks["group"] = list(map(self._subjects.__getitem__, names[0]))
        return marks

    def _names(self, block: Block, position: int) -> list[str]:
        cells, source = block.column(position), self._source
        names = {cell: as_name(cell) for cell in dict.fromkeys(cells)}
        is_label = source.layout.names[position] in source.keys.label
        for cell, name in names.items():
            if is_missing(name) and name != "NA" and not (is_label or source.keeps_empty):
                where = source.place(block.lines[cells.index(cell)], source.layout.names[position])
                cause = "the cell is empty, so the row belongs to no subject or recording"
                raise InputError(where, cause, "Fill it in, or remove the row.")
            names[cell] = _identity(source, name)
        return list(map(names.__getitem__, cells))


def _marks_in(file: IO[bytes], count: int) -> StoredArray:
    return StoredArray("", file, 0, MARK.itemsize, count, (), MARK)


def _by_recording(marks: StoredArray) -> Iterator[tuple[Marks, NDArray[np.bool_]]]:
    """Yields chunks in a stable order by recording, with a mask of each one's first row there."""
    for _, chunk in marks.chunks():
        grouped = chunk[np.argsort(chunk["recording"][:, 0], kind="stable"), 0]
        yield grouped, np.diff(grouped["recording"], prepend=-1) != 0


def _sort(marks: StoredArray, recordings: int, file: IO[bytes]) -> bool:
    """A counting sort by recording, which reverses those whose newest row comes first.

    Returns whether any row has moved.
    """
    sizes, direction = np.zeros((2, recordings), np.int64)
    latest = np.full(recordings, np.nan)
    for chunk, is_first in _by_recording(marks):
        numbers, times = chunk["recording"], chunk["time"]
        before = np.where(is_first, latest[numbers], np.roll(times, 1))
        np.add.at(direction, numbers, (times > before).astype(np.int64) - (times < before))
        np.add.at(sizes, numbers, 1)
        is_last = np.roll(is_first, -1)
        latest[numbers[is_last]] = times[is_last]
    ends, placed, has_moved = sizes.cumsum(), np.zeros_like(sizes), False
    for chunk, is_first in _by_recording(marks):
        numbers, places = chunk["recording"], np.arange(len(chunk))
        rank = placed[numbers] + places - np.maximum.accumulate(places * is_first)
        np.add.at(placed, numbers, 1)
        chunk["first"], chunk["end"] = (ends - sizes)[numbers], ends[numbers]
        places = np.where(direction[numbers] < 0, chunk["end"] - 1 - rank, chunk["first"] + rank)
        has_moved |= bool((places != chunk["row"]).any())
        ascending = places.argsort()
        ordered, places = chunk[ascending], places[ascending]
        for start, end in _stretches(places):
            file.seek(MARK.itemsize * int(places[start]))
            file.write(ordered[start:end].tobytes())
    file.flush()
    return has_moved


def _stretches(numbers: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
    """Yields the bounds of each stretch of consecutive numbers."""
    return pairwise([0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)])


def _clock_of(
    source: Source, marks: StoredArray, known: Clock | None, order: DateOrder | None
) -> Clock:
    head = marks.read(0, min(marks.count, CLOCK_ROWS))[:, 0]
    follows = head["recording"][1:] == head["recording"][:-1]
    earlier, later = head["time"][:-1][follows], head["time"][1:][follows]
    if not known:
        return find_clock(earlier, later, order)
    steps = (in_steps(known, later) - in_steps(known, earlier))[later > earlier]
    if len(steps) and (usual := np.median(steps)) < MIN_STEP:
        cause = f"its rows are closer in time than those of training: {usual:.2g} of a step apart"
        raise InputError(source.path, cause, "Resample it at the rate of the training set.")
    return replace(known, date_order=order)


def _mark_runs(marks: StoredArray, clock: Clock | None, max_gap: float) -> list[Breaks]:
    """Sets each mark's `run`, and returns the gaps and the rows out of order.

    Without a clock, nothing shows that a recording continues after another's rows, so that is a
    break too.
    """
    breaks, before = [Breaks(), Breaks()], marks.read(0)[:, 0]
    for first, stored in marks.chunks():
        both, rows = np.concatenate([before, stored[:, 0]]), np.arange(first, first + len(stored))
        chunk = both[1:]
        follows = rows != chunk["first"]
        if clock:
            is_gap = np.diff(in_steps(clock, both["time"])) > max_gap
            kinds = follows & is_gap, follows & (np.diff(both["time"]) <= 0)
            for number, (known, is_break) in enumerate(zip(breaks, kinds, strict=True)):
                if len(lines := chunk["line"][is_break]):
                    breaks[number] = Breaks(known.total + len(lines), known.line or int(lines[0]))
                follows = follows & ~is_break
        else:
            follows &= np.diff(both["row"]) == 1
        chunk["run"] = np.maximum.accumulate(np.where(follows, before["run"], rows))
        marks.file.seek(MARK.itemsize * first)
        marks.file.write(chunk.tobytes())
        before = chunk[-1:]
    marks.file.flush()
    return breaks
