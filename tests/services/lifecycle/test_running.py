"""Requeueing running tasks, and sending them signals."""

import pytest

from tests.services.stories import Story


def started(name="train", **fields):
    story = Story(n1={"cpu": 2})
    story.submit(name, user="ann", **fields)
    for grant in list(story.job(name).grants.values()):
        [(workload, index)] = grant.tasks
        story.report("n1", type="task.started", grant=grant.id, workload=workload, indexes=[index])
    return story


@pytest.mark.parametrize("end", [{"exit_code": 143, "ending": "stopped"}, {"exit_code": 255}, {"exit_code": 0}])
def test_a_requeued_job_starts_again_at_no_cost_however_it_exits(end):
    story = started(restarts=0, signal="USR1")
    story.submit("next", after="train")
    story.publish(type="workload.requeued", workload="train")
    assert story.orders == {"n1": [{"order": "stop", "grant": story.grant("train").id}]}  # It isn't warned again.
    story.finish("train", **end)
    [requeued], [admitted] = story.logged("task.requeued"), story.logged("workload.admitted")
    assert "spends" not in requeued
    assert (admitted["workload"], admitted["attempt"]) == (story.job("train").id, 2)


def test_one_task_can_be_requeued_and_one_that_waits_goes_on_waiting():
    story = started(array="0-2")
    story.publish(type="workload.requeued", workload="train[1]")
    assert [[*grant.tasks] for grant in story.cluster.exiting.values()] == [[(story.job("train").id, 1)]]
    story.publish(type="workload.requeued", workload="train[2]")
    assert "goes on waiting" in story.receipt["notices"][0] and not story.events


def test_a_signal_goes_to_the_tasks_that_run():
    story = started(array="0-2")
    story.publish(type="workload.signalled", workload="train", signal="sigusr1")
    assert [(order["signal"], order["indexes"]) for order in story.orders["n1"]] == [("USR1", [0]), ("USR1", [1])]
    story.publish(type="workload.signalled", workload="train[2]", signal=15)
    assert "no process to signal" in story.receipt["error"]
    story.publish(type="workload.signalled", workload="train", signal="USR9")
    assert "is not a signal" in story.receipt["error"]


@pytest.mark.parametrize("asked", [{"type": "workload.requeued"}, {"type": "workload.signalled", "signal": "HUP"}])
def test_another_user_s_job_needs_force(asked):
    story = started()
    story.publish(**asked, workload=story.job("train").id, user="bob")
    assert "belongs to ann" in story.receipt["error"]
    story.publish(**asked, workload=story.job("train").id, user="bob", force=True)
    assert story.orders["n1"]


def test_a_requeue_in_a_lease_runs_none_of_its_finished_neighbours_again():
    story = Story(n1={"cpu": 1})
    story.submit("sweep", array="0-4")
    story.finish("sweep", seconds=0.001)
    about = {"grant": story.grant("sweep").id, "workload": story.job("sweep").id}
    story.publish(type="workload.requeued", workload="sweep[1]")
    story.report("n1", type="task.finished", indexes=[1, 2], exit_code=0, seconds=0.002, **about)
    story.report("n1", type="task.finished", indexes=[3], exit_code=0, **about)
    story.report("n1", type="task.finished", indexes=[4], exit_code=None, ending="stopped", **about)
    assert list(story.job("sweep").unfinished_tasks().indexes()) == [1, 4]


@pytest.mark.parametrize("end", [{"exit_code": 143, "ending": "stopped"}, {"exit_code": 0}])
def test_a_later_task_of_a_lease_is_requeued_at_no_cost_if_its_node_has_begun_it(end):
    story = Story(n1={"cpu": 1})
    story.submit("sweep", array="0-4")
    story.finish("sweep", seconds=0.001)
    about = {"grant": story.grant("sweep").id, "workload": story.job("sweep").id}
    story.publish(type="workload.requeued", workload="sweep", indexes=[2, 3])
    assert story.orders["n1"] == [{"order": "stop", "indexes": [2, 3], **about}]
    story.report("n1", type="task.finished", indexes=[1], exit_code=0, **about)
    story.report("n1", type="task.finished", indexes=[2], **end, **about)
    [requeued] = story.logged("task.requeued")
    assert requeued["reason"] == "It was requeued on request." and "spends" not in requeued
    story.report("n1", type="lease.returned", indexes=[3, 4], **about)
    assert list(story.job("sweep").unfinished_tasks().indexes()) == [2, 3, 4]


def test_a_job_that_reads_from_its_caller_is_not_requeued():
    story = started(stdin=True)
    story.publish(type="workload.requeued", workload="train")
    assert "its input isn't stored" in story.receipt["error"]


def test_a_task_that_was_yet_to_be_launched_when_its_array_was_requeued_keeps_its_outcome():
    story = Story(n1={"cpu": 2})
    story.submit("slow-to-exit")
    story.submit("sweep", array="0-1")
    story.publish(type="workload.cancelled", workload="slow-to-exit")
    story.publish(type="workload.requeued", workload="sweep")
    exiting, _, unlaunched = story.cluster.grants.values()
    report = {"type": "task.finished", "exit_code": 0}
    story.report("n1", **report, grant=exiting.id, workload=exiting.workload, indexes=[0])
    story.report("n1", **report, grant=unlaunched.id, workload=unlaunched.workload, indexes=[1])
    assert story.job("sweep").unfinished == 1
