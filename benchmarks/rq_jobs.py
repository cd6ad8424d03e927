"""No-op RQ jobs a second on two slots: `rq worker`, its SimpleWorker, and cohortq.

Each run has a fresh server and warm workers. The jobs are enqueued in one transaction, and timed from then until the
last is in the finished registry.

    python benchmarks/rq_jobs.py [--jobs N] [--repeats N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from rq import Queue

from cohortq.workers.local.server import DURABLE, configuration, server_program

SLOTS = 2
WARM_UP_JOBS = 50
PATIENCE_S = 600

COHORTQ = [sys.executable, "-m", "cohortq", "worker"]
RQ = [sys.executable, "-m", "rq.cli", "worker", "--quiet"]
OURS = [
    [*COHORTQ, "scheduler"],
    [*COHORTQ, "projector"],
    [*COHORTQ, "node", "--resources", f"cpu={SLOTS}"],
    [*COHORTQ, "rq", "default"],
]
SYSTEMS = [
    ("rq worker", "everysec", [RQ] * SLOTS),
    ("rq SimpleWorker, which isolates nothing", "everysec", [[*RQ, "--worker-class", "rq.SimpleWorker"]] * SLOTS),
    ("cohortq", "everysec", OURS),
    ("cohortq, default durability", "always", OURS),
]


@contextmanager
def running(command: list[str], folder: str, environment: dict[str, str] | None = None) -> Iterator[None]:
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.kill()


def jobs_a_second(workers: list[list[str]], appendfsync: str, jobs: int) -> float:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        url = f"unix://{folder}/redis.sock"
        options = {"port": 0, "unixsocket": f"{folder}/redis.sock", "appendfsync": appendfsync, "logfile": "redis.log"}
        Path(folder, "redis.conf").write_text(configuration(DURABLE | options))
        stack.enter_context(running([server_program(), "redis.conf"], folder))
        queue = Queue(connection=redis.Redis.from_url(url))
        await_finished(queue, 0)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("COHORTQ_")}
        environment |= {"COHORTQ_URL": url, "COHORTQ_HOME": folder, "RQ_REDIS_URL": url}
        for worker in workers:
            stack.enter_context(running(worker, folder, environment))
        queue.enqueue_many([Queue.prepare_data("time.sleep", (0.02,))] * WARM_UP_JOBS)
        await_finished(queue, WARM_UP_JOBS)

        transaction = queue.connection.pipeline()
        queue.enqueue_many([Queue.prepare_data("os.getpid")] * jobs, pipeline=transaction)
        transaction.execute()
        began = time.perf_counter()
        await_finished(queue, WARM_UP_JOBS + jobs)
        return jobs / (time.perf_counter() - began)


def await_finished(queue: Queue, count: int) -> None:
    give_up_at = time.monotonic() + PATIENCE_S
    while time.monotonic() < give_up_at:
        with suppress(redis.ConnectionError):
            if queue.finished_job_registry.get_job_count(cleanup=False) >= count:
                return
        time.sleep(0.01)
    sys.exit(f"{count} jobs didn't finish in {PATIENCE_S} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    asked = parser.parse_args()
    print("| system | appendfsync | jobs a second, median (range) | times `rq worker` |\n|---|---|---|---|")
    baseline = None
    for name, appendfsync, workers in SYSTEMS:
        rates = [jobs_a_second(workers, appendfsync, asked.jobs) for _ in range(asked.repeats)]
        median = statistics.median(rates)
        baseline = baseline or median
        spread = f"{median:,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"
        print(f"| {name} | {appendfsync} | {spread} | {median / baseline:.1f} |", flush=True)


if __name__ == "__main__":
    main()
