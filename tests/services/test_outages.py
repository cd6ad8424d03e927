"""What holds on every history with outages. COHORTQ_SEEDS sets how many are tried."""

import os
import random
from collections import Counter

import pytest

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.projections.fold import apply
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.projection import Projection
from cohortq.services.explain.explain import explain, summary
from cohortq.services.replay.invariants import overdrafts, violations
from cohortq.services.replay.verify import verify
from cohortq.services.replay.whatif import Overrides, what_if
from tests.logs import passes, portrait, read_back
from tests.services.histories import check_that_no_wake_up_was_missed, use_small_batches
from tests.services.outages import HistoryWithOutages

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 20)))
STEPS = 70


def check_that_nodes_run_what_the_scheduler_thinks(history):
    cluster = history.cluster
    for incarnation, node in cluster.nodes.by_incarnation.items():
        if incarnation not in history.nodes.cut_off:
            grants = [grant for grant in map(cluster.grants.get, node.grants) if grant.launched]
            thought = {(grant.id, *task) for grant in grants if grant.bundles_on(node) for task in grant.tasks}
            launches = history.nodes.launches(incarnation)
            assert {(launch.order["grant"], *task) for launch in launches for task in launch.tasks} == thought
            assert not any(grant.stopped and grant.bundles_on(node) for grant in grants)  # They exit at once.


def check_that_only_silent_nodes_are_awaited_and_not_for_ever(cluster):
    for grant in cluster.grants.values():
        assert (grant.awaited_until is not None) == bool(grant.silent_nodes()), grant.id


def check_the_books_and_the_views(logged):
    cluster, views = Cluster(), Projection()
    for events in passes(logged):
        for event in events:
            apply(cluster, event)
            views.apply(event)
            if event["type"] in ("workload.admitted", "grant.reinstated"):
                assert list(overdrafts(cluster, event.get("grant", event["seq"]))) == []
        for record in views.workloads(summary):
            assert (record["id"] in cluster.workloads) == (record["state"] not in ("succeeded", "failed", "cancelled"))
            assert min(record.get("tasks", {}).values(), default=0) >= 0
        views.nodes()
    ends = Counter(event["workload"] for event in logged if event["type"] == "workload.ended")
    assert set(ends.values()) <= {1}


def check_that_the_log_verifies_from_snapshots(logged, seed):
    state, cuts = Cluster(), random.Random(seed)
    for events in passes(logged):
        if cuts.random() < 0.04:
            original, state = state, snapshot.load(snapshot.dump(state, Position(state.seq, 0))).cluster
            assert portrait(state) == portrait(original)
        assert verify(state, events).difference is None


@pytest.mark.parametrize("seed", SEEDS)
def test_the_scheduler_and_its_nodes_agree_through_outages_and_the_log_can_be_replayed(seed, monkeypatch):
    use_small_batches(monkeypatch, seed)
    history = HistoryWithOutages(seed)
    for _ in history.play(STEPS):
        assert list(violations(history.cluster)) == []
        check_that_nodes_run_what_the_scheduler_thinks(history)
        check_that_only_silent_nodes_are_awaited_and_not_for_ever(history.cluster)
        for workload in history.cluster.workloads.values():
            assert explain(history.cluster, workload.id)["reason"] or not workload.waiting_tasks

    logged = read_back(history.virtual.events)
    check_the_books_and_the_views(logged)
    check_that_the_log_verifies_from_snapshots(logged, seed)
    what_if(Cluster(), logged, Overrides())


@pytest.mark.parametrize("seed", SEEDS)
def test_no_outage_leaves_work_parked_that_could_start(seed, monkeypatch):
    use_small_batches(monkeypatch, seed)
    history = HistoryWithOutages(seed)
    for _ in history.play(STEPS):
        check_that_no_wake_up_was_missed(history)


def test_the_histories_reach_every_way_to_lose_and_keep_work():
    unseen = {"node.unreachable", "node.reachable", "grant.awaited", "grant.reinstated", "node.maintenance_began"}
    for history in map(HistoryWithOutages, range(25)):
        for _ in history.play(STEPS):
            pass
        if not (unseen := unseen - {event["type"] for event in history.virtual.events}):
            break
    assert not unseen
