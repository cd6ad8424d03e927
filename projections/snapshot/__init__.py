"""The whole state as bytes, so that a reader needn't fold the log from its start.

A snapshot is a line of JSON, then a zlib stream of JSON. It copies every object that the `Cluster` leads to, with its
fields, its order and who shares it, so there is no list of fields to keep up. Only the classes named here can be
loaded, and none of them runs anything.

Values are stored by column: all the workloads' names, then all their users. That keeps the loops out of Python.
"""

import json
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from itertools import chain, compress, count, filterfalse, islice, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

from ...events.codec import Position
from ...events.errors import DamagedLog
from ..state.cluster import Cluster, Ended, Pause
from ..state.keyed_heap import KeyedHeap
from ..state.node_index import Nodes
from ..state.nodes import Node, Room
from ..state.parked import ParkedShapes, Parking
from ..state.quota_book import QuotaBook
from ..state.quotas import Cohort
from ..state.task_ranges import TaskRanges
from ..state.waiting import Waiting
from ..state.workloads import AttemptCounts, BundlePlacement, Grant, Queue, Shape, Tree, Workload

SNAPSHOT_FORMAT = 1

_SCALARS = {type(None), bool, int, float, str}
_FROZEN = (tuple, frozenset, Ended, Pause, Parking)  # Stored where they are used.
_CONTAINERS = (list, set, dict, Counter, OrderedDict, TaskRanges)  # These and records are stored once, under a number.
_RECORDS = (
    Cluster,
    Waiting,
    KeyedHeap,
    ParkedShapes,
    Nodes,
    Node,
    Room,
    QuotaBook,
    Tree,
    Cohort,
    Queue,
    Shape,
    Workload,
    AttemptCounts,
    Grant,
    BundlePlacement,
)
_CLASSES: dict[str, Any] = {kind.__name__: kind for kind in (*_FROZEN, *_CONTAINERS, *_RECORDS)}
_CACHES = {"could_hold", "options", "by_priority"}  # Left out, as other rules might fill them differently.

Column = list[Any]  # A tag, and what it calls for. See `_Writer.column`.


class Snapshot(NamedTuple):
    cluster: Cluster
    position: Position


def dump(cluster: Cluster, position: Position) -> bytes:
    """The position must be the end of a pass, as only there is every waiting shape parked."""
    tables = json.dumps(list(_Writer().tables(cluster)), separators=(",", ":"), check_circular=False)
    body = zlib.compress(tables.encode(), level=1)
    header = {
        "format": SNAPSHOT_FORMAT,
        "seq": position.seq,
        "crc": position.crc,
        "checksum": _checksum(position, body),
    }
    return json.dumps(header).encode() + b"\n" + body


def load(data: bytes) -> Snapshot:
    line, _, body = data.partition(b"\n")
    try:
        header = json.loads(line)
        if header["format"] > SNAPSHOT_FORMAT:
            raise DamagedLog(
                f"The snapshot has format {header['format']}. This cohortq reads up to {SNAPSHOT_FORMAT}. Upgrade it."
            )
        position = Position(header["seq"], header["crc"])
        if header["checksum"] != _checksum(position, body):
            raise DamagedLog("The snapshot was changed: its checksum doesn't match.")
        return Snapshot(_Reader().cluster(json.loads(zlib.decompress(body))), position)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error) as error:
        raise DamagedLog(f"The snapshot can't be read: {error!r}.") from error


def _checksum(position: Position, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(b"%d %d" % position))


def _field_names(record: Any) -> Iterable[str]:
    if is_dataclass(record):
        return [field.name for field in fields(record)]
    names: Iterable[str] = getattr(record, "__slots__", None) or vars(record)
    return names


class _Writer:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # By `id`.
        self._unwritten: deque[list[Any]] = deque()

    def tables(self, cluster: Cluster) -> Iterator[tuple[str, int, Any]]:
        """Objects of one class at a time, in the order of their numbers: the class, how many, and their contents."""
        self._number([cluster])
        while self._unwritten:
            objects = self._unwritten.popleft()
            yield type(objects[0]).__name__, len(objects), self._contents(objects)

    def _number(self, objects: list[Any]) -> list[int]:
        by_id = dict(zip(map(id, objects), objects, strict=True))
        if unseen := list(filterfalse(self._numbers.__contains__, by_id)):
            self._numbers.update(zip(unseen, count(len(self._numbers))))
            self._unwritten.append(list(map(by_id.__getitem__, unseen)))
        return list(map(self._numbers.__getitem__, map(id, objects)))

    def _contents(self, objects: list[Any]) -> Any:
        kind = type(objects[0])
        if kind in _RECORDS:
            names = filterfalse(_CACHES.__contains__, _field_names(objects[0]))
            return {name: self.column(map(attrgetter(name), objects)) for name in names}
        columns = [map(len, objects), chain.from_iterable(objects)]
        if issubclass(kind, dict):
            columns.append(chain.from_iterable(map(kind.values, objects)))
        return list(map(self.column, columns))

    def column(self, source: Iterable[Any]) -> Column:
        values = list(source)
        kinds = dict.fromkeys(map(type, values))
        if kinds.keys() <= _SCALARS:
            if len(kinds) == 1 and values.count(values[0]) == len(values):
                return ["same", values[0], len(values)]
            return ["plain", values]
        kind = next(iter(kinds))
        if len(kinds) > 1:
            parts = [self.column(compress(values, map(is_, map(type, values), repeat(each)))) for each in kinds]
            return ["mixed", list(map(dict(zip(kinds, count())).__getitem__, map(type, values))), parts]
        if kind is bytes:
            return ["bytes", self.column(map(bytes.decode, values, repeat("latin-1")))]
        if kind is range:
            return ["range", *(self.column(map(attrgetter(name), values)) for name in ("start", "stop", "step"))]
        if kind in _FROZEN:
            return ["frozen", kind.__name__, *self._contents(values)]
        if kind in _CONTAINERS or kind in _RECORDS:
            return ["numbered", self.column(self._number(values))]
        raise TypeError(f"The state holds a {kind.__name__}, which projections/snapshot.py must name.")


class _Reader:
    def __init__(self) -> None:
        self._objects: list[Any] = []

    def cluster(self, tables: list[tuple[str, int, Any]]) -> Cluster:
        """Make every object empty first, as they refer to each other in circles."""
        blanks = [_blanks(_CLASSES[name], size) for name, size, _ in tables]
        self._objects = list(chain.from_iterable(blanks))
        for objects, (name, _, contents) in zip(blanks, tables, strict=True):
            self._fill(_CLASSES[name], objects, contents)
        if not isinstance(cluster := self._objects[0], Cluster):
            raise TypeError("it holds no cluster")
        return cluster

    def _fill(self, kind: Any, objects: list[Any], contents: Any) -> None:
        if kind in _CONTAINERS:
            # A Counter's own `update` would count the pairs.
            add = list.extend if issubclass(kind, list) else dict.update if kind is Counter else kind.update
            deque(map(add, objects, self._members(*contents)), maxlen=0)
            return
        for name in _field_names(objects[0]):
            values = self.column(contents[name]) if name in contents else _defaults(objects, name)
            deque(map(setattr, objects, repeat(name), values), maxlen=0)

    def _members(self, lengths: Column, keys: Column, values: Column | None = None) -> Iterator[Iterator[Any]]:
        """Each container's members, which must be read before the next one's."""
        members = zip(self.column(keys), self.column(values), strict=True) if values else self.column(keys)
        return map(islice, repeat(members), self.column(lengths))

    def column(self, column: Column) -> Iterator[Any]:
        match column:
            case ["same", value, length]:
                return repeat(value, length)
            case ["plain", list(values)]:
                return iter(values)
            case ["mixed", choices, parts]:
                return map(next, map(list(map(self.column, parts)).__getitem__, choices))
            case ["bytes", texts]:
                return map(str.encode, self.column(texts), repeat("latin-1"))
            case ["range", *bounds]:
                return map(range, *map(self.column, bounds))
            case ["frozen", name, lengths, members]:
                kind = _CLASSES[name]
                return map(getattr(kind, "_make", kind), self._members(lengths, members))
            case ["numbered", numbers]:
                return map(self._objects.__getitem__, self.column(numbers))
        raise ValueError("an unknown kind of column")


def _blanks(kind: Any, size: int) -> list[Any]:
    blank: Any = object.__new__
    return list(map(blank, repeat(kind, size))) if is_dataclass(kind) else [kind() for _ in range(size)]


def _defaults(records: list[Any], name: str) -> Iterable[Any]:
    """A field that is newer than the snapshot starts as it does in a new record."""
    if not is_dataclass(records[0]):
        return map(attrgetter(name), records)
    field = next(field for field in fields(records[0]) if field.name == name)
    if field.default_factory is not MISSING:
        return [field.default_factory() for _ in records]
    if field.default is MISSING:
        raise KeyError(name)
    return repeat(field.default)
