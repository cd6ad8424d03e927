"""The errors that users are meant to read."""

from collections.abc import Iterable


class CohortqError(Exception):
    """Something that the user can mend. Its message names the cause, and needs no traceback."""


class Refused(CohortqError, ValueError):
    """Input that is wrong, or that the cluster can't take."""


class Unreachable(CohortqError, ConnectionError):
    """Redis, or a worker that should answer, is out of reach."""


class DamagedLog(CohortqError):
    """A log, snapshot or export has a changed, missing or repeated part."""


def unknown(kind: str, name: str, known: Iterable[str]) -> Refused:
    """Refuse a name that doesn't exist, and offer the nearest that does."""
    return Refused(f"There is no {kind} named {name!r}.{suggestion(name, known)}")


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
