"""A workload's past waits: how long for each reason, what let it in, and what sent it back."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NotRequired, TypedDict

from ...events.ids import WorkloadId
from ...events.log import Event, Reason
from ...projections.fold import apply
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload


class PastStart(TypedDict):
    """An admission that ended a wait. For an array, one made while none of its tasks ran."""

    seq: int
    time: float
    waited_s: dict[Reason, float]
    let_in_by: NotRequired[Event]


class PastPreemption(TypedDict):
    seq: int
    time: float
    by: str
    by_label: str
    by_queue: str
    rule: str


class PastRequeue(TypedDict):
    """An attempt ended, and its task waits again."""

    seq: int
    time: float
    reason: str


class Waits(TypedDict):
    starts: list[PastStart]
    preemptions: list[PastPreemption]
    requeues: list[PastRequeue]
    waiting_s: dict[Reason, float]  # Since its last start, if it waits.
    ended: NotRequired[Event]


def no_waits() -> Waits:
    return {"starts": [], "preemptions": [], "requeues": [], "waiting_s": {}}


def waits_of(workload_id: WorkloadId, cluster: Cluster, events: Iterable[Event]) -> Waits:
    """Fold the events, from before its submission, into a state that changes."""
    waits = no_waits()
    reason: Reason | None = None
    for _, grouped in groupby(events, itemgetter("pass")):
        logged = list(grouped)
        if reason:
            # The time that an admitted workload is held belongs to the start that it ends with.
            held = waits["starts"] and cluster.workloads[workload_id].granted
            spent = waits["starts"][-1]["waited_s"] if held else waits["waiting_s"]
            spent[reason] = round(spent.get(reason, 0) + logged[0]["time"] - cluster.now, 3)
        for event in logged:
            fields: Any = event
            if fields.get("workload") == workload_id or workload_id in fields.get("tasks", ()):
                _note(waits, cluster, workload_id, event, logged)
            apply(cluster, event)
        if "ended" in waits:
            break
        reason = _reason(cluster, cluster.workloads[workload_id]) if workload_id in cluster.workloads else None
    return waits


def _note(waits: Waits, cluster: Cluster, workload_id: WorkloadId, event: Event, logged: list[Event]) -> None:
    seq, time = event["seq"], event["time"]
    if event["type"] in ("workload.admitted", "lease.extended") and not cluster.workloads[workload_id].granted:
        start: PastStart = {"seq": seq, "time": time, "waited_s": waits["waiting_s"]}
        if 0 <= (offset := event["cause"] - logged[0]["seq"]) < len(logged):
            start["let_in_by"] = logged[offset]
        waits["starts"].append(start)
        waits["waiting_s"] = {}
    elif event["type"] == "workload.preempted":
        by = cluster.workloads[event["by"]]
        queue, rule = by.shape.requirements["queue"], event["rule"]
        waits["preemptions"].append(
            PastPreemption(seq=seq, time=time, by=by.id, by_label=by.label, by_queue=queue, rule=rule)
        )
    elif event["type"] == "task.requeued":
        waits["requeues"].append({"seq": seq, "time": time, "reason": event["reason"]})
    elif event["type"] == "workload.ended":
        waits["ended"] = event


def _reason(cluster: Cluster, workload: Workload) -> Reason | None:
    """As the log has it, which is cheap enough to ask after every pass."""
    if workload.granted:
        grants = (workload.grants or {}).values()
        return (
            "nodes" if all(grant.awaiting_exit or grant.id in cluster.incomplete_groups for grant in grants) else None
        )
    if workload.on_hold or workload.blockers:
        return "held" if workload.on_hold else "dependency"
    return workload.shape.parking and workload.shape.parking.reason
