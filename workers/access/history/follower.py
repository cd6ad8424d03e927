"""Following the log of a running cluster as it grows."""

import logging
from collections import deque
from collections.abc import Callable, Iterator

from ....events.codec import Position, position_of
from ....events.log import Event
from ....events.transport.connection import LONGEST_BLOCK_S, Link
from ....events.transport.retry import Retrier
from .history import LogBatch
from .live import HistoryCut, LiveHistory

FOLLOWED_EVENTS_KEPT = 100_000  # How far `follow_log` can step back, to the end of what survived a failover.

logger = logging.getLogger(__name__)


class LogFollower:
    """Reads the log in whole passes, and keeps its `position`, which is the last event that it has handed out.

    Every read raises `HistoryCut` if that event is no longer in the log. What to do then is the caller's choice.
    """

    def __init__(self, link: Link, position: Position) -> None:
        self.history = LiveHistory(link)
        self.position = position

    def read(self, block_s: float = 0) -> LogBatch:
        """The next passes, waiting up to `block_s` for the first. The batch is empty if there is none."""
        batch = self.history.read_batch(self.position, block_s)
        if batch.events:
            self.position = position_of(batch.events[-1])
        return batch

    def catch_up(self, block_s: float = 0) -> Iterator[list[Event]]:
        """The events up to the log's present end, a batch at a time, waiting up to `block_s` for the first."""
        while events := self.read(block_s).events:
            yield events
            block_s = 0

    def follow(self, wanted: Callable[[], bool] = lambda: True) -> Iterator[LogBatch]:
        """Each new batch, for as long as it is wanted. Outages are waited out."""
        retrier = Retrier(self.history.link, "Waiting for it.")
        while wanted():
            with retrier:
                if (batch := self.read(LONGEST_BLOCK_S)).events:
                    yield batch


def follow_log(link: Link, after_seq: int = 0, wanted: Callable[[], bool] = lambda: True) -> Iterator[LogBatch]:
    """The log for a reader that keeps no state: after a cut, it goes on from the last event that survived."""
    follower = LogFollower(link, LiveHistory(link).nearest(after_seq))
    passed = deque([follower.position], FOLLOWED_EVENTS_KEPT)

    def last_survivor() -> Position:
        while len(passed) > 1 and not follower.history.holds(passed[-1]):
            passed.pop()
        return follower.history.nearest(passed[-1].seq)

    while True:
        try:
            for batch in follower.follow(wanted):
                passed.extend(map(position_of, batch.events))
                yield batch
            return
        except HistoryCut as cut:
            passed[-1] = follower.position = Retrier(link).until_done(last_survivor)
            logger.warning("%s Going on after event %d.", cut, follower.position.seq)
