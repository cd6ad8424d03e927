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

LEAD_IN_EVENTS = 50_000  # A scene starts at least this far back, for its charts and its finished jobs.
LONGEST_SCENE_EVENTS = 1_000_000  # Then it starts anew, which bounds its memory.


class Source:
    """It keeps two scenes, the latest and that of the slider. One thread at a time gets each."""

    def __init__(self, of: Link | Export) -> None:
        self.link = of if isinstance(of, Link) else None
        self.history: History = LiveHistory(of) if isinstance(of, Link) else of
        self.name = of.keys.cluster if isinstance(of, Link) else of.name
        self._scenes: dict[bool, ViewsAtMoment] = {}  # By being the latest.
        self._locks = {False: threading.Lock(), True: threading.Lock()}
        if isinstance(of, Export):
            self._scenes[True] = whole = _whole_of(of)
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
        """The stored views where they will do, as they need no folding."""
        if self.link and when == LATEST:
            views = Views(self.link)
            views.catch_up()
            yield views
        else:
            with self.scene(when) as scene:
                yield scene

    @contextmanager
    def scene(self, when: When) -> Iterator[ViewsAtMoment]:
        latest = when == LATEST
        with self._locks[latest]:
            scene = self._scenes.pop(latest, None)  # One whose fold fails is not put back.
            if scene is None or self.link or not latest:
                scene = self._moved(scene, when)
            self._scenes[latest] = scene
            yield scene

    def _moved(self, scene: ViewsAtMoment | None, when: When) -> ViewsAtMoment:
        first_seq, seq = self.span()[0], self.seq_of(when)
        if not (scene and self._leads_to(scene, seq)):
            start = When(seq=min(seq, max(first_seq - 1, seq - LEAD_IN_EVENTS)))
            scene = ViewsAtMoment(self.history, self.history.snapshot_before(start))
        scene.fold(self.history.events_until(When(seq=seq), scene.at))
        return scene

    def _leads_to(self, scene: ViewsAtMoment, seq: int) -> bool:
        """Whether to go on from this scene is right, and quicker than to start anew."""
        if isinstance(self.history, LiveHistory) and not self.history.holds(scene.at):
            return False
        near = scene.pass_seq <= seq <= scene.at.seq + 2 * LEAD_IN_EVENTS
        return near and scene.at.seq - scene.start_seq < LONGEST_SCENE_EVENTS


def _whole_of(export: Export) -> ViewsAtMoment:
    """One fold makes both the scene of its end and the snapshots from which the slider's scenes start."""
    with export, collector_paused():
        scene = ViewsAtMoment(export, export.origin())
        scene.fold(export.indexing(scene.cluster))
        scene.counts()  # Makes the records, so that the first page needn't wait for them.
        gc.freeze()  # They last as long as the process, and walking them would stall a page.
    return scene
