"""What running tasks have used so far. Each busy node keeps that in a key of its own, as it stays out of the log."""

from collections.abc import Iterable
from typing import Any

import orjson

from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord
from ...projections.views.used import RunningUse, with_running_use
from .views import ViewKeys

PUBLISH_USE_EVERY_S = 5.0
_KEPT_S = 60  # So that the figures of a node that has gone don't pass for recent ones.


def publish_running_use(link: Link, node: str, running: list[RunningUse]) -> None:
    link.redis.set(_key(link, node), orjson.dumps(running), ex=_KEPT_S)


def read_running_use(link: Link, nodes: Iterable[str]) -> list[RunningUse]:
    """The latest figures from these nodes. They may include tasks that have ended since."""
    keys = [_key(link, node) for node in nodes]
    stored: Any = link.redis.mget(keys) if keys else []
    return [task for each in stored if each for task in orjson.loads(each)]


def with_latest_use(link: Link, record: WorkloadRecord) -> WorkloadRecord:
    """A workload's record, with what its running tasks have used so far."""
    nodes = {node for run in record["open_runs"].values() if (node := run["node"])}
    return with_running_use(record, read_running_use(link, nodes))


def _key(link: Link, node: str) -> str:
    return f"{ViewKeys(link.keys).prefix}using:{node}"  # Whoever may read the views may read this.
