"""What a leader makes of its inbox, on fakeredis."""

import orjson
import pytest

from cohortq.events import limits
from cohortq.events.codec import Position
from cohortq.events.limits import NESTING
from cohortq.events.requests import REQUESTS
from cohortq.projections.state.cluster import Cluster
from cohortq.services import scheduler
from cohortq.workers.access.history import LiveHistory, latest_state
from cohortq.workers.scheduler import leader as leading
from cohortq.workers.scheduler.election import Term
from cohortq.workers.scheduler.inbox import Inboxes


def job(name):
    return orjson.dumps({"type": "workload.submitted", "name": name, "command": ["true"]})


def served(link, *entries):
    """The names that were accepted, and the reasons for what was rejected."""
    for fields in entries:
        link.redis.xadd(link.keys.inbox, fields)
    term = Term(link, "a")
    term.claim()
    leader, inboxes = leading.Leader(term, Cluster(), Position()), Inboxes(link)
    while burst := inboxes.take(block_s=0):
        leader.serve(1.0, burst)
    assert link.redis.xlen(link.keys.inbox) == 0
    log = list(LiveHistory(link).events())
    return (
        [event["name"] for event in log if event["type"] == "workload.submitted"],
        [event["reason"] for event in log if event["type"] == "event.rejected"],
    )


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"other": "x"}, "no field named event"),
        ({"event": "{"}, "JSON"),
        ({"event": b"\xff"}, "JSON"),
        ({"event": "[" * 1025 + "]" * 1025}, "depth"),
        ({"event": "[" + "0," * limits.EVENTS_IN_MESSAGE + "0]"}, "the limit is 10,000"),
        ({"event": "7"}, "object"),
        ({"event": "{", "sender": b"\xff", "reply": "1", "number": "9" * 5000}, "JSON"),
    ],
)
def test_an_unreadable_entry_is_rejected_and_harms_no_other(fake_link, fields, reason):
    names, [rejection] = served(fake_link, {"event": job("before")}, fields, {"event": job("after")})
    assert names == ["before", "after"]
    assert reason in rejection


@pytest.mark.parametrize("brackets", [("[", "]"), ('{"a":', "}")])
def test_an_event_nested_to_the_limit_is_rejected_for_its_field(fake_link, brackets):
    deep = brackets[0] * (NESTING - 2) + "1" + brackets[1] * (NESTING - 2)
    events = [
        f'{{"type":"{kind}","{field}":{value}}}'
        for kind, model in REQUESTS.items()
        for field in model.model_fields.keys() - {"type"}
        for value in (deep, f"[{deep}]", f'{{"a":{deep}}}')
    ]
    _, rejections = served(fake_link, *({"event": event} for event in events))
    assert len(rejections) == len(events)
    assert [reason for reason in rejections if "bug" in reason or "nests" in reason] == []


@pytest.mark.parametrize("depth", [NESTING, 1000])
def test_an_event_nested_past_the_limit_is_rejected_and_harms_no_other_of_its_entry(fake_link, depth):
    deep = b'{"type":"workload.submitted","resources":%b}' % (b"[" * depth + b"]" * depth)
    names, [rejection] = served(fake_link, {"event": b"[%b,%b]" % (deep, job("after"))})
    assert names == ["after"]
    assert "64 deep" in rejection


def test_an_entry_past_the_size_limit_is_rejected(fake_link, monkeypatch):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 100)
    names, [rejection] = served(fake_link, {"event": job("x" * 100)}, {"event": job("small")})
    assert names == ["small"]
    assert "the limit is 100" in rejection


def test_an_entry_that_the_core_fails_on_is_rejected_and_leaves_no_trace(fake_link, monkeypatch):
    def failing_late(pass_, message, bounded, receive=scheduler.receive):
        receipts = receive(pass_, message, bounded)
        if message.events[0]["name"] == "poison" and not message.fault:
            raise KeyError("a bug")
        return receipts

    monkeypatch.setattr(scheduler, "receive", failing_late)
    entries = [{"event": job(name), "sender": name, "number": 1, "reply": 1} for name in ("a", "b", "c", "poison", "d")]
    names, [rejection] = served(fake_link, *entries)
    assert names == ["a", "b", "c", "d"]
    [(_, mail)] = fake_link.redis.xrange(fake_link.keys.mailbox("poison"))
    assert orjson.loads(mail[b"mail"])[0]["receipts"] == [{"error": rejection}]


class Done(Exception):
    pass


class WatchThatEndsTheTerm:
    node_timeout_s = 10

    def sweep(self, *_):
        raise Done


def test_an_external_job_that_ended_in_time_while_no_scheduler_ran_does_not_time_out(fake_link):
    def send(at_s, *events):
        fake_link.redis.xadd(fake_link.keys.inbox, {"event": orjson.dumps(events)}, f"{at_s * 1000}-0")

    external = {"type": "workload.submitted", "external": True, "time": 10}
    send(1, external | {"name": "reported"}, external | {"name": "silent"})
    (term := Term(fake_link, "first")).claim()
    leading.Leader(term, Cluster(), Position()).serve(1.0, Inboxes(fake_link).take(block_s=0))
    term.resign()
    send(5, {"type": "task.finished", "workload": "reported"})

    (term := Term(fake_link, "long after both time limits")).claim()
    leader = leading.Leader(term, *latest_state(fake_link))
    with pytest.raises(Done):
        leader.lead(WatchThatEndsTheTerm())
    assert {each.name: each.outcome for each in latest_state(fake_link)[0].ended.values()} == {
        "reported": "succeeded",
        "silent": "failed",
    }


def test_the_clock_never_runs_behind_the_log():
    assert leading.Clock(not_before=4e12).now() >= 4e12


def test_an_entry_that_weighs_too_much_is_rejected_whole(fake_link):
    gangs = [{"type": "workload.submitted", "command": ["true"], "replicas": limits.BUNDLES}] * 30
    accepted, [rejection] = served(fake_link, {"event": orjson.dumps(gangs)})
    assert not accepted and "the limit is 1,100,000. Split its events" in rejection


def test_a_burst_that_is_too_much_for_one_pass_is_served_in_several(fake_link, monkeypatch):
    monkeypatch.setattr("cohortq.services.passes.current.WORK_IN_STAGE", 1)
    assert served(fake_link, *({"event": job(name)} for name in "abc")) == (["a", "b", "c"], [])
    log = LiveHistory(fake_link).events()
    assert len({event["pass"] for event in log if event["type"] == "workload.submitted"}) == 3
