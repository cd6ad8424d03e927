"""A moment in the log, or a time ahead, as people write it."""

import re
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from math import inf
from typing import NamedTuple

from . import limits
from .errors import Refused
from .log import Event
from .values.durations import parse_duration_with_unit


class When(NamedTuple):
    """A moment in the log: a sequence number or a time. With neither, it is the end of the log."""

    seq: float = inf
    time: float = inf

    def includes(self, event: Event) -> bool:
        """Whether the event's pass had begun by this moment. A pass is one commit, so it counts whole or not at all."""
        return event["pass"] <= self.seq and event["time"] <= self.time

    def at_or_after(self, event: Event) -> bool:
        """Whether this moment is at or after the event. Unlike `includes`, this can split a pass."""
        return event["seq"] <= self.seq and event["time"] <= self.time

    def at_or_before(self, event: Event) -> bool:
        """Whether this moment is at or before the event."""
        return event["seq"] >= self.seq or event["time"] >= self.time


LATEST = When()

_DAYS_AHEAD = {"yesterday": -1, "today": 0, "tomorrow": 1}
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def parse_when(written: str, now: float | None = None) -> When:
    """Read `1234`, `03:10`, `yesterday 6pm`, `2h ago`, `now`, `@1900000000` or ISO 8601.

    A time of day is its latest occurrence, in the local zone. A whole number is a sequence number, and the caller must
    refuse one that the log hasn't reached with `past_the_end`.
    """
    text = written.strip()
    present = datetime.now() if now is None else datetime.fromtimestamp(now)
    if re.fullmatch(r"0|[1-9][0-9]{0,17}", text):
        return When(seq=int(text))
    if re.fullmatch(r"0[0-9]{1,17}", text):
        raise Refused(f"{text} is ambiguous. For the sequence number, write {int(text)}.{_as_a_time(text)}")
    if re.fullmatch(r"@[0-9]{1,11}(\.[0-9]+)?|[0-9]{10}\.[0-9]+", text):
        return When(time=float(text.removeprefix("@")))
    if text.lower() == "now":
        return When(time=present.timestamp())
    if text.lower().endswith("ago"):
        return When(time=present.timestamp() - parse_duration_with_unit(text[:-3]))
    try:
        if occurrences := _occurrences(text, present):
            return When(time=max(each for each in occurrences if each <= present.timestamp()))
        return When(time=datetime.fromisoformat(text.upper()).timestamp())
    except (ValueError, OverflowError):
        raise Refused(
            f"{written[:80]!r} is not a moment. Write a sequence number, 03:10, '2h ago', 2030-01-31T03:10, "
            "or @ and seconds since the epoch."
        ) from None


def parse_time_ahead(written: str | float, now: float) -> float:
    """Read `18:00`, `tomorrow 9am`, `in 2h`, `now`, `@1900000000` or ISO 8601 as seconds since the epoch.

    A number is that already. A time of day is its next occurrence, in the local zone. A full date may be in the past.
    """
    at = _time_ahead(written.strip(), now) if isinstance(written, str) else written
    if not 0 <= at <= now + limits.DURATION_S:
        raise Refused(f"{str(written)[:80]} is before 1970, or further ahead than the limit of 100 years.")
    return at


def _time_ahead(text: str, now: float) -> float:
    if text.lower() == "now":
        return now
    # Without `in` or `+`, a duration has no colon or hyphen, as those make a time of day or a date.
    if delay := re.fullmatch(r"(?:in |\+)(.*)|([0-9.]+ ?[dhms][a-z0-9 ]*)", text, re.IGNORECASE):
        return now + parse_duration_with_unit(delay[2] or delay[1])
    if re.fullmatch(r"@[0-9]{1,11}(\.[0-9]+)?", text):
        return float(text[1:])
    with suppress(ValueError, OverflowError):
        if occurrences := _occurrences(text, datetime.fromtimestamp(now)):
            return min((each for each in occurrences if each >= now), default=occurrences[-1])
        if not text.isdecimal():
            return datetime.fromisoformat(text.upper()).timestamp()
    raise Refused(
        f"{text[:80]!r} is not a time. Write 18:00, 'tomorrow 9:00', 'in 2h', now, 2030-01-31T18:00, "
        "or @ and seconds since the epoch."
    )


def past_the_end(seq: int, last_seq: int) -> Refused:
    """The refusal of a sequence number that the log hasn't reached. It is often a time, written as digits alone."""
    return Refused(f"There is no event {seq}, as the log ends at event {last_seq}.{_as_a_time(str(seq))}")


def _as_a_time(digits: str) -> str:
    """A sentence on how to write the time that these digits may stand for, or nothing if they look like none."""
    if clock := re.fullmatch(r"([01]?[0-9]|2[0-3])([0-5][0-9])([0-5][0-9])?", digits):
        return f" For the time of day, write {':'.join(filter(None, clock.groups()))}."
    if day := re.fullmatch(r"(2[0-9]{3})([01][0-9])([0-3][0-9])", digits):
        return f" For the date, write {'-'.join(day.groups())}."
    if len(digits) in (10, 13):  # Seconds or milliseconds.
        return f" For the time since the epoch, write @{digits[:10]}."
    return ""


def _occurrences(text: str, present: datetime) -> list[float]:
    """The times around the present that `18:00`, `6pm` or `friday 18:00` may mean, in order. Empty for other text."""
    written = re.fullmatch(r"(?:([a-z]+),? +(?:at +)?)?([0-9]{1,2}(?::.*| ?[ap]m))", text.lower())
    if not written:
        return []
    clock = _time_of_day(written[2])
    today = (present.astimezone(clock.tzinfo) if clock.tzinfo else present).date()
    return [datetime.combine(today + timedelta(ahead), clock).timestamp() for ahead in _days_ahead(written[1], today)]


def _time_of_day(text: str) -> time:
    if text.endswith(("am", "pm")):
        return datetime.strptime(text.replace(" ", ""), "%I" + "".join((":%M", ":%S")[: text.count(":")]) + "%p").time()
    return time.fromisoformat(text.upper() if text[2:3] == ":" else f"0{text.upper()}")


def _days_ahead(day: str | None, today: date) -> list[int]:
    """How many days from today a word such as `tomorrow` or `fri` may be. With no word, the nearest days."""
    if day is None:
        return [-1, 0, 1]
    if day in _DAYS_AHEAD:
        return [_DAYS_AHEAD[day]]
    weekdays = [number for number, name in enumerate(_WEEKDAYS) if len(day) >= 3 and name.startswith(day)]
    return [ahead for ahead in range(-7, 8) if (today.weekday() + ahead) % 7 in weekdays]


def format_time(seconds: float) -> str:
    """Write a time in the local zone, in a form that `parse_when` reads."""
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")


def format_window(starts_at: float, ends_at: float | None) -> str:
    """Write when a maintenance window begins and ends, in the local zone."""
    return f"from {format_time(starts_at)} until {'it is uncordoned' if ends_at is None else format_time(ends_at)}"


class Expired(Refused):
    """The moment that was asked for is older than the part of the log that is kept."""

    def __init__(self, seq: int, seconds: float) -> None:
        super().__init__(f"The log is kept only from event {seq}, at {format_time(seconds)}. The rest has expired.")
