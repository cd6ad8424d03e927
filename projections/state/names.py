"""Names and keys are each user's own. This is the one rule by which the core and the views look them up."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ...events.errors import Refused, suggestion
from ...events.ids import WorkloadId

V = TypeVar("V")

# For each name, what each user's latest use of it stands for. The user who used it last comes last.
ByNameAndUser = dict[str, dict[str, V]]

NO_USER = ""  # Stands in for the user of an event that named none.


def enter_name(index: ByNameAndUser[V], name: str, user: str | None, value: V) -> None:
    by_user = index.setdefault(name, {})
    by_user.pop(user or NO_USER, None)
    by_user[user or NO_USER] = value


def drop_name(index: ByNameAndUser[V], name: str, user: str | None, only: V | None = None) -> None:
    """Forget a user's use of a name. With `only`, do so only if the name still stands for that."""
    by_user = index.get(name, {})
    if (value := by_user.get(user or NO_USER)) is not None and only in (None, value):
        del by_user[user or NO_USER]
        if not by_user:
            del index[name]


def meant_by(user: str | None, by_user: dict[str, V] | None) -> V | None:
    """Which use of a name a user means: their own, or else one that names no user. With no user, anyone's latest."""
    if not by_user:
        return None
    return by_user.get(user, by_user.get(NO_USER)) if user else next(reversed(by_user.values()))


def resolve_name(
    job: str, user: str | None, uses_of: Callable[[str], dict[str, WorkloadId] | None]
) -> WorkloadId | None:
    """The workload that a user means by NAME, or by USER/NAME. A name may itself hold a slash, and that comes first."""
    if workload_id := meant_by(user, uses_of(job)):
        return workload_id
    other, _, name = job.partition("/")
    return (uses_of(name) or {}).get(other) if other and name else None


def no_such_name(
    job: str, user: str | None, uses: dict[str, WorkloadId] | None, known: Iterable[tuple[str, Iterable[str]]]
) -> Refused:
    """Refuse a name that stands for no job. `uses` are other users' uses of it, and `known` has names to suggest."""
    if uses:
        other = next(reversed(uses))
        return Refused(f"You have no job named {job!r}. For the one that {other} has, write {other}/{job}.")
    return Refused(f"There is no job named {job!r}.{suggestion(job, _as_written_by(user, known, '/' in job))}")


def _as_written_by(user: str | None, known: Iterable[tuple[str, Iterable[str]]], of_others: bool) -> Iterator[str]:
    for name, users in known:
        if not user or user in users or NO_USER in users:
            yield name
        elif of_others:
            yield f"{next(iter(users))}/{name}"
