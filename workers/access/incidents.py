"""What workers must tell the operator though the log can't hold it, such as attempts that it has lost."""

from typing import Any

from ...events.transport.connection import Command, Link
from ...events.transport.keys import Keys

INCIDENTS_KEPT = 100
INCIDENTS_KEPT_S = 86_400


def record(keys: Keys, text: str) -> list[Command]:
    """The Redis commands that record an incident."""
    stream = keys("incidents")
    return [("XADD", stream, "MAXLEN", INCIDENTS_KEPT, "*", "text", text), ("EXPIRE", stream, INCIDENTS_KEPT_S)]


def recent(link: Link) -> list[tuple[float, str]]:
    """The incidents of the last day, each with its time by the server's clock."""
    since_ms = (link.redis.time()[0] - INCIDENTS_KEPT_S) * 1000
    entries: Any = link.redis.xrange(link.keys("incidents"), min=since_ms)
    return [(int(entry.partition(b"-")[0]) / 1000, fields[b"text"].decode()) for entry, fields in entries]
