"""The bytes of a logged event, which are also a line of an export.

A line is JSON that ends in `,"crc":"xxxxxxxx"}`: the CRC-32 of the bytes before that, continued from the
previous line's. So a changed, missing or repeated line shows, and equal checksums mean equal histories.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from zlib import crc32

import orjson

from .errors import DamagedLog
from .log import LOG_FORMAT, Event
from .upcast import UPCASTS

_SEAL = b',"crc":"%08x"}'
_BODY = slice(-len(_SEAL % 0))  # The part of a line before its seal.


class Position(NamedTuple):
    """A point in one history: the last event's number and checksum."""

    seq: int = 0
    crc: int = 0


def encode(events: Iterable[Event], after: Position) -> tuple[list[bytes], Position]:
    """The lines of numbered events that have no `crc` yet, and the position after the last."""
    lines, crc = [], after.crc
    for event in events:
        body = orjson.dumps(event)[:-1]
        crc = crc32(body, crc)
        lines.append(body + _SEAL % crc)
    return lines, Position(after.seq + len(lines), crc)


def _refuse_a_later_format(term_started: dict[str, object]) -> None:
    if (written_in := term_started["format"]) not in range(1, LOG_FORMAT + 1):
        raise DamagedLog(f"The log has format {written_in}, and this cohortq reads up to {LOG_FORMAT}. Upgrade it.")


_ON_READING = {**UPCASTS, "term.started": _refuse_a_later_format}  # One table, so that other events cost one lookup.


def decode(lines: Iterable[bytes], after: Position) -> Iterator[Event]:
    """Check and parse the lines that follow a position. Events of earlier formats come out in today's form."""
    seq, crc = after
    for line in lines:
        seq += 1
        crc = crc32(line[_BODY], crc)
        if not line.endswith(_SEAL % crc):
            raise DamagedLog(_damage(line, seq))
        event = orjson.loads(line)
        if event["type"] in _ON_READING:
            _ON_READING[event["type"]](event)
        yield event


def position_of(event: Event) -> Position:
    """The position just after a decoded event."""
    return Position(event["seq"], int(event["crc"], 16))


def _damage(line: bytes, expected: int) -> str:
    try:
        found = int(orjson.loads(line)["seq"])
    except (ValueError, TypeError, KeyError):
        return f"Event {expected} is damaged: it is not a logged event."
    if found > expected:
        return f"Event {expected} is missing: event {found} stands in its place."
    if found < expected:
        return f"Event {found} is repeated, where event {expected} should be."
    return f"Event {expected} was changed: its checksum doesn't match."
