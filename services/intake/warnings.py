"""Telling a submission's sender what keeps it from ever running. Replay doesn't, so no decision may depend on it."""

from ...events.log import WorkloadSubmitted
from ...events.orders import Receipt
from ...projections.state.workloads import Shape
from ..explain.obstacles import queue_trouble
from ..explain.shortages import impossibility
from ..passes.current import WORK_IN_STAGE, Pass
from ..placement.affinity import affinity_failure


def warn_of_submission(pass_: Pass, fact: WorkloadSubmitted, receipt: Receipt) -> None:
    """Add the warning that is plain at once, or else leave the workload to `warn_of_the_impossible`."""
    cluster, workload_id = pass_.cluster, fact["workload"]
    if (workload := cluster.workloads.get(workload_id)) is None:
        fate = "has failed" if cluster.ended[workload_id].outcome == "failed" else "is cancelled"
        _warn(receipt, fact.get("name"), workload_id, f"{fate}. {pass_.events[-1].get('reason')}")
        return
    shape = workload.shape
    if "affinity" in shape.requirements and (reason := _affinity_failure(pass_, shape)):
        unless = "" if workload.turn else " unless this changes before its turn"
        _warn(receipt, workload.name, workload_id, f"will fail{unless}. {reason}")
    elif "group" not in shape.requirements and (trouble := queue_trouble(cluster, shape)):
        _warn(receipt, workload.name, workload_id, f"stays pending. {trouble}")
    elif not (shape.running or _is_known_to_fit(shape)):
        pass_.maybe_impossible.append((workload, receipt))


def warn_of_the_impossible(pass_: Pass) -> None:
    """Warn of each new workload that could never fit, as far as one budget goes.

    Call it after scheduling, as it costs much, and a shape that has started meanwhile needs none of it.
    """
    cluster = pass_.cluster
    reasons: dict[Shape, str | None] = {}
    give_up_at = cluster.meter.work + WORK_IN_STAGE
    for workload, receipt in pass_.maybe_impossible:
        if (shape := workload.shape).running or workload.id not in cluster.workloads:
            continue
        if shape not in reasons and cluster.meter.work <= give_up_at:
            reasons[shape] = impossibility(cluster, shape)
        if reason := reasons.get(shape):
            _warn(receipt, workload.name, workload.id, f"stays pending. {reason}")


def _affinity_failure(pass_: Pass, shape: Shape) -> str | None:
    """Its work is counted apart from the pass's, and bounded."""
    if pass_.intake_work > WORK_IN_STAGE:
        return None
    meter, work_before = pass_.cluster.meter, pass_.cluster.meter.work
    reason = affinity_failure(pass_.cluster, shape)
    pass_.intake_work += meter.work - work_before
    meter.work = work_before
    return reason


def _is_known_to_fit(shape: Shape) -> bool:
    """Whether its last try found that it lacks only what other work holds."""
    return bool(shape.parking and shape.parking.wakes and not shape.parking.never)


def _warn(receipt: Receipt, name: str | None, workload_id: str, warning: str) -> None:
    receipt.setdefault("notices", []).append(f"{name or 'Job ' + workload_id} {warning}")
