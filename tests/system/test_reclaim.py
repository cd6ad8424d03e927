"""A lender takes its quota back from real processes."""

import pytest

from tests.harness import eventually

LONG_THE_FIRST_TIME = "test -e began || { touch began; sleep 600; }"


@pytest.mark.parametrize("on_sigterm", ["-", "''"], ids=["heeds SIGTERM", "ignores SIGTERM"])
def test_a_lender_gets_its_quota_back_and_the_preempted_job_later_finishes(cluster, tmp_path, on_sigterm):
    lab, everything = {"cohort": "lab", "grace": 0.5}, {"cpu": 2}
    queues = {"lender": lab | {"quota": everything, "reclaim": True}, "borrower": lab}
    cluster.publish({"type": "quotas.applied", "queues": queues})
    script = f"trap {on_sigterm} TERM; {LONG_THE_FIRST_TIME}"
    borrowed = cluster.submit("sh", "-c", script, queue="borrower", resources=everything, chdir=str(tmp_path))
    eventually((tmp_path / "began").exists)

    owned = cluster.submit("true", queue="lender", resources=everything)

    assert [cluster.outcome(owned), cluster.outcome(borrowed)] == ["succeeded", "succeeded"]
    assert [(event["workload"], event["by"]) for event in cluster.events("workload.preempted")] == [(borrowed, owned)]
    assert [event["workload"] for event in cluster.events("task.finished")] == [borrowed, owned, borrowed]
