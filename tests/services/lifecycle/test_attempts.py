"""Retries, restarts, preemption and leases."""

import pytest

from tests.services.histories import manifest
from tests.services.stories import Story

LAB = {
    "owner": {"cohort": "lab", "quota": {"cpu": 4}, "reclaim": True},
    "guest": {"cohort": "lab", "quota": {"cpu": 0}},
}


def test_a_failure_spends_retries_and_a_lost_process_restarts():
    story = Story(n1={"cpu": 1})
    story.submit("job", retries=1, restarts=1)
    story.finish("job", 1)
    story.finish("job", None, ending="lost")
    story.finish("job", None, ending="node_fault")
    assert story.logged("workload.admitted")[0]["attempt"] == 3
    story.finish("job", 5)
    assert (story.outcome("job"), story.logged("workload.ended")[0]["exit_code"]) == ("failed", 5)


def test_a_report_of_an_earlier_attempt_is_dropped():
    story = Story(n1={"cpu": 1})
    story.submit("job", retries=1)
    first = story.grant("job")
    story.finish("job", 1)
    story.report("n1", type="task.finished", grant=first.id, workload=first.workload, indexes=[0], exit_code=0)
    assert story.events == [] and story.job("job").granted


def reclaimed(**fields):
    story = Story(LAB, n1={"cpu": 4})
    story.submit("borrower", queue="guest", resources={"cpu": 4}, **fields)
    story.submit("claimant", queue="owner", resources={"cpu": 2})
    return story


def test_a_victim_s_room_is_held_for_its_preemptor_until_it_has_exited():
    story = reclaimed()
    assert [order["order"] for order in story.orders["n1"]] == ["stop"]
    story.submit("latecomer", queue="owner", resources={"cpu": 2})
    assert story.orders == {} and story.logged("workload.preempted") == []
    story.finish("borrower", 143, ending="stopped")
    assert [order["grant"] for order in story.orders["n1"]] == [story.grant("claimant").id, story.grant("latecomer").id]
    assert "spends" not in story.logged("task.requeued")[0]


def test_a_victim_that_saves_its_work_and_exits_with_0_still_runs_again():
    story = reclaimed()
    story.finish("borrower", 0, ending="stopped")
    assert story.job("borrower").waiting_tasks == 1


def test_a_victim_that_had_finished_anyway_keeps_its_outcome():
    story = reclaimed()
    story.finish("borrower", 0)
    assert story.outcome("borrower") == "succeeded"


def test_a_victim_with_no_restarts_fails():
    story = reclaimed(restarts=0)
    story.finish("borrower", 143, ending="stopped")
    assert story.outcome("borrower") == "failed"


def test_work_is_safe_from_preemption_for_its_queue_s_minimum_run_time():
    story = Story({**LAB, "guest": LAB["guest"] | {"min_run_time": "5m"}}, n1={"cpu": 4})
    story.submit("borrower", queue="guest", resources={"cpu": 4})
    story.submit("claimant", queue="owner")
    assert story.logged("workload.preempted") == []
    story.reach_deadline()
    assert story.now == 300 and story.logged("workload.preempted")


def test_a_queue_that_preempts_does_so_for_room_on_a_node_too():
    story = Story({"q": {"preempt": True}}, n1={"cpu": 2})
    story.submit("old", queue="q")
    story.submit("young", queue="q")
    story.submit("urgent", queue="q", priority=1)
    assert [event["workload"] for event in story.logged("workload.preempted")] == [story.job("young").id]


def test_draining_moves_work_but_spares_what_must_not_start_twice():
    story = Story(n1={"cpu": 2})
    story.submit("movable")
    story.submit("once", restarts=0)
    story.publish(type="node.cordoned", node="n1", drain=True)
    assert [event["workload"] for event in story.logged("grant.stopped")] == [story.job("movable").id]


def test_a_failed_dependency_fails_a_long_chain_and_says_so():
    story = Story(n1={"cpu": 1})
    story.submit("step0")
    link = {"type": "workload.submitted", "command": ["true"]}
    story.send([link | {"name": f"step{number + 1}", "after": f"step{number}"} for number in range(2000)])
    story.finish("step0", 1)
    assert story.cluster.workloads == {}
    assert story.logged("workload.ended")[1]["reason"] == "It was to run after step0, which failed."


def leased(seconds=0.002, **fields):
    story = Story(n1={"cpu": 1, "gpu": 1})
    story.submit("array", array="0-999", **fields)
    story.finish("array", seconds=seconds)
    return story


@pytest.mark.parametrize(("seconds", "tasks"), [(0.002, 101), (0.04, 6), (1, 1)])
def test_a_lease_s_length_follows_observed_durations(seconds, tasks):
    story = leased(seconds)
    assert story.orders["n1"][0]["tasks"][0]["indexes"] == list(range(1, 1 + tasks))
    assert story.free() == {"n1": 0}


@pytest.mark.parametrize("fields", [{"restarts": 0}, {"resources": {"gpu": 1}}])
def test_some_work_is_never_leased(fields):
    assert leased(**fields).logged("lease.extended") == []


def test_the_tasks_of_a_lost_lease_run_again_one_by_one_and_only_the_first_spends_a_restart():
    story = leased()
    story.kill("n1")
    assert [(len(event["indexes"]), event.get("spends")) for event in story.logged("task.requeued")] == [
        (1, "restart"),
        (100, None),
    ]
    story.report("n2", type="node.joined", node="n2", resources={"cpu": 1})
    assert len(story.grant("array").tasks) == 1


def test_returned_tasks_wait_again_with_nothing_spent():
    story = leased()
    grant = story.grant("array")
    story.report("n1", type="lease.returned", grant=grant.id, workload=grant.workload, indexes=list(range(2, 102)))
    story.finish("array", seconds=60)
    [admitted] = story.logged("workload.admitted")
    assert (admitted["index"], admitted["attempt"], story.logged("lease.extended")) == (2, 1, [])


def test_cancelling_one_task_of_a_lease_leaves_the_others():
    story = leased()
    story.publish(type="workload.cancelled", workload="array", indexes=[5, 500])
    assert story.orders["n1"] == [
        {"order": "stop", "grant": story.grant("array").id, "workload": story.job("array").id, "indexes": [5]}
    ]
    assert story.job("array").unfinished == 997


def test_cancelling_only_unstarted_tasks_spares_a_lease_until_its_node_returns_them():
    story = leased()
    grant = story.grant("array")
    story.publish(type="workload.cancelled", workload="array", indexes=[1, 5, 500], only_unstarted=True)
    assert [event["indexes"] for event in story.logged("task.ended")] == [[500]] and not story.orders.get("n1")
    story.report("n1", type="lease.returned", grant=grant.id, workload=grant.workload, indexes=list(range(2, 102)))
    story.publish(type="workload.cancelled", workload="array", indexes=[1, 5], only_unstarted=True)
    assert [event["indexes"] for event in story.logged("task.ended")] == [[5]]


def test_an_array_s_throttle_holds():
    story = Story(n1={"cpu": 8})
    story.submit("array", array="0-99%3")
    story.finish("array", seconds=0.001)
    assert story.job("array").granted == 3


def test_a_start_that_is_reported_after_its_stop_leaves_no_end_for_reservations_to_count_on():
    story = Story(n1={"cpu": 1})
    story.submit("job", time=60)
    job, grant = story.job("job"), story.grant("job")
    story.publish(type="node.cordoned", node="n1", drain=True)
    story.report("n1", type="task.started", grant=grant.id, workload=job.id, indexes=[0])
    assert grant.stopped and story.logged("task.started")
    assert not story.cluster.grants_with_limit


def test_cancelling_a_task_that_was_never_launched_lets_the_next_under_its_throttle():
    story = Story(n1={"cpu": 1})
    story.submit("exiting")
    story.publish(type="workload.cancelled", workload="exiting")
    story.submit("array", array="0-2%1")
    assert story.grant("array").awaiting_exit
    story.publish(type="workload.cancelled", workload="array", indexes=[0])
    assert story.job("array").granted == 1


@pytest.mark.parametrize("stop", ["None", "Hold"])
def test_a_grant_that_waited_for_an_exit_becomes_no_lease_if_its_queue_was_held_meanwhile(stop):
    def apply_stop(policy):
        spec = {"clusterQueue": "default", "stopPolicy": policy}
        story.publish(type="quotas.applied", manifests=[manifest("LocalQueue", "door", spec)])

    story = Story(n1={"cpu": 1})
    apply_stop("None")
    story.submit("quick", queue="door")
    story.submit("slow-to-exit", queue="door", time="1h")
    story.submit("sweep", queue="door", array="0-9")
    story.finish("quick", seconds=0.001)
    exiting = story.grant("slow-to-exit")
    story.publish(type="workload.cancelled", workload="slow-to-exit")
    apply_stop(stop)
    story.report("n1", type="task.finished", grant=exiting.id, workload=exiting.workload, indexes=[0], exit_code=143)
    assert story.job("sweep").granted == (10 if stop == "None" else 1)
