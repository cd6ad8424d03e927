"""How events change grants, and with them the books of queues and nodes."""

from ...events import log
from ...events.ids import GrantId, WorkloadId
from ...events.values.amounts import Amounts
from ..state.cluster import Cluster
from ..state.expected_ends import ExpectedEnds
from ..state.nodes import LostTask, Room, room_of
from ..state.task_sets import TaskSet
from ..state.workloads import BundlePlacement, Grant, Loan, Workload
from .deadlines import clear_deadlines, set_deadline
from .dependencies import drop_dependencies, meet_dependencies, note_input_node, take_blocked
from .ledgers import count_grant, note_passing, record_run_time, settle_passing
from .nesting import borrow_cpus, end_loans, end_waits_of
from .quotas import finish_deletion
from .workloads import count_as_ended, put_waiting, take_waiting

PREPARE_TIMEOUT_S = 30.0


def workload_admitted(cluster: Cluster, event: log.WorkloadAdmitted) -> None:
    grant = _add_grant(cluster, event, GrantId(event["seq"]), cluster.now)
    _set_awaiting_exit(cluster, grant, event.get("held", False))
    _start_clock(cluster, grant)
    if "passes" in event:
        note_passing(cluster, grant, event)


def grant_reinstated(cluster: Cluster, event: log.GrantReinstated) -> None:
    """Make the grant again under its old id, and give back the attempt and the restart that its loss had cost."""
    workload, index = cluster.workloads[event["workload"]], event["index"]
    grant = _add_grant(cluster, event, event["grant"], event["admitted_at"])
    grant.tasks[workload.id, index] = "started"
    time_s = grant.shape.requirements.get("time_s")
    set_end(cluster, grant, grant.admitted_at + time_s if time_s else None)
    past = workload.attempts_of(index)
    past.attempts -= 1
    past.restarts -= 1
    if workload.attempt_counts and not past.attempts:
        del workload.attempt_counts[index]


def _add_grant(
    cluster: Cluster, event: log.WorkloadAdmitted | log.GrantReinstated, grant_id: GrantId, admitted_at: float
) -> Grant:
    workload = cluster.workloads[event["workload"]]
    shape, flavors = workload.shape, event["flavors"]
    placements: list[BundlePlacement | None] = []
    for number, spot in enumerate(event["spots"]):
        placements.append(placement := _placement(cluster, workload, spot, shape.bundles[number]))
        placement.node.grants[grant_id] = None
    queue, charge, estimate = shape.queue, shape.charge(flavors), cluster.estimate(workload)
    grant = Grant(
        grant_id, workload.id, shape, queue, flavors, charge, placements, {}, admitted_at, admitted_at, estimate
    )
    cluster.grants[grant.id] = grant
    shape.references += 1
    shape.running += 1
    if event["type"] == "workload.admitted" and "cpu_loans" in event:
        borrow_cpus(
            cluster, grant, {each["grant"]: Loan(each["of_quota"], each["of_room"]) for each in event["cpu_loans"]}
        )
    grant.occupy()
    if queue:
        queue.add_grant(grant)
        count_grant(cluster, queue, grant, 1)
        if queue.reserver and queue.reserver is not shape:
            cluster.waiting.review_reservation(queue)
        if queue.spec["min_run_s"]:
            set_deadline(cluster, grant, "min_run", max(cluster.now, admitted_at + queue.spec["min_run_s"]))
    _add_tasks(cluster, grant, workload, [event["index"]])
    if shape.parking and shape.parking.reserves:
        cluster.waiting.park(shape, shape.parking.reserving(False))
    return grant


def _placement(cluster: Cluster, workload: Workload, spot: log.LoggedPlacement, bundle: Amounts) -> BundlePlacement:
    node, devices = cluster.nodes.by_name[spot["node"]], spot.get("devices", [])
    room: Room = node
    if "bundle" in spot:
        group = cluster.workloads[workload.shape.requirements["group"]].own_grant()
        outer = group.placements[spot["bundle"]] if group else None
        assert outer and outer.inside
        room = outer.inside
    inside = room_of(bundle, devices) if workload.shape.kind == "group" else None
    return BundlePlacement(node, room, bundle, devices, spot.get("bundle"), "placed", inside)


def _add_tasks(cluster: Cluster, grant: Grant, workload: Workload, indexes: list[int]) -> None:
    take_waiting(workload, indexes)
    for index in indexes:
        grant.tasks[workload.id, index] = "granted"
    workload.granted += len(indexes)
    workload.grants = workload.grants or {}
    workload.grants[grant.id] = grant
    cluster.waiting.line_up(workload)


def _set_awaiting_exit(cluster: Cluster, grant: Grant, awaiting: bool) -> None:
    """Note whether a grant waits for stopped work to exit. Its nodes' time to prepare runs only while it doesn't."""
    grant.awaiting_exit = awaiting
    if awaiting:
        cluster.awaiting_exit[grant.id] = grant
    else:
        cluster.awaiting_exit.pop(grant.id, None)
    if grant.shape.two_phase:
        preparing = not awaiting and grant.id not in cluster.incomplete_groups
        set_deadline(cluster, grant, "prepare", cluster.now + PREPARE_TIMEOUT_S if preparing else None)


def _start_clock(cluster: Cluster, grant: Grant) -> None:
    grant.started_at, time_s = cluster.now, grant.shape.requirements.get("time_s")
    set_end(cluster, grant, cluster.now + time_s if time_s else None)


def set_end(cluster: Cluster, grant: Grant, ends_at: float | None) -> None:
    """Set when a grant's time limit ends it, or with None, that nothing does, and file its expected end anew."""
    if ends_at != grant.ends_at:
        cluster.grants_with_limit += (ends_at is not None) - (grant.ends_at is not None)
        grant.ends_at = ends_at
        if grant.shape.kind in ("external", "group"):  # No node watches their time.
            set_deadline(cluster, grant, "limit", ends_at)
    if cluster.expected_ends:
        _file_expected_end(cluster, cluster.expected_ends, grant)
    if grant.queue and grant.queue.expected_ends:
        _file_expected_end(cluster, grant.queue.expected_ends, grant)


def _file_expected_end(cluster: Cluster, index: ExpectedEnds[Grant], grant: Grant) -> None:
    if grant.in_books:
        index.put(grant, cluster.now)
    else:
        index.drop(grant)


def grant_cleared(cluster: Cluster, event: log.GrantCleared) -> None:
    grant = cluster.grants[event["grant"]]
    _set_awaiting_exit(cluster, grant, False)
    if grant.lost_bundle_at is None:
        _start_clock(cluster, grant)


def lease_extended(cluster: Cluster, event: log.LeaseExtended) -> None:
    for workload_id, indexes in event["tasks"].items():
        if (workload := cluster.workloads[workload_id]).blocked:
            take_blocked(workload, TaskSet.of(indexes))
        _add_tasks(cluster, cluster.grants[event["grant"]], workload, indexes)


def task_started(cluster: Cluster, event: log.TaskStarted) -> None:
    grant, workload_id = cluster.grants[event["grant"]], event["workload"]
    tasks = grant.tasks
    for index in event["indexes"]:
        if tasks[workload_id, index] == "granted":
            tasks[workload_id, index] = "started"
    grant.started_at = cluster.now
    # The workloads in a lease had one limit when it was made, but one of them may have been given another since.
    workload = cluster.workloads.get(workload_id)
    time_s = (workload or grant).shape.requirements.get("time_s")
    if not grant.stopped:
        set_end(cluster, grant, cluster.now + time_s if time_s else None)
    if workload and workload.dependants:
        meet_dependencies(cluster, workload, "started", TaskSet.of(event["indexes"]))


def task_finished(cluster: Cluster, event: log.TaskFinished) -> None:
    grant = cluster.grants[event["grant"]]
    succeeded = log.is_success(event) or grant.stopped == "finished"
    if not succeeded and event.get("ending") == "lost":
        _remember_if_it_may_run_on(cluster, grant)
    if grant.ranks is not None:
        grant.ranks.discard(event["rank"])
        # Ranks crash when a peer's node dies, before that death is known. The loss is the cause.
        if not succeeded and (grant.failure is None or event.get("ending") == "lost"):
            grant.failure = event
        if grant.ranks:
            return
        succeeded = grant.failure is None
    if succeeded or (grant.failure or event).get("ending") == "timeout":
        record_run_time(cluster, grant, event)
    if "seconds" in event:
        shape, task_s = grant.shape, event["seconds"] / len(event["indexes"])
        shape.task_s = task_s if shape.task_s is None else (shape.task_s + task_s) / 2
    workload, counted = _remove_tasks(cluster, grant, event["workload"], event["indexes"])
    if workload and succeeded:
        count_as_ended(workload, counted)
        if workload.unmet and counted:  # In a chained lease, they may be reported before those that they needed.
            drop_dependencies(cluster, workload, TaskSet.of(counted))
        if workload.dependants and counted:
            if grant.shape.kind == "call" and (placement := next(iter(grant.placements), None)):
                note_input_node(cluster, workload, TaskSet.of(counted) if workload.array else None, placement.node.name)
            meet_dependencies(cluster, workload, "succeeded", TaskSet.of(counted))


def _remember_if_it_may_run_on(cluster: Cluster, grant: Grant) -> None:
    """Note on a silent node a task that is lost there, so that it can be reinstated if the node comes back.

    That isn't done for a lease, a gang, an actor, or work in a group.
    """
    stands_alone = grant.queue and len(grant.tasks) == 1 and not grant.shape.two_phase and grant.shape.kind != "actor"
    if grant.stopped or not stands_alone:
        return
    [((workload_id, index), state)], [placement] = grant.tasks.items(), grant.placements
    if state == "started" and placement and placement.node.silent_since is not None:
        attempt = cluster.workloads[workload_id].attempts_of(index).attempts + 1
        awaits = sorted(grant.awaits or ())
        placement.node.lost_tasks[grant.id] = LostTask(
            workload_id, index, attempt, grant.shape.kind, grant.flavors, placement.devices, grant.admitted_at, awaits
        )


def grant_awaited(cluster: Cluster, event: log.GrantAwaited) -> None:
    set_deadline(cluster, cluster.grants[event["grant"]], "patience", event["until"])


def stop_awaiting_if_heard(cluster: Cluster, grant: Grant) -> None:
    """End a grant's wait, unless it still has something on a silent node."""
    if grant.awaited_until is not None and not grant.silent_nodes():
        set_deadline(cluster, grant, "patience", None)


def lease_returned(cluster: Cluster, event: log.LeaseReturned) -> None:
    grant = cluster.grants[event["grant"]]
    grant.shape.task_s = None  # Its tasks took longer than was thought.
    workload, counted = _remove_tasks(cluster, grant, event["workload"], event["indexes"])
    if workload:
        put_waiting(cluster, workload, counted)


def _remove_tasks(
    cluster: Cluster, grant: Grant, workload_id: WorkloadId, indexes: list[int]
) -> tuple[Workload | None, list[int]]:
    """Take tasks out of a grant, and return those that have no outcome yet. A grant ends with its last task."""
    tasks = grant.tasks
    counted = [index for index in indexes if tasks.pop((workload_id, index)) != "void"]
    if workload := cluster.workloads.get(workload_id):
        workload.granted -= len(indexes)
        if workload.grants and not (tasks and workload.granted and any(task[0] == workload_id for task in tasks)):
            del workload.grants[grant.id]
        if workload.throttle:
            cluster.waiting.line_up(workload)
    if not tasks:
        _end(cluster, grant)
    return workload, counted


def grant_stopped(cluster: Cluster, event: log.GrantStopped | log.WorkloadPreempted) -> None:
    grant = cluster.grants[event["grant"]]
    was_awaited = grant.awaited_until is not None
    _release(cluster, grant)
    if was_awaited:  # It is to end anyway, and its silent node may never say that it has.
        set_deadline(cluster, grant, "patience", cluster.now)
    grant.stopped = event["reason"]
    cluster.exiting[grant.id] = grant
    count_as_exiting(grant, 1)
    if event["type"] == "workload.preempted" and grant.queue:
        grant.queue.tree.shielded_tasks.update(grant.tasks)


def count_as_exiting(grant: Grant, sign: int) -> None:
    if grant.queue:
        grant.queue.exiting += sign
    for placement in filter(None, grant.placements):
        placement.node.exiting += sign
        placement.node.touch()


def _release(cluster: Cluster, grant: Grant) -> None:
    grant.occupy(-1)
    grant.shape.running -= 1
    if grant.queue:
        grant.queue.remove_grant(grant)
        count_grant(cluster, grant.queue, grant, -1)
        if grant.queue.reserver:
            cluster.waiting.review_reservation(grant.queue)
    if grant.borrowed or grant.lent_cpus:
        end_loans(cluster, grant)
    if grant.awaits:
        end_waits_of(cluster, grant)
    cluster.awaiting_exit.pop(grant.id, None)
    cluster.incomplete_groups.pop(grant.id, None)
    set_end(cluster, grant, None)
    if grant.passed:
        settle_passing(cluster, grant)
    if grant.deadlines:
        clear_deadlines(cluster, grant)


def grant_ended(cluster: Cluster, event: log.GrantEnded) -> None:
    grant = cluster.grants[event["grant"]]
    for workload_id, indexes in grant.indexes_by_workload().items():
        _remove_tasks(cluster, grant, workload_id, indexes)


def _end(cluster: Cluster, grant: Grant) -> None:
    if grant.stopped:
        del cluster.exiting[grant.id]
        count_as_exiting(grant, -1)
        set_deadline(cluster, grant, "patience", None)
    else:
        _release(cluster, grant)
    for placement in filter(None, grant.placements):
        placement.node.grants.pop(grant.id, None)
        _charge_to_node(cluster, placement)
    del cluster.grants[grant.id]
    cluster.release_shape(grant.shape)
    if grant.queue and grant.queue.deleted:
        finish_deletion(cluster, grant.queue)


def _charge_to_node(cluster: Cluster, bundle: BundlePlacement) -> None:
    """When a group gives up a bundle, count the work that is still exiting from it against the node instead."""
    if bundle.inside and bundle.node.exiting:
        for grant in filter(None, map(cluster.exiting.get, bundle.node.grants)):
            for placement in filter(None, grant.placements):
                if placement.room is bundle.inside:
                    placement.room, placement.in_bundle = placement.node, None


def bundles_prepared(cluster: Cluster, event: log.BundlesPrepared) -> None:
    grant = cluster.grants[event["grant"]]
    grant.port = event.get("port", grant.port)
    if "address" in event:
        cluster.nodes.by_name[event["node"]].address = event["address"]
    for placement in filter(None, (grant.placements[number] for number in event["bundles"])):
        placement.phase = "prepared"


def bundles_committed(cluster: Cluster, event: log.BundlesCommitted) -> None:
    grant = cluster.grants[event["grant"]]
    for placement in filter(None, (grant.placements[number] for number in event["bundles"])):
        placement.phase = "committed"
    if grant.shape.kind != "group":
        grant.ranks = set(event["bundles"])
    elif (group := cluster.workloads.get(grant.workload)) and group.dependants:
        meet_dependencies(cluster, group, "started", TaskSet.of([0]))
    set_deadline(cluster, grant, "prepare", None)


def bundles_returned(cluster: Cluster, event: log.BundlesReturned) -> None:
    """Free the bundles that a group has lost. Those of a stopped grant were freed when it was stopped."""
    grant = cluster.grants[event["grant"]]
    if grant.stopped:
        return
    for number in event["bundles"]:
        if placement := grant.placements[number]:
            grant.placements[number] = None
            placement.room.take(placement.bundle, placement.devices, -1)
            if grant.shape.slot:
                placement.node.take_slot(grant.shape.slot, -1)
            placement.node.grants.pop(grant.id, None)
            _charge_to_node(cluster, placement)
    for placement in filter(None, grant.placements):
        placement.node.grants[grant.id] = None
    stop_awaiting_if_heard(cluster, grant)
    grant.lost_bundle_at = cluster.now
    cluster.incomplete_groups[grant.id] = grant
    _set_awaiting_exit(cluster, grant, False)


def bundles_placed(cluster: Cluster, event: log.BundlesPlaced) -> None:
    grant, workload = cluster.grants[event["grant"]], cluster.workloads[event["workload"]]
    for number, spot in zip(event["bundles"], event["spots"], strict=True):
        placement = grant.placements[number] = _placement(cluster, workload, spot, grant.shape.bundles[number])
        placement.room.take(placement.bundle, placement.devices)
        placement.node.grants[grant.id] = None
    del cluster.incomplete_groups[grant.id]
    _set_awaiting_exit(cluster, grant, event.get("held", False))
