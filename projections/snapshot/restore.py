"""From the records of a snapshot to a cluster, with its indexes, heaps, books and counters rebuilt."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import starmap
from typing import TypeVar

from ...events.log import Wake
from ...events.values.amounts import GPU, MILLI
from ..fold.deadlines import set_deadline
from ..fold.dependencies import file_dependency
from ..fold.grants import count_as_exiting
from ..fold.maintenance import set_windows
from ..fold.nesting import begin_wait, note_at_lenders, set_borrowed
from ..fold.workloads import add_workload
from ..state.calendar import Window
from ..state.cluster import Cluster, Ended, Pause, PendingEnding, Rejections
from ..state.dependencies import Dependency
from ..state.ledger import Ledger, LedgerEntry
from ..state.node_index import Nodes
from ..state.nodes import LostTask, Node, Room, room_of
from ..state.parked import ParkedShapes, Parking
from ..state.remembered import Remembered
from ..state.run_times import Estimate, estimate_without_history
from ..state.task_ranges import ONE_TASK, TaskRanges
from ..state.task_sets import ArrayTasks, TaskSet
from ..state.workloads import AttemptCounts, BundlePlacement, Grant, Loan, Queue, Shape, Workload
from . import schema

K = TypeVar("K")
V = TypeVar("V")


def restore(tables: schema.Tables) -> Cluster:
    cluster = _cluster(tables)
    _restore_quotas(cluster, tables)
    for row in tables.run_times:
        cluster.run_times.by_user.setdefault(row.user, {})[row.kind] = tuple(row.milliseconds)
    nodes = {record.number: _node(cluster, record) for record in tables.nodes}
    for lost in tables.lost_tasks:
        awaits = [(actor, client) for actor, client in lost.awaits]
        nodes[lost.node].lost_tasks[lost.grant] = LostTask(
            lost.workload, lost.task_index, lost.attempt, lost.kind, lost.flavors, lost.gpus, lost.admitted_at, awaits
        )
    stored_shapes = list(tables.shapes)
    shapes = [_shape(cluster, record) for record in stored_shapes]
    stored_grants = list(tables.grants)
    for grant in stored_grants:
        cluster.grants[grant.id] = _grant(cluster, grant, shapes[grant.shape])
    for placement in tables.placements:
        _place(cluster, placement, nodes[placement.node])
    for grant in stored_grants:
        if grant.borrowed_cpus:
            set_borrowed(cluster.grants[grant.id], {lender: Loan(*loan) for lender, *loan in grant.borrowed_cpus})
    _restore_workloads(cluster, tables, shapes)
    _restore_dependencies(cluster, tables)
    for each in cluster.grants.values():
        _count_grant(cluster, each)
    # Parking comes last: it depends on which shapes have waiting work, and on what the queues use.
    for shape, record in zip(shapes, stored_shapes, strict=True):
        if record.parked_for:
            flags = record.never_fits, record.reserves, record.at_user_limit
            parking = Parking(record.parked_for, tuple(record.wakes), *flags)
            cluster.waiting.park(shape, parking, record.reserved_seq)
    [order] = tables.order
    _restore_order(cluster, order, shapes)
    return cluster


def _cluster(tables: schema.Tables) -> Cluster:
    cluster, [record] = Cluster(), tables.cluster
    cluster.seq, cluster.now, cluster.rules = record.seq, record.time, record.rules
    set_deadline(cluster, cluster.nodes.calendar, "last_start", record.last_start_at)
    cluster.names, cluster.node_timeout_s = record.latest_by_name, record.node_timeout_s
    cluster.shared, cluster.users = record.shared, record.users or cluster.users
    cluster.rejections = {user: Rejections(*past) for user, past in (record.rejections or {}).items()}
    cluster.ended_bytes.update(record.ended_bytes)
    cluster.keys, cluster.ended_ids = record.keys, Remembered(record.ended_ids.items())
    cluster.spent_keys = Remembered(
        (owner, ((key, user) for key, user in keys)) for owner, keys in record.spent_keys.items()
    )
    cluster.gpu_demand.update(_from_decimal(record.gpu_demand))
    cluster.ended.update(
        (ending.id, Ended(ending.name, ending.outcome, ending.user, None, ending.size_bytes))
        for ending in tables.endings
    )
    for pause in tables.pause:
        to_try = tuple(pause.workloads), tuple(pause.queues), tuple(pause.nodes)
        cluster.paused = Pause(pause.seq, *to_try, pause.all_woken, tuple(pause.gangs))
    cluster.pending_endings.update(
        (each.workload, PendingEnding(each.outcome, each.reason, each.cause)) for each in tables.pending_endings
    )
    return cluster


def _from_decimal(amounts: Mapping[str, str]) -> dict[str, int]:
    return {resource: int(amount) for resource, amount in amounts.items()}


def _restore_quotas(cluster: Cluster, tables: schema.Tables) -> None:
    book, [quotas], queues = cluster.quotas, tables.quotas, list(tables.queues)
    book.flavors, book.cohort_specs, book.local_queues = quotas.flavors, quotas.cohorts, quotas.local_queues
    book.priority_classes, book.fair_sharing = quotas.priority_classes, quotas.fair_sharing
    book.global_defaults = set(quotas.global_defaults)
    book.admins, book.rq_user = list(quotas.admins), quotas.rq_user
    book.declared = {record.name for record in queues if record.declared}
    book.queues = {record.name: Queue(record.name, spec=record.spec, deleted=record.deleted) for record in queues}
    book.rebuild()
    for record in queues:
        queue = book.queues[record.name]
        for flavor, resource in record.ever_used:
            queue.used[flavor, resource] = 0
        queue.tree.shielded_tasks.update((workload_id, index) for workload_id, index in record.shielded_tasks)
        queue.ledger = Ledger(counted_at=record.counted_at) if cluster.needs_ledger(queue) else None
    for row in tables.ledgers:
        if ledger := book.queues[row.queue].ledger:
            held, balance = _from_decimal(row.held), _from_decimal(row.balance)
            ledger.by_user[row.user] = LedgerEntry(held, row.grants, balance, row.week)


def _node(cluster: Cluster, record: schema.StoredNode) -> Node:
    nodes = Nodes() if record.state == "forgotten" else cluster.nodes
    node = nodes.add(record.name, record.number, record.incarnation, record.address, record.labels, record.taints)
    node.devices = dict.fromkeys(range(record.gpus_ever), 0)
    node.resize(record.capacity)
    if record.failed_gpus:
        node.resize({GPU: record.capacity[GPU] + len(record.failed_gpus) * MILLI})
        node.set_failed_gpus(record.failed_gpus)
    node.gpu_fault = record.gpu_fault
    node.cordons, node.occupied, node.slots = record.cordons, frozenset(record.occupied_gpus), record.slots
    node.down_since_maintenance = record.overdue
    if record.windows:
        set_windows(cluster, node, tuple(starmap(Window.of, record.windows)), node.in_maintenance)
    node.protocol, node.boot, node.only_for = record.protocol, record.boot, record.only_for
    nodes.set_missing_accounts(node.name, record.missing_accounts)
    if record.silent_since is not None:
        nodes.mark_silent(node, record.silent_since)
    if record.state != "alive":
        nodes.mark_dead(node)
    return node


def _shape(cluster: Cluster, record: schema.StoredShape) -> Shape:
    shape = cluster.use_shape(record.requirements, record.user)
    shape.served_at, shape.overdue_turn = record.served_at, record.overdue_turn
    shape.references = 0  # Its workloads and grants are counted as they are restored.
    shape.priority, shape.reserved_seq, shape.task_s = record.priority, record.reserved_seq, record.task_s
    return shape


def _grant(cluster: Cluster, record: schema.StoredGrant, shape: Shape) -> Grant:
    limit_s = shape.requirements.get("time_s")
    grant = Grant(
        id=record.id,
        workload=record.workload,
        shape=shape,
        queue=None if record.queue is None else cluster.quotas.queues[record.queue],
        flavors=record.flavors,
        charge=shape.charge(record.flavors),
        placements=[None] * len(shape.bundles) if shape.on_nodes else [],
        tasks={(workload_id, index): state for workload_id, index, state in record.tasks},
        admitted_at=record.admitted_at,
        started_at=record.admitted_at if record.started_at is None else record.started_at,
        estimate=Estimate(*record.estimate) if record.estimate else estimate_without_history(limit_s),
        passed=tuple(record.passed),
        requeued_tasks=tuple((workload_id, index) for workload_id, index in record.requeued_tasks),
        outlived_lender=record.outlived_lender,
        awaiting_exit=record.awaiting_exit,
        stopped=record.stopped,
        ends_at=record.ends_at,
        ranks=None if record.running_ranks is None else set(record.running_ranks),
        failure=record.failed_rank,
        port=record.port,
        lost_bundle_at=record.lost_bundle_at,
    )
    for purpose, at in record.deadlines.items():
        set_deadline(cluster, grant, purpose, at)
    return grant


def _place(cluster: Cluster, record: schema.StoredPlacement, node: Node) -> None:
    grant = cluster.grants[record.grant]
    amounts = grant.shape.bundles[record.bundle]
    room: Room = node
    in_bundle = None
    if record.drawn_from:
        group_grant, in_bundle = record.drawn_from
        outer = cluster.grants[group_grant].placements[in_bundle]
        if not (outer and outer.inside):
            raise ValueError(f"grant {grant.id} is in a bundle that no group holds")
        room = outer.inside
    inside = room_of(amounts, record.gpus) if grant.shape.kind == "group" else None
    grant.placements[record.bundle] = BundlePlacement(node, room, amounts, record.gpus, in_bundle, record.phase, inside)
    node.grants[grant.id] = None


def _restore_workloads(cluster: Cluster, tables: schema.Tables, shapes: Sequence[Shape]) -> None:
    tasks = [(task[0], state) for grant in cluster.grants.values() for task, state in grant.tasks.items()]
    granted = Counter(workload_id for workload_id, _ in tasks)
    voided = Counter(workload_id for workload_id, state in tasks if state == "void")
    for record in tables.workloads:
        shape = shapes[record.shape]
        unstarted, waiting_tasks = TaskRanges(ONE_TASK), 1
        if record.unstarted is not None:
            unstarted = TaskRanges(starmap(range, record.unstarted))
            waiting_tasks = sum(map(len, unstarted))
        workload = Workload(  # Keywords would make a large snapshot slower to load.
            record.id,
            shape,
            record.name,
            record.user,
            record.key,
            record.client,
            record.detached,
            record.program.encode(),
            record.each,
            record.throttle,
            record.retries,
            record.restarts,
            record.on_hold,
            int(record.id),
            record.enqueued_seq,
            record.enqueued_at,
            unstarted,
            waiting_tasks,
            waiting_tasks,
        )
        workload.lost_after_s, workload.held_by_admin = record.lost_after_s, record.held_by_admin
        workload.after_futures = record.after_futures
        workload.labels, workload.size_bytes = record.labels, record.size_bytes
        workload.input_nodes = dict(record.input_nodes) if record.input_nodes else None
        for client, waiter in record.awaited_by or ():
            begin_wait(workload, client, cluster.grants[waiter])
        for user, grant_id, reserved_at in record.passers or ():
            workload.passers = workload.passers or {}
            workload.passers.setdefault(user, {})[grant_id] = reserved_at
        if record.failure:
            outcome, exit_code, reason = record.failure
            workload.failure = outcome, exit_code, reason
        if record.blocked:
            workload.blocked = TaskSet.of_spans(record.blocked)
            workload.unfinished += workload.blocked.size
        if record.begin_at is not None:
            set_deadline(cluster, workload, "begin", record.begin_at)
        if record.grants:
            workload.grants = {grant_id: cluster.grants[grant_id] for grant_id in record.grants}
            workload.granted = granted[workload.id]
            workload.unfinished += workload.granted - voided[workload.id]
        shape.references += 1
        add_workload(cluster, workload)
        cluster.waiting.set_turn(workload, record.turn)
    for task in tables.attempts:
        workload = cluster.workloads[task.workload]
        workload.attempt_counts = workload.attempt_counts or {}
        workload.attempt_counts[task.task_index] = AttemptCounts(task.attempts, task.retries, task.restarts)


def _restore_dependencies(cluster: Cluster, tables: schema.Tables) -> None:
    for stored in tables.arrays:
        unsuccessful = {outcome: TaskSet.of_spans(spans) for outcome, spans in stored.unsuccessful.items()}
        array = ArrayTasks(stored.spans, unsuccessful)
        if workload := cluster.workloads.get(stored.workload):
            workload.array = array
        else:
            cluster.ended[stored.workload] = cluster.ended[stored.workload]._replace(array=array)
    for each in tables.dependencies:
        dependency = Dependency(each.waiter, each.waiter_task, each.awaited, each.awaited_task, each.until)
        waiting = TaskSet.of_spans(each.waiting) if each.waiting else None
        file_dependency(cluster, cluster.workloads[each.waiter], dependency, waiting)


def _count_grant(cluster: Cluster, grant: Grant) -> None:
    """Enter a grant in the books of its shape, queue and rooms, and in the cluster's indexes."""
    grant.shape.references += 1
    if grant.stopped:
        cluster.exiting[grant.id] = grant
        count_as_exiting(grant, 1)
        return
    grant.shape.running += 1
    grant.occupy()
    note_at_lenders(cluster, grant)
    if grant.queue:
        grant.queue.add_grant(grant)
    if grant.awaiting_exit:
        cluster.awaiting_exit[grant.id] = grant
    if None in grant.placements:
        cluster.incomplete_groups[grant.id] = grant
    cluster.grants_with_limit += grant.ends_at is not None


def _restore_order(cluster: Cluster, order: schema.StoredOrder, shapes: Sequence[Shape]) -> None:
    def reorder_parked(parked: Mapping[Wake, ParkedShapes[Shape]], rows_by_wake: Mapping[Wake, list[int]]) -> None:
        for wake, rows in rows_by_wake.items():
            _reorder(parked[wake].shapes, (shapes[row] for row in rows))
            for shape, likeness in parked[wake].shapes.items():
                _reorder(parked[wake].alike[likeness], [shape])

    queues = cluster.quotas.queues
    reorder_parked(cluster.waiting.parked, order.parked)
    for name, rows_by_wake in order.parked_by_queue.items():
        reorder_parked(queues[name].parked, rows_by_wake)
    _reorder(cluster.waiting.parked_in_group, order.parked_by_group)
    for group, rows in order.parked_by_group.items():
        _reorder(cluster.waiting.parked_in_group[group], (shapes[row] for row in rows))
    _reorder(cluster.waiting.wanting_room, (queues[name] for name in order.queues_wanting_room))
    for name, grant_ids in order.grants_by_node.items():
        _reorder(cluster.nodes.by_name[name].grants, grant_ids)
    _reorder(cluster.awaiting_exit, order.grants_awaiting_exit)
    _reorder(cluster.exiting, order.grants_exiting)
    _reorder(cluster.incomplete_groups, order.incomplete_groups)
    _reorder(cluster.clients, order.clients)


def _reorder(index: dict[K, V], keys: Iterable[K]) -> None:
    for key in keys:
        index[key] = index.pop(key)
