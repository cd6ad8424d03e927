"""A log in a file, as `cohortq events --json` prints it."""

import gzip
import io
import sys
import zlib
from base64 import b64decode, b64encode
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import orjson

from ....events.codec import Position, decode, position_of
from ....events.errors import CohortqError, DamagedLog, Refused
from ....events.files.documents import GZIP_MAGIC
from ....events.log import Event
from ....events.moments import Expired, When
from ....projections import snapshot
from ....projections.snapshot import Snapshot
from ....projections.state.cluster import Cluster
from .history import History, LogBatch, collector_paused
from .retention import Retention

READ_BYTES = 1 << 16  # Small enough for the events to be folded while the processor still has them cached.
_ORIGIN_START = b'{"type":"snapshot",'


def origin_line(origin: Snapshot) -> bytes:
    """The first line of the export of a log whose start has expired."""
    data = b64encode(snapshot.dump(*origin)).decode()
    return orjson.dumps({"type": "snapshot", "seq": origin.position.seq, "time": origin.cluster.now, "data": data})


class _Bookmark(NamedTuple):
    position: Position
    offset: int  # Where the next line starts.


class _Stored(NamedTuple):
    seq: int
    time: float
    data: bytes


class Export(History):
    """Reads a log from a file, which may be gzipped, and have a BOM, CRLF and blank lines. The path `-` is stdin."""

    def __init__(self, path: Path | str) -> None:
        self.name = "stdin" if path == "-" else str(path)
        self._path = Path(path)
        self._piped: bytes | None = None  # A pipe can be read only once.
        with self._reading():
            if path == "-" or not self._path.is_file():
                self._piped = sys.stdin.buffer.read() if path == "-" else self._path.read_bytes()
        origin, offset = self._read_origin()
        self._stored = [_Stored(origin.position.seq, origin.cluster.now, snapshot.dump(*origin))]
        self._bookmarks = [_Bookmark(origin.position, offset)]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Report an unexpected error as damage: anyone can work out a checksum, so a file can hold any event."""
        if isinstance(error, Exception) and not isinstance(error, CohortqError | OSError):
            raise DamagedLog(f"{self.name} holds events that no scheduler wrote: {error!r}.") from error

    def _read_origin(self) -> tuple[Snapshot, int]:
        with self._open() as file:
            start = file.seek(len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0)
            number, line = next(_numbered(file), (1, b""))
            if not line.startswith(_ORIGIN_START):
                return Snapshot(Cluster(), Position()), start
            try:
                return snapshot.load(b64decode(orjson.loads(line)["data"])), file.tell()
            except (DamagedLog, ValueError, TypeError, KeyError):
                raise DamagedLog(f"{self.name}, line {number}: The snapshot is damaged.") from None

    def origin_seq(self) -> int:
        return self._stored[0].seq

    def holds(self, position: Position) -> bool:
        if position.seq <= self.origin_seq():
            return position == self._bookmarks[0].position
        event = next(self.events(position.seq - 1), None)
        return event is not None and position_of(event) == position

    def snapshot_before(self, when: When) -> Snapshot:
        for stored in reversed(self._stored):
            if not stored.seq or (stored.seq <= when.seq and stored.time <= when.time):
                return snapshot.load(stored.data)
        raise Expired(self._stored[0].seq, self._stored[0].time)

    def index(self, retention: Retention | None = None) -> Snapshot:
        """Fold it all once, and keep snapshots in memory so that `state_at` is quick. Returns the last state."""
        with collector_paused():
            origin = self.origin()
            return self._fold(origin, self.indexing(origin.cluster, retention))

    def indexing(self, cluster: Cluster, retention: Retention | None = None) -> Iterator[Event]:
        """Yield the events and keep snapshots meanwhile. The caller folds each into `cluster` before the next."""
        spacing = (retention or Retention()).events_between_snapshots
        due_seq, last = self._stored[-1].seq + spacing(len(cluster.workloads)), None
        for event in self.events():
            if last and event["pass"] > due_seq:
                self._stored.append(_Stored(cluster.seq, cluster.now, snapshot.dump(cluster, position_of(last))))
                due_seq = cluster.seq + spacing(len(cluster.workloads))
            yield (last := event)

    def batches(self, after: int | Position = 0) -> Iterator[LogBatch]:
        after_seq = after.seq if isinstance(after, Position) else after
        slot = bisect_right(self._bookmarks, after_seq, key=lambda bookmark: bookmark.position.seq)
        position, offset = self._bookmarks[max(0, slot - 1)]
        with self._open() as file:
            file.seek(offset)
            while chunk := file.readlines(READ_BYTES):
                lines = list(filter(None, map(bytes.strip, chunk)))
                events, damage = _sound_events(lines, position)
                if (skipped := max(0, after_seq - position.seq)) < len(events):
                    yield LogBatch(lines[skipped : len(events)], events[skipped:])
                if damage:
                    raise self.damage(position.seq + len(events) + 1, damage)
                position = position_of(events[-1]) if events else position
                if position.seq > self._bookmarks[-1].position.seq:
                    self._bookmarks.append(_Bookmark(position, file.tell()))

    def damage(self, seq: int, what: str) -> DamagedLog:
        with self._open() as file:
            number, _ = next(islice(_numbered(file), seq - (self.origin_seq() or 1), None), ("the last", b""))
        return DamagedLog(f"{self.name}, line {number}: {what}")

    @contextmanager
    def _open(self) -> Iterator[io.BufferedIOBase]:
        with self._reading(), self._path.open("rb") if self._piped is None else io.BytesIO(self._piped) as file:
            compressed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
            file.seek(0)
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if compressed else file

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DamagedLog(f"{self.name} is damaged: {error}.") from None
        except OSError as error:
            raise Refused(f"{self.name} can't be read: {error.strerror}.") from None


def _numbered(file: io.BufferedIOBase) -> Iterator[tuple[int, bytes]]:
    """The lines that aren't blank."""
    return ((number, text) for number, line in enumerate(file, 1) if (text := line.removeprefix(BOM_UTF8).strip()))


def _sound_events(lines: list[bytes], after: Position) -> tuple[list[Event], str]:
    """The events before the first damaged line, and what is wrong with that."""
    events: list[Event] = []
    damage = ""
    try:
        events.extend(decode(lines, after))
    except DamagedLog as error:
        damage = str(error)
    except (ValueError, TypeError, KeyError):
        damage = f"Event {after.seq + len(events) + 1} is damaged: it is not a logged event."
    for seq, event in enumerate(events, after.seq + 1):
        if event.get("seq") != seq:  # The file was edited, and its checksums were made to fit.
            return events[: seq - after.seq - 1], f"Event {seq} is missing: event {event.get('seq')} is in its place."
    return events, damage
