"""Chooses for `init` how long the windows of some recordings are, and which are held out."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from nntcli.config.data_sets import TableKeys
from nntcli.data.listener import Listener
from nntcli.data.stored import Cursor, StoredArray
from nntcli.data.tables.columns import label_positions
from nntcli.data.tables.parsing import Parsed, parse
from nntcli.data.tables.recordings import (
    Recordings,
    check_order,
    find_recordings,
    grouping_for,
    run_lengths,
    sorted_rows,
)
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.seasons import MIN_SEASONS, find_season
from nntcli.data.tables.starter.survey import TableFacts
from nntcli.data.task import Task

USUAL_WINDOW, LONGEST_CLIP, ANOMALY_WINDOW = 128, 256, 32
SEASONS_IN_WINDOW, MIN_FORECAST_WINDOW = 4, 12
SEASON_ROWS, SEASON_SERIES = 2**16, 32  # from which the season is found
USUAL_SHARE, FORECAST_SHARE = 0.2, 0.15  # that is held out
MIN_RECORDINGS = 5  # to hold out whole ones, if no subject or class decides that
LONGER_GAPS = {5: 256, 1000: 16}
"""Values of `max_gap` to try, each if the runs without it have fewer than so many rows."""
SHIFTED_SEASON = (
    "Some times have no row, which shifts the season in the forecasts just after them. "
    "For better ones, add those rows, with 0 or an empty cell as the value."
)

Lengths = Counter[int]
"""How many stretches of rows have each length."""


class Classes(NamedTuple):
    """Where the classes are in the recordings."""

    total: int = 0
    stretches: Lengths | None = None  # of rows in one run, with one class
    are_constant: bool = False  # within each recording
    come_back: bool = True  # all occur before the tail that would be held out, and several in it


def with_windows(
    task: Task, source: Source, table: TableFacts, listener: Listener
) -> tuple[Task, TableKeys]:
    """The source's keys must name its subjects, recordings and times. Those returned add more."""
    [position, *_] = label_positions(source) or [table.columns[0].position]
    has_classes = task.target.has_classes
    with ExitStack() as files:
        parsed = parse(source, table.fields, listener, files, table.limits)  # it is in the cache
        keys, found, runs = _recordings_in(source, parsed, listener, files)
        labels = _column(sorted_rows(parsed, found, files), source.layout.names[position])
        if keys.subject and found.groups == 1:
            keys = replace(keys, subject=None, recording=(keys.subject, *keys.recording))
        if keys.horizon:
            task = task._replace(season=1 if has_classes else _season_of(found, labels))
            task, keys = _to_forecast(task, keys, found, runs)
            if task.season > 1 and keys.max_gap != source.keys.max_gap:
                task = task._replace(remarks=[*task.remarks, SHIFTED_SEASON])
        else:
            classes = _classes_in(found, labels, task.target.size) if has_classes else Classes()
            task, keys = _to_label(task, keys, found, runs, classes)
    span, hop = (keys.window or 1) + keys.horizon + (keys.steps or 1) - 1, keys.hop or 1
    samples = sum(count * len(range(0, length - span + 1, hop)) for length, count in runs.items())
    return task._replace(samples=max(samples, 1), is_sequence=True), keys


def _column(parsed: Parsed, name: str) -> StoredArray:
    values = parsed.values
    return replace(
        values, start=values.start + values.dtype.itemsize * parsed.slots[name], shape=()
    )


def _recordings_in(
    source: Source, parsed: Parsed, listener: Listener, files: ExitStack
) -> tuple[TableKeys, Recordings, Lengths]:
    """Allows longer gaps where a clock's jitter, or holidays, would leave only short runs."""

    def with_keys(keys: TableKeys) -> tuple[TableKeys, Recordings, Lengths]:
        own = replace(source, keys=keys)
        found = find_recordings(own, parsed, grouping_for(own, None, True), listener, files)
        check_order(own, found)
        return keys, found, Counter(n for each in run_lengths(found) for n in each.tolist())

    keys, found, runs = with_keys(source.keys)
    for max_gap, enough in LONGER_GAPS.items():
        if found.gaps.total and _typical(runs) < enough and not source.keys.max_gap:
            tried = with_keys(replace(keys, max_gap=max_gap))
            if _typical(tried[-1]) >= 2 * _typical(runs):
                keys, found, runs = tried
    return keys, found, runs


def _to_forecast(
    task: Task, keys: TableKeys, found: Recordings, runs: Lengths
) -> tuple[Task, TableKeys]:
    season, rows, ahead = task.season, _typical(runs), keys.horizon + (keys.steps or 1) - 1
    if keys.window:
        window, season = keys.window, season if keys.window > season else 1
    elif rows < MIN_SEASONS * season:
        window = season + ceil(season / 3)
    else:
        wanted = max(SEASONS_IN_WINDOW, ceil(max(MIN_FORECAST_WINDOW, ahead) / season))
        window = season * max(min(wanted, rows // 4 // season), 2)
    if keys.subject:
        split = _whole_groups(USUAL_SHARE)
    else:
        length = found.marks.count // found.recordings
        share = max(FORECAST_SHARE, ceil(100 * (ahead + 1) / length) / 100)
        split = {"validation_split": share, "split": "future"}
        if not _can_cut(found, share, window + ahead, keys.steps or 1):
            split = {}
    remarks = [f"The series repeats every {season:,} rows."] if season > 1 else []
    if not keys.time:
        remarks.append("No column has a time for each row, so rows are taken to be in order.")
    if not keys.steps:
        remarks.append("It forecasts one row. For more, add --set train_set.steps=N to init.")
    keys = replace(keys, window=window, steps=keys.steps or 1)
    return task._replace(split=split, season=season, remarks=remarks), keys


def _to_label(
    task: Task, keys: TableKeys, found: Recordings, runs: Lengths, classes: Classes
) -> tuple[Task, TableKeys]:
    """The windows of a classifier, a regression or an autoencoder."""
    needed = 2 * classes.total if classes.are_constant else 2 if classes.total else MIN_RECORDINGS
    holds_groups = bool(keys.subject) or found.groups >= needed
    remarks = []
    if not keys.window:
        window = _window_for(found, classes.stretches or runs, classes, holds_groups)
        hop = min(max(found.marks.count // 2000, window // 8), window // 2) or 1
        keys = replace(keys, window=window, hop=keys.hop or (hop if classes.total else None))
        remarks.append(
            f"A sample is {window} consecutive rows. "
            "For single rows, add --set train_set.window=1 to init."
        )
    assert keys.window
    if holds_groups:
        # There should be room for a recording of each class.
        least = ceil(100 * classes.total / found.groups) / 100 if classes.are_constant else 0
        split = _whole_groups(min(max(USUAL_SHARE, least), 0.5))
    else:
        split = {"validation_split": USUAL_SHARE, "split": "tail"}
        if not _can_cut(found, USUAL_SHARE, keys.window, keys.window):
            split = {}
        elif not (classes.come_back or classes.are_constant):
            keys = replace(keys, recording=(*keys.recording, *keys.label))  # a tail for each class
    if classes.total and not keys.subject:
        remarks.append(
            "No column names a subject, so the score may not hold for a new person or machine. "
            "To name one, add --set train_set.subject=COLUMN to init, or =file if each has a table."
        )
    return task._replace(split=split, remarks=remarks), keys


def _window_for(found: Recordings, lengths: Lengths, classes: Classes, holds_groups: bool) -> int:
    typical = _typical(lengths)
    if not classes.total:
        return max(min(ANOMALY_WINDOW, found.marks.count // 50, typical // 6), 2)
    if holds_groups and classes.are_constant and typical <= LONGEST_CLIP:
        # A short recording, such as of one gesture, is seen whole.
        return min(length for length in lengths if 3 * length >= typical)
    longest = max(min(typical // (3 if holds_groups else 6), USUAL_WINDOW), 2)
    return 1 << longest.bit_length() - 1


def _whole_groups(share: float) -> dict[str, Any]:
    return {"validation_split": share, "split": "random"}


def _can_cut(found: Recordings, share: float, span: int, held_rows: int) -> bool:
    """Whether cutting off each recording's tail leaves a sample on both sides."""
    has_kept = has_held = False
    for rows, marks in found.chunks():
        cuts = marks["end"] - np.round((marks["end"] - marks["first"]) * share)
        ends_sample = rows - marks["run"] + 1 >= span
        has_kept |= bool((ends_sample & (rows < cuts)).any())
        has_held |= bool((ends_sample & (rows - held_rows + 1 >= cuts)).any())
    return has_kept and has_held


def _classes_in(found: Recordings, labels: StoredArray, total: int) -> Classes:
    stretches, early, late = Lengths(), set[float](), set[float]()
    cursor, start, previous, changes = Cursor(chunk for _, chunk in labels.chunks()), 0, -1.0, 0
    for rows, marks in found.chunks():
        classes = np.nan_to_num(cursor.take(len(rows))[:, 0], nan=-1)
        is_changed = np.diff(classes, prepend=previous) != 0
        changes += int((is_changed & (rows != marks["first"])).sum())
        starts = np.append(start, rows[(is_changed | (rows == marks["run"])) & (rows > 0)])
        stretches.update(np.diff(starts).tolist())
        start, previous = int(starts[-1]), classes[-1]
        is_late = rows >= (1 - USUAL_SHARE) * labels.count
        early.update(classes[~is_late].tolist())
        late.update(classes[is_late].tolist())
    stretches[labels.count - start] += 1
    return Classes(total, stretches, not changes, late <= early and len(late) > 1)


def _season_of(found: Recordings, labels: StoredArray) -> int:
    """Looks at the longest runs among the first rows."""
    count = min(labels.count, SEASON_ROWS)
    runs, values = found.marks.read(0, count)["run"][:, 0], labels.read(0, count)[:, 0]
    stretches = sorted(np.split(values, np.flatnonzero(np.diff(runs)) + 1), key=len)
    series = []
    for each in stretches[-SEASON_SERIES:]:
        if len(known := np.flatnonzero(~np.isnan(each))):
            series.append(np.interp(np.arange(len(each)), known, each[known]))
    return find_season(series, found.grouping.clock) if series else 1


def _typical(lengths: Lengths) -> int:
    """Half of the rows are in stretches of this length or less."""
    sizes = np.array(sorted(lengths))
    rows = np.cumsum([size * lengths[size] for size in sizes])
    return int(sizes[rows.searchsorted(rows[-1] / 2)])
