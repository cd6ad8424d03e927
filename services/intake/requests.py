"""Checking a producer's request against the cluster, and writing it as the fact that the log will hold."""

from ...events import log, requests
from ...events.errors import Refused
from ...events.files.manifests import object_kind, to_quotas
from ...events.orders import Receipt
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload
from ..passes.current import Pass
from . import quota_changes
from .cordons import cordon_fact, uncordon_fact
from .node_reports import known_node
from .submission import EACH_HINT, submission_fact
from .task_requests import cancellation_fact, requeue_fact, signal_fact
from .updates import update_fact


def facts_of_request(pass_: Pass, request: requests.Request, receipt: Receipt) -> list[log.Fact]:
    cluster, key = pass_.cluster, request.key
    if key and (earlier := cluster.earlier_use(key, request.user)) is not None:
        receipt["repeated"] = True
        if earlier:
            receipt["workload"] = earlier
        return []
    fact = _fact(pass_, request, receipt)
    if fact and key:
        fact["key"] = key
    if fact and request.user:
        fact["sender"] = request.user
    return [fact] if fact else []


def _fact(pass_: Pass, request: requests.Request, receipt: Receipt) -> log.Fact | None:
    """The fact that a request amounts to, or None if it changes nothing. News for its sender goes in `receipt`."""
    cluster = pass_.cluster
    match request:
        case requests.Submit():
            fact = submission_fact(cluster, pass_.now, request)
            receipt["workload"] = fact["workload"]
            if request.each and any("{}" in word and word != "{}" for word in request.command or ()):
                receipt["notices"] = [f"A {{}} inside an argument stays as it is. {EACH_HINT}"]
            if request.env is not None:
                pass_.environments[fact["workload"]] = request.env
            return fact
        case requests.Cancel():
            return cancellation_fact(pass_, request, receipt)
        case requests.Requeue():
            return requeue_fact(pass_, request, receipt)
        case requests.SendSignal():
            return signal_fact(pass_, request, receipt)
        case requests.Update():
            return update_fact(cluster, pass_.now, _unfinished(cluster, request, receipt), request, receipt)
        case requests.FinishExternal():
            workload = _unfinished(cluster, request, receipt)
            pass_.intake_work += len(workload.grants or ()) // 8
            return _finished(workload, request)
        case requests.ApplyQuotas():
            pass_.intake_work += _work_of_checking_quotas(cluster)
            return _applied(cluster, request, receipt)
        case requests.DeleteQuotas():
            pass_.intake_work += _work_of_checking_quotas(cluster)
            kind = object_kind(request.kind)
            quota_changes.check_deletion(cluster.quotas, kind, request.name)
            receipt["changes"] = [f"{quota_changes.NOUNS[kind]} {request.name}: deleted"]
            return {"type": "quotas.deleted", "kind": kind, "name": request.name}
        case requests.ChangeCapacity():
            return _capacity_changed(cluster, request)
        case requests.Cordon():
            return cordon_fact(cluster, pass_.now, request, receipt)
        case requests.Uncordon():
            return uncordon_fact(cluster, request, receipt)
        case requests.Leave():
            return {"type": "client.left", "client": request.client} if request.client in cluster.clients else None
        case requests.IdentifyUser():
            groups = sorted({*request.groups})
            is_news = cluster.users.get(request.name) != groups
            return {"type": "user.identified", "name": request.name, "groups": groups} if is_news else None
        case requests.RevokeToken():
            if request.name not in cluster.users:
                raise Refused(f"{request.name} has no account on this cluster, and so no token.")
            return {"type": "token.revoked", "name": request.name}
    raise TypeError(f"There is no case for {type(request).__name__}.")


def _work_of_checking_quotas(cluster: Cluster) -> int:
    return len(cluster.quotas.queues) + 10 * len(cluster.quotas.cohorts)


def _unfinished(cluster: Cluster, request: requests.JobRequest, receipt: Receipt) -> Workload:
    workload_id = receipt["workload"] = cluster.known_job(request.workload, request.user)
    if workload_id not in cluster.workloads:
        raise Refused(f"Job {request.workload} has already ended: {cluster.ended[workload_id].outcome}.")
    return cluster.workloads[workload_id]


def _finished(workload: Workload, request: requests.FinishExternal) -> log.Fact:
    if workload.shape.kind != "external":
        raise Refused(f"{workload.label} is not external, so only its node can say that it finished.")
    running = (
        (index, grant.id)
        for grant in (workload.grants or {}).values()
        for (_, index), state in grant.tasks.items()
        if state == "started" and request.index in (None, index)
    )
    if (found := next(running, None)) is None:
        raise Refused(f"{workload.label} is not running: it waits to be admitted, or was preempted.")
    if request.index is None and (others := len(list(running))):
        raise Refused(f"index: {workload.label} has {others + 1} tasks running, so say which finished.")
    index, grant_id = found
    return {
        "type": "task.finished",
        "grant": grant_id,
        "workload": workload.id,
        "indexes": [index],
        "exit_code": request.exit_code,
    }


def _applied(cluster: Cluster, request: requests.ApplyQuotas, receipt: Receipt) -> log.Fact | None:
    short_form = request.model_dump(include={"queues", "fair_sharing", "admins", "rq_user"}, exclude_none=True)
    quotas, receipt["notices"] = to_quotas(request.manifests + ([short_form] if short_form else []))
    quota_changes.check_cohorts(cluster.quotas, quotas)
    receipt["notices"] += quota_changes.flavor_notices(cluster.quotas, quotas)
    receipt["changes"] = list(quota_changes.changes(cluster.quotas, quotas))
    return log.quotas_applied_fact(quotas) if receipt["changes"] else None


def _capacity_changed(cluster: Cluster, request: requests.ChangeCapacity) -> log.Fact:
    node = known_node(cluster, request.node)
    if not node.alive:
        raise Refused(f"Node {node.name} is dead. Its capacity is set when it joins again.")
    fact: log.NodeCapacityChanged = {"type": "node.capacity_changed", "node": node.name, "capacity": request.resources}
    if request.labels is not None:
        fact["labels"] = request.labels
    if request.taints is not None:
        fact["taints"] = [taint.logged() for taint in request.taints]
    return fact
