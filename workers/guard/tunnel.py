"""One end of a tunnel: an ordered, lossless exchange of records between a guard and a caller on any machine.

The frames pass through Pub/Sub and the node's worker, which store nothing and may drop any of them. So each end keeps
a record until the other has acknowledged it. Frames are never reordered, so one that counts more records than have
arrived proves a loss. The receiver then asks for all from there again, and no timer has to guess.

This module does no I/O, and any thread may call it. An empty frame is no part of it: that one hangs up.
"""

import struct
import threading
from collections import deque
from enum import IntEnum
from typing import NamedTuple, TypedDict

RECORD_BYTES = 256 << 10  # The most to put in one record of a stream.
WINDOW_BYTES = 1 << 20  # How far a stream's writer may be ahead of its reader.
FRAME_BYTES = 8 << 20  # The limit of any frame. Only a command with its variables comes near it.
HANG_UP = b""
KEEPALIVE_S = 1.0
MOST_TUNNELS = 128  # To one task.
_OVERHEAD_BYTES = 256  # What a record counts as besides its body, which bounds the number of small ones.

# The sender's round, the round in which it saw a loss, its records before this one, the records that it has received,
# the bytes that it has taken, and the kind of the record that follows.
_HEADER = struct.Struct("!QQQQQB")


class Carries(IntEnum):
    """What a record holds. The first three are streams, and wait for room. The others never wait behind those."""

    STDIN = 0  # An empty one ends the input.
    STDOUT = 1
    STDERR = 2
    START = 3  # A `StartRequest` as JSON, or `null` for the job's own command.
    SIGNAL = 4  # A name, such as USR1.
    WINDOW_SIZE = 5  # Rows and columns, as JSON.
    EXIT = 6  # The exit code and why it couldn't start, as JSON.
    NOTHING = 7


class StartRequest(TypedDict):
    command: list[str]
    variables: dict[str, str]
    inherit: bool  # Whether it also gets the job's variables.
    directory: str | None  # None for the job's.
    terminal: tuple[int, int] | None  # Rows and columns.


class Record(NamedTuple):
    carries: Carries
    body: bytes


class Tunnel:
    def __init__(self) -> None:
        self.is_closed = False
        self._changed = threading.Condition()
        self._unacknowledged: deque[Record] = deque()
        self._acknowledged = self._transmitted = self._received = 0  # Counts of records.
        self._round, self._lossy_round = 1, 0  # Our round rises each time that we go back. The other is the peer's.
        self._sent_bytes = self._peer_took_bytes = self._took_bytes = self._told_bytes = self._held_bytes = 0
        self._arrived: deque[Record] = deque()
        self._owes_answer = False

    def send(self, carries: Carries, body: bytes) -> bool:
        """Queue a record. One of a stream first waits for room. Returns False if the tunnel is closed."""
        with self._changed:
            if carries <= Carries.STDERR:
                self._changed.wait_for(lambda: self.is_closed or self._has_room())
                self._sent_bytes += len(body) + _OVERHEAD_BYTES
            if not self.is_closed:
                self._unacknowledged.append(Record(carries, body))
                self._changed.notify_all()
            return not self.is_closed

    def receive(self) -> Record | None:
        """Wait for the next record of a stream. None once the tunnel is closed and all that had arrived is taken."""
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self.is_closed)
            if not self._arrived:
                return None
            size = len((record := self._arrived.popleft()).body) + _OVERHEAD_BYTES
            self._took_bytes, self._held_bytes = self._took_bytes + size, self._held_bytes - size
            if self._took_bytes - self._told_bytes >= WINDOW_BYTES // 4:
                self._answer_soon()
            return record

    def next_frame(self, keepalive_s: float) -> bytes | None:
        """Wait for a frame to transmit. After `keepalive_s`, that is one with no record. None once it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_closed or self._owes_answer or self._has_unsent(), keepalive_s)
            if self.is_closed:
                return None
            before, record = self._transmitted, Record(Carries.NOTHING, b"")
            if self._has_unsent():
                record, self._transmitted = self._unacknowledged[before - self._acknowledged], before + 1
            self._owes_answer, self._told_bytes = False, self._took_bytes
            counts = self._round, self._lossy_round, before, self._received, self._took_bytes
            return _HEADER.pack(*counts, record.carries) + record.body

    def take_frame(self, frame: bytes) -> Record | None:
        """Take in the peer's frame. Returns its record if that is new and of no stream. Junk raises `ValueError`."""
        if len(frame) < _HEADER.size:
            raise ValueError("The frame is too short.")
        peers_round, lossy_round, before, received, took_bytes, kind = _HEADER.unpack_from(frame)
        record = Record(Carries(kind), frame[_HEADER.size :])
        with self._changed:
            while self._acknowledged < received and self._unacknowledged:
                self._unacknowledged.popleft()
                self._acknowledged += 1
            if lossy_round == self._round:
                self._round, self._transmitted = self._round + 1, 0
            self._transmitted = max(self._transmitted, self._acknowledged)
            self._peer_took_bytes = max(self._peer_took_bytes, took_bytes)
            self._changed.notify_all()
            if before > self._received and self._lossy_round != peers_round:
                self._lossy_round = peers_round
                self._answer_soon()
            if before != self._received or record.carries is Carries.NOTHING:
                return None
            self._received += 1
            if record.carries > Carries.STDERR:
                return record
            if self._held_bytes >= WINDOW_BYTES:
                raise ValueError("The peer has sent more than there is room for.")
            self._held_bytes += len(record.body) + _OVERHEAD_BYTES
            self._arrived.append(record)
            return None

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def _has_room(self) -> bool:
        return self._sent_bytes - self._peer_took_bytes < WINDOW_BYTES

    def _has_unsent(self) -> bool:
        return self._transmitted < self._acknowledged + len(self._unacknowledged)

    def _answer_soon(self) -> None:
        self._owes_answer = True
        self._changed.notify_all()
