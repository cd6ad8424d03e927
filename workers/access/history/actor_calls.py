"""What `why` says of the calls to an actor that wait for their inputs. They are in Redis, and not in the log."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson
import redis

from ....events.transport.connection import Link
from ....projections.state.cluster import Cluster
from ....services.explain.findings import listed
from ..calls.from_users import read_actor_call
from ..calls.inputs import KEEP_RESULT, ResultName, actor_in, named_inputs
from ..calls.storage import calls_key
from .live import LiveHistory

_CALLS_READ = 1000


def awaited_by_calls(history: LiveHistory, payload: str, owner: str | None) -> str:
    """A sentence that starts with a space, if calls wait. Only the actor's owner and admins can read them."""
    names: set[ResultName] = set()
    with suppress(redis.ResponseError, ValueError):
        names = _named_by_calls(history.link, calls_key(history.link.keys.of(owner), payload))
    awaited = dict.fromkeys(_unfinished(history.state_at().cluster, names) if names else ())
    return f" A call to it waits for {listed(awaited)}. That client's later calls wait behind it." if awaited else ""


def _named_by_calls(link: Link, stream: str) -> set[ResultName]:
    entries: Any = link.redis.xrange(stream, count=_CALLS_READ)
    waiting: dict[tuple[str, int], bytes] = {}
    for _, fields in entries:
        client, number, call = read_actor_call(fields.get(b"call", b""))
        if call[0]:
            waiting[client, number] = call[1]
        elif call != KEEP_RESULT:  # It is a client's last word.
            waiting.pop((client, number), None)
    return {name for arguments in waiting.values() for name in named_inputs(arguments)}


def _unfinished(cluster: Cluster, names: set[ResultName]) -> Iterator[str]:
    by_payload = {orjson.loads(each.program).get("payload"): each for each in cluster.workloads.values()}
    for payload, index in sorted(names):
        if (actor := actor_in(payload)) is not None:
            callee = by_payload.get(actor)
            yield f"a call to the actor {callee.name or callee.id}" if callee else "a future that its client passes on"
        elif (batch := by_payload.get(payload)) and batch.unfinished_among([index]):
            yield f"job {batch.id}[{index}]" if batch.array else f"job {batch.id}"
