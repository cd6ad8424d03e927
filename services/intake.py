"""The inbox: each event is validated, checked against the cluster, and logged as a fact or as a rejection."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..events import log, requests
from ..events.errors import Refused, suggestion
from ..events.fields import first_problem
from ..events.keys import NODE_SENDER
from ..events.manifests import object_kind, to_quotas
from ..events.orders import Receipt
from ..events.reports import REPORTS
from ..projections.cluster import Cluster
from ..projections.fold import FOLDS
from ..projections.workloads import Workload
from . import configuration
from .affinity import doom
from .obstacles import queue_trouble
from .passes import Pass
from .reactions import accept
from .reports import facts_of_report, known_node
from .shortages import impossibility
from .submission import EACH_HINT, known_job, known_priority, submitted

_REASON_LENGTH = 1000

M = TypeVar("M", bound=BaseModel)


def receive(step: Pass, events: Iterable[object], sender: str | None = None) -> list[Receipt]:
    """Take the events of one message, as parsed from JSON. A bad one harms no other."""
    return [_receive(step, event, sender) for event in events]


def reject(step: Pass, reason: str, event: object = None) -> Receipt:
    """A producer that gets no receipt finds its event in the log by its name or key."""
    reason = reason[:_REASON_LENGTH].encode(errors="replace").decode()
    fields = event if isinstance(event, dict) else {}
    marks = [f"{field} {fields[field][:200]!r}" for field in ("name", "key") if isinstance(fields.get(field), str)]
    accept(step, {"type": "event.rejected", "reason": f"{reason} ({', '.join(marks)})" if marks else reason})
    return {"error": reason}


def _receive(step: Pass, event: object, sender: str | None) -> Receipt:
    receipt: Receipt = {}
    try:
        if sender and sender.startswith(NODE_SENDER):
            facts = facts_of_report(step.cluster, _validated(event, REPORTS), sender)
        else:
            request = _validated(event, requests.REQUESTS)
            facts = _facts_of_request(step, request, receipt)
    except Refused as refusal:
        return reject(step, str(refusal), event)
    for fact in facts:
        accept(step, fact)
        if fact["type"] == "workload.submitted" and (warning := _warning(step, fact["workload"])):
            receipt.setdefault("notices", []).append(f"{fact.get('name') or 'Job ' + fact['workload']} {warning}")
    return receipt


def _validated(event: object, models: Mapping[str, type[M]]) -> M:
    if not isinstance(event, dict):
        raise Refused('An event is a JSON object, such as {"type": "workload.submitted", "command": ["true"]}.')
    kind = event.get("type")
    if not isinstance(kind, str):
        raise Refused(f"type: an event needs one of {', '.join(models)}.")
    if kind not in models:
        if kind in FOLDS:
            raise Refused(f"type: only the scheduler and the nodes can say {kind}.")
        raise Refused(f"type: there is no event {kind[:80]!r}.{suggestion(kind[:80], models)}")
    try:
        return models[kind].model_validate(event)
    except ValidationError as error:
        raise first_problem(error, models[kind]) from None


def _warning(step: Pass, identity: str) -> str | None:
    """What keeps a workload that was just submitted from ever running."""
    if (workload := step.cluster.workloads.get(identity)) is None:
        ended: Any = step.events[-1]
        return f"has failed. {ended['reason']}"
    shape = workload.shape
    if reason := doom(step.cluster, shape):
        return f"will fail{'' if workload.turn else ' unless this changes before its turn'}. {reason}"
    if "group" not in shape.needs and (trouble := queue_trouble(step.cluster, shape)):
        return f"stays pending. {trouble}"
    if shape not in step.warnings:
        known_possible = shape.running or (shape.parking and shape.parking.wakes and not shape.parking.never)
        step.warnings[shape] = None if known_possible else impossibility(step.cluster, shape)
    return step.warnings[shape] and f"stays pending. {step.warnings[shape]}"


def _facts_of_request(step: Pass, request: requests.Request, receipt: Receipt) -> list[log.Event]:
    cluster, key = step.cluster, request.key
    if key and (earlier := cluster.live_keys.get(key, cluster.spent_keys.get(key))) is not None:
        receipt["repeated"] = True
        if earlier:
            receipt["workload"] = earlier
        return []
    fact = _fact(step, request, receipt)
    if fact and key:
        fact["key"] = key
    return [fact] if fact else []


def _fact(step: Pass, request: requests.Request, receipt: Receipt) -> log.Event | None:
    """None if there is nothing to change."""
    cluster = step.cluster
    match request:
        case requests.Submit():
            fact = submitted(cluster, request)
            receipt["workload"] = fact["workload"]
            if request.each and any("{}" in word and word != "{}" for word in request.command or ()):
                receipt["notices"] = [f"A {{}} inside an argument stays as it is. {EACH_HINT}"]
            if request.env is not None:
                step.environments[fact["workload"]] = request.env
            return fact
        case requests.Cancel():
            return _cancelled(cluster, request, receipt)
        case requests.Update():
            return _updated(cluster, request, receipt)
        case requests.FinishExternal():
            return _finished(cluster, request, receipt)
        case requests.ApplyQuotas():
            return _applied(cluster, request, receipt)
        case requests.DeleteQuotas():
            kind = object_kind(request.kind)
            configuration.check_deletion(cluster.quotas, kind, request.name)
            receipt["changes"] = [f"{configuration.NOUNS[kind]} {request.name}: deleted"]
            return {"type": "quotas.deleted", "kind": kind, "name": request.name}
        case requests.ChangeCapacity():
            return _capacity_changed(cluster, request)
        case requests.Cordon():
            node, reason = known_node(cluster, request.node).name, request.reason[:_REASON_LENGTH]
            return {"type": "node.cordoned", "node": node, "by": "user", "reason": reason, "drain": request.drain}
        case requests.Uncordon():
            return {"type": "node.uncordoned", "node": known_node(cluster, request.node).name, "by": "user"}
        case requests.Leave():
            return {"type": "client.left", "client": request.client} if request.client in cluster.clients else None
    raise AssertionError(request)


def _unfinished(cluster: Cluster, job: str, receipt: Receipt) -> Workload:
    identity = receipt["workload"] = known_job(cluster, job)
    if identity not in cluster.workloads:
        raise Refused(f"Job {job} has already ended: {cluster.ended[identity].outcome}.")
    return cluster.workloads[identity]


def _cancelled(cluster: Cluster, request: requests.Cancel, receipt: Receipt) -> log.Event | None:
    """Cancelling what has ended is a race that any producer can lose, and no mistake."""
    identity = receipt["workload"] = known_job(cluster, request.workload)
    if (workload := cluster.workloads.get(identity)) is None:
        receipt["notices"] = [f"Job {request.workload} had already ended: {cluster.ended[identity].outcome}."]
        return None
    if request.user and workload.user and request.user != workload.user and not request.force:
        raise Refused(f"{workload.label} belongs to {workload.user}. Use --force to cancel it.")
    fact: log.WorkloadCancelled = {"type": "workload.cancelled", "workload": identity}
    if request.user:
        fact["user"] = request.user
    if request.indexes is not None:
        fact["indexes"] = sorted(workload.unfinished_among({*request.indexes}))
        if not fact["indexes"]:
            return None
    return fact


def _updated(cluster: Cluster, request: requests.Update, receipt: Receipt) -> log.Event:
    workload = _unfinished(cluster, request.workload, receipt)
    fact: log.WorkloadUpdated = {"type": "workload.updated", "workload": workload.id}
    if request.priority is None and request.held is None:
        raise Refused("An update needs `priority` or `held`.")
    if request.priority is not None:
        fact["priority"] = known_priority(cluster, request.priority)
    if request.held is not None:
        fact["held"] = request.held
    if request.held and workload.granted:
        receipt["notices"] = [f"{workload.label} is running, and goes on. The hold keeps only new starts back."]
    return fact


def _finished(cluster: Cluster, request: requests.FinishExternal, receipt: Receipt) -> log.Event:
    workload = _unfinished(cluster, request.workload, receipt)
    if workload.shape.kind != "external":
        raise Refused(f"{workload.label} is not external, so only its node can say that it finished.")
    running = {
        index: grant.id
        for grant in (workload.grants or {}).values()
        for index in grant.indexes_by_workload("started").get(workload.id, ())
    }
    if request.index is None and len(running) > 1:
        raise Refused(f"index: {workload.label} has {len(running)} tasks running, so say which finished.")
    index = next(iter(running), 0) if request.index is None else request.index
    if index not in running:
        raise Refused(f"{workload.label} is not running: it waits to be admitted, or was preempted.")
    return {
        "type": "task.finished",
        "grant": running[index],
        "workload": workload.id,
        "indexes": [index],
        "exit_code": request.exit_code,
    }


def _applied(cluster: Cluster, request: requests.ApplyQuotas, receipt: Receipt) -> log.Event | None:
    short_form = request.model_dump(include={"queues", "fair_sharing"}, exclude_none=True)
    quotas, receipt["notices"] = to_quotas(request.manifests + ([short_form] if short_form else []))
    configuration.check_cohorts(cluster.quotas, quotas)
    receipt["notices"] += configuration.flavor_notices(cluster.quotas, quotas)
    receipt["changes"] = list(configuration.changes(cluster.quotas, quotas))
    fact: Any = {"type": "quotas.applied", **quotas}
    return fact if receipt["changes"] else None


def _capacity_changed(cluster: Cluster, request: requests.ChangeCapacity) -> log.Event:
    node = known_node(cluster, request.node)
    if not node.alive:
        raise Refused(f"Node {node.name} is dead. Its capacity is set when it joins again.")
    fact: log.NodeCapacityChanged = {"type": "node.capacity_changed", "node": node.name, "capacity": request.resources}
    if request.labels is not None:
        fact["labels"] = request.labels
    if request.taints is not None:
        fact["taints"] = [taint.logged() for taint in request.taints]
    return fact
