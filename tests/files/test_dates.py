from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.errors import UserError
from triptych.files.column_values import ColumnRules, column_kind, read_column
from triptych.files.dates import DateRules
from triptych.options import FileOptions

VERSION_1 = DateRules(version=1)


def read(cells, rules=None, **flags):
    options = FileOptions(**flags)
    assert column_kind(cells) == "datetime"
    values = read_column(cells, "datetime", "here", ",", options, ColumnRules(rules or DateRules())).values
    return [str(value).removesuffix(" 00:00:00") for value in values]


@pytest.mark.parametrize(
    ("cells", "flags", "expected"),
    [
        (["15/03/65", "16/04/70"], {}, ["1965-03-15", "1970-04-16"]),
        (["15-Mar-65", "16 April 70"], {}, ["1965-03-15", "1970-04-16"]),
        (["15/03/65"], {}, ["1965-03-15"]),
        (["15/03/98", "16/04/03"], {}, ["1998-03-15", "2003-04-16"]),
        (["15/03/45", "16/04/55"], {"first_year": 1920}, ["1945-03-15", "1955-04-16"]),
        (["15-Mar-45", "16-Apr-55"], {"first_year": 2000}, ["2045-03-15", "2055-04-16"]),
        (["26-03-15", "26-03-16"], {"date_order": "ymd"}, ["2026-03-15", "2026-03-16"]),
        (["26-03-15", "26-03-16"], {"date_order": "dmy"}, ["2015-03-26", "2016-03-26"]),
        (["26-Mar-15", "4 Mar 26"], {"date_order": "ymd"}, ["2026-03-15", "2026-03-04"]),
        (["98-03-15 09:30", "99-12-01"], {}, ["1998-03-15 09:30:00", "1999-12-01"]),
        (["15/3/26", "4/3/26"], {}, ["2026-03-15", "2026-03-04"]),
        (["2026-03-04", "2026/3/5"], {"date_order": "mdy"}, ["2026-03-04", "2026-03-05"]),
    ],
)
def test_two_digit_years(cells, flags, expected):
    assert read(cells, **flags) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["26-03-15", "26-03-16"], "'26-03-15' can be read in two ways; .* --date-order dmy or --date-order ymd$"),
        (["01/02/03"], "--date-order dmy or --date-order mdy or --date-order ymd$"),
        (["04/03/2026"], "--date-order dmy or --date-order mdy$"),
        (["15/03/45", "16/04/55"], "'15/03/45' could be in 1945 or in 2045; .* --first-year 1900"),
        (["15-Mar-45", "16-Apr-55"], "--first-year"),
        (["15/03/1944", "16/04/45"], "'16/04/45' could be in 1945 or in 2045"),
    ],
)
def test_an_ambiguous_column_asks_for_its_flag(cells, message):
    with pytest.raises(UserError, match=message):
        read(cells)


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-04T23:00:00-08:00",
        "2026-03-05T07:00:00.000Z",
        "2026-03-05 12:30+0530",
        "2026-03-05 07:00:00 UTC",
        "2026-03-05 09:00 GMT+2",
        "2026-03-04 11:00 PM PST",
        "Wed, 04 Mar 2026 23:00:00 -0800",
        "Wed Mar 04 2026 23:00:00 GMT-0800",
        "5 March 2026 08:00 CET",
    ],
)
def test_zones_give_the_same_instant(cell):
    assert read([cell]) == ["2026-03-05 07:00:00"]


@given(st.datetimes(datetime(1900, 1, 1), datetime(2100, 1, 1)), st.integers(-48, 56))
def test_any_offset_gives_the_same_instant(moment, quarters):
    offset = timedelta(minutes=15 * quarters)
    cell = (moment + offset).replace(tzinfo=timezone(offset)).isoformat()
    assert read_column([cell], "datetime", "here", ",", FileOptions()).values == [moment]


def test_a_zone_that_is_not_known_is_an_error_for_its_row():
    unknown, known = read(["2026-03-05 07:00 IST", "2026-03-05 07:00 UTC"])
    assert "the zone IST" in unknown and known == "2026-03-05 07:00:00"


def test_a_time_with_no_zone_among_zoned_ones_is_reported(caplog):
    assert read(["2026-03-05 07:00Z", "2026-03-05", "2026-03-05 09:00"])[2] == "2026-03-05 09:00:00"
    assert "'2026-03-05 09:00' names no zone" in caplog.text


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["15/03/65", "16/04/70"], ["2065-03-15", "1970-04-16"]),
        (["26-03-15", "26-03-16"], ["2015-03-26", "2016-03-26"]),
        (["2026-03-04T23:00:00-08:00", "2026-03-05 07:00 IST"], ["2026-03-04 23:00:00", "2026-03-05 07:00:00"]),
    ],
)
def test_a_task_with_version_1_rules_reads_dates_by_them(cells, expected):
    assert read(cells, VERSION_1) == expected
    assert read(cells, VERSION_1, first_year=1900) == expected


def test_a_saved_task_keeps_its_century():
    assert read(["15/03/45"], DateRules(first_year=1920)) == ["1945-03-15"]
    assert read(["15/03/45"], DateRules(first_year=1920), first_year=2000) == ["2045-03-15"]
