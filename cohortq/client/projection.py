"""A user's own fold over the log, which goes on where it left off."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..events.codec import Position, position_of
from ..events.errors import Refused
from ..events.log import Event
from ..events.transport.retry import Retrier, reporting_errors
from ..workers.access.history.archive import write_durably
from ..workers.access.history.export import Export
from ..workers.access.history.follower import LogFollower
from ..workers.access.history.live import HistoryCut
from ..workers.access.locate import open_cluster

Fold = Callable[[Any, Any], object]

EVENTS_BETWEEN_STORES = 50_000  # Of an export.
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_NOT_GIVEN = object()

logger = logging.getLogger(__name__)


def project(
    fold: Fold,
    path: str | Path,
    *,
    source: str | Path | None = None,
    initial: object = _NOT_GIVEN,
    url: str | None = None,
    follow: bool = False,
) -> Any:
    """Call `fold(state, event)` on each event that the file at `path` hasn't seen, and return the state.

    The events are the cluster's, or those of the export `source`. With `follow`, this goes on for ever.

    The state is a dict that starts empty, which `fold` changes in place. With `initial` it starts as that, and what
    `fold` returns, unless that is None, takes its place. It is stored as JSON together with its position, so each event
    counts once, whenever the process dies. Raises `Refused` if it holds anything that JSON would change.
    """
    if source is not None and (url or follow):
        raise Refused("`source` is an export, which doesn't grow and needs no cluster. Leave out `url` and `follow`.")
    projection = _StoredFold(fold, Path(path), initial)
    if source is None:
        _fold_cluster(projection, url, follow)
    else:
        _fold_export(projection, Export(source))
    return projection.state


class _StoredFold:
    """A user's state with its position, as their file has them."""

    def __init__(self, fold: Fold, file: Path, initial: object) -> None:
        self.file, self._fold, self._takes_results = file, fold, initial is not _NOT_GIVEN
        self._initial = self._checked(initial if self._takes_results else {})
        try:
            stored = json.loads(file.read_bytes())
            self.state, self.position = stored["state"], Position(stored["seq"], stored["crc"])
        except FileNotFoundError:
            self.start_over()
        except (ValueError, KeyError, TypeError):
            raise Refused(f"{file} is not a projection's file. Name another, or remove it.") from None

    def start_over(self) -> None:
        self.state, self.position = deepcopy(self._initial), Position()

    def advance(self, events: list[Event]) -> None:
        """Fold these events, and store the result."""
        position = position_of(events[-1])  # Before the user's function can change the event.
        for event in events:
            result = self._fold(self.state, event)
            if self._takes_results and result is not None:
                self.state = result
        write_durably(self.file, json.dumps(position._asdict() | {"state": self._checked(self.state)}).encode())
        self.position = position

    def _checked(self, state: object) -> object:
        if type(state) not in _JSON_SCALARS and (fault := _first_inexact(state, set())):
            raise Refused(
                f"The state can't be stored in {self.file}, as JSON wouldn't give it back unchanged: state{fault}"
            )
        return state


def _fold_export(projection: _StoredFold, export: Export) -> None:
    if (seq := projection.position.seq) and not export.holds(projection.position):
        raise Refused(
            f"{projection.file} has been folded up to event {seq}, and {export.name} doesn't go on from that event. It "
            f"is of another log, ends sooner or starts later. Give another export, or remove {projection.file}."
        )
    unseen = export.events(seq)
    while events := list(islice(unseen, EVENTS_BETWEEN_STORES)):
        projection.advance(events)


def _fold_cluster(projection: _StoredFold, url: str | None, follow: bool) -> None:
    link, file = open_cluster(url), projection.file
    with closing(link.redis):
        while True:
            log = LogFollower(link, projection.position)
            try:
                for events in _unseen(log, follow):
                    projection.advance(events)
                return
            except HistoryCut as cut:
                if log.history.origin_seq():
                    raise HistoryCut(f"{cut} Remove {file} to start again from what is kept of the log.") from None
                logger.warning("%s Building %s again.", cut, file)
                file.unlink()
                projection.start_over()


def _unseen(log: LogFollower, follow: bool) -> Iterator[list[Event]]:
    """The events after the follower's position, or else from the start of what is kept."""
    link = log.history.link
    with reporting_errors(link):
        if not log.position.seq:
            start = partial(log.history.nearest, 0)
            log.position = Retrier(link).until_done(start) if follow else start()
        yield from (batch.events for batch in log.follow()) if follow else log.catch_up()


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
