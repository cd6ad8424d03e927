"""Records as Slurm shows jobs."""

import pytest

from cohortq.services.explain.explain import summary
from cohortq.slurm.jobs import STATES, slurm_jobs
from tests.projections.stage import Stage


def shown(stage):
    records = stage.projection().workloads(summary)
    return [(job.id.partition("_")[2], job.state, job.reason) for each in records for job in slurm_jobs(each, STATES)]


@pytest.fixture
def stage():
    stage = Stage()
    stage.join("n1", {"cpu": 2})
    return stage


def test_a_job_that_passes_its_limit_has_timed_out(stage):
    stage.submit(time=60)
    stage.wait(100)
    assert shown(stage) == [("", "TIMEOUT", "TimeLimit")]


def test_a_job_that_is_lost_with_its_node_has_a_reason_that_tools_know(stage):
    stage.submit(restarts=0)
    stage.kill("n1")
    stage.wait(1000)
    assert shown(stage) == [("", "NODE_FAIL", "NodeDown")]


def test_the_tasks_that_wait_share_a_line_and_the_others_have_one_each(stage):
    stage.submit("sweep", array="0-12:2%2")
    stage.tell("workload.cancelled", workload="sweep", indexes=[8])
    stage.wait(1)
    assert shown(stage) == [
        ("8", "CANCELLED", "None"),
        ("0", "RUNNING", "None"),
        ("2", "RUNNING", "None"),
        ("[4-6:2,10-12:2%2]", "PENDING", "JobArrayTaskLimit"),
    ]
