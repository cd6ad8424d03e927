"""The recorded arrivals and run times, played again under other quotas, strategies or nodes."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import TypedDict

from ....events.log import Event
from ....projections.fold import apply
from ....projections.state.cluster import Cluster
from ...intake.node_reports import known_node
from .overrides import Overrides, overrides_in
from .recording import Recording
from .rerun import Rerun
from .tally import RunSummary, Tally

__all__ = ["Comparison", "Overrides", "overrides_in", "what_if"]


class Comparison(TypedDict):
    happened: RunSummary
    what_if: RunSummary
    same_order: bool  # Of the jobs' first admissions.
    notes: list[str]  # How the jobs were treated whose run times the log doesn't hold.


def what_if(cluster: Cluster, events: Iterable[Event], overrides: Overrides) -> Comparison:
    """Compare the events that follow the state `cluster` with their rerun. They are folded into it."""
    recording, happened = Recording(cluster), Tally()
    for _, group in groupby(events, itemgetter("pass")):
        logged = list(group)
        for event in logged:
            recording.note(event)
            apply(cluster, event)
        happened.count(logged, cluster)
    recording.close()
    happened.close(cluster)
    for name, node in overrides.nodes.items():
        if node is None:
            known_node(cluster, name)
    rerun = Rerun(recording, overrides)
    rerun.play()
    added = [name for name in overrides.quotas.get("queues", ()) if name not in cluster.quotas.queues]
    return {
        "happened": happened.result(),
        "what_if": rerun.tally.result(),
        "same_order": list(happened.admissions) == rerun.admissions(),
        "notes": recording.notes() + [f"The log has no queue {name}, so it was added." for name in added],
    }
