"""What holds on every history that mixes all features. COHORTQ_SEEDS sets how many are tried."""

import os
from copy import deepcopy
from types import SimpleNamespace

import pytest

from cohortq.cli.render.records import job_details, jobs_table, nodes_table, queues_table
from cohortq.projections.snapshot import copy_of_unfinished
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.projection import Projection
from cohortq.projections.views.workloads import refresh
from cohortq.services.explain.explain import explain, summary
from cohortq.services.replay.invariants import violations
from cohortq.services.replay.whatif import Overrides, what_if
from cohortq.services.upcoming import upcoming_of
from tests.logs import read_back
from tests.services.histories import check_that_no_wake_up_was_missed, use_small_batches
from tests.services.mixed import MixedHistory
from tests.services.test_outages import check_that_the_log_verifies_from_snapshots

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 30)))
STEPS = 80


class Store:
    """What the projector has written, which is only what it took an event to touch."""

    def __init__(self):
        self.views, self.jobs, self.nodes = Projection(), {}, {}

    def catch_up(self, events):
        for event in events[self.views.cluster.seq :]:
            self.views.apply(deepcopy(event))
        changes = self.views.take_changes(summary)
        self.jobs |= {record["id"]: record for record, _ in changes.workloads}
        self.nodes |= deepcopy(changes.nodes)

    def check_that_nothing_is_stale(self):
        assert self.nodes == {node["name"]: node for node in self.views.nodes()}
        for stored in map(self.jobs.get, self.views.cluster.workloads):
            refresh(fresh := dict(stored), self.views.cluster)
            assert stored == fresh

    def render(self, now):
        jobs_table(self.jobs.values(), now), nodes_table(self.views.nodes()), queues_table(self.views.queues())
        for record in self.jobs.values():
            job_details(record, now)


def check_that_nothing_is_left_once_all_is_cancelled(history):
    cluster, virtual = history.cluster, history.virtual
    history.mend_all()
    virtual.publish(*({"type": "workload.cancelled", "workload": job} for job in cluster.workloads))
    virtual.advance(virtual.now + 100)
    assert not (cluster.workloads or cluster.shapes or cluster.grants or cluster.clients or cluster.pending_endings)
    assert not any(node.grants or node.exiting or +node.slots_of_owners for node in cluster.nodes.by_name.values())
    assert not any(map(history.nodes.launches, cluster.nodes.by_incarnation))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_state_is_sound_and_can_be_explained_shown_foreseen_and_replayed(seed, monkeypatch):
    use_small_batches(monkeypatch, seed)
    history, store = MixedHistory(seed), Store()
    cluster, virtual = history.cluster, history.virtual
    for step, _ in enumerate(history.play(STEPS)):
        assert list(violations(cluster)) == []
        store.catch_up(virtual.events)
        store.check_that_nothing_is_stale()
        for workload in cluster.workloads.values() if step % 4 == 0 else ():
            assert explain(cluster, workload.id)["reason"] or cluster.paused or not workload.waiting_tasks
        if step % 8 == 0 and virtual.next_due() > virtual.now:
            check_that_no_wake_up_was_missed(SimpleNamespace(cluster=copy_of_unfinished(cluster), virtual=virtual))
    store.render(virtual.now)
    upcoming_of(copy_of_unfinished(cluster), virtual.now)
    check_that_nothing_is_left_once_all_is_cancelled(history)

    logged = read_back(virtual.events)
    check_that_the_log_verifies_from_snapshots(logged, seed)
    what_if(Cluster(), logged, Overrides())
