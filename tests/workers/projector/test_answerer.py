"""The projector answers from a fork of its state, and otherwise leaves the work to the asker."""

from contextlib import closing

import pytest

from cohortq.workers.access.history import present
from cohortq.workers.access.rpc import RpcClient
from cohortq.workers.projector import answerer
from tests.projections.stage import Stage

JOB = {"type": "workload.submitted", "command": ["true"], "time": 60}


@pytest.fixture
def stage(link):
    """Its log is in Redis, and its state is what a projector holds."""
    stage = Stage()
    stage.join("n1", {"cpu": 1})
    stage.publish(JOB, JOB | {"name": "second"})
    stage.write_to(link)
    with answerer.Answerer(link, lambda: stage.cluster):
        yield stage


def test_an_answer_needs_no_state_from_redis_and_leaves_the_projectors_as_it_was(link, stage, monkeypatch):
    monkeypatch.delattr(present, "latest_state")
    seq = stage.cluster.seq
    [wait] = present.dry_run_now(link, [JOB], with_waits=True)["waiting"].values()
    assert wait["place_in_line"] == 2
    assert present.standing_from_projector(link, "second")["place_in_line"] == 1
    assert (stage.cluster.seq, len(stage.cluster.workloads)) == (seq, 2)


def test_a_projector_that_is_behind_the_log_gives_no_stale_answer(link, stage, monkeypatch):
    monkeypatch.setattr(answerer, "CATCH_UP_S", 0)
    stage.cluster.seq -= 1
    assert present.standing_from_projector(link, "second") is None
    assert len(present.forecast_now(link)["starts"]) == 1


def test_a_question_that_makes_no_sense_harms_no_later_one(link, stage):
    with closing(RpcClient(link)) as client:
        asked = {"question": {"about": "forecast", "jobs": 7}, "seq": 0, "zone": "", "utc_offset_s": 0}
        assert client.ask_once(present.ANSWERER, asked).data == b""
    assert present.standing_from_projector(link, "nobody") is None
    assert present.standing_from_projector(link, "second")["reason"] == "nodes"
