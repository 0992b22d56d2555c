"""Reading dates as people write them, with the standard library's calendar as the reference."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from nntcli.data.tables.dates import EPOCH, date_part, find_order, read_times, write_time

FORMS = {
    "%Y-%m-%d": "any",
    "%Y/%m/%d %H:%M": "any",
    "%Y-%m-%dT%H:%M:%S.%f": "any",
    "%Y-%m-%d %H:%M:%S UTC": "any",
    "%Y-%m-%dT%H:%M:%SZ": "any",
    "%d-%b-%y": "any",
    "%A, %B %d, %Y": "any",
    "%a, %d %b %Y %H:%M:%S +0000": "any",
    "%d.%m.%Y, %H:%M": "dmy",
    "%d/%m/%Y %H:%M:%S.%f": "dmy",
    "%m/%d/%y %I:%M:%S %p": "mdy",
    "%H:%M": "any",
}


@pytest.fixture
def moments(random):
    steps = random.integers(30 * 365 * 86400 * 10**6, size=60).tolist()
    return [datetime(2000, 1, 1) + timedelta(microseconds=step) for step in steps]


@pytest.mark.parametrize(("form", "order"), FORMS.items())
def test_dates_are_read_and_written_back(moments, form, order):
    cells = [f"{moment:{form}}" for moment in moments]
    assert find_order(cells) == order
    expected = [datetime.strptime(cell, form) for cell in cells]
    start = datetime(1900, 1, 1) if form == "%H:%M" else EPOCH
    seconds = read_times(cells, order).tolist()
    assert seconds == [(moment - start).total_seconds() for moment in expected]
    assert [write_time(each, cells[0], order) for each in seconds] == cells


def test_the_parts_are_the_calendars(moments):
    moments += [datetime(1969, 12, 31, 23, 30), datetime(1904, 2, 29), datetime(9999, 12, 31)]
    seconds = read_times([*map(str, moments), "NA"], "any")
    expected = {
        "days": [(each - EPOCH).days for each in moments],
        "month": [each.month for each in moments],
        "day": [each.day for each in moments],
        "hour": [(each - EPOCH).seconds / 3600 + each.microsecond / 3.6e9 for each in moments],
        "weekday": [each.weekday() for each in moments],
    }
    for part, values in expected.items():
        np.testing.assert_allclose(date_part(seconds, part), [*values, np.nan], atol=1e-9)


@pytest.mark.parametrize(
    ("cells", "order"),
    [
        (["01/02/2024", "", "02/02/2024"], "any"),
        (["01/01/01", "1/2/2024", "13/2/2024"], "dmy"),
        (["1/2/24", "2/13/24"], "mdy"),
        (["24-01-15", "24-01-16"], "any"),  # or 24 January 2015 and 2016
        (["24-01-15", "99-01-16"], "ymd"),
        (["13.01.24", "31.12.99"], "dmy"),
    ],
)
def test_an_order_is_found_only_if_no_other_fits(cells, order):
    assert find_order(cells) == order


def test_what_is_no_date():
    cells = ["2023-02-29", "01/02/2024", "13/02/24", "2024", "25:00", "10:30:61", "Jan 24", "soon"]
    assert np.isinf(read_times(cells, "any")).all()


@pytest.mark.parametrize("cell", ["2024-06-01T01:30:00+02:00", "1 Jun 2024 01:30:00 +02:00"])
def test_a_zone_moves_the_instant_but_not_the_clock(cell):
    local, universal = (read_times([cell], "any", is_local)[0] for is_local in (True, False))
    assert (local, local - universal) == (read_times(["2024-06-01 01:30"], "any")[0], 7200)
    assert write_time(universal + 3600, cell, "any").endswith(cell[-15:].replace("01:", "02:"))
