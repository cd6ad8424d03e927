"""What the dashboard looks at: a live cluster, or an export."""

import gc
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from itertools import groupby
from math import inf
from typing import Generic, TypeVar

import orjson

from ...events.errors import CohortqError, Refused, Unreachable
from ...events.moments import LATEST, When, format_time, parse_when, past_the_end
from ...events.transport.connection import Link
from ...events.transport.streams import log_head
from ..access.forks import start_in_fork
from ..access.history import Export, History, LiveHistory
from ..access.history.history import collector_paused
from ..access.history.present import Question, answer, ask_now
from ..access.views import Views
from .folded import Folded, FoldedViews
from .past import OutcomeCounts, PastJobs, outcomes_in
from .times import ShownMoment, last_event_by, time_of_event

LEAD_IN_EVENTS = 50_000  # Folding starts at least this far before the moment, to fill the charts,
LONGEST_LEAD_IN_EVENTS = 1_000_000  # and for a search or a wider timeline, up to this far. It bounds memory.
EVENTS_IN_STEP = 10_000  # An export is read in steps, between which pages are answered.
OPENING_S = 1.0  # An export that takes longer than this is served while the rest of it is read.
_FORK_LIMIT_S = 30.0
_EARLY_S = 60.0  # A time this long before the log's start means its start, as a typed time lacks the seconds.

F = TypeVar("F", bound=Folded)


class _KeptFold(Generic[F]):
    """Keeps the fold of the moment that was last asked for, and folds on from there when that is the shortest way."""

    def __init__(self, history: History, kind: type[F]) -> None:
        self._history, self._kind = history, kind
        self._kept: F | None = None
        self._lock = threading.Lock()  # Requests are served by several threads.

    @contextmanager
    def at(self, seq: int, lead_in: int, *, or_later: bool = False) -> Iterator[F]:
        with self._lock:
            folded, self._kept = self._kept, None  # Taken out, so that one whose fold fails isn't used again.
            start_seq = min(seq, max(self._history.origin_seq(), seq - lead_in))
            if not (folded and self._serves(folded, start_seq, seq) and (or_later or folded.pass_seq <= seq)):
                folded = self._kind(self._history, self._history.snapshot_before(When(seq=start_seq)))
            folded.fold(self._history.events_until(When(seq=seq), folded.at))
            self._kept = folded
            yield folded

    def _serves(self, folded: F, start_seq: int, seq: int) -> bool:
        if isinstance(self._history, LiveHistory) and not self._history.holds(folded.at):
            return False
        is_near = folded.start_seq <= start_seq <= folded.at.seq + LEAD_IN_EVENTS
        return is_near and seq - folded.start_seq < 2 * LONGEST_LEAD_IN_EVENTS


class Source(ABC):
    """Gives the views, the charts and the forecasts of any moment of a log."""

    link: Link | None = None

    def __init__(self, name: str, history: History) -> None:
        self.name, self.history = name, history
        self._past, self._outcomes = _KeptFold(history, FoldedViews), OutcomeCounts(history)
        self._last_event_by = lru_cache(64)(partial(last_event_by, history))
        self._time_of_first = lru_cache(1)(partial(time_of_event, history))

    @abstractmethod
    def latest(self) -> ShownMoment:
        """A cluster's present, or an export's end."""

    @abstractmethod
    def _latest_views(self) -> AbstractContextManager[Views | FoldedViews]: ...

    @abstractmethod
    def _latest_fold(self, seq: int, lead_in: int) -> AbstractContextManager[Folded]: ...

    def began_at(self) -> float:
        """The time of the first event that is kept."""
        first_seq, latest = self.history.origin_seq() + 1, self.latest()
        return self._time_of_first(first_seq) if first_seq <= latest.seq else latest.time

    def moment(self, written: str) -> ShownMoment:
        """Read a moment as `--at` does. On an export, `14:58` and `2h ago` count back from its end."""
        latest = self.latest()
        when = parse_when(written, latest.time) if written else LATEST
        if when.seq < inf:
            if when.seq > latest.seq:
                raise past_the_end(int(when.seq), latest.seq)
            return ShownMoment(when, int(when.seq), time_of_event(self.history, int(when.seq)) if when.seq else 0)
        if when.time == inf or 0 <= when.time - latest.time < 1:
            return latest
        if not (began_at := self.began_at()) - _EARLY_S < when.time < latest.time:
            span = f"from {format_time(began_at)} to {format_time(latest.time)}"
            raise Refused(f"{format_time(when.time)} is outside the log, which runs {span}.")
        seconds = max(when.time, began_at)
        return ShownMoment(When(time=seconds), self.seq_at(seconds), seconds)

    def seq_at(self, seconds: float) -> int:
        """The last event at or before a time."""
        return self._last_event_by(range(self.history.origin_seq() + 1, self.latest().seq + 1), seconds)

    def views(self, moment: ShownMoment) -> AbstractContextManager[Views | FoldedViews]:
        """The nodes, queues and unfinished jobs of a moment."""
        return self._latest_views() if moment.is_latest else self._past.at(moment.seq, LEAD_IN_EVENTS)

    @contextmanager
    def jobs(self, moment: ShownMoment) -> Iterator[Views | FoldedViews | PastJobs]:
        """All jobs of a moment that still have a record."""
        with self.views(moment) as views:
            if moment.is_latest or not isinstance(views, FoldedViews):
                yield views
            else:
                with self._latest_views() as latest:
                    yield PastJobs(views, latest)

    def outcomes(self, moment: ShownMoment) -> Counter[str]:
        """How many jobs had each outcome by a moment, with a record or without."""
        with self.views(moment) as views:
            if moment.is_latest or not isinstance(views, FoldedViews):
                return outcomes_in(views.totals())
            with self._latest_views() as latest:
                return self._outcomes.at(views.at.seq, latest)

    def folded(self, moment: ShownMoment, lead_in: int = 0) -> AbstractContextManager[Folded]:
        """The state at a moment, with charts that reach back for at least `lead_in` events, within the limits."""
        lead_in = min(max(lead_in, LEAD_IN_EVENTS), LONGEST_LEAD_IN_EVENTS)
        return self._latest_fold(moment.seq, lead_in) if moment.is_latest else self._past.at(moment.seq, lead_in)

    def ask(self, question: Question, moment: ShownMoment) -> object:
        """Answer a question that needs the whole state of a moment, and changes it. A live projector has that state."""
        if self.link and moment.is_latest:
            return ask_now(self.link, question)
        with self.folded(moment) as folded:
            work = partial(answer, folded.cluster, question, None, moment.time)
            result = start_in_fork(lambda: orjson.dumps(work()), _FORK_LIMIT_S)
        if not (data := result()):
            raise Unreachable(f"What comes next couldn't be worked out within {_FORK_LIMIT_S:g} s.")
        return orjson.loads(data)


class LiveSource(Source):
    """A running cluster. Its present views are the projector's, which need no folding."""

    link: Link

    def __init__(self, link: Link) -> None:
        super().__init__(link.keys.cluster, LiveHistory(link))
        self.link, self._present = link, _KeptFold(self.history, Folded)

    def latest(self) -> ShownMoment:
        return ShownMoment(LATEST, log_head(self.link).seq, time.time())

    @contextmanager
    def _latest_views(self) -> Iterator[Views]:
        views = Views(self.link)
        views.catch_up()
        yield views

    def _latest_fold(self, seq: int, lead_in: int) -> AbstractContextManager[Folded]:
        return self._present.at(seq, lead_in, or_later=True)


class ExportSource(Source):
    """An export, which a thread folds once. Until that is done, the log seems to end where the thread has got to."""

    def __init__(self, export: Export) -> None:
        super().__init__(export.name, export)
        self._views, self._lock = FoldedViews(export, export.origin()), threading.Lock()
        self._latest = ShownMoment(LATEST, self._views.at.seq, self._views.cluster.now)
        self._fault: CohortqError | None = None
        self.reading = threading.Thread(target=self._read, args=(export,), daemon=True)
        self.reading.start()
        self.reading.join(OPENING_S)
        self.latest()

    def _read(self, export: Export) -> None:
        views = self._views
        try:
            with export, collector_paused():
                for _, events in groupby(export.indexing(views.cluster), lambda event: event["pass"] // EVENTS_IN_STEP):
                    with self._lock:
                        views.fold(events)
                        self._outcomes.note(views.at.seq, views.totals())
                        self._latest = ShownMoment(LATEST, views.at.seq, views.cluster.now)
                    _let_requests_in()
                with self._lock:
                    views.by_id()  # So that the first page needn't wait for the records.
                gc.freeze()  # They last as long as the process, and a collection that walked them would stall a page.
        except CohortqError as error:
            self._fault = error

    def latest(self) -> ShownMoment:
        """Raises what is wrong with the file, once that is found."""
        if self._fault:
            raise self._fault
        return self._latest

    @contextmanager
    def _latest_views(self) -> Iterator[FoldedViews]:
        with self._lock:
            yield self._views

    def _latest_fold(self, seq: int, lead_in: int) -> AbstractContextManager[Folded]:
        return self._latest_views()


def _let_requests_in() -> None:
    """Pause, or the thread that reads would take the lock again before any other could."""
    time.sleep(0.001)
