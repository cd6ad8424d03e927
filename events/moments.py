"""A moment in the log, as people write it."""

import re
from datetime import datetime, time, timedelta
from math import inf
from typing import NamedTuple

from .errors import Refused
from .log import Event
from .values.durations import parse_duration


class When(NamedTuple):
    """A sequence number or a time. With neither, the end of the log."""

    seq: float = inf
    time: float = inf

    def includes(self, event: Event) -> bool:
        """Whether the event's pass had begun by then."""
        return event["pass"] <= self.seq and event["time"] <= self.time

    def at_or_after(self, event: Event) -> bool:
        """Or at it. Unlike `includes`, this can split a pass."""
        return event["seq"] <= self.seq and event["time"] <= self.time

    def at_or_before(self, event: Event) -> bool:
        """Or at it."""
        return event["seq"] >= self.seq or event["time"] >= self.time


LATEST = When()


def parse_when(written: str, now: float | None = None) -> When:
    """Read `1234`, `03:10`, `2h ago`, `now` or ISO 8601. A time of day is the latest one, in the local zone."""
    text = written.strip()
    present = datetime.now() if now is None else datetime.fromtimestamp(now)
    if re.fullmatch(r"[0-9]{1,18}", text):
        return When(seq=int(text))
    if text.lower() == "now":
        return When(time=present.timestamp())
    if text.lower().endswith("ago"):
        return When(time=present.timestamp() - parse_duration(text[:-3]))
    try:
        if re.match(r"[0-9]{1,2}:", text):
            return When(time=_latest(time.fromisoformat(text.upper() if text[2:3] == ":" else f"0{text}"), present))
        return When(time=datetime.fromisoformat(text.upper()).timestamp())
    except (ValueError, OverflowError):
        raise Refused(
            f"{written[:80]!r} is not a moment. Write a sequence number, 03:10, '2h ago' or 2030-01-31T03:10."
        ) from None


def _latest(clock: time, present: datetime) -> float:
    day = (present.astimezone(clock.tzinfo) if clock.tzinfo else present).date()
    moments = (datetime.combine(day - timedelta(days=back), clock).timestamp() for back in (0, 1))
    return max(moment for moment in moments if moment <= present.timestamp())


def format_time(seconds: float) -> str:
    """In the local zone, and in a form that `parse_when` reads."""
    return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")


class Expired(Refused):
    def __init__(self, seq: int, seconds: float) -> None:
        super().__init__(f"The log is kept only from event {seq}, at {format_time(seconds)}. The rest has expired.")
