"""`cohortq events --cursor`: handling each event at least once, however often the command is stopped."""

import subprocess
import time
from contextlib import nullcontext
from itertools import compress

from ..events.codec import Position, position_of
from ..events.moments import Expired, When
from ..events.transport.retry import Retrier
from ..projections.snapshot import Snapshot
from ..projections.state.cluster import Cluster
from ..workers.access.history import History, HistoryCut, LiveHistory
from ..workers.access.history.archive import DamagedArchive
from ..workers.access.history.cursor import Cursor
from ..workers.access.history.follower import LogFollower
from ..workers.access.history.history import LogBatch
from ..workers.access.rpc import NoAnswer
from .event_filters import EventFilter, chosen_events
from .render.log_lines import log_printer
from .render.terminal import notice

FIRST_RETRY_S, LONGEST_RETRY_S = 1, 30  # The pause before a command that failed is run again. It doubles each time.


class Consumer:
    """Handles the events after a cursor, in order. The cursor passes an event only once that has been handled."""

    def __init__(
        self, history: History, cursor: Cursor, choice: EventFilter, follow: bool, command: str | None, as_json: bool
    ) -> None:
        self._history, self._cursor, self._choice, self._command = history, cursor, choice, command
        self._as_json = as_json
        self._followed = history.link if follow and isinstance(history, LiveHistory) else None

    def run(self, first: When, last: When) -> None:
        """`first` says only where a new cursor starts, or `--since now` would skip events at each restart."""
        if self._cursor.is_new:
            self._cursor.move_to(self._position_before(first))
        retrier = Retrier(self._followed, "Waiting for it.", also=(NoAnswer,)) if self._followed else nullcontext()
        while True:
            with retrier:
                origin_seq = self._history.origin_seq()
                self._cursor.settle()
                try:
                    return self._handle_until(last)
                except HistoryCut:
                    pass  # The cursor says what was lost, when it is settled again.
                except (Expired, DamagedArchive):
                    if self._history.origin_seq() == origin_seq:  # Otherwise the file has just expired.
                        raise

    def _position_before(self, first: When) -> Position:
        position = self._choice.start(self._history, first).position
        for event in self._history.events(position):
            if first.at_or_before(event):
                break
            position = position_of(event)
        return position

    def _handle_until(self, last: When) -> None:
        after, start = self._cursor.position, Snapshot(Cluster(), self._cursor.position)
        if self._choice.needs_state or not (self._command or self._as_json):  # Lines for people have jobs' names.
            start = self._history.snapshot_before(When(seq=after.seq))
        batches = self._history.batches(start.position)
        if self._followed:
            batches = LogFollower(self._followed, start.position).follow()
        handle = self._run_command if self._command else log_printer(start.cluster, self._as_json)
        for batch, wanted in chosen_events(batches, self._choice.chooser(start.cluster), When(seq=after.seq + 1), last):
            handle(batch, wanted)
            if batch.events[-1]["seq"] > self._cursor.position.seq:
                self._cursor.move_to(position_of(batch.events[-1]))

    def _run_command(self, batch: LogBatch, wanted: list[bool]) -> None:
        assert self._command
        for line, event in compress(zip(batch.lines, batch.events, strict=True), wanted):
            pause_s = FIRST_RETRY_S
            while code := subprocess.run(self._command, shell=True, input=line + b"\n").returncode:
                how = f"exited with code {code}" if code > 0 else f"was killed by signal {-code}"
                failure = f"The command {how} on event {event['seq']}."
                if not self._followed:
                    notice(f"{failure} The next run starts with that event.")
                    raise SystemExit(1)
                notice(f"{failure} It is run again in {pause_s} s.")
                time.sleep(pause_s)
                pause_s = min(2 * pause_s, LONGEST_RETRY_S)
            self._cursor.move_to(position_of(event))
