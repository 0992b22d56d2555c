"""Reads a table's column of times, finds the step between its rows, and counts in such steps."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from nntcli.data.listener import Listener
from nntcli.data.preparation import Clock, DateOrder
from nntcli.data.tables.cells import is_missing, why_no_number
from nntcli.data.tables.dates import DAY, date_part, is_date, read_times, why_no_date, write_time
from nntcli.data.tables.parsing import date_order_of
from nntcli.data.tables.source import Block, Source
from nntcli.errors import InputError

Times = NDArray[np.float64]
"""Seconds since 1970 for dates, and otherwise the column's own numbers."""

MONTH = 365.25 / 12 * DAY
MIN_WEEKDAYS = 15  # rows without a weekend, to show that weekends are skipped
COMPACT_DATE_LENGTH = len("20240131")

# The series in one table usually have the same times.
_write_time = lru_cache(maxsize=2**11)(write_time)


def time_order(
    source: Source, position: int, known: Clock | None, listener: Listener
) -> DateOrder | None:
    """Returns the order in which the column's dates are read, or None if it holds numbers."""
    if known:
        order = known.date_order
    else:
        order = (
            "any" if holds_dates(source, next(source.blocks(Listener())).column(position)) else None
        )
    return order and date_order_of(source, position, order, listener)


def holds_dates(source: Source, cells: Sequence[str]) -> bool:
    """Numbers are dates only if all are like 20240131."""
    filled = [cell.strip() for cell in cells[:: len(cells) // 64 + 1] if not is_missing(cell)]
    if np.isfinite(source.numbers(filled)).all():
        return all(len(cell) == COMPACT_DATE_LENGTH and is_date(cell) for cell in filled)
    return any(map(is_date, filled))


def times_in(source: Source, block: Block, position: int, order: DateOrder | None) -> Times:
    cells = block.column(position)
    times = read_times(cells, order) if order else source.numbers(cells)
    if np.isfinite(times).all():
        return times
    row = int(np.isfinite(times).argmin())
    where, cell = source.place(block.lines[row], source.layout.names[position]), cells[row]
    if np.isnan(times[row]):
        raise InputError(where, "the time is missing", "Fill it in, or remove the row.")
    if order and is_date(cell):
        raise InputError(where, *why_no_date(cell, order))
    cause, _ = why_no_date(cell, order) if order else why_no_number(cell, source.layout.decimal)
    raise InputError(where, cause, "Fix the cell, or remove the row.")


def find_clock(earlier: Times, later: Times, order: DateOrder | None) -> Clock:
    """Finds the usual step from pairs of times that follow each other in a recording."""
    intervals = (later - earlier)[later > earlier]
    # The lower median is an interval that occurs. Rounding removes the error of the subtraction.
    step = float(f"{np.quantile(intervals, 0.5, method='lower'):.7g}") if len(intervals) else 1.0
    if not order:
        return Clock("number", step)
    if step == DAY and len(later) >= MIN_WEEKDAYS and date_part(later, "weekday").max() < 5:
        return Clock("weekday", 1.0, order)
    if step >= 28 * DAY:
        months = float(round(step / MONTH))
        if (date_part(later + DAY, "day") == 1).all():
            return Clock("month_end", months, order)
        if abs(step - months * MONTH) < 3 * DAY and np.ptp(date_part(later, "day")) <= 3:
            return Clock("month", months, order)
    return Clock("second", step, order)


def in_steps(clock: Clock, times: Times) -> Times:
    """Returns numbers that grow by 1 from each usual row to the next."""
    if clock.unit == "weekday":
        times = np.busday_count(np.datetime64("1970-01-01"), _days(times)).astype(np.float64)
    elif clock.unit in ("month", "month_end"):
        times = times / MONTH
    return times / clock.step


def write_later(clock: Clock, time: float, cell: str, steps: range) -> list[str]:
    """Returns the times that are so many steps after `time`, written as its `cell` is."""
    if clock.unit in ("number", "second"):
        later = [time + step * clock.step for step in steps]
    else:
        day = _days(np.array(time))
        later = (
            time + DAY * (_later_days(clock, day, np.array(steps)) - day).astype(float)
        ).tolist()
    if not clock.date_order:
        return [f"{each:.15g}" if abs(each) < 1e15 else f"{each:.0f}" for each in later]
    return [_write_time(each, cell.strip(), clock.date_order) for each in later]


def _later_days(
    clock: Clock, day: NDArray[np.datetime64], steps: NDArray[np.int64]
) -> NDArray[np.datetime64]:
    if clock.unit == "weekday":
        return np.busday_offset(day, steps, roll="backward")
    month = day.astype("datetime64[M]")
    months = month + steps * int(clock.step)
    last_days: NDArray[np.datetime64] = (months + 1).astype("datetime64[D]") - 1
    if clock.unit == "month_end":
        return last_days
    same_days = months.astype("datetime64[D]") + (day - month.astype("datetime64[D]"))
    return np.where(same_days < last_days, same_days, last_days)


def _days(times: Times) -> NDArray[np.datetime64]:
    return np.floor(times / DAY).astype(np.int64).astype("datetime64[D]")
