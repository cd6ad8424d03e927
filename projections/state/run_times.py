"""How long each user's attempts have been taking, and so how long the next is expected to."""

from typing import Literal, NamedTuple

DEFAULT_RUN_S = 3600.0  # What is expected of work that has neither a history nor a time limit.
LEAST_OVERRUN_S = 60.0  # Work that outlives its expected time is expected to run at least this much longer.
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
