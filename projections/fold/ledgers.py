"""How events change what is known of each user: what they hold and have used, and how long their work takes."""

from ...events import log
from ..state.cluster import Cluster
from ..state.ledger import RESOURCES_KEPT, Ledger, LedgerEntry
from ..state.turn_order import overdue_at
from ..state.workloads import Grant, Queue, Shape, Workload


def count_grant(cluster: Cluster, queue: Queue, grant: Grant, sign: int) -> None:
    """Count a grant in its user's entry of the ledger from now on, or with a sign of -1, no longer."""
    if ledger := queue.ledger:
        shape = grant.shape
        if (entry := ledger.by_user.get(shape.user)) is None:
            known, entry = len(ledger.by_user), ledger.open(shape.user)
            if len(ledger.by_user) <= known:  # Others were forgotten, which moves them up.
                queue.turn_order = None
        if sign > 0:
            if not entry.grants and (blocked := queue.reserver) and blocked.user == shape.user:
                _keep_overdue(cluster, blocked)
            shape.overdue_turn = 0
        entry.hold(grant.request, sign, cluster.now)
        if sign < 0 and len(entry.held) > RESOURCES_KEPT:
            _forget_made_up_resources(cluster, queue, entry, grant)
        ledger.counted_at = shape.served_at = cluster.now
        if queue.turn_order:
            queue.turn_order.changed[shape.user] = None
        if queue.reserver:
            cluster.waiting.reordered.setdefault(queue, {})
        if shape.parking:
            cluster.waiting.restart_wait(shape)


def _forget_made_up_resources(cluster: Cluster, queue: Queue, entry: LedgerEntry, ended: Grant) -> None:
    """Forget the use of those that no quota lists and no node has, once the user holds none."""
    for resource in ended.request:
        if not (entry.held[resource] or queue.size_of(resource, cluster.nodes.rough_total())):
            del entry.held[resource], entry.balance[resource]


def _keep_overdue(cluster: Cluster, blocked: Shape) -> None:
    """An overdue job doesn't lose its reservation because a later job of its user fills a gap before it."""
    if blocked.queue_position and overdue_at(blocked) <= cluster.now:
        blocked.overdue_turn = blocked.queue_position[1]


def recount(cluster: Cluster, queue: Queue | None) -> None:
    """Have a queue's users put in order as of now."""
    if queue and queue.ledger:
        queue.ledger.counted_at = cluster.now
        if queue.reserver:
            cluster.waiting.reordered.setdefault(queue, {})


def record_run_time(cluster: Cluster, grant: Grant, event: log.TaskFinished) -> None:
    """Add attempts that succeeded or reached their limit to their user's history."""
    workload = cluster.workloads.get(event["workload"])
    if workload and workload.user and cluster.knows_users and workload.shape.ends_by_itself:
        attempts = len(event["indexes"])
        seconds = event["seconds"] / attempts if "seconds" in event else cluster.now - grant.started_at
        cluster.run_times.record(workload.user, workload.kind_of_job, seconds, attempts)


def note_passing(cluster: Cluster, grant: Grant, event: log.WorkloadAdmitted) -> None:
    """Note on each blocked workload that a grant passed on its expected time by when it has to end."""
    grant.passed = tuple(event["passes"])
    for workload_id, reserved_at in event["passes"].items():
        blocked = cluster.workloads[workload_id]
        blocked.passers = blocked.passers or {}
        blocked.passers.setdefault(grant.shape.user, {})[grant.id] = reserved_at


def settle_passing(cluster: Cluster, grant: Grant) -> None:
    """Forget that a grant has passed others, unless it ran past their time. One such grant of a user is kept."""
    user = grant.shape.user
    for blocked in filter(None, map(cluster.workloads.get, grant.passed)):
        if blocked.passers and grant.id in (passers := blocked.passers.get(user, {})):
            if passers[grant.id] < cluster.now:
                blocked.passers[user] = {grant.id: passers[grant.id]}
            elif len(passers) > 1:
                del passers[grant.id]
            else:
                del blocked.passers[user]


def shapes_with_ledger(cluster: Cluster) -> set[Shape]:
    return {shape for shape in cluster.shapes.values() if shape.queue and shape.queue.ledger}


def review_ledgers(cluster: Cluster, had_ledger: set[Shape]) -> None:
    """Open or close each queue's ledger, after a change of quotas or of rules.

    Where a queue keeps a ledger, each user's work has shapes of its own. So work that waited without is split by user.
    """
    queues = cluster.quotas.queues.values()
    changed = [queue for queue in queues if cluster.needs_ledger(queue) != bool(queue.ledger)]
    for queue in changed:
        if queue.ledger:
            queue.ledger = queue.turn_order = None
        else:
            queue.ledger = Ledger(counted_at=cluster.now)
            for grant in queue.grants.values():
                if (workload := cluster.workloads.get(grant.workload)) and workload.user:
                    reshape_grant(cluster, grant, cluster.use_shape(grant.shape.requirements, workload.user))
                count_grant(cluster, queue, grant, 1)
    if changed:
        cluster.rebind()  # Parked shapes are filed by whether their queue's users take turns.
    if mixed := {shape for shape in shapes_with_ledger(cluster) - had_ledger if not shape.user}:
        for workload in cluster.workloads.values():
            if workload.shape in mixed and workload.user:
                reshape(cluster, workload, cluster.use_shape(workload.shape.requirements, workload.user))


def set_rules(cluster: Cluster, rules: int) -> None:
    if not cluster.knows_users:
        # Those rules' snapshots don't say when a task started. Expected ends must be the same with or without one.
        for grant in cluster.grants.values():
            grant.started_at = grant.admitted_at
        cluster.expected_ends = None
        for queue in cluster.quotas.queues.values():
            queue.expected_ends = None
    if rules != cluster.rules:
        cluster.rules = rules
        review_ledgers(cluster, shapes_with_ledger(cluster))


def reshape(cluster: Cluster, workload: Workload, shape: Shape) -> None:
    """Move a workload to a shape whose references already count it."""
    cluster.waiting.line_up(workload, leave=True)
    before, workload.shape, workload.cached_kind = workload.shape, shape, None
    before.waiting_tasks -= workload.waiting_tasks
    shape.waiting_tasks += workload.waiting_tasks
    cluster.release_shape(before)
    cluster.waiting.line_up(workload)


def reshape_grant(cluster: Cluster, grant: Grant, shape: Shape) -> None:
    """Move a grant to a shape whose references already count it."""
    before, grant.shape = grant.shape, shape
    before.running -= not grant.stopped
    shape.running += not grant.stopped
    cluster.release_shape(before)
