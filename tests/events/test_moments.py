import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cohortq.events.errors import Refused
from cohortq.events.moments import When, parse_time_ahead, parse_when, past_the_end

NOON = datetime(2030, 6, 15, 12, tzinfo=UTC).timestamp()
HOUR = 3600


@pytest.fixture(autouse=True, scope="module")
def _two_hours_east():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("written", "hours_before_noon"),
    [
        ("2h ago", 2),
        (" 1 hour 30 min AGO ", 1.5),
        ("now", 0),
        (f"@{NOON - HOUR:.0f}", 1),
        (f"{NOON - HOUR:.3f}", 1),
        ("13:00", 1),
        ("3:00", 11),
        ("15:00:00", 23),
        ("11:00Z", 1),
        ("2030-06-15T10:00:00Z", 2),
        ("2030-06-15 10:00+01:00", 3),
        ("2030-06-15t10:00", 4),
        ("2030-06-15", 14),
        ("1:30 PM", 0.5),
        ("yesterday 6pm", 20),
        ("Thursday 14:00", 48),
        ("sat 15:00", 7 * 24 - 1),
    ],
)
def test_a_time_is_local_unless_it_says_otherwise_and_a_time_of_day_is_in_the_past(written, hours_before_noon):
    assert parse_when(written, NOON) == When(time=NOON - hours_before_noon * HOUR)


def test_a_whole_number_is_a_sequence_number():
    assert parse_when("20300615") == When(seq=20300615)


@pytest.mark.parametrize(("written", "advice"), [("0310", "write 310.*write 03:10"), ("5 ago", "5 has no unit")])
def test_digits_that_may_mean_two_moments_are_refused(written, advice):
    with pytest.raises(Refused, match=advice):
        parse_when(written)


@pytest.mark.parametrize(
    ("seq", "form"),
    [(1430, "14:30"), (20270102, "2027-01-02"), (1798900000, "@1798900000"), (1798900000123, "@1798900000")],
)
def test_a_number_past_the_logs_end_is_refused_with_the_time_that_it_may_be(seq, form):
    assert str(past_the_end(seq, 9)).endswith(f"write {form}.")


@pytest.mark.parametrize("written", ["", "soon", "25:00", "-3", "2h", "2030-13-01", "0001-01-01"])
def test_anything_else_is_refused_with_examples(written):
    with pytest.raises(Refused, match="2h ago"):
        parse_when(written)


@given(st.text("0123456789:-+TZ .hago", max_size=25))
def test_no_text_raises_anything_but_a_refusal(written):
    try:
        assert isinstance(parse_when(written), When)
    except Refused as error:
        assert str(error)


@pytest.mark.parametrize(
    ("written", "hours_after_noon"),
    [("18:00", 4), ("9:00", 19), ("18:00Z", 6), ("In 1h 30m", 1.5), ("now", 0), ("2030-06-15T13:00", -1)],
)
def test_a_time_of_day_ahead_is_its_next_occurrence_in_the_local_zone(written, hours_after_noon):
    assert parse_time_ahead(written, NOON) == NOON + hours_after_noon * HOUR


@pytest.mark.parametrize(
    ("written", "hours_after_noon"),
    [
        ("6pm", 4),
        ("12am", 10),
        ("6:30 PM", 4.5),
        ("today 18:00", 4),
        ("today 13:00", -1),
        ("tomorrow 18:00", 28),
        ("Tomorrow at 9am", 19),
        ("Mon 9:00", 43),
        ("saturday 13:00", 7 * 24 - 1),
        ("+2h", 2),
        ("2h", 2),
        ("1h 30m", 1.5),
    ],
)
def test_a_time_ahead_may_be_written_as_it_is_spoken(written, hours_after_noon):
    assert parse_time_ahead(written, NOON) == NOON + hours_after_noon * HOUR


@pytest.mark.parametrize("written", ["18", "1800", "18.00", "18pm", "tomorrow", "someday 9:00", "+2", "+", "2h ago"])
def test_a_time_ahead_that_is_unclear_is_refused(written):
    with pytest.raises(Refused):
        parse_time_ahead(written, NOON)
