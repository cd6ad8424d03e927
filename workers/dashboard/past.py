"""The jobs of a past moment, including those that had finished long before it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from heapq import merge

from ...events.moments import When
from ...projections.views.records import FINISHED, QueueRecord, WorkloadRecord, WorkloadState
from ...projections.views.totals import parsed
from ..access.history import History
from ..access.views import Views
from .folded import FoldedViews


class PastJobs:
    """Has the methods of `Views` that read jobs.

    A record doesn't change once its job has ended. So what the moment's own views lack is in those of the log's end.
    """

    def __init__(self, then: FoldedViews, latest: Views | FoldedViews) -> None:
        self._then, self._latest = then, latest

    def find(self, job: str) -> WorkloadRecord | None:
        record = self._then.find(job) or self._latest.find(job)
        return self.records([record["id"]])[0] if record and int(record["id"]) <= self._then.at.seq else None

    def ids(
        self,
        states: Sequence[WorkloadState],
        queues: Sequence[str] = (),
        user: str | None = None,
        limit: int | None = None,
    ) -> tuple[list[str], int]:
        known, seq = self._then.by_id(), self._then.at.seq
        finished, _ = self._latest.ids([state for state in states if state in FINISHED], queues, user)
        earlier = [each for each in finished if each not in known and int(each) <= seq]
        ids, total = self._then.ids(states, queues, user, limit)
        return list(merge(ids, earlier[:limit], key=int, reverse=True))[:limit], total + len(earlier)

    def records(self, ids: Sequence[str]) -> list[WorkloadRecord]:
        older = [each for each in ids if int(each) <= self._then.start_seq or each not in self._then.by_id()]
        latest: dict[str, WorkloadRecord] = {record["id"]: record for record in self._latest.records(older)}
        return list(filter(None, (self._completed(self._then.by_id().get(each), latest.get(each)) for each in ids)))

    def _completed(self, record: WorkloadRecord | None, latest: WorkloadRecord | None) -> WorkloadRecord | None:
        """Add to a record that was made from a snapshot what only earlier events told."""
        if not (record and latest) or record["ended_seq"]:
            return latest or record
        started_at = latest["started_at"]
        had_started = started_at is not None and started_at <= self._then.cluster.now
        return record | {"submitted_at": latest["submitted_at"], "started_at": started_at if had_started else None}

    def queues(self) -> list[QueueRecord]:
        return self._then.queues()


class OutcomeCounts:
    """How many jobs had each outcome by any event. Unlike records, these totals forget no job."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._known: dict[int, Counter[str]] = {}  # By `seq`.

    def note(self, seq: int, totals: Mapping[str, int]) -> None:
        """Remember the totals that views have at an event."""
        self._known[seq] = outcomes_in(totals)

    def at(self, seq: int, latest: Views | FoldedViews) -> Counter[str]:
        """Count back to the end of a pass, from the nearest later event whose totals are known."""
        if all(each < seq for each in self._known):
            self.note(*_totals_with_seq(latest))
        later = min(each for each in list(self._known) if each >= seq)
        between = self._history.events_until(When(seq=later), seq) if later > seq else ()
        ended = Counter[str](event["outcome"] for event in between if event["type"] == "workload.ended")
        self._known[seq] = self._known[later] - ended
        return self._known[seq]


def outcomes_in(totals: Mapping[str, int]) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    for total in parsed(totals):
        if total.what == "ended":
            outcomes[total.detail] += total.value
    return outcomes


def _totals_with_seq(views: Views | FoldedViews) -> tuple[int, dict[str, int]]:
    if isinstance(views, FoldedViews):
        return views.at.seq, views.totals()
    while True:  # The projector may write between two reads.
        seq, totals = views.position(), views.totals()
        if views.position() == seq:
            return seq, totals
