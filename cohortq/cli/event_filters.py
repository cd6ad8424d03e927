"""The flags that choose among the log's events, for `events` and `replay --changes`."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

import click

from ..events.errors import Refused, Unreachable, unknown
from ..events.log import EVENT_TYPES, Event
from ..events.moments import LATEST, Expired, When
from ..projections.snapshot import Snapshot
from ..projections.state.cluster import Cluster
from ..projections.views.selection import Selection
from ..workers.access.history import History, LiveHistory
from ..workers.access.history.history import LogBatch
from ..workers.access.presence import is_present
from ..workers.access.views import PROJECTOR, Views
from .history import reader_of
from .options import all_of, label_filter

_OPTIONS = [
    click.option("--job", metavar="JOB", help="Only the events about this job."),
    click.option("--node", metavar="NODE", help="Only those about this node, and the work placed on it."),
    click.option("--queue", metavar="QUEUE", help="Only those about this queue, and its work."),
    label_filter,
    click.option(
        "--type",
        "types",
        metavar="TYPE",
        multiple=True,
        callback=lambda _context, _option, written: _types_matching(written),
        help="Only this type, or such as 'task.*'. Repeatable.",
    ),
]
filter_options = all_of(_OPTIONS)  # A command gets their values as the arguments of `read_filter`.


@dataclass(frozen=True, slots=True)
class EventFilter:
    workload: str | None
    node: str | None
    queue: str | None
    labels: dict[str, str]
    types: set[str]

    @property
    def needs_state(self) -> bool:
        """Whether it must know what came before an event in order to judge it."""
        return bool(self.node or self.queue or self.labels)

    def start(self, history: History, first: When) -> Snapshot:
        """A stored state from before the first event that it can want, at this moment or later."""
        if self.workload and (first.seq < int(self.workload) or first.time < LATEST.time):
            first = When(seq=int(self.workload))
        try:
            return history.snapshot_before(When(first.seq - 1, first.time - 1))
        except Expired:
            return history.origin()

    def chooser(self, cluster: Cluster) -> Callable[[Event], bool]:
        """A test of events. It must be given each one that follows this state, in order."""
        selection, types = Selection(cluster, self.workload, self.node, self.queue, self.labels), self.types
        return lambda event: selection.includes(event) and (not types or event["type"] in types)


def read_filter(
    history: History, job: str | None, node: str | None, queue: str | None, labels: dict[str, str], types: set[str]
) -> EventFilter:
    return EventFilter(_find_job(history, job) if job else None, node, queue, labels, types)


def chosen_events(
    batches: Iterator[LogBatch], chooses: Callable[[Event], bool], first: When, last: When
) -> Iterator[tuple[LogBatch, list[bool]]]:
    """The batches up to `last`, each with which of its events are wanted. None is empty."""
    for batch in batches:
        is_whole = last.at_or_after(batch.events[-1])
        count = len(batch.events) if is_whole else sum(map(last.at_or_after, batch.events))
        if count:
            kept = LogBatch(batch.lines[:count], batch.events[:count])
            yield kept, [chooses(event) and first.at_or_before(event) for event in kept.events]
        if not is_whole:
            return


def _types_matching(written: tuple[str, ...]) -> set[str]:
    kinds: set[str] = set()
    for pattern in (part.strip().lower() for each in written for part in each.split(",")):
        matching = {kind for kind in EVENT_TYPES if fnmatchcase(kind, pattern) or kind.startswith(f"{pattern}.")}
        if not matching:
            raise unknown("event type", pattern, EVENT_TYPES)
        kinds |= matching
    return kinds


def _find_job(history: History, job: str) -> str:
    """The id of the job that an id or a name stands for.

    An id is the `seq` of the submission, so it is looked up in the log, however old. A name is looked up in the views,
    or with no projector in the latest state, which is slower to build.
    """
    if job.isascii() and job.isdecimal() and len(job) < 19:
        event = next(history.events(max(0, int(job) - 1)), None)
        if event and event["type"] == "workload.submitted" and event["workload"] == job:
            return job
    if isinstance(history, LiveHistory) and is_present(history.link, PROJECTOR):
        with suppress(Refused, Unreachable):  # The log can be read without the views.
            return Views(history.link).workload(job)["id"]
    return history.state_at().cluster.known_job(job, reader_of(history))
