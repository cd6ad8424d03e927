"""A cluster's past, wherever it is kept: its events from any point, and its state at any moment."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from ...events.codec import position_of
from ...events.log import Event
from ...projections.fold import apply
from ...projections.snapshot import Snapshot
from .when import LATEST, When

Batch = tuple[list[bytes], list[Event]]  # Checked lines, and the events that they hold.


class History(ABC):
    @abstractmethod
    def batches(self, after_seq: int) -> Iterator[Batch]:
        """The log, from the event after this one to its present end."""

    @abstractmethod
    def origin(self) -> Snapshot:
        """The earliest state that is kept: an empty cluster, unless the log's start has expired."""

    @abstractmethod
    def snapshot_before(self, when: When) -> Snapshot:
        """The latest stored state that is no later than this."""

    def events(self, after_seq: int = 0) -> Iterator[Event]:
        return chain.from_iterable(events for _, events in self.batches(after_seq))

    def state_at(self, when: When = LATEST) -> Snapshot:
        """The cluster as it was. A pass is one commit, so a sequence number stands for the end of its pass."""
        with collector_paused():
            cluster, position = self.snapshot_before(when)
            last_seq, last_time = when
            folded = None
            for event in self.events(position.seq):
                if event["pass"] > last_seq or event["time"] > last_time:
                    break
                apply(cluster, event)
                folded = event
        return Snapshot(cluster, position_of(folded) if folded else position)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Building a state makes little garbage, and the collector would walk all of it again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
