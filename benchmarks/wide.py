"""Inputs of unusual shape, on the bare core. A cost for each item that stays level grows no faster than its job."""

from collections.abc import Callable, Iterator
from functools import partial

from cohortq.services.simulation import Run, VirtualCluster

from .figures import Effort, Row, seconds

Work = Callable[[], object]


def wide(effort: Effort) -> Iterator[Row]:
    """Many shapes, deep trees, heavy preemption and wide gangs, against a tenth as much."""

    def each_us(case: Callable[[int], Work], items: int) -> list[float]:
        return effort.repeat(lambda: seconds(case(items)) / items * 1e6)

    for case, work, full in (
        (_many_shapes, "Each of {:,} shapes, run on one node", 1000),
        (_deep_tree, "Each of {:,} levels of cohorts, for 200 jobs", 60),
        (_heavy_preemption, "Each of {:,} victims of a reclaim", 1000),
        (_wide_gang, "Each of {:,} ranks of a gang", 2000),
    ):
        items = max(10, effort.count(full))
        yield Row(work.format(items), "µs", each_us(case, items), "a tenth as many", each_us(case, items // 10))


def _many_shapes(shapes: int) -> Work:
    jobs = [_job(resources={"cpu": 1, "memory": f"{100 + number}Mi"}) for number in range(shapes)]
    return partial(_run_all, _cluster(nodes=1), jobs)


def _deep_tree(levels: int) -> Work:
    cluster = _cluster(nodes=1)
    cohort = {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Cohort"}
    chain = [cohort | {"metadata": {"name": f"c{at + 1}"}, "spec": {"parentName": f"c{at}"}} for at in range(levels)]
    queues = {"lender": {"cohort": "c0", "quota": {"cpu": 8}}, "leaf": {"cohort": f"c{levels}"}}
    cluster.publish({"type": "quotas.applied", "manifests": chain, "queues": queues})
    return partial(_run_all, cluster, [_job(queue="leaf")] * 200)


def _heavy_preemption(victims: int) -> Work:
    cluster = _cluster(nodes=victims // 8 + 1)
    queues = {"lender": {"cohort": "lab", "quota": {"cpu": victims}, "reclaim": True}, "borrower": {"cohort": "lab"}}
    cluster.publish({"type": "quotas.applied", "queues": queues}, *[_job(queue="borrower")] * victims)
    return partial(cluster.publish, *[_job(queue="lender")] * victims)


def _wide_gang(ranks: int) -> Work:
    return partial(_run_all, _cluster(nodes=ranks), [_job(replicas=ranks, strategy="STRICT_SPREAD")])


def _cluster(nodes: int) -> VirtualCluster:
    cluster = VirtualCluster(run_of=lambda workload, index: Run(60 + int(workload.id) % 60))
    for number in range(nodes):
        cluster.join(f"n{number}", {"cpu": 8, "memory": "64Gi"})
    return cluster


def _job(**fields: object) -> dict[str, object]:
    return {"type": "workload.submitted", "command": ["true"], **fields}


def _run_all(cluster: VirtualCluster, jobs: list[dict[str, object]]) -> None:
    receipts = cluster.publish(*jobs)
    cluster.advance()
    if cluster.cluster.workloads or "error" in receipts[0]:
        raise RuntimeError(f"Not all jobs ran: {receipts[0]}")
