"""Reads dates and times as seconds since 1970, writes them back, and takes them apart.

The standard library does the parsing. `strptime` is slow, so a cell is cut into its day and its
time of day: each of those repeats even in a column whose cells all differ, and is parsed once.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from math import inf, nan

import numpy as np
from numpy.typing import NDArray

from nntcli.data.preparation import DateOrder, DatePart
from nntcli.data.tables.cells import is_missing
from nntcli.errors import KeyHint

EPOCH, UTC_EPOCH = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
HOUR, DAY = 3600, 86400
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]

_NAMED_MONTHS = [
    f"{weekday}{form}".replace("%b", month).replace("%Y", year)
    for weekday in ("", "%a, ", "%A, ")
    for form in ("%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y", "%b %Y", "%b-%Y")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]
_CLEAR_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%m/%Y", *_NAMED_MONTHS]
_ORDERED_DAYS = {
    "dmy": [mark.join(("%d", "%m", year)) for mark in "/.-" for year in ("%Y", "%y")],
    "mdy": [mark.join(("%m", "%d", year)) for mark in "/.-" for year in ("%Y", "%y")],
    "ymd": [mark.join(("%y", "%m", "%d")) for mark in "/.-"],
}
_CLOCKS = [
    form.replace("%M", minutes)
    for form in ("%H:%M", "%I:%M %p", "%I:%M%p", "%H:%M%z", "%H:%M %z", "%H:%M UTC", "%H:%M GMT")
    for minutes in ("%M:%S", "%M", "%M:%S.%f")
]
_CLOCK_START = re.compile(r"(^|,? +|T)(?=\d\d?:\d\d)")
_FRACTION = re.compile(r":\d\d\.(\d+)")
_LONGEST_CELL = 64


def read_times(
    cells: Sequence[str], order: DateOrder, is_local: bool = False
) -> NDArray[np.float64]:
    """Returns seconds since 1970. A missing cell gives NaN, and an invalid one infinity.

    A time with a zone is converted to UTC, unless `is_local` asks for the time that its clock
    showed. With the order "any", a cell such as 01/02/2024 is invalid.
    """
    seconds = {cell: _seconds(cell, order, is_local) for cell in set(cells)}
    return np.fromiter(map(seconds.__getitem__, cells), np.float64, len(cells))


def find_order(cells: Iterable[str]) -> DateOrder:
    """Returns the order of the first date that can be read in only one, such as 13/02/2024.

    It stops at a date that needs no order, so only an ambiguous column is read to its end.
    """
    for cell in cells:
        day_first, month_first = _moment(cell, "dmy"), _moment(cell, "mdy")
        if bool(day_first) != bool(month_first):
            return "dmy" if day_first else "mdy"
        if day_first and _moment(cell, "ymd") == day_first == month_first:
            break
    return "any"


def is_date(cell: str) -> bool:
    """Whether the cell is a date or a time, with the day or the month first."""
    return bool(_moment(cell, "dmy") or _moment(cell, "mdy"))


def why_no_date(cell: str, order: DateOrder) -> tuple[str, KeyHint]:
    """Returns the cause and the hint for an invalid cell in a column of dates."""
    shown = repr(cell.strip()[:40])
    if order == "any" and is_date(cell):
        orders = ("date_order", "dmy"), ("date_order", "mdy")
        hint = KeyHint("Use {} if the day comes first, or {} if the month does.", *orders)
        return f"{shown} may start with the day or with the month", hint
    cause = f"{shown} is not a date"
    if is_date(cell):
        first = {"dmy": "day", "mdy": "month", "ymd": "year"}[order]
        cause += f" with the {first} first, as the column's dates are"
    template = "Fix the cell, use {}, or list the column in {}."
    return cause, KeyHint(template, ("bad_numbers", "missing"), "ignore")


def write_time(seconds: float, example: str, order: DateOrder) -> str:
    """Writes a time from `read_times` in the form and the zone of `example`, a valid cell.

    Numbers get their leading zeros. A rare form of ISO 8601, such as a week date, becomes the
    usual one.
    """
    known = _moment(example, order)
    assert known
    moment = EPOCH + timedelta(seconds=seconds) + (known.utcoffset() or timedelta())
    day_text, separator, clock_text = _cut(example)
    day, clock = _day(day_text, order), _clock(clock_text)
    if not (day and clock):
        return moment.replace(tzinfo=known.tzinfo).isoformat()
    form = day[1] + separator + clock[1]
    if fraction := _FRACTION.search(clock_text):
        digits = len(fraction[1])
        moment += timedelta(seconds=0.5 / 10**digits)  # so that cutting the digits rounds them
        form = form.replace("%f", f"{moment:%f}"[:digits])
    if "%z" in form:
        form = form.replace("%z", clock_text[max(map(clock_text.rfind, "Z+-")) :])
    return moment.strftime(form)


def date_part(seconds: NDArray[np.float64], part: DatePart) -> NDArray[np.float64]:
    """Returns one part of each time. NaN stays NaN."""
    days = np.floor(seconds / DAY)
    if part == "days":
        return days
    if part == "hour":
        return (seconds - days * DAY) / HOUR
    if part == "weekday":
        return (days + EPOCH.weekday()) % 7
    dates = np.nan_to_num(days).astype(np.int64).astype("datetime64[D]")
    months = dates.astype("datetime64[M]")
    from_zero = months.astype(np.int64) % 12 if part == "month" else (dates - months).astype(int)
    return np.where(np.isnan(seconds), nan, from_zero + 1)


def _seconds(cell: str, order: DateOrder, is_local: bool) -> float:
    if not (moment := _moment(cell, order)):
        return nan if is_missing(cell) else inf
    if not moment.tzinfo:
        return (moment - EPOCH).total_seconds()
    if is_local:
        return (moment.replace(tzinfo=None) - EPOCH).total_seconds()
    return (moment - UTC_EPOCH).total_seconds()


def _moment(cell: str, order: DateOrder) -> datetime | None:
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        if len(cell) > _LONGEST_CELL or not cell.strip():
            return None
    day_text, _, clock_text = _cut(cell)
    if (day := _day(day_text, order)) and (clock := _clock(clock_text)):
        return datetime.combine(day[0], clock[0].timetz())
    return None


def _cut(cell: str) -> tuple[str, str, str]:
    """Returns a cell's day, a separator, and its time of day. Any of them may be empty."""
    day, separator, clock, *_ = *_CLOCK_START.split(cell.strip(), maxsplit=1), "", ""
    return day, separator, clock


@lru_cache(maxsize=2**14)
def _day(text: str, order: DateOrder) -> tuple[datetime, str] | None:
    if not text:
        return EPOCH, ""
    if order != "any":
        return _first_match(text, _ORDERED_DAYS[order] + _CLEAR_DAYS)
    day_first, month_first = _day(text, "dmy"), _day(text, "mdy")
    return day_first if day_first and month_first and day_first[0] == month_first[0] else None


@lru_cache(maxsize=DAY)
def _clock(text: str) -> tuple[datetime, str] | None:
    return _first_match(text, _CLOCKS if text else [""])


def _first_match(text: str, forms: Sequence[str]) -> tuple[datetime, str] | None:
    """Returns what `strptime` makes of the text by the first form that fits, and that form."""
    # strptime keeps only five forms compiled, so those with other punctuation are not tried.
    marks = _punctuation(text)
    for form in forms:
        if "%z" in form or _form_punctuation(form) == marks:
            with suppress(ValueError):
                return datetime.strptime(text, form), form
    return None


def _punctuation(text: str) -> str:
    return re.sub(r"[\w%]+", "", " ".join(text.split()))


_form_punctuation = lru_cache(maxsize=None)(_punctuation)
