"""The errors that users are meant to read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_COMPARISONS = 2_000_000  # Of one character with another, which is what finding a similar name costs.
_comparisons_left: ContextVar[int | None] = ContextVar("comparisons_left", default=None)


class CohortqError(Exception):
    """Something that the user can mend. Its message names the cause, and needs no traceback."""


class Refused(CohortqError, ValueError):
    """Input that is wrong, or that the cluster can't take."""


class Unreachable(CohortqError, ConnectionError):
    """Redis, or a worker that should answer, is out of reach."""


class DamagedLog(CohortqError):
    """A log, snapshot or export has a changed, missing or repeated part."""


@contextmanager
def refusals_about(subject: str) -> Iterator[None]:
    """Put the name of a field or a flag before any refusal that is raised inside."""
    try:
        yield
    except Refused as error:
        raise Refused(f"{subject}: {error}") from None


def unknown(kind: str, name: str, known: Iterable[str]) -> Refused:
    """Refuse a name that doesn't exist, and offer the nearest that does."""
    return Refused(f"There is no {kind} named {name!r}.{suggestion(name, known)}")


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that offers the most similar name, if there is one and it isn't too costly to find."""
    from difflib import get_close_matches

    if (left := _comparisons_left.get()) is not None and left <= 0:
        return ""
    known = list(known)
    cost = (10 + len(name)) * (100 + 10 * len(known) + sum(map(len, known)))
    if left is not None:
        _comparisons_left.set(left - cost)
    nearest = get_close_matches(name, known, n=1, cutoff=cutoff) if cost <= _COMPARISONS else []
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


class FewSuggestions:
    """All the suggestions in its `with` block share the budget of one."""

    def __enter__(self) -> None:
        self._token = _comparisons_left.set(_COMPARISONS)

    def __exit__(self, *_: object) -> None:
        _comparisons_left.reset(self._token)
