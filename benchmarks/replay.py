"""How fast a long log is read: the fold, `why --at`, a restart, and snapshots.

python -m benchmarks.replay [--events 1000000] [--waiting 1000000] [--log FILE]
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import orjson

from cohortq.events.codec import Position, encode, position_of
from cohortq.events.connection import Link
from cohortq.events.log import FORMAT
from cohortq.projections import snapshot
from cohortq.projections.cluster import Cluster
from cohortq.projections.fold import apply, fold
from cohortq.services.passes import RULES
from cohortq.services.reactions import accept
from cohortq.services.simulation import Run, VirtualCluster
from cohortq.workers.history import Export, Keeper, LiveHistory, When, latest_state
from cohortq.workers.history.history import collector_paused
from tests.harness import Cli, Server

QUEUES = [f"team{number}" for number in range(8)]
NODES = 32


def write_log(path: Path, events: int) -> None:
    """Named jobs of 1 to 4 CPUs, some with a GPU, that keep the cluster busy enough for many to wait."""
    chance, position = random.Random(1), Position()
    virtual = VirtualCluster(
        now=time.time() - 30 * 86_400, keep_events=True, run_of=lambda *_: Run(chance.uniform(5, 115))
    )
    with virtual.one_pass() as step:
        accept(step, {"type": "term.started", "format": FORMAT, "rules": RULES, "scheduler": "benchmark"})
    queue = {"cohort": "lab", "quota": {"cpu": 64, "gpu": 16}, "strategy": "BestEffortFIFO"}
    virtual.publish({"type": "quotas.applied", "queues": dict.fromkeys(QUEUES, queue)})
    for number in range(NODES):
        virtual.join(f"n{number}", {"cpu": 16, "gpu": 4})

    def job() -> dict[str, object]:
        name, resources = (
            f"train-{chance.getrandbits(32):x}",
            chance.choice([{"cpu": 1}, {"cpu": 4}, {"cpu": 2, "gpu": 1}]),
        )
        fields = {"name": name, "user": "ada", "queue": chance.choice(QUEUES), "resources": resources}
        return {"type": "workload.submitted", "command": ["python", "train.py", name], **fields}

    with path.open("wb") as file:
        while position.seq < events:
            virtual.publish(*(job() for _ in range(200)))
            virtual.advance(virtual.now + 60)
            lines, position = encode(virtual.events, position)
            file.write(b"\n".join([*lines, b""]))
            virtual.events.clear()


def measure(what: str, work: Callable[[], object], events: int = 0) -> None:
    began, began_cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    took_s, cpu_s = time.perf_counter() - began, sum(os.times()[:4]) - began_cpu
    rate = f"{events / took_s:>10,.0f} events/s" if events else ""
    print(f"{what:<58}{took_s:7.2f} s ({cpu_s:.2f} s of CPU) {rate}", flush=True)


def fill(link: Link, export: Export) -> None:
    """Put the log in Redis, and keep it as a projector would."""
    history, keeper = LiveHistory(link), Keeper(link)
    for lines, events in export.batches():
        with link.redis.pipeline(transaction=False) as pipeline:
            for line, event in zip(lines, events, strict=True):
                pipeline.xadd(link.keys.log, {"event": line}, f"{event['seq']}-0")
            pipeline.execute()
    cluster, position = history.origin()
    while events := history.read(position):
        keeper.keep(fold(events, cluster), position := position_of(events[-1]))


def long_log(path: Path, folder: Path) -> None:
    export = Export(path)
    total = orjson.loads(path.read_bytes().rsplit(b"\n", 2)[1])["seq"]
    measure(f"Check and parse {total:,} events", lambda: all(export.batches()), total)
    measure("Check, parse and fold them", export.state_at, total)
    measure("Index the export", export.index, total)
    measure("The state at 99% of the indexed export", partial(export.state_at, When(seq=total * 0.99)))

    server = Server(folder / "redis")
    cli = Cli(folder, server.url)
    os.environ["COHORTQ_HOME"] = str(cli.home)
    try:
        fill(server.link, export)
        measure("Rebuild the state, as a scheduler's restart does", partial(latest_state, server.link))
        snapshots = LiveHistory(server.link).catalog.snapshots()
        for piece in (snapshots[len(snapshots) // 2], snapshots[-1]):
            at = piece.seq - 1000  # Nearly the furthest that a moment can be from a snapshot.
            job = max(export.state_at(When(seq=at)).cluster.workloads, key=int)
            measure(f"cohortq why JOB --at {at}", partial(cli, "why", job, "--at", at))
        measure("cohortq replay", partial(cli, "replay"))
        archived = sum(file.stat().st_size for file in cli.home.rglob("*-*"))
        print(
            f"Redis holds {server.link.redis.info('memory')['used_memory_human']}, and the archive {archived >> 20}M."
        )
    finally:
        server.kill()


def many_waiting(workloads: int) -> None:
    cluster = Cluster()
    for seq in range(1, workloads + 1):
        needs = {"kind": "command", "queue": "default", "bundles": [{"cpu": 1000}]}
        event = {"type": "workload.submitted", "seq": seq, "time": 1.8e9 + seq / 7, "workload": str(seq), **needs}
        apply(cluster, {**event, "program": {"command": ["python", "train.py", str(seq)]}})
    taken: list[bytes] = []
    measure(f"Take a snapshot of {workloads:,} waiting jobs", lambda: taken.append(snapshot.dump(cluster, Position())))
    measure(f"Load its {len(taken[0]) >> 20}M", partial(snapshot.load, taken[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--waiting", type=int, default=1_000_000)
    parser.add_argument("--log", type=Path, help="Keep the log here, and use it again if it exists.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder:
        path = options.log or Path(folder, "log.jsonl")
        if not path.exists():
            measure("Simulate the log", partial(write_log, path, options.events), options.events)
        long_log(path, Path(folder))
    with collector_paused():
        many_waiting(options.waiting)


if __name__ == "__main__":
    main()
