"""How fast a long log is read."""

from collections.abc import Iterator
from functools import partial

from cohortq.events.codec import Position, position_of
from cohortq.events.moments import When
from cohortq.events.transport.connection import Link
from cohortq.events.transport.streams import log_head
from cohortq.projections import snapshot
from cohortq.projections.fold import apply, fold
from cohortq.projections.state.cluster import Cluster
from cohortq.workers.access.history import Export, LiveHistory, latest_state
from cohortq.workers.access.history.history import collector_paused
from cohortq.workers.projector.archiver import Archiver

from .figures import Effort, Row, Target, seconds
from .long_log import long_log


def replay(effort: Effort) -> Iterator[Row]:
    """The fold, `why --at`, a restart and snapshots, on a log of a million events."""
    with long_log(effort.count(1_000_000)) as (cluster, path):
        export, total = Export(path), log_head(cluster.link).seq
        for work, read, target in (
            ("Check and parse an export", lambda: all(Export(path).batches()), None),
            ("Check, parse and fold it", lambda: Export(path).state_at(), Target("at least", 200_000)),
            ("Index it", lambda: Export(path).index(), None),
        ):
            yield Row(
                work, "events a second", [total / took_s for took_s in effort.repeat(seconds, read)], target=target
            )
        yield Row("Fold it, once parsed", "events a second", _fold_rates(effort, export))
        export.index()
        yield Row(
            "Its state at 99%, once indexed", "s", effort.repeat(seconds, export.state_at, When(seq=total * 0.99))
        )

        _keep(cluster.link)
        yield Row("Rebuild the state, as a restart does", "s", effort.repeat(seconds, latest_state, cluster.link))
        snapshots = [archive_file.seq for archive_file in LiveHistory(cluster.link).catalog.snapshots()] or [total]
        for place, seq in ("midway", snapshots[len(snapshots) // 2]), ("near the end", snapshots[-1]):
            at = seq - 1000  # Nearly the furthest that a moment can be from a snapshot.
            job = max(export.state_at(When(seq=at)).cluster.workloads, key=int)
            took_s = effort.repeat(seconds, cluster.cli, "why", job, "--at", at)
            yield Row(f"`why --at`, {place}", "s", took_s, target=Target("at most", 2))
        yield Row("`replay`", "s", effort.repeat(seconds, cluster.cli, "replay"))
        yield Row("Left in Redis", "MB", [cluster.link.redis.info("memory")["used_memory"] / 1e6])
        yield Row("In the archive", "MB", [sum(file.stat().st_size for file in cluster.cli.home.rglob("*-*")) / 1e6])
    with collector_paused():
        yield from _snapshots(effort)


def _fold_rates(effort: Effort, export: Export) -> list[float]:
    def rate() -> float:
        cluster = Cluster()
        took_s = sum(seconds(fold, events, cluster) for _, events in export.batches())
        return cluster.seq / took_s

    with collector_paused():
        return effort.repeat(rate)


def _keep(link: Link) -> None:
    """Snapshot, archive and trim the log, as a projector would."""
    history, archiver = LiveHistory(link), Archiver(link)
    cluster, position = history.origin()
    while events := history.read(position):
        archiver.keep(fold(events, cluster), position := position_of(events[-1]))


def _snapshots(effort: Effort) -> Iterator[Row]:
    cluster, waiting = Cluster(), effort.count(1_000_000)
    for seq in range(1, waiting + 1):
        needs = {"kind": "command", "queue": "default", "bundles": [{"cpu": 1000}]}
        event = {"type": "workload.submitted", "seq": seq, "time": 1.8e9 + seq / 7, "workload": str(seq), **needs}
        apply(cluster, {**event, "program": {"command": ["python", "train.py", str(seq)]}})
    dump = partial(snapshot.dump, cluster, Position())
    yield Row(f"Take a snapshot of {waiting:,} waiting jobs", "s", effort.repeat(seconds, dump))
    yield Row("Load it", "s", effort.repeat(seconds, snapshot.load, dump()))
