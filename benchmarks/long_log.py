"""The log of a busy lab, in a file and in Redis."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cohortq.events.codec import Position, encode
from cohortq.events.log import LOG_FORMAT
from cohortq.services.intake.receive import Message
from cohortq.services.passes.current import RULES
from cohortq.services.scheduler import run_pass
from cohortq.services.simulation import Run, VirtualCluster
from cohortq.workers.access.history import Export
from tests.harness import LiveCluster

from .rig import live_cluster

QUEUES = [f"team{number}" for number in range(8)]
NODES = 32
JOBS_IN_PASS = 1000


@contextmanager
def long_log(events: int, waiting: int = 0) -> Iterator[tuple[LiveCluster, Path]]:
    """A server with no workers, which has a log of at least this many events, and the export of that log."""
    with live_cluster(nodes=0, appendfsync="no", schedulers=0, projector=False) as cluster:
        path, link = cluster.cli.folder / "log.jsonl", cluster.link
        write_log(path, events - waiting)
        if waiting:
            _add_waiting(path, waiting)
        for lines, batch in Export(path).batches():
            with link.redis.pipeline(transaction=False) as pipeline:
                for line, event in zip(lines, batch, strict=True):
                    pipeline.xadd(link.keys.log, {"event": line}, f"{event['seq']}-0")
                pipeline.execute()
        yield cluster, path


def write_log(path: Path, events: int) -> None:
    """Named jobs of 1 to 4 CPUs, some with a GPU, that keep the cluster busy enough for many to wait."""
    chance, position = random.Random(1), Position()
    virtual = VirtualCluster(
        now=time.time() - 30 * 86_400, keep_events=True, run_of=lambda *_: Run(chance.randrange(10, 120, 10))
    )
    virtual.record([{"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "benchmark"}])
    queue = {"cohort": "lab", "quota": {"cpu": 64, "gpu": 16}, "strategy": "BestEffortFIFO"}
    virtual.publish({"type": "quotas.applied", "queues": dict.fromkeys(QUEUES, queue)})
    for number in range(NODES):
        virtual.join(f"n{number}", {"cpu": 16, "gpu": 4})

    def job() -> dict[str, object]:
        name, resources = (
            f"train-{chance.getrandbits(32):x}",
            chance.choice([{"cpu": 1}, {"cpu": 4}, {"cpu": 2, "gpu": 1}]),
        )
        fields = {"name": name, "user": "someone", "queue": chance.choice(QUEUES), "resources": resources}
        return {"type": "workload.submitted", "command": ["python", "train.py", name], **fields}

    with path.open("wb") as file:
        while position.seq < events:
            virtual.publish(*(job() for _ in range(200)))
            virtual.advance(virtual.now + 60)
            lines, position = encode(virtual.events, position)
            file.write(b"\n".join([*lines, b""]))
            virtual.events.clear()


def _add_waiting(path: Path, jobs: int) -> None:
    cluster, position = Export(path).state_at()
    with path.open("ab") as file:
        for first in range(0, jobs, JOBS_IN_PASS):
            job = {"type": "workload.submitted", "command": ["python", "sweep.py"], "resources": {"cpu": 16, "gpu": 1}}
            numbers = range(first, min(jobs, first + JOBS_IN_PASS))
            jobs_now = [job | {"name": f"sweep-{at}", "queue": QUEUES[at % len(QUEUES)]} for at in numbers]
            outputs = run_pass(cluster, cluster.now + 1, [Message("", jobs_now)])
            lines, position = encode(outputs.events, position)
            file.write(b"\n".join([*lines, b""]))
