"""The events about one job."""

import threading
from collections import deque
from typing import Any

from ...events.moments import When
from ...projections.state.cluster import Cluster
from ...projections.views.narration import Narrator
from ...projections.views.selection import Selection
from ..access.history import History

EVENTS_KEPT = 200


class JobEvents:
    """Collects one job's events as text. It remembers how far it has read, so it reads each event only once."""

    def __init__(self, history: History, workload_id: str) -> None:
        self._history, self._seq = history, int(workload_id) - 1
        self._selection, self._narrator = Selection(Cluster(), workload_id, None, None), Narrator(Cluster())
        self._told: deque[dict[str, Any]] = deque(maxlen=EVENTS_KEPT)
        self._total = 0
        self._lock = threading.Lock()

    def until(self, when: When) -> dict[str, Any]:
        """The job's latest events up to a moment, and how many it has had in all."""
        with self._lock:
            for event in self._history.events_until(when, self._seq):
                self._seq = event["seq"]
                if self._selection.includes(event):
                    text = self._narrator.tell(event).removeprefix(event["type"]).strip()
                    self._told.append({"seq": self._seq, "time": event["time"], "type": event["type"], "text": text})
                    self._total += 1
            return {"events": list(self._told), "total": self._total}
