"""Moments in a log, and the time zone in which the page writes and reads them."""

import time
from bisect import bisect_left, bisect_right
from functools import cache
from typing import NamedTuple

from ...events.moments import LATEST, When
from ..access.history import History

_WEEK_S = 7 * 86_400
_ZONE_KNOWN_AHEAD_S = 10 * 365 * 86_400


class ShownMoment(NamedTuple):
    """The moment that a page shows."""

    when: When  # As it was asked for.
    seq: int  # The last event by then.
    time: float  # What durations count up to. It may be later than that event.

    @property
    def is_latest(self) -> bool:
        return self.when == LATEST


class ZoneRule(NamedTuple):
    """How clocks are set in this process's time zone, from some time on."""

    since: int
    utc_offset_s: int
    name: str


def time_of_event(history: History, seq: int) -> float:
    return next(history.events(seq - 1))["time"]


def last_event_by(history: History, seqs: range, seconds: float) -> int:
    """The last of these events that came at or before a time, or else the one before them all."""
    return seqs.start - 1 + bisect_right(seqs, seconds, key=lambda seq: time_of_event(history, seq))


@cache
def zone_rules() -> list[ZoneRule]:
    """This process's time zone, with each change of its clocks since 1970.

    The page uses this zone and not the browser's, as cohortq's explanations have times in their words.
    """

    def clocks_at(seconds: int) -> tuple[int, str]:
        local = time.localtime(seconds)
        return local.tm_gmtoff, local.tm_zone

    rules = [ZoneRule(0, *clocks_at(0))]
    for week_ends in range(_WEEK_S, int(time.time()) + _ZONE_KNOWN_AHEAD_S, _WEEK_S):
        if clocks_at(week_ends) != rules[-1][1:]:
            week = range(week_ends - _WEEK_S, week_ends + 1)
            since = week[bisect_left(week, True, key=lambda seconds: clocks_at(seconds) != rules[-1][1:])]
            rules.append(ZoneRule(since, *clocks_at(since)))
    return rules
