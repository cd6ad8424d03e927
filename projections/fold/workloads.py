"""How events change workloads."""

import orjson

from ...events import limits, log
from ...events.ids import WorkloadId
from ...events.values.amounts import GPU
from ...events.values.arrays import count_tasks
from ...events.workload_specs import DEFAULT_RESTARTS
from ..state.cluster import ENDED_KEPT, Cluster, Ended, Pause, PendingEnding
from ..state.names import drop_name, enter_name
from ..state.parked import Parking
from ..state.task_ranges import ONE_TASK, TaskRanges
from ..state.task_sets import ArrayTasks, TaskSet
from ..state.workloads import AttemptCounts, Workload
from .deadlines import clear_deadlines, set_deadline
from .dependencies import add_dependencies, block_again, drop_dependencies, meet_dependencies
from .ledgers import recount
from .maintenance import watch_last_start
from .nesting import end_waits_for

_RESOURCES_IN_DEMAND = 1024  # Users can make up any number of names of resources, and demand is never forgotten.


def workload_submitted(cluster: Cluster, event: log.WorkloadSubmitted) -> None:
    workload_id, seq = event["workload"], event["seq"]
    shape = cluster.use_shape(event, cluster.shape_user(event))
    if not shape.queue_position:
        recount(cluster, shape.queue)
    todo, tasks = TaskRanges(ONE_TASK), 1
    if "array" in event:
        todo = TaskRanges(range(*span) for span in reversed(event["array"]))
        tasks = sum(map(len, todo))
    program = bytes(memoryview(orjson.dumps(event.get("program", {}))))  # The copy sheds orjson's spare buffer.
    workload = Workload(
        workload_id,
        shape,
        event.get("name"),
        event.get("user"),
        event.get("key"),
        event.get("client"),
        event.get("detached", False),
        program,
        event.get("each"),
        event.get("throttle"),
        event.get("retries", 0),
        event.get("restarts", DEFAULT_RESTARTS),
        event.get("held", False),
        seq,
        seq,
        cluster.now,
        todo,
        tasks,
        tasks,
    )
    if "lost_after_s" in event:
        workload.lost_after_s = event["lost_after_s"]
    if "size_bytes" in event:
        workload.size_bytes = event["size_bytes"]
    if "labels" in event:
        workload.labels = event["labels"]
    if GPU in shape.request:
        for resource, amount in shape.request.items():
            if resource in cluster.gpu_demand or len(cluster.gpu_demand) < _RESOURCES_IN_DEMAND:
                cluster.gpu_demand[resource] += amount
    if workload.name:
        enter_name(cluster.names, workload.name, workload.user, workload_id)
        cluster.file_by_name(workload)
    if workload.key:
        enter_name(cluster.keys, workload.key, workload.user, workload_id)
    if "array" in event:
        workload.array = ArrayTasks(event["array"])
    if "after" in event or "dependencies" in event:
        add_dependencies(cluster, workload, event)
    if "after_futures" in event:
        workload.after_futures = event["after_futures"]
    if "begin_at" in event and event["begin_at"] > cluster.now:
        set_deadline(cluster, workload, "begin", event["begin_at"])
    add_workload(cluster, workload)
    cluster.waiting.line_up(workload)


def add_workload(cluster: Cluster, workload: Workload) -> None:
    """Enter a new or restored workload in the cluster and its indexes."""
    workload_id, shape = workload.id, workload.shape
    cluster.workloads[workload_id] = workload
    shape.waiting_tasks += workload.waiting_tasks
    if "owner" in shape.requirements:
        cluster.unfinished_of.count(workload, shape.requirements["owner"], 1)
    if workload.client and not workload.detached:
        cluster.clients.setdefault(workload.client, {})[workload_id] = None
    if "group" in shape.requirements and (group := cluster.workloads.get(shape.requirements["group"])):
        group.members = group.members or {}
        group.members[workload_id] = None


def workload_parked(cluster: Cluster, event: log.WorkloadParked) -> None:
    flags = event.get("never", False), event.get("reserves", False), event.get("per_user", False)
    parking = Parking(event["reason"], tuple(event["wakes"]), *flags)
    cluster.waiting.park(cluster.workloads[event["workload"]].shape, parking, event["seq"])
    if parking.reserves:
        watch_last_start(cluster, [cluster.workloads[event["workload"]].shape])


def cohort_requeued(cluster: Cluster, event: log.CohortRequeued) -> None:
    for name in event["queues"]:
        recount(cluster, cluster.quotas.queues.get(name))
    if event.get("clears_shields"):
        for members in (cluster.quotas.cohorts, cluster.quotas.queues):
            if (root := members.get(event["cohort"])) and root.parent is None:
                cluster.quotas.trees[root].shielded_tasks.clear()


def pass_paused(cluster: Cluster, event: log.PassPaused) -> None:
    to_try = tuple(event["workloads"]), tuple(event["queues"]), tuple(event["nodes"])
    cluster.paused = Pause(cluster.seq, *to_try, event.get("all_woken", False), tuple(event.get("gangs", ())))
    for each in event.get("endings", ()):
        cluster.pending_endings.update(
            dict.fromkeys(each["workloads"], PendingEnding(each["outcome"], each["reason"], each["cause"]))
        )


def take_waiting(workload: Workload, indexes: list[int]) -> None:
    taken = workload.unstarted.take(indexes)
    workload.waiting_tasks -= taken
    workload.shape.waiting_tasks -= taken


def put_waiting(cluster: Cluster, workload: Workload, indexes: list[int]) -> None:
    if workload.unmet:
        indexes = block_again(workload, indexes)
    workload.unstarted.put_in_front(indexes)
    workload.waiting_tasks += len(indexes)
    workload.shape.waiting_tasks += len(indexes)
    cluster.waiting.line_up(workload)


def count_as_ended(workload: Workload, indexes: list[int]) -> None:
    workload.unfinished -= len(indexes)
    if workload.attempt_counts:
        for index in indexes:
            workload.attempt_counts.pop(index, None)


def task_requeued(cluster: Cluster, event: log.TaskRequeued) -> None:
    workload, spends = cluster.workloads[event["workload"]], event.get("spends")
    if event["attempted"]:
        workload.attempt_counts = workload.attempt_counts or {}
        for index in event["indexes"]:
            past = workload.attempt_counts.setdefault(index, AttemptCounts())
            past.attempts += 1
            past.retries += spends == "retry"
            past.restarts += spends == "restart"
    workload.enqueued, workload.since = event["seq"], cluster.now
    put_waiting(cluster, workload, event["indexes"])
    if workload.shape.parking:
        cluster.waiting.restart_wait(workload.shape)


def task_ended(cluster: Cluster, event: log.TaskEnded) -> None:
    workload, indexes = cluster.workloads[event["workload"]], event["indexes"]
    tasks = tasks_ended_by(event)
    # Tasks that fail while they wait do so in order. That saves searching for those that failed while they ran.
    if event["outcome"] == "cancelled" or (workload.unstarted and [workload.unstarted.first()] == indexes[:1]):
        take_waiting(workload, indexes)
    if event["outcome"] == "cancelled":
        _void(workload, set(indexes))
    if not workload.failure or (workload.failure[0], event["outcome"]) == ("cancelled", "failed"):
        workload.failure = event["outcome"], event["exit_code"], event["reason"]
    count_as_ended(workload, indexes)
    workload.unfinished -= count_tasks(event.get("spans", []))
    if workload.array:
        workload.array.note(event["outcome"], tasks)
    drop_dependencies(cluster, workload, tasks)
    meet_dependencies(cluster, workload, event["outcome"], tasks)
    cluster.waiting.line_up(workload)


def tasks_ended_by(event: log.TaskEnded) -> TaskSet:
    return TaskSet.of_spans(event["spans"]) if "spans" in event else TaskSet.of(event["indexes"])


def _void(workload: Workload, indexes: set[int] | None) -> None:
    for grant in (workload.grants or {}).values():
        for task in grant.tasks:
            if task[0] == workload.id and (indexes is None or task[1] in indexes):
                grant.tasks[task] = "void"


def workload_ended(cluster: Cluster, event: log.WorkloadEnded) -> None:
    workload = cluster.workloads[event["workload"]]
    workload_id, shape = workload.id, workload.shape
    if workload.array and workload.unfinished:
        workload.array.note(event["outcome"], workload.unfinished_tasks())
    if workload.dependants:
        meet_dependencies(cluster, workload, event["outcome"], None)
    if workload.unmet:
        drop_dependencies(cluster, workload, None)
    if workload.deadlines:
        clear_deadlines(cluster, workload)
    if workload.awaited_by:
        end_waits_for(cluster, workload)
    del cluster.workloads[workload_id]
    if workload.name:
        cluster.unfile_by_name(workload)
    if cluster.pending_endings:
        cluster.pending_endings.pop(workload_id, None)
    if workload.turn:
        cluster.waiting.line_up(workload, leave=True)
    shape.waiting_tasks -= workload.waiting_tasks
    cluster.release_shape(shape)
    if owner := shape.requirements.get("owner"):
        cluster.unfinished_of.count(workload, owner, -1)
    if workload.grants:
        _void(workload, None)
    if workload.key:
        cluster.spend_key(workload.key, workload.user, workload_id)
    if workload.client and not workload.detached:
        del cluster.clients[workload.client][workload_id]
        if not cluster.clients[workload.client]:
            del cluster.clients[workload.client]
    if (
        "group" in shape.requirements
        and (group := cluster.workloads.get(shape.requirements["group"]))
        and group.members
    ):
        del group.members[workload_id]
    size_bytes = workload.size_bytes if workload.array else 0
    cluster.ended[workload_id] = Ended(workload.name, event["outcome"], workload.user, workload.array, size_bytes)
    for oldest in cluster.ended_ids.add(owner, workload_id, ENDED_KEPT):
        _forget(cluster, oldest)
    if owner and size_bytes:
        cluster.ended_bytes[owner] += size_bytes
        while cluster.ended_bytes[owner] > limits.BYTES_OF_USER:
            _forget(cluster, cluster.ended_ids.take_oldest_of(owner))


def _forget(cluster: Cluster, workload_id: WorkloadId) -> None:
    ended = cluster.ended.pop(workload_id)
    if ended.name:
        drop_name(cluster.names, ended.name, ended.user, only=workload_id)
    if ended.user and ended.size_bytes:
        cluster.ended_bytes[ended.user] -= ended.size_bytes
