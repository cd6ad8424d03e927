"""How deadlines are set, and how they pass."""

from ...events import log
from ..state.cluster import Cluster
from ..state.deadlines import DeadlinePurpose, Timed
from ..state.workloads import Workload
from .dependencies import unblock


def set_deadline(cluster: Cluster, subject: Timed, purpose: DeadlinePurpose, at: float | None) -> None:
    """Set or move a subject's deadline for one purpose, or with None, remove it."""
    if subject.deadlines and purpose in subject.deadlines:
        cluster.deadlines.drop((subject.deadlines.pop(purpose), subject.seq, purpose))
    if at is not None:
        subject.deadlines = subject.deadlines or {}
        subject.deadlines[purpose] = at
        cluster.deadlines.put((at, subject.seq, purpose), subject)


def clear_deadlines(cluster: Cluster, subject: Timed) -> None:
    while subject.deadlines:
        set_deadline(cluster, subject, next(iter(subject.deadlines)), None)


def deadline_reached(cluster: Cluster, event: log.DeadlineReached) -> None:
    while cluster.deadlines and cluster.deadlines.first_key()[0] <= event.get("until", cluster.now):
        set_deadline(cluster, subject := cluster.deadlines.first(), cluster.deadlines.first_key()[2], None)
        if isinstance(subject, Workload):  # Its time to begin has come.
            subject.since = cluster.now
            unblock(cluster, subject)
