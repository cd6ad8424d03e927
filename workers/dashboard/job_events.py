"""The events about one job, or about one task of it."""

import threading
from collections import deque
from typing import TypedDict

from ...events.log import Event, is_success
from ...events.moments import When
from ...projections.fold.workloads import tasks_ended_by
from ...projections.state.cluster import Cluster
from ...projections.views.narration import Narrator
from ...projections.views.selection import Selection
from ..access.history import History

EVENTS_KEPT = 200
FAILURES_KEPT = 100


class ToldEvent(TypedDict):
    seq: int
    time: float
    type: str
    text: str


class Story(TypedDict):
    events: list[ToldEvent]  # The latest.
    failures: list[ToldEvent]  # The first, if they are older than those.
    total: int


class JobEvents:
    """Collects one job's events as text. It remembers how far it has read, so it reads each event only once."""

    def __init__(self, history: History, workload_id: str, index: int | None) -> None:
        self._history, self._seq, self._index = history, int(workload_id) - 1, index
        self._selection, self._narrator = Selection(Cluster(), workload_id, None, None), Narrator(Cluster())
        self._grants_of_task: set[object] = set()
        self._latest: deque[ToldEvent] = deque(maxlen=EVENTS_KEPT)
        self._failures: list[ToldEvent] = []
        self._total = 0
        self._lock = threading.Lock()

    def until(self, when: When) -> Story:
        with self._lock:
            for event in self._history.events_until(when, self._seq):
                self._seq = event["seq"]
                if self._selection.includes(event) and self._is_about_task(event):
                    self._tell(event)
            earlier = [each for each in self._failures if each["seq"] < self._latest[0]["seq"]]
            return {"events": list(self._latest), "failures": earlier, "total": self._total}

    def _tell(self, event: Event) -> None:
        text = self._narrator.tell(event).removeprefix(event["type"]).strip()
        self._latest.append({"seq": event["seq"], "time": event["time"], "type": event["type"], "text": text})
        self._total += 1
        if _is_failure(event) and len(self._failures) < FAILURES_KEPT:
            self._failures.append(self._latest[-1])

    def _is_about_task(self, event: Event) -> bool:
        """An event that names no task is about those of its grant, or with no grant, about all."""
        if self._index is None:
            return True
        if event["type"] == "task.ended":
            return tasks_ended_by(event).holds(self._index)
        if event["type"] == "workload.admitted" or event["type"] == "grant.reinstated":
            named = event["index"] == self._index
        elif event["type"] == "lease.extended":
            named = any(self._index in indexes for indexes in event["tasks"].values())
        elif isinstance(indexes := event.get("indexes"), list):
            return self._index in indexes
        else:
            return "grant" not in event or event.get("grant") in self._grants_of_task
        if named:
            self._grants_of_task.add(event.get("grant", event["seq"]))
        return named


def _is_failure(event: Event) -> bool:
    if event["type"] == "task.finished":
        return not is_success(event) and event.get("ending") != "stopped"
    return event["type"] == "task.ended" and event["outcome"] == "failed"
