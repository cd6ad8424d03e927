"""A real cluster in a scratch folder, and gauges on its scheduler."""

import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from cohortq.events.orders import Receipt
from tests.harness import LiveCluster, Server

SLOTS = 2


@contextmanager
def live_cluster(
    nodes: int = 1, cpus: int = SLOTS, appendfsync: str = "always", shared: bool = False, **workers: int
) -> Iterator[LiveCluster]:
    """A server, a scheduler, a projector and nodes. Inside it, `Client()` reaches this cluster."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cohortq-")))
        server = Server(folder / "redis", appendfsync=appendfsync, **({"requirepass": "secret"} if shared else {}))
        stack.callback(server.kill)
        cluster = LiveCluster(folder, server.link.url)
        stack.callback(cluster.close)
        stack.enter_context(patch.dict(os.environ, cluster.cli.env, clear=True))
        notices = folder / "workers.log"
        cluster.cli.start = partial(cluster.cli.start, stderr=stack.enter_context(notices.open("a")))
        try:
            yield cluster.start(nodes, f"cpu={cpus}", shared=shared, **workers)
        except Exception:
            print(notices.read_text(), file=sys.stderr)
            raise


def publish(cluster: LiveCluster, *events: dict[str, object]) -> list[str]:
    """The id of each event's workload."""
    require_accepted(receipts := cluster.publish(*events))
    return [receipt.get("workload", "") for receipt in receipts]


def require_accepted(receipts: Iterable[Receipt]) -> None:
    """A refusal is an error, as it would make a benchmark look fast."""
    for receipt in receipts:
        if "error" in receipt:
            raise RuntimeError(receipt["error"])


def scheduler_cpu_s(cluster: LiveCluster) -> float:
    """The CPU time of the thread that runs passes."""
    pid = cluster.schedulers[0].pid
    [thread] = [thread for thread in psutil.Process(pid).threads() if thread.id == pid]
    return thread.user_time + thread.system_time
