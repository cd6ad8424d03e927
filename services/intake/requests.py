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
from .dependencies import late_begin_notice
from .external import finish_fact, renewal_fact
from .nesting import awaited_fact
from .node_reports import known_node
from .permissions import check_own_client, check_right, settle_sender
from .queue_rules import check_renewal, check_submission, check_update
from .streams import shared_file_notice
from .submission import EACH_HINT, submission_fact
from .task_requests import cancellation_fact, requeue_fact, signal_fact
from .updates import update_fact
from .user_limits import check_room_for, check_room_for_a_shape, size_of


def facts_of_request(pass_: Pass, request: requests.Request, account: str | None, receipt: Receipt) -> list[log.Fact]:
    """`account` is the user through whose inbox the request came, or None for the admin account."""
    cluster, key = pass_.cluster, request.key
    is_admin = settle_sender(cluster, request, account)
    if key and (earlier := cluster.earlier_use(key, request.user)) is not None:
        receipt["repeated"] = True
        if earlier:
            receipt["workload"] = earlier
        return []
    check_right(cluster, request, is_admin)
    if account and isinstance(request, requests.Submit):
        check_own_client(request)
    fact = _fact(pass_, request, is_admin, receipt)
    if fact and key:
        fact["key"] = key
    if fact and request.user:
        fact["sender"] = request.user
    return [fact] if fact else []


def _fact(pass_: Pass, request: requests.Request, is_admin: bool, receipt: Receipt) -> log.Fact | None:
    """The fact that a request amounts to, or None if it changes nothing. News for its sender goes in `receipt`."""
    cluster = pass_.cluster
    match request:
        case requests.Submit():
            return _submitted(pass_, request, is_admin, receipt)
        case requests.Cancel():
            return cancellation_fact(pass_, request, receipt)
        case requests.Requeue():
            return requeue_fact(pass_, request, receipt)
        case requests.SendSignal():
            return signal_fact(pass_, request, receipt)
        case requests.Update():
            return _updated(pass_, request, is_admin, receipt)
        case requests.FinishExternal():
            return finish_fact(pass_, _unfinished(cluster, request, receipt), request)
        case requests.RenewGrant():
            workload = _unfinished(cluster, request, receipt)
            renewal = renewal_fact(pass_.now, workload, request)
            check_renewal(cluster, workload, renewal, is_admin)
            return renewal
        case requests.AwaitActor():
            return awaited_fact(cluster, request)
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
        case requests.IdentifyUser() | requests.RevokeToken() if not cluster.shared:
            raise Refused("This cluster is personal, so it has no accounts or tokens. `cohortq up --shared` has them.")
        case requests.IdentifyUser():
            groups = sorted({*request.groups})
            is_news = cluster.users.get(request.name) != groups
            return {"type": "user.identified", "name": request.name, "groups": groups} if is_news else None
        case requests.RevokeToken():
            if request.name not in cluster.users:
                raise Refused(f"{request.name} has no account on this cluster, and so no token.")
            return {"type": "token.revoked", "name": request.name}
    raise TypeError(f"There is no case for {type(request).__name__}.")


def _submitted(pass_: Pass, request: requests.Submit, is_admin: bool, receipt: Receipt) -> log.Fact:
    cluster = pass_.cluster
    fact = submission_fact(cluster, pass_.now, request)
    check_submission(cluster, fact, is_admin)
    if "owner" in fact:
        fact["size_bytes"] = size_of(fact, request)
        check_room_for(cluster, fact)
    receipt["workload"] = fact["workload"]
    if request.each and any("{}" in word and word != "{}" for word in request.command or ()):
        receipt["notices"] = [f"A {{}} inside an argument stays as it is. {EACH_HINT}"]
    if (request.output or request.error) and (shared_file := shared_file_notice(fact, request)):
        receipt.setdefault("notices", []).append(shared_file)
    if request.begin is not None and (late := late_begin_notice(fact, pass_.now)):
        receipt.setdefault("notices", []).append(late)
    if parts := request.environment_parts():
        pass_.environments.setdefault(fact.get("owner"), {})[fact["workload"]] = parts
    return fact


def _updated(pass_: Pass, request: requests.Update, is_admin: bool, receipt: Receipt) -> log.Fact:
    cluster = pass_.cluster
    workload = _unfinished(cluster, request, receipt)
    fact = update_fact(cluster, pass_.now, workload, request, is_admin, receipt)
    check_update(cluster, workload, request, fact, is_admin)
    owner = workload.shape.requirements.get("owner")  # A job from before the cluster was shared has none.
    if owner and not is_admin and ("priority" in fact or "time_s" in fact):
        check_room_for_a_shape(cluster, owner)
    return fact


def _work_of_checking_quotas(cluster: Cluster) -> int:
    return len(cluster.quotas.queues) + 10 * len(cluster.quotas.cohorts)


def _unfinished(cluster: Cluster, request: requests.JobRequest, receipt: Receipt) -> Workload:
    workload_id = receipt["workload"] = cluster.known_job(request.workload, request.user)
    if workload_id not in cluster.workloads:
        raise Refused(f"Job {request.workload} has already ended: {cluster.ended[workload_id].outcome}.")
    return cluster.workloads[workload_id]


def _applied(cluster: Cluster, request: requests.ApplyQuotas, receipt: Receipt) -> log.Fact | None:
    short_form = request.model_dump(include={"queues", "fair_sharing", "admins", "rq_user"}, exclude_none=True)
    quotas, receipt["notices"] = to_quotas(request.manifests + ([short_form] if short_form else []))
    quota_changes.check_cohorts(cluster.quotas, quotas)
    receipt["notices"] += quota_changes.flavor_notices(cluster.quotas, quotas)
    receipt["notices"] += quota_changes.per_user_notices(cluster.nodes.by_name.values(), quotas)
    receipt["notices"] += () if cluster.shared else quota_changes.personal_cluster_notices(quotas)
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
