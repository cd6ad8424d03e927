"""A workload's past waits: how long for each reason, who held it up, what let it in, and what sent it back."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NotRequired, TypedDict

from ...events.ids import WorkloadId
from ...events.log import Event, Reason
from ...projections.fold import apply
from ...projections.fold.workloads import tasks_ended_by
from ...projections.state.cluster import Cluster
from ...projections.state.waits import wait_reason
from ...projections.state.workloads import Workload
from .explain import explain
from .findings import HOLDERS_NAMED, Rival, rival_of

_STARTS = "workload.admitted", "lease.extended", "grant.reinstated"
_ENDS_A_WAIT = *_STARTS, "workload.ended"


class PastStart(TypedDict):
    """An admission that ended a wait. For an array, one made while none of its tasks ran."""

    seq: int
    time: float
    waited_s: dict[Reason, float]
    held_up_by: list[Rival]
    preempted: list[Rival]  # The jobs that were stopped to make room for it.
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
    waiting_s: dict[Reason, float]  # Since its last start, if it waits,
    held_up_by: list[Rival]  # and who has stood in its way since then.
    ended: NotRequired[Event]


def no_waits() -> Waits:
    return {"starts": [], "preemptions": [], "requeues": [], "waiting_s": {}, "held_up_by": []}


def waits_of(workload_id: WorkloadId, cluster: Cluster, events: Iterable[Event], index: int | None = None) -> Waits:
    """Explain the waits of a workload, or of one task, by folding the events into `cluster`.

    That is the state from before the submission. Who holds the workload up is looked at when it first waits for each
    reason, and again just before its wait ends.
    """
    waits = no_waits()
    reason: Reason | None = None
    for _, grouped in groupby(events, itemgetter("pass")):
        logged = list(grouped)
        victims: list[Rival] = []  # Their preemptions are logged just before the admission that they allow.
        if reason:
            # A wait after an admission, as for a victim's exit, is added to that admission's.
            admitted = index is None and waits["starts"] and cluster.workloads[workload_id].granted
            spent = waits["starts"][-1]["waited_s"] if admitted else waits["waiting_s"]
            may_end = any(event["type"] in _ENDS_A_WAIT and _is_about(event, workload_id) for event in logged)
            if not admitted and (reason not in spent or (may_end and index is None)):
                rivals = _each_once([*_in_the_way(cluster, workload_id), *waits["held_up_by"]])
                waits["held_up_by"] = rivals[:HOLDERS_NAMED]
            spent[reason] = round(spent.get(reason, 0) + logged[0]["time"] - cluster.now, 3)
        for event in logged:
            if _is_about(event, workload_id):
                if index is None or _is_about_task(cluster, event, workload_id, index):
                    _note(waits, cluster, workload_id, event, logged, victims, of_task=index is not None)
                if event["type"] in _STARTS:
                    victims = []
            elif event["type"] == "workload.preempted" and event["by"] == workload_id:
                victims += map(rival_of, filter(None, [cluster.workloads.get(event["workload"])]))
            apply(cluster, event)
        if "ended" in waits:
            break
        reason = _reason(cluster.workloads[workload_id], index) if workload_id in cluster.workloads else None
    return waits


def _is_about(event: Event, workload_id: WorkloadId) -> bool:
    return workload_id in event["tasks"] if event["type"] == "lease.extended" else event.get("workload") == workload_id


def _is_about_task(cluster: Cluster, event: Event, workload_id: WorkloadId, index: int) -> bool:
    """Whether an event about a workload starts one task of it, sends it back, or fails or cancels it."""
    match event["type"]:
        case "workload.admitted" | "grant.reinstated":
            return event["index"] == index
        case "lease.extended":
            return index in event["tasks"][workload_id]
        case "workload.preempted":
            return (workload_id, index) in cluster.grants[event["grant"]].tasks
        case "task.requeued":
            return index in event["indexes"]
        case "task.ended":
            return tasks_ended_by(event).holds(index)
        case "workload.ended":
            return bool(cluster.workloads[workload_id].unfinished_among([index]))
    return False


def _in_the_way(cluster: Cluster, workload_id: WorkloadId) -> Iterator[Rival]:
    """The other jobs that hold what a job lacks, or that it waits behind."""
    explanation = explain(cluster, workload_id)
    others: list[WorkloadId] = []
    for obstacle in explanation["obstacles"]:
        others += [*(holder["workload"] for holder in obstacle.get("holders", ())), *obstacle.get("workloads", ())]
    if turn := explanation.get("turn"):
        others.append(turn["workload"])
    return (rival_of(cluster.workloads[each]) for each in others if each != workload_id and each in cluster.workloads)


def _each_once(rivals: list[Rival]) -> list[Rival]:
    return list({rival["workload"]: rival for rival in rivals}.values())


def _note(
    waits: Waits,
    cluster: Cluster,
    workload_id: WorkloadId,
    event: Event,
    logged: list[Event],
    victims: list[Rival],
    *,
    of_task: bool,
) -> None:
    seq, time = event["seq"], event["time"]
    if event["type"] in _STARTS:
        if of_task or not cluster.workloads[workload_id].granted:
            start = PastStart(
                seq=seq, time=time, waited_s=waits["waiting_s"], held_up_by=waits["held_up_by"], preempted=[]
            )
            if event["cause"] != int(workload_id) and 0 <= (offset := event["cause"] - logged[0]["seq"]) < len(logged):
                start["let_in_by"] = logged[offset]
            waits["starts"].append(start)
            waits["waiting_s"], waits["held_up_by"] = {}, []
        if victims:
            waits["starts"][-1]["preempted"] = _each_once([*waits["starts"][-1]["preempted"], *victims])
    elif event["type"] == "workload.preempted":
        by = cluster.workloads[event["by"]]
        queue, rule = by.shape.requirements["queue"], event["rule"]
        waits["preemptions"].append(
            PastPreemption(seq=seq, time=time, by=by.id, by_label=by.label, by_queue=queue, rule=rule)
        )
    elif event["type"] == "task.requeued":
        waits["requeues"].append({"seq": seq, "time": time, "reason": event["reason"]})
    elif event["type"] == "workload.ended" or (of_task and event["type"] == "task.ended"):
        waits["ended"] = event


def _reason(workload: Workload, index: int | None) -> Reason | None:
    """Why it waits, or one task of it. An array that has a task running doesn't count as waiting."""
    if index is not None:
        if workload.blocked and workload.blocked.holds(index):
            return "dependency"
        return wait_reason(workload) if workload.unstarted.holds(index) else None
    grants = (workload.grants or {}).values()
    return wait_reason(workload) if all(each.awaiting_exit or None in each.placements for each in grants) else None
