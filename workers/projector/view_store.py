"""Writing the views to Redis. Each write is one transaction, which holds the position that it brings them to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from secrets import token_hex
from typing import Any

import orjson
import redis

from ...events.codec import Position
from ...events.transport.connection import Link
from ...projections.state.cluster import Cluster
from ...projections.views.projection import FinishedRef, StoredViews, ViewChanges
from ...projections.views.records import WorkloadRecord, WorkloadState
from ..access.calls.storage import context_key, keys_of
from ..access.environments import Environments, removing_all_ended
from ..access.views import ViewKeys

LAYOUT = b"2"  # Views of another layout are rebuilt.

_IndexKey = tuple[WorkloadState, str, str | None]  # A state, a queue and a user.


class ViewsTakenOver(Exception):
    """Another projector has taken the views over."""


class Diverged(Exception):
    """The views aren't where this projector left them: a failover lost its last writes."""

    def __str__(self) -> str:
        return "The views may have lost their latest writes."


class ViewStore:
    """Writes the views. Making one claims them for this projector, so that the one before it can no longer write."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._redis: Any = link.redis
        self._keys = ViewKeys(link.keys)
        self._owner_key, self._token = link.keys("views-owner"), token_hex(8).encode()
        self._redis.set(self._owner_key, self._token)
        self.position = self._stored_position()

    def _stored_position(self) -> Position | None:
        for _, fields in self._redis.xrevrange(self._keys.position, count=1):
            if fields[b"layout"] == LAYOUT:
                return Position(int(fields[b"seq"]), int(fields[b"crc"]))
        return None

    def stored(self) -> StoredViews:
        names = self._redis.hscan_iter(self._keys.names, count=5000)
        nodes = map(orjson.loads, self._redis.hvals(self._keys.nodes))
        return StoredViews(self._records(), {name.decode(): orjson.loads(by_user) for name, by_user in names}, nodes)

    def _records(self) -> Iterator[WorkloadRecord]:
        seen = set()  # A scan can repeat itself.
        for workload_id, stored in self._redis.hscan_iter(self._keys.workloads, count=5000):
            if workload_id not in seen:
                seen.add(workload_id)
                yield orjson.loads(stored)

    @contextmanager
    def _transaction(self) -> Iterator[Any]:
        with self._redis.pipeline() as transaction:
            transaction.watch(self._owner_key)
            if transaction.get(self._owner_key) not in (self._token, None):
                raise ViewsTakenOver
            if self._stored_position() != self.position:
                raise Diverged
            transaction.multi()
            yield transaction
            try:
                transaction.execute()
            except redis.WatchError:  # Or the connection broke, and the write's fate is unknown.
                raise Diverged from None

    def clear(self, origin: Cluster) -> None:
        """Drop the views, and the environments of workloads that a rebuild from this state will never meet."""
        views = list(self._redis.scan_iter(self._keys.prefix + "*", count=5000))
        removals = list(removing_all_ended(self._link, origin)) if origin.seq else []
        with self._transaction() as transaction:
            if views:
                transaction.unlink(*views)
            for command in removals:
                transaction.execute_command(*command)
        self.position = None

    def write(self, changes: ViewChanges, position: Position) -> None:
        keys, gone = self._keys, [finished_ref.id for finished_ref in changes.forgotten]
        with self._transaction() as transaction:
            records: dict[str, WorkloadRecord] = {record["id"]: record for record, _ in changes.workloads}
            _put(transaction, keys.workloads, {**records, **dict.fromkeys(gone)})
            _put(transaction, keys.each, {**changes.each, **dict.fromkeys(gone)})
            _put(transaction, keys.names, changes.names)
            _put(transaction, keys.waits, changes.waits)
            _put(transaction, keys.nodes, changes.nodes)
            _put(transaction, keys.queues, changes.queues)
            self._refile(transaction, changes)
            for name, added in changes.totals.items():
                transaction.hincrby(keys.totals, name, added)
            self._remove_what_is_kept_beside(transaction, changes.losing_inherited, only_inherited=True)
            self._remove_what_is_kept_beside(transaction, changes.forgotten, only_inherited=False)
            transaction.xadd(keys.position, {**position._asdict(), "layout": LAYOUT}, maxlen=1, approximate=False)
        self.position = position

    def _remove_what_is_kept_beside(self, transaction: Any, ended: list[FinishedRef], only_inherited: bool) -> None:
        """Remove jobs' environments and what detached work has stored, or only the variables that they inherited."""
        by_owner: dict[str | None, list[FinishedRef]] = {}
        for finished_ref in ended:
            by_owner.setdefault(finished_ref.owner, []).append(finished_ref)
        for owner, owned in by_owner.items():
            keys, jobs = self._link.keys.of(owner), [each.id for each in owned if each.has_environment]
            for command in Environments(keys).removing(jobs, only_inherited=only_inherited):
                transaction.execute_command(*command)
            for payload in filter(None, (each.payload for each in owned)):
                transaction.unlink(*([context_key(keys, payload)] if only_inherited else keys_of(keys, payload)))

    def _refile(self, transaction: Any, changes: ViewChanges) -> None:
        leaving: dict[_IndexKey, list[str]] = {}
        entering: dict[_IndexKey, list[str]] = {}
        for finished_ref in changes.forgotten:
            leaving.setdefault((finished_ref.state, finished_ref.queue, finished_ref.user), []).append(finished_ref.id)
        for record, stored_state in changes.workloads:
            if record["state"] != stored_state:
                entering.setdefault((record["state"], record["queue"], record["user"]), []).append(record["id"])
                if stored_state:
                    leaving.setdefault((stored_state, record["queue"], record["user"]), []).append(record["id"])
        for index, ids in self._by_index(leaving).items():
            transaction.zrem(index, *ids)
        for index, ids in self._by_index(entering).items():
            transaction.zadd(index, dict(zip(ids, ids, strict=True)))

    def _by_index(self, by_key: dict[_IndexKey, list[str]]) -> dict[str, list[str]]:
        indexes: dict[str, list[str]] = {}
        for (state, queue, user), ids in by_key.items():
            for narrowing in product((queue, None), {user, None}):
                indexes.setdefault(self._keys.index(state, *narrowing), []).extend(ids)
        return indexes


def _put(transaction: Any, key: str, values: Mapping[str, object]) -> None:
    """Set a hash's fields to these values as JSON, and delete those that are None."""
    if present := {name: orjson.dumps(value).decode() for name, value in values.items() if value is not None}:
        transaction.hset(key, mapping=present)
    if absent := [name for name, value in values.items() if value is None]:
        transaction.hdel(key, *absent)
