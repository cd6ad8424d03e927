"""A user's own fold over the log, which goes on where it left off."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from ..events.codec import Position
from ..events.errors import Refused
from ..events.log import Event
from ..events.transport.retry import Retrier, reporting_errors
from ..workers.access.history.archive import write_durably
from ..workers.access.history.follower import LogFollower
from ..workers.access.history.live import HistoryCut
from ..workers.access.locate import open_cluster

UserState = dict[str, Any]

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})

logger = logging.getLogger(__name__)


def project(
    fold: Callable[[UserState, Any], object], path: str | Path, *, url: str | None = None, follow: bool = False
) -> UserState:
    """Call `fold(state, event)` on each event that the file at `path` hasn't seen, and return the state.

    The state is a dict that starts empty. It is stored as JSON together with its position, so each event counts once,
    whenever the process dies. Raises `Refused` if it holds anything that JSON would change, such as an integer key.
    With `follow`, this keeps the file up to date for ever.
    """
    link, file = open_cluster(url), Path(path)
    state, position = _load(file)
    log = LogFollower(link, position)
    with closing(link.redis):
        while True:
            try:
                for events in _unseen(log, follow):
                    for event in events:
                        fold(state, event)
                    _store(file, state, log.position)
                return state
            except HistoryCut as cut:
                if log.history.origin_seq():
                    raise HistoryCut(f"{cut} Remove {file} to start again from what is kept of the log.") from None
                logger.warning("%s Building %s again.", cut, file)
                file.unlink()
                state, log.position = {}, Position()


def _unseen(log: LogFollower, follow: bool) -> Iterator[list[Event]]:
    """The events after the follower's position, or else from the start of what is kept."""
    link = log.history.link
    with reporting_errors(link):
        if not log.position.seq:
            start = partial(log.history.nearest, 0)
            log.position = Retrier(link).until_done(start) if follow else start()
        yield from (batch.events for batch in log.follow()) if follow else log.catch_up()


def _load(file: Path) -> tuple[UserState, Position]:
    try:
        stored = json.loads(file.read_bytes())
        return stored["state"], Position(stored["seq"], stored["crc"])
    except FileNotFoundError:
        return {}, Position()
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{file} is not a projection's file. Name another, or remove it.") from None


def _store(file: Path, state: UserState, position: Position) -> None:
    if fault := _first_inexact(state, set()):
        raise Refused(f"The state can't be stored in {file}, as JSON wouldn't give it back unchanged: state{fault}")
    write_durably(file, json.dumps({"seq": position.seq, "crc": position.crc, "state": state}).encode())


def _first_inexact(value: object, seen: set[int]) -> str | None:
    """The path to the first part of a value that would come back from JSON as something else, and what to do about it.

    `seen` collects the ids of the lists and dicts met, as one that is in two places would come back as two.
    """
    members: Iterable[tuple[object, object]]
    if type(value) is dict:
        for key in value:
            if type(key) is not str:
                return f" has the key {key!r}, of type {type(key).__name__}. Keys must be text, so use str(key)."
        members = value.items()
    elif type(value) is list:
        members = enumerate(value)
    else:
        return f" is of type {type(value).__name__}. Use a plain dict, list, str, int, float, bool or None."
    if id(value) in seen:
        return f" is a {type(value).__name__} that is also elsewhere in the state. Store a copy of it."
    seen.add(id(value))
    for key, member in members:
        if type(member) not in _JSON_SCALARS and (fault := _first_inexact(member, seen)):
            return f"[{key!r}]{fault}"
    return None
