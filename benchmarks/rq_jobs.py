"""No-op RQ jobs on two slots, under cohortq and under the RQ worker that isolates jobs as much."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version

import redis
from rq import Queue

from tests.harness import LiveCluster

from .figures import Effort, Row, Target, seconds
from .rig import SLOTS, live_cluster

WARM_UP_JOBS = 50


def rq(effort: Effort) -> Iterator[Row]:
    """No-op RQ jobs a second, from their enqueueing until all are in the finished registry."""
    forking, simple = _rq_worker("rq.Worker", effort), _rq_worker("rq.SimpleWorker", effort)
    forked, durable = _bridged("everysec", effort), _bridged("always", effort)
    reused = _bridged("everysec", effort, "--reuse-process")
    worker = f"rq worker {version('rq')}"
    yield Row("RQ jobs, forked, everysec", "a second", forked, worker, forking, Target("at least", 2, "ratio"))
    yield Row("RQ jobs, forked", "a second", durable, worker, forking)
    yield Row("RQ jobs, --reuse-process, everysec", "a second", reused, "its SimpleWorker", simple)


def _rq_worker(worker_class: str, effort: Effort) -> list[float]:
    with live_cluster(nodes=0, appendfsync="everysec", schedulers=0, projector=False) as cluster:
        command = [sys.executable, "-m", "rq.cli", "worker", "--quiet", "--url", cluster.url, "-w", worker_class]
        cluster.cli.started += [subprocess.Popen(command, cwd=cluster.cli.folder) for _ in range(SLOTS)]
        return _rates(cluster, effort)


def _bridged(appendfsync: str, effort: Effort, *flags: str) -> list[float]:
    with live_cluster(appendfsync=appendfsync) as cluster:
        cluster.cli.start("worker", "rq", "default", *flags, env={"RQ_REDIS_URL": cluster.url})
        return _rates(cluster, effort)


def _rates(cluster: LiveCluster, effort: Effort) -> list[float]:
    queue, jobs = Queue(connection=redis.Redis.from_url(cluster.url)), effort.count(1000)

    def run_s(count: int, function: str, *arguments: object) -> float:
        registry = queue.finished_job_registry
        finished = registry.get_job_count(cleanup=False) + count
        with queue.connection.pipeline() as transaction:
            queue.enqueue_many([Queue.prepare_data(function, arguments)] * count, pipeline=transaction)
            transaction.execute()
        return seconds(_await, lambda: registry.get_job_count(cleanup=False) >= finished)

    run_s(WARM_UP_JOBS, "time.sleep", 0.02)
    return [jobs / took_s for took_s in effort.repeat(run_s, jobs, "os.getpid")]


def _await(condition: Callable[[], bool]) -> None:
    """Poll until the condition holds, as RQ announces no job's end."""
    while not condition():
        time.sleep(0.01)
