"""What the dashboard looks at: a live cluster, or an export."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...events.moments import LATEST, When
from ...events.transport.connection import Link
from ...events.transport.streams import log_head
from ..access.history import Export, History, LiveHistory
from ..access.history.history import collector_paused
from ..access.views import Views
from .moment import ViewsAtMoment

LEAD_IN_EVENTS = 50_000  # Folding starts at least this far before the moment, to fill the charts and lists.
MOST_FOLDED_EVENTS = 1_000_000  # After this many, folding starts again from a snapshot, to bound memory.


class Source:
    """Gives the views of any moment of a cluster or an export.

    It keeps two sets of views in memory, one for the log's end and one for the slider's moment, and folds more events
    into them as these move on. Each set has a lock, as requests are served by several threads.
    """

    def __init__(self, of: Link | Export) -> None:
        self.link = of if isinstance(of, Link) else None
        self.history: History = LiveHistory(of) if isinstance(of, Link) else of
        self.name = of.keys.cluster if isinstance(of, Link) else of.name
        self._kept: dict[bool, ViewsAtMoment] = {}  # Under True the log's end, and under False the slider's.
        self._locks = {False: threading.Lock(), True: threading.Lock()}
        if isinstance(of, Export):
            self._kept[True] = whole = _fold_export(of)
            self._span = whole.start_seq + 1, whole.at.seq

    def seq_of(self, when: When) -> int:
        """The last event at or before a moment."""
        if when.time != LATEST.time:
            return self.history.state_at(when).position.seq
        return int(min(when.seq, self.span()[1]))

    def span(self) -> tuple[int, int]:
        """The first and the last event that are kept."""
        if self.link is None:
            return self._span
        return self.history.origin_seq() + 1, log_head(self.link).seq

    @contextmanager
    def views(self, when: When) -> Iterator[Views | ViewsAtMoment]:
        """The views at a moment. For a live cluster's present these are the projector's, which need no folding."""
        if self.link and when == LATEST:
            views = Views(self.link)
            views.catch_up()
            yield views
        else:
            with self.folded_views(when) as folded:
                yield folded

    @contextmanager
    def folded_views(self, when: When) -> Iterator[ViewsAtMoment]:
        """The views at a moment, folded from the log. Only these have the charts."""
        latest = when == LATEST
        with self._locks[latest]:
            views = self._kept.pop(latest, None)  # Taken out, so that views whose fold fails aren't used again.
            if views is None or self.link or not latest:
                views = self._advanced_to(views, when)
            self._kept[latest] = views
            yield views

    def _advanced_to(self, views: ViewsAtMoment | None, when: When) -> ViewsAtMoment:
        first_seq, seq = self.span()[0], self.seq_of(when)
        if not (views and self._can_advance(views, seq)):
            start = When(seq=min(seq, max(first_seq - 1, seq - LEAD_IN_EVENTS)))
            views = ViewsAtMoment(self.history, self.history.snapshot_before(start))
        views.fold(self.history.events_until(When(seq=seq), views.at))
        return views

    def _can_advance(self, views: ViewsAtMoment, seq: int) -> bool:
        """Whether folding on from these views reaches `seq`, and sooner than a new start from a snapshot would."""
        if isinstance(self.history, LiveHistory) and not self.history.holds(views.at):
            return False
        near = views.pass_seq <= seq <= views.at.seq + 2 * LEAD_IN_EVENTS
        return near and views.at.seq - views.start_seq < MOST_FOLDED_EVENTS


def _fold_export(export: Export) -> ViewsAtMoment:
    """Fold a whole export, and return the views of its end. On the way it keeps snapshots for the slider."""
    with export, collector_paused():
        views = ViewsAtMoment(export, export.origin())
        views.fold(export.indexing(views.cluster))
        views.counts()  # Makes the records, so that the first page needn't wait for them.
        gc.freeze()  # The records last as long as the process, and a collection that walked them would stall a page.
    return views
