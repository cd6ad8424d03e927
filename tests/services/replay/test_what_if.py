import os
import random

import pytest

from cohortq.cli.render.comparison import comparison_text
from cohortq.events.errors import Refused
from cohortq.events.files.documents import parse_documents
from cohortq.projections.fold import fold
from cohortq.projections.state.cluster import Cluster
from cohortq.services.replay.whatif import Overrides, overrides_in, what_if
from cohortq.services.simulation import Run
from tests.logs import BEGAN_AT, STRATEGIES, export, job, new_cluster, random_log, read_back
from tests.services.histories import HistoryWithMaintenance, RandomHistory

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 60)))


def recorded(*jobs, quota=1, cpus=4, run_s=10, until_s=None):
    virtual = new_cluster(run_of=lambda workload, index: Run(run_s))
    virtual.publish({"type": "quotas.applied", "queues": {"a": {"quota": {"cpu": quota}}}})
    virtual.join("n1", {"cpu": cpus})
    virtual.publish(*(each | {"queue": "a"} for each in jobs))
    virtual.advance(*[virtual.now + until_s] if until_s else [])
    return virtual


def compared(virtual, text):
    comparison = what_if(Cluster(), read_back(virtual.events), overrides_in(parse_documents(text, "other.yaml")))
    return comparison["happened"]["queues"]["a"], comparison["what_if"]["queues"]["a"]


@pytest.mark.parametrize("seed", range(12))
def test_with_nothing_changed_the_rerun_is_what_happened(seed):
    pick = random.Random(seed).choice
    runs = {}
    virtual = new_cluster(
        run_of=lambda workload, index: runs.setdefault((workload.id, index), Run(pick((3, 11, 29)), pick((0, 0, 1))))
    )
    queue = {"cohort": "lab", "quota": {"cpu": 4}, "reclaim": True, "preempt": True}
    virtual.publish(
        {"type": "quotas.applied", "queues": {name: queue | {"strategy": pick(STRATEGIES)} for name in "ab"}}
    )
    virtual.join("n1", {"cpu": 4})
    virtual.join("n2", {"cpu": 4})
    for number in range(40):
        more = pick([{}, {"array": "0-3"}, {"replicas": 2}, {"retries": 1}, {"time": 20}, {"priority": 5}])
        virtual.publish(job(f"j{number}", queue=pick("ab"), resources={"cpu": pick((1, 2, 3))}, **more))
        virtual.advance(virtual.now + pick((0.125, 2.125, 9.125)))
    virtual.advance()

    comparison = what_if(Cluster(), read_back(virtual.events), Overrides())

    assert comparison["same_order"]
    assert comparison["what_if"] == comparison["happened"]


class HistoryWithoutTies(RandomHistory):
    """As on real nodes, no two tasks end at the same instant, and attempts differ in length."""

    def __init__(self, seed):
        super().__init__(seed)
        self.virtual.advance(BEGAN_AT)

    def _run_of(self, workload, index):
        chance = random.Random(f"{self.seed} {workload.id} {index} {workload.attempts_of(index).attempts}")
        return Run(chance.uniform(0, chance.choice([0.02, 5, 100, 2000])), chance.choice([0, 0, 0, 1]))

    def _finish(self):
        self._cancel()


class MaintenanceWithoutTies(HistoryWithoutTies, HistoryWithMaintenance):
    def _renew(self):
        """A rerun plays no renewal, so Backfill would see other limits."""


@pytest.mark.parametrize("seed", SEEDS)
def test_with_nothing_changed_cancellations_preemptions_and_lost_nodes_are_played_as_they_happened(seed):
    history = HistoryWithoutTies(seed) if seed % 3 else MaintenanceWithoutTies(seed)
    for _ in history.play(60):
        history.virtual.advance(history.virtual.now + history.random.uniform(0, 2))

    comparison = what_if(Cluster(), read_back(history.virtual.events), Overrides())

    assert comparison["same_order"]
    assert comparison["what_if"] == comparison["happened"]


@pytest.mark.parametrize("seed", range(6))
def test_any_history_can_be_rerun_from_any_point_under_other_quotas_and_nodes(seed):
    events = random_log(seed)
    cut = events[len(events) * (seed % 3) // 4]["pass"] - 1
    changes = overrides_in(parse_documents("{queues: {a: {quota: {cpu: 3}}}, nodes: {n1: null, n9: {cpu: 5}}}", "f"))

    comparison = what_if(fold(events[:cut]), events[cut:], changes)

    assert sum(queue["started"] for queue in comparison["what_if"]["queues"].values()) > 0


def test_quotas_that_apply_from_the_start_add_nothing_to_what_the_nodes_had():
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.join("n1", {"cpu": 1})
    virtual.publish(job("early"))
    virtual.advance()
    virtual.join("n2", {"gpu": 2})
    virtual.publish({"type": "quotas.applied", "queues": {"a": {"quota": {"gpu": 2}}}})
    virtual.publish(job("late", queue="a", resources={"gpu": 1}))
    virtual.advance()

    happened, rerun = compared(virtual, "queues: {a: {quota: {gpu: 2}}}")

    assert happened["utilisation"] == rerun["utilisation"] == {"gpu": 0.5}


def test_more_quota_shortens_waits_and_raises_utilisation():
    happened, rerun = compared(recorded(job("array", array="0-3")), "queues: {a: {quota: {cpu: 4}}}")
    assert (happened["mean_wait_s"], happened["worst_wait_s"], happened["utilisation"]) == (15, 30, {"cpu": 0.25})
    assert (rerun["mean_wait_s"], rerun["worst_wait_s"], rerun["utilisation"]) == (0, 0, {"cpu": 1})


def test_work_goes_on_past_the_end_of_the_log_though_its_nodes_then_left():
    virtual = recorded(job("array", array="0-3"), quota=4)
    virtual.kill("n1")
    _, rerun = compared(virtual, "queues: {a: {quota: {cpu: 1}}}")
    assert (rerun["started"], rerun["worst_wait_s"]) == (4, 30)


@pytest.mark.parametrize(
    "nodes", ["{n2: {cpu: 1}}", "{n1: {resources: {cpu: 2}}}", "[{name: n2, resources: {cpu: 1}}]"]
)
def test_nodes_can_be_added_or_resized(nodes):
    happened, rerun = compared(recorded(job("x"), job("y"), quota=4, cpus=1), f"nodes: {nodes}")
    assert (happened["worst_wait_s"], rerun["worst_wait_s"]) == (10, 0)


def test_preemptions_are_counted():
    virtual = recorded(job("low"), until_s=1)
    virtual.publish(job("high", queue="a", priority=9))
    virtual.advance()
    happened, rerun = compared(virtual, "queues: {a: {quota: {cpu: 1}, preempt: true}}")
    assert (happened["preemptions"], rerun["preemptions"], rerun["worst_wait_s"]) == (0, 1, 0)


def test_a_job_that_was_cancelled_as_it_ran_gets_that_much_time_however_late_it_starts():
    virtual = recorded(job("x"), job("cancelled"), job("z", resources={"cpu": 1}), quota=3, until_s=4)
    virtual.publish({"type": "workload.cancelled", "workload": "cancelled"})
    virtual.advance()
    _, rerun = compared(virtual, "queues: {a: {quota: {cpu: 1}}}")
    assert rerun["worst_wait_s"] == 10 + 4


def test_a_job_that_never_started_may_start_under_more_quota():
    virtual = recorded(job("small"), job("large", resources={"cpu": 2}))
    assert [side["never_started"] for side in compared(virtual, "queues: {a: {quota: {cpu: 1}}}")] == [1, 1]
    assert [side["never_started"] for side in compared(virtual, "queues: {a: {quota: {cpu: 3}}}")] == [1, 0]


def test_a_job_that_arrived_as_the_log_ended_gets_its_chance():
    virtual = recorded(job("running"), until_s=1)
    virtual.publish(job("waiting", queue="a"))
    assert [side["started"] for side in compared(virtual, "queues: {a: {quota: {cpu: 1}}}")] == [1, 1]
    assert [side["started"] for side in compared(virtual, "queues: {a: {quota: {cpu: 2}}}")] == [1, 2]


def test_a_job_that_was_cancelled_after_its_preemption_does_not_come_back():
    virtual = recorded(job("low"), until_s=1)
    virtual.publish({"type": "quotas.applied", "queues": {"a": {"quota": {"cpu": 1}, "preempt": True}}})
    virtual.publish(job("high", queue="a", priority=9))
    virtual.advance(virtual.now + 1)
    virtual.publish({"type": "workload.cancelled", "workload": "low"})
    virtual.advance()
    assert what_if(Cluster(), read_back(virtual.events), Overrides())["same_order"]


def test_a_job_that_was_cancelled_as_it_ran_is_no_success_to_its_dependants():
    virtual = recorded(job("x"), job("cancelled"), job("next", after=["cancelled"]), until_s=14)
    virtual.publish({"type": "workload.cancelled", "workload": "cancelled"})
    assert [side["started"] for side in compared(virtual, "queues: {a: {quota: {cpu: 4}}}")] == [2, 2]


@pytest.mark.parametrize(
    ("waits", "worst_wait_s"),
    [({}, 0), ({"after_any": "first"}, 10), ({"after_each": "first"}, 10), ({"begin": "in 15s"}, 15)],
)
def test_with_more_quota_a_job_still_waits_for_its_dependencies_and_its_time(waits, worst_wait_s):
    virtual = recorded(job("first", array="0-1"), job("next", array="0-1", **waits))
    happened, rerun = compared(virtual, "queues: {a: {quota: {cpu: 4}}}")
    assert (happened["worst_wait_s"], rerun["worst_wait_s"]) == (30, worst_wait_s)


def test_a_node_that_stays_for_longer_work_does_not_join_twice():
    virtual = recorded(job("array", array="0-3"), quota=4)
    virtual.kill("n1")
    virtual.join("n1", {"cpu": 4})
    _, rerun = compared(virtual, "queues: {a: {quota: {cpu: 1}}}")
    assert (rerun["started"], rerun["worst_wait_s"]) == (4, 30)


def test_a_group_is_held_for_as_long_as_it_was_however_late_it_starts():
    virtual = recorded(job("x"), job("group", command=None, reserve=True), job("z"), quota=3, until_s=4)
    virtual.publish({"type": "workload.cancelled", "workload": "group"})
    virtual.advance()
    _, rerun = compared(virtual, "queues: {a: {quota: {cpu: 1}}}")
    assert (rerun["started"], rerun["worst_wait_s"]) == (3, 10 + 4)


def test_cohorts_that_form_a_cycle_are_refused():
    changes = Overrides({"cohorts": {"lab": {"parent": "lab", "quotas": [], "weight": 1000}}})
    with pytest.raises(Refused, match="cycle"):
        what_if(Cluster(), read_back(recorded(job("x")).events), changes)


def test_a_mistake_in_a_node_names_its_line():
    with pytest.raises(Refused, match=r"other.yaml, line 3.*cpu"):
        overrides_in(parse_documents("nodes:\n  n1: {cpu: 1}\n  n2: {cpu: many}\n", "other.yaml"))


def test_the_command_prints_both_sides_and_how_unfinished_jobs_are_treated(cli, tmp_path):
    log = export(tmp_path / "log.jsonl", recorded(job("array", array="0-3")).events)
    (tmp_path / "more.yaml").write_text("queues: {a: {quota: {cpu: 4}}}")
    said = cli("replay", log, "--with", "more.yaml").stdout
    assert all(words in said for words in ("happened", "what if", "30s", "100% cpu")) and "(0)" not in said


def test_an_added_node_with_a_taint_takes_no_work_that_does_not_tolerate_it():
    virtual = recorded(job("array", array="0-7"), quota=8)
    happened, tainted = compared(virtual, "nodes: {more: {resources: {cpu: 8}, taints: [spot]}}")
    _, plain = compared(virtual, "nodes: {more: {resources: {cpu: 8}}}")
    assert plain["worst_wait_s"] == 0 < tainted["worst_wait_s"] == happened["worst_wait_s"]


def test_removing_a_node_that_the_log_lacks_is_refused():
    with pytest.raises(Refused, match="n9"):
        compared(recorded(job("one")), "nodes: {n9: null}")


def test_a_rerun_that_starts_fewer_tasks_is_not_called_faster():
    changes = overrides_in(parse_documents("nodes: {n1: null}", "f"))
    comparison = what_if(Cluster(), read_back(recorded(job("array", array="0-3")).events), changes)
    assert "The work took 40s. 4 more of its tasks would never start" in comparison_text(comparison)


def test_a_node_that_returns_from_the_dead_is_not_taken_for_another():
    virtual = new_cluster()
    for name in ("n1", "n2"):
        virtual.join(name, {"cpu": 1})
    silence = [{"type": "node.unreachable", "silent_s": 10}, {"type": "node.lost", "reason": "it was silent"}]
    virtual.record(fact | {"node": "n2"} for fact in [*silence, {"type": "node.reachable"}])
    virtual.kill("n1")
    virtual.kill("n2")

    assert what_if(Cluster(), read_back(virtual.events), Overrides())["same_order"]


def test_a_node_that_a_new_worker_takes_over_has_what_that_one_offers():
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.join("n1", {"cpu": 1, "memory": "1Gi"}, boot="same")
    virtual.join("n1", {"cpu": 4}, boot="same", labels={"disk": "ssd"})
    virtual.publish(job("sweep", array="0-3", selector={"disk": "ssd"}))
    virtual.advance()

    comparison = what_if(Cluster(), read_back(virtual.events), Overrides())

    assert comparison["what_if"] == comparison["happened"]


def test_a_node_that_joined_before_the_logs_start_keeps_its_slots():
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.join("n1", {"cpu": 4}, slots={"tasks": 1, "zero_resource_tasks": 1})
    cut = len(virtual.events)
    virtual.publish(job("sweep", array="0-3"))
    virtual.advance()

    comparison = what_if(fold(virtual.events[:cut]), virtual.events[cut:], Overrides())

    assert comparison["what_if"] == comparison["happened"]


def test_a_shared_cluster_s_log_is_played_again_with_each_job_its_owner_s():
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.record([{**virtual.events[0], "seq": 2, "shared": True}])
    virtual.publish({"type": "quotas.applied", "queues": {"a": {"quota": {"cpu": 1}, "users": ["ann", "bob"]}}})
    virtual.join("n1", {"cpu": 4})
    for user in "ann", "bob", "cy":
        virtual.publish({"type": "user.identified", "name": user})
        virtual.send([job("first", queue="a", key="k"), job("next", queue="a", after="first")], "", user)
    virtual.advance()

    assert len(set(map(str, compared(virtual, "queues: {a: {quota: {cpu: 1}}}")))) == 1
    assert len(set(map(str, compared(virtual, "queues: {a: {quota: {cpu: 4}}}")))) == 2


@pytest.mark.parametrize("has_new_worker", [False, True])
def test_a_node_lacks_the_accounts_that_it_lacked_before_the_logs_start_until_it_has_a_new_worker(has_new_worker):
    virtual = new_cluster(run_of=lambda workload, index: Run(10))
    virtual.record([{**virtual.events[0], "seq": 2, "shared": True}])
    virtual.join("n1", {"cpu": 1})
    virtual.join("far", {"cpu": 1}, boot="same")
    virtual.record([{"type": "node.accounts_missing", "node": "far", "users": ["bob"]}])
    cut = len(virtual.events)
    virtual.publish(job("sweep", array="0-3", user="bob"))
    if has_new_worker:
        virtual.advance(virtual.now + 1)
        virtual.join("far", {"cpu": 1}, boot="same")
    virtual.advance()

    comparison = what_if(fold(virtual.events[:cut]), virtual.events[cut:], Overrides())

    assert comparison["what_if"] == comparison["happened"]
