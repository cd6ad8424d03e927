"""Admission, parking and reclaim."""

from collections.abc import Iterator

import orjson

from cohortq.events.transport.streams import log_head, read_lines
from tests.harness import LiveCluster, eventually

from .figures import Effort, Row, Target, seconds
from .rig import SLOTS, live_cluster, publish, scheduler_cpu_s

COHORTS, QUEUES_IN_COHORT = 5, 6
CLASSES = [(1, 50, 350), (5, 100, 100), (20, 200, 50)]  # CPUs, priority, and how many each queue gets.
IN_MESSAGE = 1000
GRACE_S = 2


def admissions(effort: Effort) -> Iterator[Row]:
    """The shape of Kueue's baseline: 15,000 external workloads of 3 sizes, in 30 queues and 5 cohorts."""
    rules = {"quota": {"cpu": 20}, "borrow": {"cpu": 100}, "reclaim": True, "preempt": True}
    queues = {
        f"q{cohort}-{number}": {"cohort": f"c{cohort}", "strategy": "BestEffortFIFO", **rules}
        for cohort in range(COHORTS)
        for number in range(QUEUES_IN_COHORT)
    }
    workloads = [
        _external(queue, cpus) | {"priority": priority}
        for cpus, priority, each in reversed(CLASSES)
        for _ in range(effort.count(each))
        for queue in queues
    ]

    def rate() -> float:
        with live_cluster(nodes=0) as cluster:
            publish(cluster, {"type": "quotas.applied", "queues": queues})
            return len(workloads) / seconds(_run_externally, cluster, workloads)

    yield Row("Workloads admitted and finished", "a second", effort.repeat(rate), target=Target("at least", 5000))


def _run_externally(cluster: LiveCluster, workloads: list[dict[str, object]]) -> None:
    """Submit them all, and report each finished as soon as the log says that it started."""
    seq, unfinished = log_head(cluster.link).seq, len(workloads)
    _publish_all(cluster, workloads)
    while unfinished:
        events = [orjson.loads(line) for line in read_lines(cluster.link, seq, block_s=1)]
        seq += len(events)
        unfinished -= sum(event["type"] == "workload.ended" for event in events)
        if started := [event for event in events if event["type"] == "task.started"]:
            reports = [
                {"type": "task.finished", "workload": each["workload"], "grant": each["grant"]} for each in started
            ]
            cluster.link.redis.xadd(cluster.link.keys.inbox, {"event": orjson.dumps(reports)})


def parked(effort: Effort) -> Iterator[Row]:
    """A submission and a completion in one cohort, while another has no parked workloads, and then 100,000."""
    queues = {name: {"cohort": f"{name}-cohort", "quota": {"cpu": 1}} for name in ("full", "calm")}
    waiting, jobs = effort.count(100_000), max(100, effort.count(1000))
    with live_cluster(nodes=0) as cluster:

        def cpu_us() -> float:
            began_s = scheduler_cpu_s(cluster)
            for _ in range(jobs):
                [job] = publish(cluster, _external("calm"))
                publish(cluster, {"type": "task.finished", "workload": job})
            return (scheduler_cpu_s(cluster) - began_s) / (2 * jobs) * 1e6

        def costs() -> list[float]:
            cluster.cli("queues")  # It returns once the projector has caught up.
            return effort.repeat(cpu_us)

        publish(cluster, {"type": "quotas.applied", "queues": queues}, _external("full"))
        none = costs()
        _publish_all(cluster, [_external("full")] * waiting)
        many = costs()
    work = f"An event, with {waiting:,} parked elsewhere"
    yield Row(work, "µs of CPU", many, "with none", none, Target("at most", 1.2, "ratio"))


def reclaim(effort: Effort) -> Iterator[Row]:
    """From a lender's submission until its job starts, when all its quota is borrowed."""

    def latency_s(script: str) -> float:
        with live_cluster() as cluster:
            lab = {"cohort": "lab", "grace": GRACE_S}
            queues = {"lender": lab | {"quota": {"cpu": SLOTS}, "reclaim": True}, "borrower": lab}
            publish(cluster, {"type": "quotas.applied", "queues": queues})
            folder, everything = cluster.cli.folder, {"cpu": SLOTS}
            cluster.submit("sh", "-c", script, queue="borrower", resources=everything, chdir=str(folder))
            eventually((folder / "running").exists)
            job = cluster.submit("true", queue="lender", resources=everything)
            started, submitted = (
                cluster.await_event(it, workload=job) for it in ("task.started", "workload.submitted")
            )
            return started["time"] - submitted["time"]

    heeds = "touch running; sleep 600"
    yield Row("The borrower heeds SIGTERM", "s", effort.repeat(latency_s, heeds), target=Target("at most", 1))
    work, ignores = f"It ignores it, with a grace of {GRACE_S} s", f"trap '' TERM; {heeds}"
    yield Row(work, "s", effort.repeat(latency_s, ignores), target=Target("at most", GRACE_S + 1))


def _external(queue: str, cpus: int = 1) -> dict[str, object]:
    return {"type": "workload.submitted", "external": True, "queue": queue, "resources": {"cpu": cpus}}


def _publish_all(cluster: LiveCluster, events: list[dict[str, object]]) -> None:
    for first in range(0, len(events), IN_MESSAGE):
        publish(cluster, *events[first : first + IN_MESSAGE])
