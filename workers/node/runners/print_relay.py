"""Sending what a call process prints to the mailboxes of its callers. None of it is in the log."""

import re
import socket
from asyncio import TimerHandle
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from ....events.limits import NAME_LENGTH
from ....services.node.instructions import Task
from ...access.calls.storage import KEPT_S
from ...access.calls.wire import FROM_NOTEBOOK, Printed, pack
from ...guard.echo import LARGEST_DATAGRAM_BYTES, read_datagram
from .protocol import Host

GATHER_PRINTS_S = 0.05  # How long output waits for more, so that they share one write to Redis.
SHOWN_BYTES, SHOWN_PERIOD_S = 1 << 20, 5.0  # How much of one process's output is sent in how long.
UNREAD_ENTRIES = 1000  # A client with more than this in its mailbox is sent no output.
_ASK_AGAIN_S = 1.0
_ENTRY_BYTES = 128 << 10
_PIECE_BYTES = 32  # What a piece takes besides its text.
_DATAGRAMS_IN_READ = 1000  # More than the socket holds.
_REMEMBERED_CLIENTS = 1000

# A warm process labels output with the path of its call's files, and an actor's with `caller_label`.
_OF_CALL = re.compile(rb"/([0-9]{1,18})/([0-9]{1,18})-[0-9]+-[0-9]+\Z")
_OF_ACTOR = re.compile(rb"([0-9]{1,18}) ([!-~]{1,%d})" % NAME_LENGTH)


def caller_label(client: str, number: int) -> str:
    """How an actor's process labels the output of a call. Where it can, one label serves all calls of a client."""
    return f"{number} {client}" if number >= FROM_NOTEBOOK else "0 " + client


class _Piece(NamedTuple):
    stream: int
    label: bytes
    text: bytearray


class PrintRelay:
    """Reads the copy of a process's output that its guard sends to `guards_end`.

    It all goes to the client that submitted the work. What a call to an actor prints goes to its own caller too.
    """

    def __init__(self, host: Host, owner: str | None, first: Task) -> None:
        self._host, self._keys, self._first = host, host.link.keys.of(owner), first
        self._socket, self.guards_end = socket.socketpair(type=socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._pieces: list[_Piece] = []
        self._gathered_bytes = self._period_bytes = 0
        self._period_ends_at = self._ask_again_at = 0.0
        self._gathering: TimerHandle | None = None
        self._not_reading: set[str] = set()  # Clients that have left, or are far behind.
        self._is_asking = False

    def open(self) -> None:
        self._host.loop.add_reader(self._socket, self._read)

    def flush(self, *, is_idle: bool) -> None:
        """Send what was printed so far, so that it arrives before the results that are written next.

        Unless the process is idle, an unfinished line is left out, as the call that prints it is probably running.
        """
        self._read()
        if self._pieces and is_idle:
            self._send()
        elif self._pieces:
            self._send_whole_lines()

    def close(self) -> None:
        self.flush(is_idle=True)
        self._host.loop.remove_reader(self._socket)
        self._socket.close()

    def _read(self) -> None:
        with suppress(OSError):
            for _ in range(_DATAGRAMS_IN_READ):
                self._admit(*read_datagram(self._socket.recv(LARGEST_DATAGRAM_BYTES)))

    def _admit(self, stream: int, label: bytes, text: bytes) -> None:
        """Gather output, up to the period's limit. While Redis is away no new period begins, so little piles up."""
        if (now := self._host.loop.time()) >= self._period_ends_at and not self._is_asking:
            self._period_ends_at, self._period_bytes = now + SHOWN_PERIOD_S, 0
        if self._period_bytes > SHOWN_BYTES:
            return
        self._gather(stream, label, text)
        if self._period_bytes > SHOWN_BYTES:
            job = self._origin(label)[1]
            notice = f"\n[cohortq: job {job} prints too much to show all of it here. See `cohortq logs {job}`.]\n"
            self._gather(1, label, notice.encode())

    def _gather(self, stream: int, label: bytes, text: bytes) -> None:
        size_bytes = len(text)
        if not self._pieces or self._pieces[-1][:2] != (stream, label):
            self._pieces.append(_Piece(stream, label, bytearray()))
            size_bytes += _PIECE_BYTES
        self._pieces[-1].text.extend(text)
        self._gathered_bytes += size_bytes
        self._period_bytes += size_bytes
        if self._gathered_bytes >= _ENTRY_BYTES:
            self._send_due()
        elif not self._gathering:
            self._gathering = self._host.loop.call_later(GATHER_PRINTS_S, self._send_due)

    def _send_due(self) -> None:
        """A line that has just begun waits for the next write, so that other processes' lines don't cut into it."""
        if len(self._pieces) == 1 and b"\n" not in self._pieces[0].text:
            self._send()
        else:
            self._send_whole_lines()

    def _send_whole_lines(self) -> None:
        stream, label, text = self._pieces.pop()
        lines, newline, rest = text.rpartition(b"\n")
        if newline:
            self._pieces.append(_Piece(stream, label, lines + newline))
        self._send()
        if rest:
            self._period_bytes -= len(rest) + _PIECE_BYTES
            self._gather(stream, label, bytes(rest))

    def _send(self) -> None:
        if self._gathering:
            self._gathering.cancel()
        pieces, self._pieces, self._gathered_bytes, self._gathering = self._pieces, [], 0, None
        by_client: dict[str, list[Printed]] = {}
        for stream, label, text in pieces:
            caller, job, number = self._origin(label)
            for client in {self._first.client or "", caller} - {""}:
                by_client.setdefault(client, []).append((job, number if client == caller else 0, stream, bytes(text)))
        for client in by_client.keys() - self._not_reading:
            mailbox = self._keys.mailbox(client)
            self._host.write(("XADD", mailbox, "*", "prints", pack(by_client[client])), ("EXPIRE", mailbox, KEPT_S))
        if by_client and not self._is_asking and self._host.loop.time() >= self._ask_again_at:
            self._ask_who_reads(list(by_client))

    def _origin(self, label: bytes) -> tuple[str, str, int]:
        """The client that made the call with this label, the call's job, and its number there."""
        if found := _OF_ACTOR.fullmatch(label):
            return found[2].decode(), self._first.workload, int(found[1])
        if found := _OF_CALL.search(label):
            return self._first.client or "", found[1].decode(), int(found[2])
        return self._first.client or "", self._first.workload, self._first.number

    def _ask_who_reads(self, clients: list[str]) -> None:
        """Without this, detached work would fill the mailbox of a client that has left, for as long as it prints."""
        self._is_asking, self._ask_again_at = True, self._host.loop.time() + _ASK_AGAIN_S
        lengths = [("XLEN", self._keys.mailbox(client)) for client in clients]
        presences = "PUBSUB", "NUMSUB", *map(self._keys.own_presence, clients)
        self._host.fetch([presences, *lengths], partial(self._note_who_reads, clients))

    def _note_who_reads(self, clients: list[str], replies: list[Any]) -> None:
        self._is_asking, (presences, *lengths) = False, replies
        if len(self._not_reading) > _REMEMBERED_CLIENTS:
            self._not_reading.clear()
        if isinstance(presences, list):
            is_reading = [
                is_present and isinstance(length, int) and length <= UNREAD_ENTRIES
                for is_present, length in zip(presences[1::2], lengths, strict=True)
            ]
            self._not_reading = self._not_reading.union(clients).difference(compress(clients, is_reading))
