"""How long each user's attempts have been taking, and so how long the next is expected to."""

from math import inf
from typing import Literal, NamedTuple

DEFAULT_RUN_S = 3600.0  # What is expected of work that has neither a history nor a time limit.
LEAST_OVERRUN_S = 60.0  # Work that outlives its expected time is expected to run at least this much longer.
_REVISED_AFTER = 0.4  # That expectation is revised each time that the work has run longer by this part.
ATTEMPTS_KEPT = 3
KINDS_KEPT = 100  # For each user, the latest kinds of job,
USERS_KEPT = 5_000  # and the latest users.
ANY_KIND = -1

Basis = Literal["history", "limit", "default"]


class Estimate(NamedTuple):
    """An expected run time, and what it rests on."""

    seconds: float
    basis: Basis


_BY_DEFAULT = Estimate(DEFAULT_RUN_S, "default")


def estimate_without_history(limit_s: float | None) -> Estimate:
    return Estimate(limit_s, "limit") if limit_s else _BY_DEFAULT


class Outlook(NamedTuple):
    end: float
    revised_at: float  # When the end is next put off, if the work still runs. Infinite if the end is its limit.


def outlook_of(started_at: float, expected_s: float, limit_at: float | None, now: float) -> Outlook:
    """Work that outlives its expected time is expected to run as long again as it has, up to its limit.

    That end moves in steps, so that the scheduler can name each time at which it has to decide anew.
    """
    run_s = revised_s = expected_s
    while started_at + revised_s <= now:
        run_s = revised_s + max(revised_s, LEAST_OVERRUN_S)
        revised_s += max(revised_s * _REVISED_AFTER, LEAST_OVERRUN_S)
    if limit_at is not None and limit_at <= started_at + run_s:
        return Outlook(limit_at, inf)
    return Outlook(started_at + run_s, started_at + revised_s)


class RunTimes:
    def __init__(self) -> None:
        # By user and then by kind of job, the milliseconds of the last attempts. At each level, the latest is last.
        self.by_user: dict[str, dict[int, tuple[int, ...]]] = {}

    def record(self, user: str, kind: int, seconds: float, attempts: int) -> None:
        """Note that so many attempts ran for this long each."""
        by_user, latest = self.by_user, (round(seconds * 1000),) * min(attempts, ATTEMPTS_KEPT)
        kinds = by_user[user] = by_user.pop(user, {})
        kinds[kind] = (kinds.pop(kind, ()) + latest)[-ATTEMPTS_KEPT:]
        kinds[ANY_KIND] = (kinds.pop(ANY_KIND, ()) + latest)[-ATTEMPTS_KEPT:]
        if len(kinds) > KINDS_KEPT:
            del kinds[next(iter(kinds))]
        if len(by_user) > USERS_KEPT:
            del by_user[next(iter(by_user))]

    def estimate(self, user: str, kind: int, limit_s: float | None) -> Estimate:
        """The median of the user's last attempts of this kind, or else of any kind. It is never above the limit."""
        if kinds := self.by_user.get(user):
            last = kinds.get(kind, ())
            if len(last) == ATTEMPTS_KEPT or len(last := kinds[ANY_KIND]) == ATTEMPTS_KEPT:
                seconds = max(sorted(last)[ATTEMPTS_KEPT // 2], 1) / 1000
                if not limit_s or seconds < limit_s:
                    return Estimate(seconds, "history")
        return estimate_without_history(limit_s)
