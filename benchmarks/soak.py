"""Whether memory levels off as jobs come and go, and how soon the scheduler is back after all of them."""

import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from subprocess import Popen

import psutil

from cohortq import Client
from cohortq.workers.access.views import Views
from tests.harness import LiveCluster

from .figures import Effort, Row, Target
from .rig import live_cluster, publish

JOBS_IN_ROUND = 1000
COMMANDS_IN_ROUND = 10
ROUNDS_SAMPLED = 25  # Memory swings with each snapshot, so a figure is the median of these.


def submit_round(client: Client, number: int) -> list[str]:
    """The ids of its commands, and then those of its external jobs."""
    names = [f"job-{number}-{place}" for place in range(JOBS_IN_ROUND)]
    jobs = [{"type": "workload.submitted", "name": name, "key": name} for name in names]
    commands = [job | {"command": ["true"], "env": {"JOB": job["name"]}} for job in jobs[:COMMANDS_IN_ROUND]]
    return client.publish([*commands, *(job | {"external": True} for job in jobs[COMMANDS_IN_ROUND:])])


def finish_round(client: Client, views: Views, ids: list[str]) -> None:
    """Waiting on the views also keeps the projector from falling behind."""
    views.wait(ids[COMMANDS_IN_ROUND - 1])
    next(record for record in views.follow(ids[-1]) if record["state"] == "running")
    client.publish([{"type": "task.finished", "workload": identity} for identity in ids[COMMANDS_IN_ROUND:]])


def memory_bytes(cluster: LiveCluster) -> dict[str, int]:
    server = cluster.link.redis.info()
    pids = {
        "Redis": server["process_id"],
        "the scheduler": cluster.schedulers[0].pid,
        "the projector": cluster.projector.pid,
        "the node": cluster.nodes["n1"].pid,
        "the client": None,
    }
    resident = {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
    return {"Redis's data": server["used_memory"], **resident}


def restart_s(cluster: LiveCluster, end: Callable[[Popen[str]], None]) -> float:
    """From the start of the new process until it has accepted a job."""
    end(cluster.schedulers[-1])
    cluster.schedulers[-1].wait()
    began = time.monotonic()
    cluster.start_scheduler()
    publish(cluster, {"type": "workload.submitted", "command": ["true"]})
    return time.monotonic() - began


def soak(effort: Effort) -> Iterator[Row]:
    """Two million jobs, each with a name and a key of its own. One in 100 is a command, and the rest are external."""
    tenth = effort.count(200_000 // JOBS_IN_ROUND)  # In rounds.
    samples, tenths = deque(maxlen=min(ROUNDS_SAMPLED, tenth)), []
    with live_cluster(appendfsync="everysec") as cluster, Client() as client:
        views, ids = Views(cluster.link), submit_round(client, 0)
        for played in range(1, 10 * tenth + 1):
            earlier, ids = ids, submit_round(client, played)  # One ahead, so that all the workers are busy at once.
            finish_round(client, views, earlier)
            samples.append(memory_bytes(cluster))
            if played % tenth == 0:
                tenths.append({name: statistics.median(each[name] for each in samples) / 1e6 for name in samples[0]})
                listed = ", ".join(f"{name} {size_mb:.0f}" for name, size_mb in tenths[-1].items())
                print(f"{played * JOBS_IN_ROUND:>9,} jobs. MB: {listed}", file=sys.stderr)
        against = f"after {tenth * JOBS_IN_ROUND:,} jobs"
        for name, early_mb in tenths[0].items():
            yield Row(
                f"Memory of {name}", "MB", [tenths[-1][name]], against, [early_mb], Target("at most", 1.2, "ratio")
            )
        stopped, killed = (effort.repeat(restart_s, cluster, end) for end in (Popen.terminate, Popen.kill))
        yield Row("Scheduler restart", "s", stopped, target=Target("at most", 2))
        yield Row("The same after SIGKILL, when its term must run out", "s", killed, target=Target("at most", 3))
