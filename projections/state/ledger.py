"""What each user holds in a queue, and has used there lately.

Usage halves each week. Rather than shrink all that was used before, later use is given a larger weight, which doubles
each week. So a user's entry changes only when its user's work starts or ends, and idle users keep their order.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from heapq import nsmallest
from itertools import accumulate
from typing import NamedTuple

from ...events.values.amounts import Amounts

HALF_LIFE_HOURS = 7 * 24
ENTRIES_KEPT = 10_000  # In one queue. Beyond that, those that have been idle the longest are forgotten.
RESOURCES_KEPT = 32  # In one entry. Beyond that, those that count for nothing are forgotten, as users can make up any.

_ONE = 1 << 48
_HOURLY_GROWTH = 282_638_706_634_602  # The 168th root of 2, where `_ONE` is 1.
_WEIGHT_BY_HOUR = [
    *accumulate(range(1, HALF_LIFE_HOURS), lambda weight, _: weight * _HOURLY_GROWTH // _ONE, initial=_ONE),
    2 * _ONE,
]
_HOUR_MS = 3_600_000


class TimeWeight(NamedTuple):
    """How much use counts at some time: `within_week`, doubled once for each week since the epoch."""

    week: int
    within_week: int


@lru_cache(maxsize=4)
def weight_at(time: float) -> TimeWeight:
    hours, ms = divmod(round(time * 1000), _HOUR_MS)
    week, hour = divmod(hours, HALF_LIFE_HOURS)
    low, high = _WEIGHT_BY_HOUR[hour], _WEIGHT_BY_HOUR[hour + 1]
    return TimeWeight(week, low + (high - low) * ms // _HOUR_MS)


@dataclass(slots=True, eq=False)
class LedgerEntry:
    """One user's part in one queue."""

    held: Amounts = field(default_factory=dict)
    grants: int = 0
    # By resource, the sum of amount times weight at each end of a grant, less that at each start.
    balance: dict[str, int] = field(default_factory=dict)
    week: int = 0  # That of the last start or end. `balance` is in the weights of this week.

    def hold(self, request: Amounts, sign: int, now: float) -> None:
        """Count a grant from now on, or with a sign of -1, no longer."""
        week, weight = weight_at(now)
        if week != self.week:
            faded = {resource: amount >> (week - self.week) for resource, amount in self.balance.items()}
            self.balance = {resource: amount for resource, amount in faded.items() if amount or self.held[resource]}
            self.held, self.week = {resource: self.held[resource] for resource in self.balance}, week
        held, balance = self.held, self.balance
        for resource, amount in request.items():
            held[resource] = held.get(resource, 0) + sign * amount
            balance[resource] = balance.get(resource, 0) - sign * amount * weight
        self.grants += sign

    def used(self, resource: str, weight: TimeWeight) -> int:
        """The amount that it has lately held on average, times the weight. It never falls within a week."""
        return (self.balance[resource] >> (weight.week - self.week)) + self.held[resource] * weight.within_week


@dataclass(slots=True, eq=False)
class Ledger:
    """A queue's record of each user's usage. All work that names no user is under the empty name."""

    by_user: dict[str, LedgerEntry] = field(default_factory=dict)
    # Users are put in order as of this time: when the queue's work last started, ended, came or was woken.
    counted_at: float = 0.0

    def open(self, user: str) -> LedgerEntry:
        if len(self.by_user) >= ENTRIES_KEPT and not len(self.by_user) % (ENTRIES_KEPT // 10):
            idle = (name for name, entry in self.by_user.items() if not entry.grants)
            for name in nsmallest(ENTRIES_KEPT // 10, idle, key=lambda name: self.by_user[name].week):
                del self.by_user[name]
        entry = self.by_user[user] = LedgerEntry()
        return entry
