"""From a cluster to the records of a snapshot."""

from collections.abc import Iterator, Mapping

from ...events.ids import GrantId
from ...events.log import Wake
from ..state.cluster import Cluster, Pause
from ..state.nodes import Node
from ..state.parked import ParkedShapes
from ..state.quota_book import QuotaBook
from ..state.task_ranges import ONE_TASK
from ..state.workloads import Grant, Queue, Shape, Workload
from . import schema

_ShapeRows = Mapping[Shape, int]


def capture(cluster: Cluster) -> schema.Tables:
    """The cluster must not change until the tables have been read."""
    book, pause = cluster.quotas, cluster.paused
    shape_rows = {shape: row for row, shape in enumerate(cluster.shapes.values())}
    return schema.Tables(
        cluster=[_cluster(cluster)],
        pause=[_pause(pause)] if pause else [],
        quotas=[_quotas(book)],
        queues=(_queue(book, queue) for queue in book.queues.values()),
        nodes=_nodes(cluster),
        shapes=map(_shape, shape_rows),
        workloads=(_workload(workload, shape_rows) for workload in cluster.workloads.values()),
        attempts=_attempts(cluster),
        dependencies=_dependencies(cluster),
        arrays=_arrays(cluster),
        endings=(
            schema.StoredEnding(each, ended.name, ended.outcome, ended.user, ended.size_bytes)
            for each, ended in cluster.ended.items()
        ),
        grants=(_grant(grant, shape_rows) for grant in cluster.grants.values()),
        placements=_placements(cluster),
        lost_tasks=(
            schema.StoredLostTask(node.number, grant_id, *task)
            for node in cluster.nodes.by_name.values()
            for grant_id, task in node.lost_tasks.items()
        ),
        ledgers=_ledgers(book),
        run_times=(
            schema.StoredRunTimes(user, kind, last)
            for user, kinds in cluster.run_times.by_user.items()
            for kind, last in kinds.items()
        ),
        order=[_order(cluster, shape_rows)],
        pending_endings=(
            schema.StoredPendingEnding(each, ending.outcome, ending.reason, ending.cause)
            for each, ending in cluster.pending_endings.items()
        ),
    )


def _cluster(cluster: Cluster) -> schema.StoredCluster:
    return schema.StoredCluster(
        seq=cluster.seq,
        time=cluster.now,
        rules=cluster.rules,
        node_timeout_s=cluster.node_timeout_s,
        shared=cluster.shared,
        users=cluster.users,
        rejections={user: (past.since, past.events) for user, past in cluster.rejections.items()},
        latest_by_name=cluster.names,
        keys=cluster.keys,
        ended_bytes=dict(cluster.ended_bytes),
        spent_keys={owner: [*keys] for owner, keys in cluster.spent_keys.by_owner.items()},
        ended_ids={owner: [*ids] for owner, ids in cluster.ended_ids.by_owner.items()},
        gpu_demand=_in_decimal(cluster.gpu_demand),
        last_start_at=(cluster.nodes.calendar.deadlines or {}).get("last_start"),
    )


def _pause(pause: Pause) -> schema.StoredPause:
    return schema.StoredPause(
        pause.seq, [*pause.workloads], [*pause.queues], [*pause.nodes], pause.all_woken, pause.gangs
    )


def _quotas(book: QuotaBook) -> schema.StoredQuotas:
    return schema.StoredQuotas(
        flavors=book.flavors,
        cohorts=book.cohort_specs,
        local_queues=book.local_queues,
        priority_classes=book.priority_classes,
        fair_sharing=book.fair_sharing,
        global_defaults=sorted(book.global_defaults),
        admins=book.admins,
        rq_user=book.rq_user,
    )


def _queue(book: QuotaBook, queue: Queue) -> schema.StoredQueue:
    return schema.StoredQueue(
        name=queue.name,
        spec=queue.spec,
        declared=queue.name in book.declared,
        deleted=queue.deleted,
        counted_at=queue.ledger.counted_at if queue.ledger else 0.0,
        ever_used=sorted(queue.used),
        shielded_tasks=sorted(queue.tree.shielded_tasks) if queue is queue.tree.queues[0] else [],
    )


def _ledgers(book: QuotaBook) -> Iterator[schema.StoredLedgerEntry]:
    for queue in book.queues.values():
        for user, entry in queue.ledger.by_user.items() if queue.ledger else ():
            held, balance = _in_decimal(entry.held), _in_decimal(entry.balance)
            yield schema.StoredLedgerEntry(queue.name, user, held, balance, entry.grants, entry.week)


def _in_decimal(amounts: Mapping[str, int]) -> dict[str, str]:
    return {resource: str(amount) for resource, amount in amounts.items()}


def _nodes(cluster: Cluster) -> Iterator[schema.StoredNode]:
    known = cluster.nodes.by_number
    in_use = {each.node.number: each.node for grant in cluster.grants.values() for each in grant.placements if each}
    return (_node(cluster, node, number in known) for number, node in sorted((in_use | known).items()))


def _node(cluster: Cluster, node: Node, is_known: bool) -> schema.StoredNode:
    return schema.StoredNode(
        number=node.number,
        name=node.name,
        incarnation=node.incarnation,
        address=node.address,
        capacity=node.capacity,
        labels=node.labels,
        taints=node.taints,
        state="forgotten" if not is_known else "alive" if node.alive else "dead",
        cordons=node.cordons,
        gpus_ever=len(node.devices),
        occupied_gpus=sorted(node.occupied),
        slots=node.slots,
        failed_gpus=sorted(node.failed_gpus),
        gpu_fault=node.gpu_fault,
        windows=[(each.starts_at, each.end_if_any, each.reason) for each in node.windows],
        overdue=node.down_since_maintenance,
        protocol=node.protocol,
        boot=node.boot,
        only_for=node.only_for,
        missing_accounts=sorted(cluster.nodes.missing_accounts.get(node.name, ())) if is_known else [],
        silent_since=node.silent_since,
    )


def _shape(shape: Shape) -> schema.StoredShape:
    parking = shape.parking
    return schema.StoredShape(
        requirements=shape.requirements,
        priority=shape.priority,
        parked_for=parking.reason if parking else None,
        wakes=list(parking.wakes) if parking else [],
        never_fits=bool(parking and parking.never),
        reserves=bool(parking and parking.reserves),
        reserved_seq=shape.reserved_seq,
        task_s=shape.task_s,
        user=shape.user,
        served_at=shape.served_at,
        overdue_turn=shape.overdue_turn,
        at_user_limit=bool(parking and parking.per_user),
    )


def _workload(workload: Workload, shape_rows: _ShapeRows) -> schema.StoredWorkload:
    ranges = workload.unstarted
    return schema.StoredWorkload(
        id=workload.id,
        shape=shape_rows[workload.shape],
        name=workload.name,
        user=workload.user,
        key=workload.key,
        client=workload.client,
        detached=workload.detached,
        program=workload.program.decode(),
        each=workload.each,
        throttle=workload.throttle,
        retries=workload.retries,
        restarts=workload.restarts,
        on_hold=workload.on_hold,
        held_by_admin=workload.held_by_admin,
        enqueued_seq=workload.enqueued,
        enqueued_at=workload.since,
        turn=workload.turn,
        unstarted=None if ranges == ONE_TASK else [(each.start, each.stop, each.step) for each in ranges],
        failure=workload.failure,
        grants=list(workload.grants) if workload.grants else None,
        blocked=workload.blocked.spans() if workload.blocked else None,
        begin_at=workload.begin_at,
        lost_after_s=workload.lost_after_s,
        after_futures=workload.after_futures,
        input_nodes=list(workload.input_nodes.items()) if workload.input_nodes else None,
        awaited_by=list(workload.awaited_by.items()) if workload.awaited_by else None,
        passers=_passers(workload.passers) if workload.passers else None,
        labels=workload.labels,
        size_bytes=workload.size_bytes,
    )


def _dependencies(cluster: Cluster) -> Iterator[schema.StoredDependency]:
    for workload in cluster.workloads.values():
        for alike in workload.unmet.values() if workload.unmet else ():
            for dependency, tasks in alike.items():
                yield schema.StoredDependency(*dependency, tasks.spans() if tasks else None)


def _arrays(cluster: Cluster) -> Iterator[schema.StoredArray]:
    for known in cluster.workloads, cluster.ended:
        for workload_id, each in known.items():
            if array := each.array:
                unsuccessful = {outcome: tasks.spans() for outcome, tasks in array.unsuccessful.items()}
                yield schema.StoredArray(workload_id, array.spans, unsuccessful)


def _passers(by_user: dict[str, dict[GrantId, float]]) -> list[tuple[str, GrantId, float]]:
    return [(user, grant_id, at) for user, grants in by_user.items() for grant_id, at in grants.items()]


def _attempts(cluster: Cluster) -> Iterator[schema.StoredAttempts]:
    for workload in cluster.workloads.values():
        if workload.attempt_counts:
            for index, counts in workload.attempt_counts.items():
                yield schema.StoredAttempts(workload.id, index, counts.attempts, counts.retries, counts.restarts)


def _grant(grant: Grant, shape_rows: _ShapeRows) -> schema.StoredGrant:
    return schema.StoredGrant(
        id=grant.id,
        workload=grant.workload,
        shape=shape_rows[grant.shape],
        queue=grant.queue.name if grant.queue else None,
        flavors=grant.flavors,
        tasks=[(workload_id, index, state) for (workload_id, index), state in grant.tasks.items()],
        admitted_at=grant.admitted_at,
        awaiting_exit=grant.awaiting_exit,
        stopped=grant.stopped,
        ends_at=grant.ends_at,
        deadlines=grant.deadlines or {},
        running_ranks=None if grant.ranks is None else sorted(grant.ranks),
        failed_rank=grant.failure,
        port=grant.port,
        lost_bundle_at=grant.lost_bundle_at,
        started_at=grant.started_at,
        estimate=(grant.estimate.seconds, grant.estimate.basis),
        passed=grant.passed,
        requeued_tasks=grant.requeued_tasks,
        outlived_lender=grant.outlived_lender,
        borrowed_cpus=[(lender, *loan) for lender, loan in grant.borrowed.items()] if grant.borrowed else None,
    )


def _placements(cluster: Cluster) -> Iterator[schema.StoredPlacement]:
    group_bundles = {}  # By the room inside each. A group's grant is older than those of the work in it.
    for grant in cluster.grants.values():
        for bundle, placement in enumerate(grant.placements):
            if placement is None:
                continue
            if placement.inside:
                group_bundles[placement.inside] = grant.id, bundle
            yield schema.StoredPlacement(
                grant=grant.id,
                bundle=bundle,
                node=placement.node.number,
                gpus=placement.devices,
                phase=placement.phase,
                drawn_from=None if placement.in_bundle is None else group_bundles[placement.room],
            )


def _order(cluster: Cluster, shape_rows: _ShapeRows) -> schema.StoredOrder:
    def by_wake(parked: Mapping[Wake, ParkedShapes[Shape]]) -> dict[Wake, list[int]]:
        return {wake: [shape_rows[shape] for shape in each.shapes] for wake, each in parked.items()}

    return schema.StoredOrder(
        parked=by_wake(cluster.waiting.parked),
        parked_by_queue={name: by_wake(queue.parked) for name, queue in cluster.quotas.queues.items()},
        parked_by_group={
            group: [shape_rows[shape] for shape in shapes] for group, shapes in cluster.waiting.parked_in_group.items()
        },
        queues_wanting_room=[queue.name for queue in cluster.waiting.wanting_room],
        grants_by_node={name: list(node.grants) for name, node in cluster.nodes.by_name.items()},
        grants_awaiting_exit=list(cluster.awaiting_exit),
        grants_exiting=list(cluster.exiting),
        incomplete_groups=list(cluster.incomplete_groups),
        clients=list(cluster.clients),
    )
