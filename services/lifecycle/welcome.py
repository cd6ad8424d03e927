"""What a node keeps when it is heard again after a silence, or when a new worker takes it over."""

from ...events import log
from ...events.ids import GrantId
from ...events.values.amounts import GPU
from ...projections.state.cluster import Cluster
from ...projections.state.nodes import LostTask, Node
from ..passes.current import Decider, Pass
from .endings import order_stops
from .launch import must_await_exit
from .losses import grants_on, lose
from .nodes import wake_work_for
from .silence import await_or_lose
from .time_limits import resend_limits


def on_node_reachable(pass_: Pass, fact: log.NodeReachable) -> None:
    node = pass_.cluster.nodes.by_name[fact["node"]]
    lost_tasks = dict(node.lost_tasks)  # Folding the fact clears them.
    _welcome(pass_.log_fact(fact), node, lost_tasks)


def on_node_joined(pass_: Pass, fact: log.NodeJoined) -> None:
    """Welcome a worker. One that takes over from another has adopted its commands, but knows of no earlier order."""
    cluster = pass_.cluster
    lost_tasks: dict[GrantId, LostTask] = {}
    if earlier := cluster.nodes.taken_over_by(fact):
        pass_.order(earlier, {"order": "dismissed"})
        lost_tasks = {grant: task for grant, task in earlier.lost_tasks.items() if task.kind == "command"}
    decider = pass_.log_fact(fact)
    node, reason = cluster.nodes.by_name[fact["node"]], f"The worker of node {fact['node']} started again."
    for grant in grants_on(cluster, node):
        if grant.launched:
            is_gone = grant.shape.kind != "command"
        else:  # The order to prepare its bundles may have gone to the earlier worker.
            is_gone = grant.shape.two_phase and not {*grant.bundles_on(node)} <= {*grant.bundles_in("committed")}
        if is_gone:
            lose(decider, grant, node, reason)
    _welcome(decider, node, lost_tasks)
    for grant in grants_on(cluster, node):
        order_stops(pass_, grant, node)


def _welcome(decider: Decider, node: Node, lost_tasks: dict[GrantId, LostTask]) -> None:
    """Reinstate those of a node's lost tasks that can go on, and tell it which grants to keep."""
    for grant in grants_on(decider.cluster, node):
        await_or_lose(decider, grant)  # A gang or group may have another node that is still silent.
    for grant_id, task in sorted(lost_tasks.items()):
        if _can_reinstate(decider.cluster, node, task):
            _reinstate(decider, node, grant_id, task)
    # A gang whose ranks here were given up is still the node's grant, until its ranks elsewhere have exited.
    keep = sorted(grant.id for grant in grants_on(decider.cluster, node) if grant.bundles_on(node))
    decider.pass_.order(node, {"order": "welcome", "keep": keep})
    resend_limits(decider, node)
    wake_work_for(decider, node)


def _can_reinstate(cluster: Cluster, node: Node, task: LostTask) -> bool:
    """Whether a task has only waited since it was lost, and its quota and room are still free."""
    workload = cluster.workloads.get(task.workload)
    if workload is None or workload.id in cluster.pending_endings or workload.is_throttled:
        return False
    if not workload.unstarted.holds(task.number) or workload.attempts_of(task.number).attempts != task.attempt:
        return False
    shape, queue = workload.shape, workload.shape.queue
    if node.in_maintenance or queue is None or queue.inactive or must_await_exit(cluster, queue, [{"node": node.name}]):
        return False
    if any(name not in task.flavors for name in shape.request if name in queue.group_of):
        return False  # The queue has limited another resource since.
    has_its_gpus = GPU not in shape.request or node.devices.keys() >= {*task.devices}
    has_room = has_its_gpus and node.fits_on(shape.request, task.devices) and node.free_slots(shape.slot) > 0
    return has_room and queue.fits(queue.limited(shape.charge(task.flavors))) and not queue.over_user_limit(shape)


def _reinstate(decider: Decider, node: Node, grant_id: GrantId, task: LostTask) -> None:
    workload, triggers = decider.cluster.workloads[task.workload], decider.pass_.triggers
    triggers.leaving_line(workload, decider.cause)
    decider.decide(
        {
            "type": "grant.reinstated",
            "grant": grant_id,
            "workload": task.workload,
            "index": task.number,
            "flavors": task.flavors,
            "spots": [{"node": node.name, "devices": task.devices}],
            "admitted_at": task.admitted_at,
        }
    )
    for actor_id, client in task.awaits:  # Its client doesn't know of the loss, and so won't say this again.
        if (actor := decider.cluster.workloads.get(actor_id)) and client not in (actor.awaited_by or ()):
            decider.decide({"type": "actor.awaited", "workload": actor_id, "client": client, "caller": grant_id})
    decider.wake(workload.shape)
    if workload.shape.queue:
        triggers.admitted.setdefault(workload.shape.queue, decider.cause)
