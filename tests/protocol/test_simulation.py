"""The whole protocol under seeded faults. COHORTQ_SEEDS sets how many seeds are tried."""

import os
import re

import pytest

from cohortq.projections.state.node_index import Nodes
from cohortq.services.intake import node_reports as reports
from cohortq.services.intake import receive as intake
from cohortq.services.lifecycle import launch, silence
from cohortq.services.node.machine import Machine
from cohortq.services.passes.triggers import Triggers
from cohortq.workers.scheduler import commit
from tests.protocol.audit import Broken
from tests.protocol.world import simulate

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 300)))
SEEDS_IN_TEST = 50
SEEDS_IN_CI = range(300)
SEEDS_TO_FIND_A_BUG = range(1500)  # The rarest of the planted bugs shows in one seed of about 150.


@pytest.mark.parametrize("first", SEEDS[::SEEDS_IN_TEST])
def test_the_invariants_hold_under_faults_and_all_work_ends_after_them(first):
    for seed in SEEDS[first : first + SEEDS_IN_TEST]:
        assert not simulate(seed).audit.cluster.workloads


def test_a_seed_always_gives_the_same_log():
    assert simulate(1).audit.log == simulate(1).audit.log != simulate(2).audit.log


def test_the_seeds_reach_every_part_of_the_protocol():
    unseen = {"lease.extended", "lease.returned", "workload.preempted", "grant.cleared", "node.lost", "client.left"}
    unseen |= {"bundle.committed", "bundle.refused", "bundle.placed", "task.requeued", "pass.paused"}
    unseen |= {"node.unreachable", "node.reachable", "grant.awaited", "grant.reinstated", "node.maintenance_began"}
    for seed in SEEDS_IN_CI:
        unseen -= {event["type"] for event in simulate(seed).audit.events}
        if not unseen:
            break
    assert not unseen


def assert_found(symptom):
    with pytest.raises(Broken, match=rf"Seed \d+ failed at .*({symptom})"):
        for seed in SEEDS_TO_FIND_A_BUG:
            simulate(seed)


def test_it_finds_a_commit_that_is_not_fenced(monkeypatch):
    unfenced, checks = re.subn(r"return '.*'", "", commit._COMMIT.replace("' end", "'\nend"))
    assert checks
    monkeypatch.setattr(commit, "_COMMIT", unfenced)
    assert_found("wrote to the log after it was deposed|A script failed halfway")


def test_it_finds_a_report_that_is_not_checked_against_its_attempt(monkeypatch):
    def credit_the_present_attempt(cluster, report, incarnation):
        if "indexes" in report and report["grant"] not in cluster.grants:
            for grant in cluster.grants.values():
                if (report["workload"], report["indexes"][0]) in grant.tasks and grant.launched:
                    report = report | {"grant": grant.id}
                    incarnation = grant.placements[0].node.incarnation
        return reports.facts_of_report(cluster, report, incarnation)

    monkeypatch.setattr(intake, "facts_of_report", credit_the_present_attempt)
    assert_found("an exit that it never had")


def test_it_finds_a_missed_wake_up(monkeypatch):
    def free_all_but_room(triggers, grant, cause):
        released(triggers, grant, cause)
        triggers.room_freed.clear()

    released = Triggers.released
    monkeypatch.setattr(Triggers, "released", free_all_but_room)
    assert_found("nothing woke it|wait for ever")


def test_it_finds_a_start_that_does_not_wait_for_its_victims_to_exit(monkeypatch):
    monkeypatch.setattr(launch, "must_await_exit", lambda cluster, queue, spots: False)
    assert_found("runs more than its|shares a GPU")


def test_it_finds_a_patience_that_does_not_grow_with_a_job_s_age(monkeypatch):
    def only_the_least(cluster, workload):
        return (patience_bounds(cluster, workload)[0],) * 2

    patience_bounds = silence.patience_bounds
    monkeypatch.setattr(silence, "patience_bounds", only_the_least)
    assert_found("loses job .* before its patience ran out")


def test_it_finds_a_guard_that_is_given_too_little_patience(monkeypatch):
    monkeypatch.setattr(launch, "patience_bounds", lambda cluster, workload: (2, 2))
    assert_found("A guard ended job")


def test_it_finds_a_scheduler_that_ignores_what_a_new_worker_adopted(monkeypatch):
    monkeypatch.setattr(Nodes, "taken_over_by", lambda nodes, join: None)
    assert_found("loses job .* before its patience ran out")


def test_it_finds_a_node_that_keeps_what_the_scheduler_gave_up(monkeypatch):
    monkeypatch.setattr(Machine, "_discard", lambda machine, launches, why: None)
    assert_found("runs more than its|shares a GPU")


def test_it_finds_a_start_on_a_gpu_that_a_killed_process_still_has(monkeypatch):
    monkeypatch.setattr(Machine, "_has_its_gpus", lambda machine, launch: True)
    assert_found("shares a GPU")
