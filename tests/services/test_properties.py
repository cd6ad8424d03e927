"""What holds on every history. COHORTQ_SEEDS sets how many are tried."""

import os
from collections import Counter

import pytest

from cohortq.events.codec import Position, decode, encode
from cohortq.projections.fold import apply
from cohortq.projections.state.cluster import Cluster
from cohortq.services.explain.explain import explain
from cohortq.services.replay.invariants import overdrafts, violations
from cohortq.services.replay.verify import verify
from tests.services.histories import check_that_no_wake_up_was_missed, history_of, use_small_batches

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 40)))
STEPS = 80


@pytest.fixture(autouse=True)
def _small_batches(request, monkeypatch):
    use_small_batches(monkeypatch, request.node.callspec.params["seed"])


def played(seed):
    history = history_of(seed)
    for _ in history.play(STEPS):
        assert list(violations(history.cluster)) == []
    return list(decode(encode(history.virtual.events, Position())[0], Position()))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_admission_exceeds_a_quota_or_a_node_and_each_job_ends_once(seed):
    events, cluster = played(seed), Cluster()
    for event in events:
        apply(cluster, event)
        if event["type"] == "workload.admitted":
            assert list(overdrafts(cluster, event["seq"])) == []
    ends = Counter(event["workload"] for event in events if event["type"] == "workload.ended")
    assert set(ends.values()) <= {1}
    assert verify(Cluster(), events).difference is None


@pytest.mark.parametrize("seed", SEEDS)
def test_between_two_outside_events_no_task_is_preempted_twice(seed):
    cluster, victims = Cluster(), set()
    for event in played(seed):
        from_a_node = event["type"] in ("task.started", "lease.returned", "bundle.prepared")
        if "cause" not in event and not from_a_node and event.get("ending") != "stopped":
            victims.clear()
        if event["type"] == "workload.preempted":
            tasks = set(cluster.grants[event["grant"]].tasks)
            assert not tasks & victims
            victims |= tasks
        apply(cluster, event)


@pytest.mark.parametrize("seed", SEEDS)
def test_at_rest_trying_every_parked_workload_afresh_admits_none(seed):
    history = history_of(seed)
    for _ in history.play(STEPS):
        check_that_no_wake_up_was_missed(history)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_waiting_workload_has_a_reason_and_no_running_one_has(seed):
    history = history_of(seed)
    for _ in history.play(STEPS):
        for workload in history.cluster.workloads.values():
            waits = (
                workload.waiting_tasks
                or workload.blocked
                or any(grant in history.cluster.incomplete_groups for grant in workload.grants or ())
            )
            explanation = explain(history.cluster, workload.id)
            assert bool(explanation["reason"]) == bool(waits), workload.id
