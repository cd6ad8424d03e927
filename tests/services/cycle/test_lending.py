"""Whatever waits for a call lends it CPUs."""

import pytest

from cohortq.events import limits
from cohortq.events.reports import WORKER_IS_DRAINING
from cohortq.projections.snapshot.capture import capture
from cohortq.projections.snapshot.restore import restore
from cohortq.projections.state.workloads import Loan
from cohortq.projections.views.narration import Narrator
from cohortq.services.admission.backfill import UNTIMED_PASSING_S
from cohortq.services.cycle.lending import VAIN_WORK_OF_USER
from cohortq.services.explain.explain import explain
from cohortq.services.lifecycle import endings
from tests.services.stories import Story


def call(story, name, by=None, cpu=1, gpu=0, **fields):
    caller = {"caller": [story.job(by).id, 0]} if by else {}
    resources = {"cpu": cpu, "gpu": gpu}
    story.publish(
        type="workload.submitted", name=name, payload="p", context="c", resources=resources, **caller | fields
    )


def loans(story, name):
    borrowed, cluster = story.grant(name).borrowed or {}, story.cluster
    return {cluster.workloads[cluster.grants[each].workload].name: max(loan) / 1000 for each, loan in borrowed.items()}


def waits(story, name):
    return not story.job(name).grants


def why(story, name):
    return explain(story.cluster, story.job(name).id)["text"]


def used(story, queue="default"):
    return story.cluster.quotas.queues[queue].used["default", "cpu"] / 1000


@pytest.mark.parametrize(
    ("queue", "cpus"),
    [
        ({}, 1),
        ({"quota": {"cpu": 1}}, 8),
        ({"per_user": {"cpu": 1}}, 8),
        ({"quota": {"cpu": 1}, "strategy": "StrictFIFO"}, 8),
    ],
    ids=["node", "quota", "per_user", "behind a blocked head"],
)
def test_calls_run_one_after_another_on_the_cpu_of_their_caller(queue, cpus):
    story = Story({"default": queue}, n1={"cpu": cpus})
    call(story, "outer", user="ann")
    call(story, "next", user="ann")
    call(story, "first", by="outer", user="ann")
    call(story, "second", by="outer", user="ann")
    call(story, "deeper", by="first", user="ann")
    assert (loans(story, "first"), loans(story, "deeper")) == ({"outer": 1}, {"first": 1})
    assert story.orders["n1"][0]["amounts"] == {"cpu": 1000}
    assert story.free() == {"n1": cpus - 1} and waits(story, "second")

    story.finish("deeper")
    story.finish("first")
    assert loans(story, "second") == {"outer": 1} and waits(story, "next")


def test_free_cpus_are_used_before_any_is_lent():
    story = Story(n1={"cpu": 2})
    call(story, "outer")
    call(story, "first", by="outer")
    call(story, "second", by="outer")
    assert (loans(story, "first"), loans(story, "second")) == ({}, {"outer": 1})


def test_why_and_the_log_say_who_lends_to_whom():
    story = Story(n1={"cpu": 1})
    call(story, "outer")
    call(story, "first", by="outer")
    assert f"cpu_loans=1 from job {story.job('outer').id} (outer)" in Narrator(story.cluster).tell(
        story.logged("workload.admitted")[0]
    )
    call(story, "second", by="outer")
    texts = {name: why(story, name) for name in ("outer", "first", "second")}
    assert texts["outer"] == "It is running. It lends its CPUs to first."
    assert texts["first"] == "It is running. It runs on CPUs lent by outer."
    assert "Its caller, outer, can lend it CPUs after first." in texts["second"]


def test_a_call_that_outlives_its_lender_is_charged_itself():
    story = Story({"default": {"quota": {"cpu": 1}}}, n1={"cpu": 1})
    call(story, "outer")
    call(story, "middle", by="outer")
    call(story, "inner", by="middle")
    call(story, "next")
    story.finish("middle")
    assert loans(story, "inner") == {"outer": 1}
    story.finish("outer")
    assert (loans(story, "inner"), used(story), story.free()) == ({}, 1, {"n1": 0})
    assert waits(story, "next")


@pytest.mark.parametrize("limit", [{}, {"max_time": "1h"}], ids=["no limit", "max_time"])
def test_calls_that_each_leave_another_behind_dont_keep_a_cpu_past_their_time_limits(limit):
    story = Story({"default": limit}, n1={"cpu": 1})
    call(story, "first")
    story.submit("waiting")
    for lender, borrower in ("first", "second"), ("second", "third"):
        call(story, borrower, by=lender, detached=True)
        story.cluster = restore(capture(story.cluster))
        story.finish(lender)
    assert story.grant("third").stopped == ("lender_stopped" if limit else None)
    assert waits(story, "waiting") == (not limit)


def test_calls_that_need_more_than_their_callers_have_borrow_from_both():
    story = Story(n1={"cpu": 2})
    for name in "ab":
        call(story, name)
    for name in "ab":
        call(story, f"of-{name}", by=name, cpu=2)
    assert loans(story, "of-a") == {"a": 1, "b": 1}
    story.finish("of-a")
    story.finish("a")
    assert loans(story, "of-b") == {"b": 1} and story.free() == {"n1": 0}


def test_a_loan_covers_only_the_quota_on_another_node_and_only_the_room_in_another_queue():
    story = Story({"default": {"quota": {"cpu": 1}}, "other": {"quota": {"cpu": 1}}}, n1={"cpu": 1})
    call(story, "outer")
    call(story, "elsewhere", by="outer", queue="other")
    assert (used(story), used(story, "other"), story.free()) == (1, 1, {"n1": 0})
    story.finish("elsewhere")

    story.report("n2", type="node.joined", node="n2", resources={"cpu": 1, "gpu": 1})
    call(story, "on-gpu", by="outer", gpu=1)
    assert (used(story), story.free()) == (1, {"n1": 0, "n2": 0})


def test_a_caller_lends_its_slot_too_and_calls_nest_only_so_deep():
    story = Story()
    story.report(
        "n1", type="node.joined", node="n1", resources={"cpu": 1}, slots={"tasks": 1, "zero_resource_tasks": 1}
    )
    call(story, "c0")
    for depth in range(1, limits.NESTED_CALLS + 1):
        call(story, f"c{depth}", by=f"c{depth - 1}")
        assert not waits(story, f"c{depth}")
    call(story, "too-deep", by=f"c{limits.NESTED_CALLS}")
    assert f"nested {limits.NESTED_CALLS} deep" in story.receipt["error"]


def test_a_call_in_a_group_lends_to_work_in_its_bundle():
    story = Story(n1={"cpu": 1})
    story.submit("team", reserve=True, bundles=[{"cpu": 1}])
    story.prepare("team", "n1")
    call(story, "outer", group="team")
    call(story, "inner", by="outer", group="team")
    assert loans(story, "inner") == {"outer": 1}


def test_a_call_never_preempts_its_caller_and_is_stopped_with_its_lender():
    story = Story({"default": {"quota": {"cpu": 1}, "preempt": True}}, n1={"cpu": 1})
    call(story, "outer", priority=2)
    call(story, "inner", by="outer", priority=3)
    call(story, "heir", by="outer")
    assert loans(story, "inner") == {"outer": 1} and story.job("heir").shape.priority == 2

    story.submit("urgent", priority=9)
    assert (story.grant("outer").stopped, story.grant("inner").stopped) == ("preempted", "lender_stopped")
    story.finish("outer", 143, ending="stopped")
    story.finish("inner", 143, ending="stopped")
    assert story.grant("urgent").launched and story.job("inner").attempts_of(0).restarts == 0


def test_nobody_borrows_from_another_user_or_inherits_their_priority():
    story = Story(n1={"cpu": 1}).share(ann=[], bob=[])
    call(story.by("ann"), "hers", priority=9)
    hers = story.receipt["workload"]
    story.by("bob").publish(type="workload.submitted", payload="p", context="c", caller=[hers, 0])
    [submitted] = story.logged("workload.submitted")
    assert not story.logged("workload.admitted") and not {"caller", "priority"} & submitted.keys()


@pytest.mark.parametrize("strategy", ["Backfill", "StrictFIFO"])
def test_a_call_on_loan_takes_no_gpu_ahead_of_a_reservation(strategy):
    story = Story({"default": {"strategy": strategy}}, n1={"cpu": 2, "gpu": 2})
    call(story, "outer")
    story.submit("short", resources={"cpu": 1, "gpu": 1}, time="1h")
    story.submit("wide", resources={"cpu": 1, "gpu": 2})
    story.now += UNTIMED_PASSING_S
    call(story, "long", by="outer", gpu=1)
    assert waits(story, "long") and "It waits its turn" in why(story, "long")

    call(story, "plain", by="outer")
    story.finish("plain")
    call(story, "brief", by="outer", gpu=1, time="10m")
    assert loans(story, "brief") == {"outer": 1}
    story.finish("brief")
    story.finish("short")
    assert not waits(story, "wide")
    story.finish("wide")
    assert not waits(story, "long")


def test_a_call_on_loan_passes_a_reservation_that_waits_for_its_caller():
    story = Story(n1={"cpu": 2, "gpu": 2})
    call(story, "outer", time="2h")
    story.submit("short", resources={"cpu": 1, "gpu": 1}, time="1h")
    story.submit("wide", resources={"cpu": 2, "gpu": 2})
    call(story, "inner", by="outer", gpu=1)
    assert loans(story, "inner") == {"outer": 1}


@pytest.mark.parametrize("in_group", [{}, {"group": "team"}], ids=["alone", "in a group"])
@pytest.mark.parametrize("reason", [None, WORKER_IS_DRAINING, "Its disk is full."])
def test_a_cordoned_node_runs_the_calls_of_its_own_calls_if_it_can(reason, in_group):
    story = Story(n1={"cpu": 1})
    if in_group:
        story.submit("team", reserve=True, bundles=[{"cpu": 1}])
        story.prepare("team", "n1")
    call(story, "outer", **in_group)
    if reason:
        story.report("n1", type="node.cordoned", reason=reason)
    else:
        story.publish(type="node.cordoned", node="n1")
    call(story, "inner", by="outer", **in_group)
    if reason == "Its disk is full.":
        assert "the node n1 starts nothing" in why(story, "inner")
    else:
        assert loans(story, "inner") == {"outer": 1}


@pytest.mark.parametrize("limit", ["quota", "per_user"])
def test_a_caller_lends_in_a_queue_that_is_above_its_lowered_limit(limit):
    story = Story({"default": {limit: {"cpu": 2}}}, n1={"cpu": 4})
    call(story, "outer", user="ann")
    call(story, "other", user="ann")
    story.publish(type="quotas.applied", queues={"default": {limit: {"cpu": 1}}})
    call(story, "inner", by="outer", user="ann")
    assert loans(story, "inner") == {"outer": 1} and story.free() == {"n1": 2}


def test_quota_and_room_are_lent_apart_so_calls_can_come_back_to_a_queue():
    story = Story({name: {"quota": {"cpu": 1}} for name in ("default", "other")}, n1={"cpu": 1})
    call(story, "outer")
    call(story, "away", by="outer", queue="other")
    call(story, "back", by="away")
    assert list(story.grant("back").borrowed.values()) == [Loan(of_room=1000), Loan(of_quota=1000)]
    story.finish("away")
    assert (used(story), used(story, "other"), story.free()) == (1, 0, {"n1": 0})


def with_group(*cpus, **queue):
    """A group that holds the whole quota, and the whole of a node with each bundle."""
    nodes = {f"n{number}": {"cpu": amount} for number, amount in enumerate(cpus, 1)}
    story = Story({"default": {"quota": {"cpu": sum(cpus)}, **queue}}, **nodes)
    story.submit("team", reserve=True, bundles=list(nodes.values()))
    for node in nodes:
        story.prepare("team", node)
    return story


def test_a_group_lends_outside_what_its_work_isnt_using_and_is_not_preempted_for_that():
    story = with_group(2, preempt=True)
    call(story, "member", group="team")
    call(story, "busy", group="team")
    call(story, "server", cpu=0, actor=True, group="team")
    call(story, "outside", by="member", priority=9)
    call(story, "served", by="server")
    assert loans(story, "outside") == {"member": 0, "team": 1} and waits(story, "served")
    assert why(story, "outside") == "It is running. It runs on CPUs lent by team."
    assert "what waits for that (team) can lend it CPUs after outside" in why(story, "served")

    story.finish("busy")
    assert loans(story, "served") == {"server": 0, "team": 1} and used(story) == 2


def test_a_call_on_loan_from_a_group_is_stopped_when_that_gives_up_the_bundle():
    story = with_group(1, 1)
    call(story, "server", cpu=0, actor=True, group="team")
    call(story, "outside", by="server")
    story.publish(type="node.cordoned", node=story.grant("outside").placement.node.name, drain=True)
    assert story.grant("outside").stopped and not story.grant("team").lent_cpus


@pytest.mark.parametrize(
    "event",
    [{"type": "node.cordoned", "node": "n1", "drain": True}, {"type": "workload.cancelled", "workload": "team"}],
    ids=["drained", "removed"],
)
def test_a_groups_work_is_stopped_along_with_a_borrower_that_had_yet_to_launch(event):
    story = Story(n1={"cpu": 1, "gpu": 1})
    story.submit("team", reserve=True, bundles=[{"cpu": 1, "gpu": 1}])
    story.prepare("team", "n1")
    call(story, "outer", group="team")
    call(story, "exiting", group="team", cpu=0, gpu=1)
    story.publish(type="workload.cancelled", workload="exiting")
    call(story, "inner", by="outer", group="team", gpu=1)
    inner, outer = story.grant("inner"), story.grant("outer")
    assert inner.borrowed and not inner.launched

    story.publish(**event)
    assert outer.stopped and inner.id not in story.cluster.grants


def awaits(story, actor, by, client="c1"):
    caller = by and [story.job(by).id, 0]
    story.publish(type="actor.awaited", workload=actor, client=client, caller=caller)


def test_a_job_lends_to_an_actors_calls_only_while_it_waits_for_that_actor():
    story = Story({"default": {"quota": {"cpu": 1}}}, n1={"cpu": 1})
    call(story, "server", cpu=0, actor=True)
    story.submit("asker")
    call(story, "first", by="server")
    call(story, "second", by="server")
    assert "no job that has some waits for server" in why(story, "first")

    awaits(story, "server", by="asker")
    assert loans(story, "first") == {"server": 0, "asker": 1} and waits(story, "second")
    awaits(story, "server", by=None)
    story.finish("first")
    assert waits(story, "second")


def test_a_chain_of_loans_is_stopped_from_its_far_end_as_through_actors_it_can_outgrow_the_stack(monkeypatch):
    story = Story(n1={"cpu": 1})
    call(story, "server", cpu=0, actor=True)
    story.submit("c0")
    for link in range(5):
        awaits(story, "server", by=f"c{link}", client=f"client{link}")
        call(story, f"c{link + 1}", by="server")
    stop, lent_at_stop = endings.stop, []

    def note_and_stop(decider, grant, reason):
        lent_at_stop.append(bool(grant.lent_cpus))
        stop(decider, grant, reason)

    monkeypatch.setattr(endings, "stop", note_and_stop)
    story.publish(type="workload.cancelled", workload="c0")
    assert lent_at_stop == [True] + [False] * 5 and len(story.logged("grant.stopped")) == 6


def test_only_its_owners_running_jobs_count_as_waiting_for_an_actor():
    story = Story(n1={"cpu": 1}).share(ann=[], bob=[])
    call(story.by("ann"), "server", cpu=0, actor=True)
    story.by("bob").submit("his")
    his = [story.receipt["workload"], 0]
    story.by("bob").publish(type="actor.awaited", workload="ann/server", client="c", caller=his)
    assert "Only its owner" in story.receipt["error"]
    story.by("ann").publish(type="actor.awaited", workload="server", client="c", caller=his)
    assert not story.events
    story.by("bob").publish(type="actor.awaited", workload="his", client="c", caller=his)
    assert "is not an actor" in story.receipt["error"]


def test_a_task_awaits_only_so_many_actors_and_a_wait_is_forgotten_when_either_side_ends(monkeypatch):
    monkeypatch.setattr(limits, "ACTORS_AWAITED", 2)
    story = Story(n1={"cpu": 1})
    story.submit("asker")
    for name in "abc":
        call(story, name, cpu=0, actor=True, held=True)
        awaits(story, name, by="asker")
    assert "at most 2 actors" in story.receipt["error"]

    story.cluster = restore(capture(story.cluster))
    story.publish(type="workload.cancelled", workload="a")
    awaits(story, "c", by="asker")
    assert story.job("b").awaited_by == story.job("c").awaited_by == {"c1": story.grant("asker").id}
    story.finish("asker")
    assert story.job("b").awaited_by is story.job("c").awaited_by is None


def test_a_command_lends_to_its_calls_and_not_to_commands_or_to_what_it_detaches():
    story = Story(n1={"cpu": 1})
    story.submit("driver")
    story.submit("next-stage", caller=[story.job("driver").id, 0])
    call(story, "left-behind", by="driver", detached=True)
    call(story, "awaited", by="driver")
    assert loans(story, "awaited") == {"driver": 1}
    story.finish("awaited")
    assert waits(story, "next-stage") and waits(story, "left-behind")


def test_a_gang_lends_on_each_node_what_it_has_there():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("driver", replicas=2)
    for node in "n1", "n2":
        story.prepare("driver", node)
    for name in "abc":
        call(story, name, by="driver")
    assert {story.grant(name).placement.node.name for name in "ab"} == {"n1", "n2"} and waits(story, "c")


def test_the_work_of_a_pass_grows_only_in_step_with_the_callers_whose_calls_wait():
    def work_with(drivers):
        story = Story(n1={"cpu": 100, "gpu": 1}).unchecked()
        for number in range(drivers):
            story.submit(f"driver{number}")
            call(story, f"call{number}", by=f"driver{number}", cpu=2, gpu=1)
        before = story.cluster.meter.work
        story.submit("another", resources={})
        return story.cluster.meter.work - before

    assert 0 < work_with(40) < 5 * work_with(10)


def test_many_unlike_calls_that_cant_start_cost_a_pass_little_and_keep_no_other_caller_from_lending():
    story = Story(n1={"cpu": 3}).unchecked()
    for name in "driver", "other", "busy":
        story.submit(name)
    fields = {"type": "workload.submitted", "payload": "p", "context": "c", "caller": [story.job("driver").id, 0]}
    story.send([fields | {"resources": {"cpu": 3}, "time": 100 + number} for number in range(500)])
    before = story.cluster.meter.work
    call(story, "inner", by="other")
    assert loans(story, "inner") == {"other": 1} and story.cluster.meter.work - before < 3 * VAIN_WORK_OF_USER


@pytest.mark.parametrize("through", ["a call", "an actor"])
def test_a_call_may_preempt_a_job_as_soon_as_that_no_longer_waits_for_it(through):
    story = Story({"a": {"quota": {"gpu": 1}, "preempt": True}, "b": {}}, n1={"cpu": 2, "gpu": 1})
    call(story, "outer", gpu=1, queue="a")
    if through == "a call":
        story.submit("group", reserve=True, queue="b")
        story.prepare("group", "n1")
        call(story, "middle", by="outer", group="group")
    else:
        call(story, "middle", actor=True, queue="b")
        awaits(story, "middle", by="outer")
    call(story, "inner", by="middle", cpu=0, gpu=1, queue="a", priority=1)
    assert waits(story, "inner")
    story.finish("middle") if through == "a call" else awaits(story, "middle", by=None)
    assert story.grant("outer").stopped == "preempted"


def test_a_blocked_head_steps_aside_once_a_call_on_loan_has_taken_its_user_to_their_limit():
    story = Story({"default": {"strategy": "StrictFIFO", "per_user": {"cpu": 4}}}, n1={"cpu": 3})
    call(story, "outer", cpu=0, user="ann")
    call(story, "head", cpu=4, user="ann")
    call(story, "behind", user="bob")
    call(story, "inner", by="outer", user="ann")
    assert not (waits(story, "inner") or waits(story, "behind"))
