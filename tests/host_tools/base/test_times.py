import time
from datetime import UTC, datetime

import pytest

from host_tools.base.times import parse_time
from sdk.errors import InputError

NOW = datetime(2026, 7, 17, 12, 0, tzinfo=UTC)


@pytest.fixture(autouse=True)
def central_europe():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("typed", "utc"),
    [
        ("2026-07-14", "2026-07-13 22:00"),
        ("2026-01-14 14:30", "2026-01-14 13:30"),
        (" 2026-07-14  9:30 ", "2026-07-14 07:30"),
        ("2026-07-14T14:30:05.250Z", "2026-07-14 14:30:05.250"),
        ("2026-07-14 14:30 UTC", "2026-07-14 14:30"),
        ("2026-07-14T14:30-04:00", "2026-07-14 18:30"),
        ("2026-07-14 14:30:00 +0530", "2026-07-14 09:00"),
        ("9:15", "2026-07-17 07:15"),
        ("Yesterday 14:30", "2026-07-16 12:30"),
        ("now", "2026-07-17 12:00"),
        ("2h", "2026-07-17 10:00"),
        ("3d ago", "2026-07-14 12:00"),
        ("1h30m", "2026-07-17 10:30"),
        ("1.5 hours ago", "2026-07-17 10:30"),
    ],
)
def test_a_time_is_read_as_people_type_it(typed, utc):
    assert parse_time(typed, "--at", NOW) == datetime.fromisoformat(f"{utc}Z")


@pytest.mark.parametrize(
    "typed", ["", "2", "3M", "07/04/2026", "2026-02-30", "14:30 PST", "999999999w", "2 moons", 5]
)
def test_anything_else_is_refused_with_examples(typed):
    with pytest.raises(InputError, match="--at takes a time such as"):
        parse_time(typed, "--at", NOW)
