"""Reads dates and times as seconds since 1970, writes them back, and takes them apart.

The standard library does the parsing. `strptime` is slow, so a cell is cut into its day and its
minute of the day. Each repeats even in a column whose cells all differ, and is parsed once.
"""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache
from math import inf, isfinite, nan
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nntcli.data.preparation import DateOrder, DatePart
from nntcli.data.tables.cells import is_missing
from nntcli.errors import KeyHint

EPOCH = datetime(1970, 1, 1)
HOUR, DAY = 3600, 86400
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
FIRST_PARTS = {"dmy": "day", "mdy": "month", "ymd": "year"}

_NAMED_MONTHS = [
    f"{weekday}{form}".replace("%b", month).replace("%Y", year)
    for weekday in ("", "%a, ", "%A, ")
    for form in ("%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%b %d, %Y", "%b %d %Y", "%b-%d-%Y", "%b-%Y")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
] + ["%b %Y", "%B %Y", "%Y %b", "%Y-%b"]  # in Jan 24, the number is more likely a day than a year
_CLEAR_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%Y/%m", "%m/%Y", *_NAMED_MONTHS]
_ORDERED_DAYS: dict[DateOrder, list[str]] = {
    "dmy": [mark.join(("%d", "%m", year)) for mark in "/.-" for year in ("%Y", "%y")],
    "mdy": [mark.join(("%m", "%d", year)) for mark in "/.-" for year in ("%Y", "%y")],
    "ymd": [mark.join(("%y", "%m", "%d")) for mark in "/.-"],
}
_CLOCKS = ["%H:%M", "%I:%M %p", "%I:%M%p", "%H:%M%z", "%H:%M %z", "%H:%M UTC", "%H:%M GMT"]
_NEEDS_ORDER = re.compile(r"\s*\d\d?[-/.]\d\d?[-/.]\d")
_CLOCK = re.compile(r"(?<![^ T])(\d\d?:\d\d):?((?<=:)[0-5]\d(?:\.\d+)?|(?<!:))")
_BEFORE_CLOCK = re.compile(r"(,? +|T)$")
_LONGEST_CELL = 64


class _Piece(NamedTuple):
    """A cell's day, or its minute of the day."""

    seconds: float  # from 1970 or from midnight
    form: str  # for `strftime`
    zone: float = 0  # the seconds that its clock is ahead of UTC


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
    """Returns the only order that fits the dates, as 13/02/2024 shows, or else "any".

    It stops as soon as it knows, so only an ambiguous column is read to its end.
    """
    possible = set(_ORDERED_DAYS)
    for cell in cells:
        if _NEEDS_ORDER.match(cell):
            possible = possible.intersection(_orders_of(cell)) or possible
            if len(possible) == 1:
                return possible.pop()
        elif isfinite(_seconds(cell, "any")):
            break
    return "any"


def is_date(cell: str) -> bool:
    """Whether the cell is a date or a time, in any order of the day, the month and the year."""
    return bool(_orders_of(cell))


def why_no_date(cell: str, order: DateOrder) -> tuple[str, KeyHint]:
    """Returns the cause and the hint for an invalid cell in a column of dates."""
    shown, orders = repr(cell.strip()[:40]), _orders_of(cell)
    if order == "any" and orders:
        firsts = " or with ".join(f"the {FIRST_PARTS[each]}" for each in orders)
        choices = ", or ".join(f"{{}} if the {FIRST_PARTS[each]} comes first" for each in orders)
        hint = KeyHint(f"Use {choices}.", *(("date_order", each) for each in orders))
        return f"{shown} may start with {firsts}", hint
    if orders:
        cause = f"{shown} is not a date with the {FIRST_PARTS[order]} first, as the column's are"
        return cause, KeyHint("Fix the cell, or state this file's {}.", "date_order")
    template = "Fix the cell, use {}, or list the column in {}."
    return f"{shown} is not a date", KeyHint(template, ("bad_numbers", "missing"), "ignore")


def write_time(seconds: float, example: str, order: DateOrder) -> str:
    """Writes a time from `read_times` in the form and the zone of `example`, a valid cell.

    Numbers get their leading zeros. A rare form of ISO 8601, such as a week date, becomes the
    usual one.
    """
    zone = round(_seconds(example, order) - _seconds(example, order, is_local=False))
    moment = EPOCH + timedelta(seconds=seconds + zone)
    if example.isdecimal():
        return f"{moment:%Y%m%d}"
    start, minute, seconds_text, end = _cut(example)
    day, clock = _day(start, order), _clock(minute + end)
    if not (day and clock):
        return moment.replace(tzinfo=datetime.fromisoformat(example).tzinfo).isoformat()
    form = (day.form + clock.form).replace("%z", end.strip())
    if digits := len(seconds_text.partition(".")[2]):
        moment += timedelta(seconds=0.5 / 10**digits)  # so that cutting the digits rounds them
        form = form.replace("%M", "%M:%S." + f"{moment:%f}"[:digits])
    elif seconds_text:
        form = form.replace("%M", "%M:%S")
    return moment.strftime(form)


def date_part(seconds: NDArray[np.float64], part: DatePart) -> NDArray[np.float64]:
    """Returns one part of each time. NaN stays NaN."""
    days: NDArray[np.float64] = np.floor(seconds / DAY)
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


def _orders_of(cell: str) -> list[DateOrder]:
    return [order for order in _ORDERED_DAYS if isfinite(_seconds(cell, order))]


def _seconds(cell: str, order: DateOrder, is_local: bool = True) -> float:
    if cell[:4].isdigit():
        try:  # `suppress` would take longer than the parsing
            return _since_epoch(datetime.fromisoformat(cell), is_local)
        except ValueError:
            pass
    if len(cell) <= _LONGEST_CELL:
        start, minute, seconds, end = _cut(cell)
        if (start or minute) and (day := _day(start, order)) and (clock := _clock(minute + end)):
            local = day.seconds + clock.seconds + float(seconds or 0)
            return local if is_local else local - clock.zone
    return nan if is_missing(cell) else inf


def _since_epoch(moment: datetime, is_local: bool) -> float:
    if not moment.tzinfo:
        return (moment - EPOCH).total_seconds()
    return _since_epoch(moment.replace(tzinfo=None), True) if is_local else moment.timestamp()


def _cut(cell: str) -> list[str]:
    """Cuts 1/2/2024 3:45:06 PM into "1/2/2024 ", "3:45", "06" and " PM". Any may be empty."""
    parts = _CLOCK.split(cell.strip(), 1)
    return parts if len(parts) > 1 else [*parts, "", "", ""]


@lru_cache(maxsize=2**13)
def _day(text: str, order: DateOrder) -> _Piece | None:
    if not text:
        return _Piece(0, "")
    if order == "any":
        readings = list(filter(None, (_day(text, each) for each in _ORDERED_DAYS)))
        is_clear = len(readings) > 1 and len({each.seconds for each in readings}) == 1
        return readings[0] if is_clear else None
    day, separator, *_ = *_BEFORE_CLOCK.split(text), ""
    if not (found := _first_match(day, _ORDERED_DAYS[order] + _CLEAR_DAYS)):
        return None
    moment, form = found
    return _Piece((moment - EPOCH).total_seconds(), form + separator)


@lru_cache(maxsize=2**12)
def _clock(text: str) -> _Piece | None:
    if not (found := _first_match(text, _CLOCKS if text else [""])):
        return None
    moment, form = found
    zone = (moment.utcoffset() or timedelta()).total_seconds()
    return _Piece(moment.hour * HOUR + moment.minute * 60, form, zone)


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
