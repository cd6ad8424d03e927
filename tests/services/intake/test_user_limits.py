"""One user of a shared cluster can't take all of the scheduler's memory, or of the log."""

import pytest

from cohortq.events import limits
from tests.logs import job
from tests.services.stories import Story


@pytest.fixture
def lab():
    return Story().share(ann=[], bob=[])


@pytest.mark.parametrize(
    ("limit", "most", "jobs", "words"),
    [
        ("WORKLOADS_OF_USER", 2, [{}, {"array": "0-999"}, {}], "2 unfinished jobs"),
        ("SHAPES_OF_USER", 2, [{}, {"time": 1}, {}, {"time": 2}], "2 different combinations"),
        ("BYTES_OF_USER", 20_000, [{"command": ["x" * 10_000]}] * 2, "bytes"),
        ("BYTES_OF_USER", 20_000, [{"inherited_env": {"A": "x" * 10_000}}] * 2, "bytes"),
        ("BYTES_OF_USER", 20_000, [{"command": ["echo", "{}"], "each": ["x"] * 200}] * 2, "bytes"),
        ("BYTES_OF_USER", 20_000, [{"command": None, "external": True, "held": True, "array": "0-29"}] * 2, "bytes"),
    ],
)
def test_a_user_at_a_limit_is_refused_until_some_work_ends_and_nobody_else_is(
    lab, monkeypatch, limit, most, jobs, words
):
    monkeypatch.setattr(limits, limit, most)
    events = [job("flood") | fields for fields in jobs]
    lab.by("ann").send(events)
    *accepted, refused = lab.receipts
    assert words in refused["error"] and "limit for one user" in refused["error"]
    lab.by("bob").send(events[-1:])
    assert "error" not in lab.receipt
    lab.by("ann").send(
        [*({"type": "workload.cancelled", "workload": each["workload"]} for each in accepted), events[-1]]
    )
    assert "error" not in lab.receipt


def test_a_flood_of_bad_events_is_answered_but_soon_no_longer_logged(lab, monkeypatch):
    monkeypatch.setattr(limits, "REJECTIONS_OF_USER", 3)
    lab.by("ann").send([{"type": "nonsense"}] * 10 + [job("good")])
    assert [("error" in receipt) for receipt in lab.receipts] == [True] * 10 + [False]
    *_, last = logged = lab.logged("event.rejected")
    assert len(logged) == 3 and last["reason"].endswith("no more of theirs are logged.")
    lab.by("bob").publish(type="nonsense")
    assert lab.logged("event.rejected")
    lab.now += limits.REJECTION_PERIOD_S
    lab.by("ann").publish(type="nonsense")
    assert lab.logged("event.rejected")


def test_what_is_remembered_of_one_user_s_ended_arrays_is_bounded_in_bytes(lab, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_OF_USER", 25_000)
    scattered = ",".join(str(number**2) for number in range(2, 40))
    for user, name in ("ann", "a"), ("bob", "b1"), ("bob", "b2"), ("bob", "b3"):
        lab.by(user).send([job(name, array=scattered), {"type": "workload.cancelled", "workload": name}])
    assert [*lab.cluster.names] == ["a", "b2", "b3"]


def test_a_user_can_change_a_job_that_has_no_owner_as_it_is_older_than_the_sharing():
    story = Story()
    story.submit("early", user="ann")
    story.share(ann=[]).by("ann").publish(type="workload.updated", workload="early", priority=-1, time="1h")
    assert story.job("early").shape.priority == -1
