"""The history of a running cluster."""

from collections.abc import Iterator

from ...events.codec import Position, decode, position_of
from ...events.connection import Link
from ...events.log import Event
from ...events.streams import read_lines
from ...projections.cluster import Cluster
from ...projections.snapshot import Snapshot
from .history import Batch, History
from .when import When


class LiveHistory(History):
    def __init__(self, link: Link) -> None:
        self.link = link

    def origin(self) -> Snapshot:
        return Snapshot(Cluster(), Position())

    def snapshot_before(self, when: When) -> Snapshot:
        return self.origin()

    def read(self, after: Position, block_s: float = 0) -> list[Event]:
        return list(decode(read_lines(self.link, after.seq, block_s=block_s), after))

    def batches(self, after_seq: int) -> Iterator[Batch]:
        after = Position()
        while lines := read_lines(self.link, after.seq):
            events = list(decode(lines, after))
            skip = max(0, after_seq - after.seq)
            yield lines[skip:], events[skip:]
            after = position_of(events[-1])


def latest_state(link: Link) -> Snapshot:
    """The cluster now, and the log's head: the latest snapshot, with the rest of the log folded into it."""
    return LiveHistory(link).state_at()
