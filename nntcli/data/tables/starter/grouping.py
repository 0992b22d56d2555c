"""Guesses for `init` which columns give a row's subject, recording and time.

It also decides whether the rows are a signal, whose samples are windows. A column that the user's
keys mention keeps the role that they give it.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nntcli.config.data_sets import TableKeys
from nntcli.data.counts import words_of
from nntcli.data.tables.clocks import Times
from nntcli.data.tables.columns import label_positions, names_for_key, stated_positions
from nntcli.data.tables.identifiers import is_identifier_name
from nntcli.data.tables.layout import PATH_COLUMNS
from nntcli.data.tables.source import Source
from nntcli.data.tables.starter.excerpt import Codes, Excerpt, joined

PERSON_WORDS = {"participant", "patient", "volunteer"}
SUBJECT_WORDS = {
    *PERSON_WORDS,
    *("subject", "subj", "person", "user", "wearer", "athlete", "animal", "machine", "device"),
}
RECORDING_WORDS = {
    *("recording", "session", "trial", "run", "take", "experiment", "episode"),
    *("series", "sequence", "segment", "file", "filename", "id"),
}
LABEL_WORDS = {"label", "class", "target", "activity", "gesture", "action", "anomaly"}
CALENDAR_WORDS = {"year", "quarter", "month", "week", "day", "hour"}
TIME_WORDS = {
    *CALENDAR_WORDS,
    *("time", "timestamp", "datetime", "date", "t", "ts", "elapsed"),
    *("hr", "minute", "seconds", "millis"),
}
NUMBERING_WORDS = {"id", "no", "nr", "num", "number", "name", "code", "is"}
ROLE_KEYS = (
    *("label", "columns", "ignore", "identifiers", "categories", "indices", "dates"),
    *("subject", "recording", "time"),
)
MIN_RECORDING = 8  # rows, on average
MIN_CLASS_STRETCH = 16  # rows in which a signal's class stays the same, on average
MAX_SENSOR_STEP = 1  # seconds; dated rows that are further apart must also look like a signal
MAX_SERIES_COLUMNS = 32  # that are tried for telling series apart


class Guess(NamedTuple):
    keys: TableKeys
    has_windows: bool


def guess_grouping(source: Source, may_have_classes: bool) -> Guess:
    """Returns the source's keys with those that are guessed."""
    keys, excerpt = source.keys, Excerpt(source)
    mentioned = {n for key in ROLE_KEYS for n in stated_positions(source, key)}
    free = [position for position in source.positions if position not in mentioned]
    named_labels = [n for n in free if _is_named(source, n, LABEL_WORDS)]
    if keys.reconstruct:  # known answers are there to be compared with the errors
        known = [*keys.identifiers, *keys.label, *names_for_key(source, named_labels)]
        keys = replace(keys, label=(), identifiers=tuple(known))
        free = [position for position in free if position not in named_labels]
    elif may_have_classes and not keys.horizon:
        keys = _with_folders(excerpt, keys, named_labels)
        if not (keys.label or named_labels) and _are_files_classes(excerpt, free):
            keys = replace(keys, label=("file",))
    may_be_signal = keys.window != 1 or keys.horizon
    if may_be_signal and (
        signal := _signal_keys(excerpt, keys, free, named_labels, may_have_classes)
    ):
        return Guess(signal, has_windows=True)
    if not keys.subject:
        labels = [] if keys.label else label_positions(source)
        subjects = [n for n in free if n not in labels and _names_subjects_of_rows(excerpt, n)]
        keys = replace(keys, subject=next(iter(names_for_key(source, subjects)), None))
    return Guess(keys, has_windows=False)


def _with_folders(excerpt: Excerpt, keys: TableKeys, named_labels: list[int]) -> TableKeys:
    """Subfolders are the classes. If a column has other classes, they are the subjects."""
    source, folders = excerpt.source, excerpt.folders
    if not folders.any() or {*keys.label} & {*PATH_COLUMNS} or source.find("folder"):
        return keys
    if not (labels := stated_positions(source, "label") or named_labels[:1]):
        return replace(keys, label=("folder",))
    keys, classes = replace(keys, label=(*names_for_key(source, labels),)), excerpt.codes(labels[0])
    are_alike = classes.max() == folders.max() == joined(classes, folders).max()
    has_subjects = keys.subject or any(
        _is_named(source, n, SUBJECT_WORDS) for n in source.positions
    )
    return keys if are_alike or has_subjects else replace(keys, subject="folder")


def _are_files_classes(excerpt: Excerpt, free: list[int]) -> bool:
    """Whether the tables are named by words, as walk.csv is, and hold signals but no classes."""
    source = excerpt.source
    names = [Path(table).stem for table in source.tables]
    if len(names) < 2 or re.search(r"\d", "".join(names)) or source.find("file"):
        return False
    values = [n for n in free if n not in excerpt.dates and not _has_own_role(source, n)]
    if not values or _last_long(excerpt.codes(values[-1]), excerpt.files):
        return False
    return _are_smooth(excerpt, values, excerpt.files)


def _signal_keys(
    excerpt: Excerpt,
    keys: TableKeys,
    free: list[int],
    named_labels: list[int],
    may_have_classes: bool,
) -> TableKeys | None:
    """Returns the keys for reading the rows as recordings, unless they do not seem to be such."""
    source, is_asked = excerpt.source, bool(keys.window or keys.horizon)
    if not (keys.label or keys.reconstruct):
        last = [n for n in free if n not in excerpt.dates and not _has_own_role(source, n)][-1:]
        labels = last if keys.horizon else named_labels[:1] or last
        keys = replace(keys, label=(*names_for_key(source, labels),))
    labels = [n for name in keys.label if (n := _position(source, name)) is not None]
    free = [n for n in free if n not in labels]

    groups = stated_positions(source, "subject") + stated_positions(source, "recording")
    found = [n for n in free if _is_named(source, n, SUBJECT_WORDS) and _repeats(excerpt, n)]
    if not keys.recording:
        found += [n for n in free if _names_recordings(excerpt, n)]
    time, series = _find_time(excerpt, keys, [n for n in free if n not in found], groups + found)
    found += series
    subjects = [n for n in found if _is_named(source, n, SUBJECT_WORDS) and not keys.subject][:1]
    others = names_for_key(source, [n for n in found if n not in subjects])
    keys = replace(
        keys,
        subject=next(iter(names_for_key(source, subjects)), keys.subject),
        recording=(*keys.recording, *others),
        time=None if time is None else names_for_key(source, [time])[0],
    )
    recordings, free = excerpt.groups(groups + found), [n for n in free if n not in (*found, time)]
    if not keys.horizon and (may_have_classes or keys.reconstruct):
        # A second clock or a counter would tell a model which recording a window is from.
        counters = [n for n in free if n not in excerpt.dates and _counts(excerpt, n, recordings)]
        keys = replace(keys, identifiers=(*keys.identifiers, *names_for_key(source, counters)))
        free = [n for n in free if n not in counters]
    if is_asked:
        return keys

    inputs = stated_positions(source, "columns") or free
    steps = np.empty(0) if time is None else _steps(excerpt.times(time), recordings)
    if keys.reconstruct:
        # A single number has no pattern but that in time.
        is_signal = (
            len(inputs) == 1 or _are_regular(steps) or _are_smooth(excerpt, inputs, recordings)
        )
        return keys if is_signal else None
    if not labels:  # a file or a folder has one class
        return (
            keys if keys.label and excerpt.rows >= MIN_RECORDING * (recordings.max() + 1) else None
        )
    if not (may_have_classes and _last_long(excerpt.codes(labels[0]), recordings)):
        return None
    is_sampled = time is not None and _is_sensor_clock(excerpt, time, steps)
    may_be_series = bool(groups or found or source.tables) or _are_regular(steps)
    return (
        keys if is_sampled or (may_be_series and _are_smooth(excerpt, inputs, recordings)) else None
    )


def _find_time(
    excerpt: Excerpt, keys: TableKeys, free: list[int], groups: list[int]
) -> tuple[int | None, list[int]]:
    """Returns the column of times, if any, and more columns without which its times repeat."""
    source = excerpt.source
    dates = [n for n in free if n in excerpt.dates]
    named = [n for n in free if words_of(source.layout.names[n]) & TIME_WORDS and n not in dates]
    candidates = stated_positions(source, "time") or dates + named
    others = []
    if keys.horizon and not keys.recording:
        others = [n for n in free if n not in {*dates, *named}]
    readable = {n: each for n in candidates if np.isfinite(each := excerpt.times(n)).all()}
    for position, times in readable.items():
        series = _series_columns(excerpt, times, others, groups)
        if _are_in_order(_steps(times, excerpt.groups(groups + series)), bool(keys.horizon)):
            return position, series
    if keys.time:
        return candidates[0], []
    if keys.horizon and dates:
        # Dates that only repeat are too coarse to use. Any others are refused with their line.
        steps = _steps(excerpt.times(dates[0]), excerpt.groups(groups))
        if not (steps >= 0).all():
            return dates[0], []
    return None, []


def _series_columns(
    excerpt: Excerpt, times: Times, others: list[int], groups: list[int]
) -> list[int]:
    """Adds the column that best puts the times in order, until they are or none helps."""

    def steps(added: list[int]) -> Times:
        return _steps(times, excerpt.groups(groups + added))

    def disorder(added: list[int]) -> int:
        """Each series costs a little, so that a column which merely has many values loses."""
        own = steps(added)
        return 2 * int((own <= 0).sum()) + excerpt.rows - len(own)

    series: list[int] = []
    if _are_in_order(steps(series), is_forecast=True):
        return series
    candidates = [n for n in others if _repeats(excerpt, n) and _has_no_fractions(excerpt, n)]
    while not _are_in_order(steps(series), is_forecast=True):
        tried = [series, *([*series, n] for n in candidates[:MAX_SERIES_COLUMNS])]
        if (best := min(tried, key=disorder)) == series:
            return []
        series = best
    return series if excerpt.rows >= MIN_RECORDING * (excerpt.rows - len(steps(series))) else []


def _steps(times: Times, recordings: Codes) -> Times:
    """The time from each row to the next in its recording. Most are made positive."""
    order = recordings.argsort(kind="stable")
    steps: Times = np.diff(times[order])[np.diff(recordings[order]) == 0]
    return -steps if (steps < 0).sum() > (steps > 0).sum() else steps


def _are_in_order(steps: Times, is_forecast: bool) -> bool:
    """A sensor's clock may start again with each trial. A series may list a few times twice."""
    going_back, repeating = (0.005, 0.05) if is_forecast else (1 / MIN_CLASS_STRETCH, 0.01)
    allowed = np.maximum(np.multiply((going_back, repeating), len(steps)), 1)
    return bool((steps > 0).any() and (((steps < 0).sum(), (steps == 0).sum()) <= allowed).all())


def _counts(excerpt: Excerpt, position: int, recordings: Codes) -> bool:
    """Whether the column rises in equal steps, or is named as a time and hardly ever falls."""
    if not np.isfinite(values := excerpt.times(position)).all():
        return False
    if not (steps := _steps(values, recordings)).any():
        return False
    if words_of(excerpt.source.layout.names[position]) & TIME_WORDS:
        return bool(MIN_CLASS_STRETCH * (steps < 0).sum() <= len(steps))
    return bool(np.median(steps) > 0 and (steps == np.median(steps)).mean() > 0.9)


def _is_sensor_clock(excerpt: Excerpt, position: int, steps: Times) -> bool:
    if not _are_regular(steps):
        return False
    if position in excerpt.dates:
        return bool(np.median(steps) <= MAX_SENSOR_STEP)
    return not words_of(excerpt.source.layout.names[position]) & CALENDAR_WORDS


def _are_regular(steps: Times) -> bool:
    return len(steps) > 0 and np.isclose(steps, np.median(steps), rtol=0.3, atol=0).mean() > 0.7


def _are_smooth(excerpt: Excerpt, positions: list[int], recordings: Codes) -> bool:
    """Whether half the columns of numbers correlate by over 0.5 with their previous rows."""
    order, smooth = recordings.argsort(kind="stable"), []
    for position in positions:
        values = excerpt.source.numbers(excerpt.cells(position))[order]
        known = recordings[order][np.isfinite(values)]
        values = values[np.isfinite(values)]
        if 2 * len(values) > excerpt.rows:
            values -= (np.bincount(known, values) / np.maximum(np.bincount(known), 1))[known]
            if values.any():
                smooth.append(bool(np.diff(values).var() < values.var()))
    return 2 * smooth.count(True) >= len(smooth) > 0


def _last_long(classes: Codes, recordings: Codes) -> bool:
    """Whether there are several classes, and each lasts for many rows at a time."""
    order = recordings.argsort(kind="stable")
    is_first = np.diff(joined(classes, recordings)[order], prepend=-1) != 0
    stretches = np.bincount(classes[order][is_first])
    return len(stretches) > 1 and bool(
        (np.bincount(classes) >= MIN_CLASS_STRETCH * stretches).all()
    )


def _names_subjects_of_rows(excerpt: Excerpt, position: int) -> bool:
    """In a plain table, a `device` may be a kind of phone, and a `subject` one at school."""
    source, name = excerpt.source, excerpt.source.layout.names[position]
    if not (_is_named(source, position, SUBJECT_WORDS) and excerpt.is_filled(position)):
        return False
    names = excerpt.distinct(position)
    is_numbered = "subject" in words_of(name) and all(re.search(r"\d", each) for each in names)
    is_clear = is_identifier_name(name) or is_numbered or bool(words_of(name) & PERSON_WORDS)
    return is_clear and 2 < len(names) < 0.9 * excerpt.rows


def _names_recordings(excerpt: Excerpt, position: int) -> bool:
    if not (_is_named(excerpt.source, position, RECORDING_WORDS) and _repeats(excerpt, position)):
        return False
    return bool(MIN_RECORDING * np.count_nonzero(np.diff(excerpt.codes(position))) < excerpt.rows)


def _repeats(excerpt: Excerpt, position: int) -> bool:
    is_few = MIN_RECORDING * len(excerpt.distinct(position)) <= excerpt.rows
    return is_few and excerpt.is_filled(position)


def _has_no_fractions(excerpt: Excerpt, position: int) -> bool:
    numbers = excerpt.source.numbers(list(excerpt.distinct(position)))
    return not (numbers[np.isfinite(numbers)] % 1).any()


def _is_named(source: Source, position: int, words: set[str]) -> bool:
    """Whether the name is one of the words, alone or as in `user_id`; but not as in `user_age`."""
    own = words_of(source.layout.names[position])
    main = own - NUMBERING_WORDS or own
    return len(main) == 1 and main <= words


def _has_own_role(source: Source, position: int) -> bool:
    return any(
        _is_named(source, position, words) for words in (SUBJECT_WORDS, RECORDING_WORDS, TIME_WORDS)
    )


def _position(source: Source, name: str) -> int | None:
    """Returns None for a file's or a folder's name, which is no column of the tables."""
    if name in PATH_COLUMNS and all(n not in source.positions for n in source.find(name)):
        return None
    return source.position(name, "for 'label'")
