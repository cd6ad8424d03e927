"""How one job stands at a moment: why it waits, and until when. `why` adds its past to this."""

from typing import NotRequired

import orjson

from ..events.ids import WorkloadId
from ..projections.fold.ledgers import recount
from ..projections.state.cluster import Cluster
from .explain.explain import Explanation, explain
from .explain.one_task import explain_task
from .forecast.estimates import StartEstimate, estimate_for, no_estimate


class Standing(Explanation, StartEstimate):
    id: WorkloadId
    name: str | None
    index: int | None  # If one task of an array was asked about.
    seq: int  # The last event that the answer takes into account.
    time: float  # The moment that was asked for, or else that event's.
    past_until: NotRequired[int | None]  # The event up to which the log tells of earlier waits. `why` takes it out.
    actor: NotRequired[tuple[str, str | None] | None]  # A running actor's payload and owner. `why` takes it out too.


def standing_of(cluster: Cluster, workload_id: WorkloadId, index: int | None, now: float) -> Standing:
    """This changes `cluster`, so throw it away afterwards."""
    workload, ended = cluster.workloads.get(workload_id), cluster.ended.get(workload_id)
    known = workload or ended
    name, seq, time = known and known.name, cluster.seq, cluster.now
    # Its past matters only up to its last start or requeue. A job that has only waited has no such past.
    last_seq = max(workload.enqueued, *(workload.grants or [0])) if workload and index is None else seq
    past_until = last_seq if workload is None or last_seq > workload.submitted else None
    cluster.now = max(now, cluster.now)  # An idle cluster logs nothing, yet usage grows and reserved starts draw near.
    recount(cluster, workload.shape.queue if workload else None)
    explanation = explain(cluster, workload_id) if index is None else explain_task(cluster, workload_id, index)
    estimate = no_estimate()
    if explanation["reason"]:
        from .forecast.playing import forecast  # Here, as it needs the whole core, which is slow to import.

        estimate = estimate_for(forecast(cluster, now, [workload_id], index), workload_id)
    actor = None
    if workload and workload.shape.kind == "actor" and workload.grants:
        actor = orjson.loads(workload.program)["payload"], workload.shape.requirements.get("owner")
    return Standing(
        id=workload_id,
        name=name,
        index=index,
        seq=seq,
        time=time,
        past_until=past_until,
        actor=actor,
        **explanation,
        **estimate,
    )
