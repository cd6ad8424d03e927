"""The node's protocol, with no processes and no Redis."""

import random
from collections import Counter
from functools import partial

import pytest

from cohortq.events.orders import NODE_PROTOCOL
from cohortq.services.intake.node_reports import validated_report
from cohortq.services.node import instructions as do
from cohortq.services.node.machine import Machine

JOIN = {"type": "node.joined", "node": "n1", "resources": {"cpu": 2}}


def start(grant, indexes=(0,), workload="7", **fields):
    tasks = [{"workload": workload, "indexes": list(indexes), "attempt": 1, "program": {"command": ["true"]}}]
    order = {"order": "start", "grant": grant, "kind": "command", "amounts": {"cpu": 1000}, "devices": []}
    return order | {"time_s": None, "grace_s": 30, "tasks": tasks} | fields


class Node(Machine):
    def __init__(self, slots=8):
        super().__init__({"tasks": slots, "zero_resource_tasks": 2})
        self.join(JOIN)
        self.ordered({"order": "welcome", "keep": []})
        self.reports(), self.told()

    def told(self, kind=object):
        told = [each for each in self.instructions if isinstance(each, kind)]
        self.instructions.clear()
        return told

    def reports(self, *fields):
        reports = self.outbox.take()
        for report in reports:
            assert validated_report(report["type"], report) == report
        return [tuple(map(report.get, ("type", *fields))) for report in reports]

    def begin(self, order):
        """Start the order's first task."""
        self.ordered(order)
        [(launch, tasks)] = self.told(do.RunTasks)
        self.task_started(launch, tasks[0])
        self.reports()
        return launch, tasks


@pytest.fixture
def node():
    return Node()


def test_a_join_says_how_many_tasks_the_node_can_run_at_once():
    machine = Machine(slots := {"tasks": 8, "zero_resource_tasks": 2})
    machine.join(JOIN)
    assert machine.outbox.take() == [JOIN | {"slots": slots, "protocol": NODE_PROTOCOL}]


def test_the_successes_of_a_lease_share_one_report_which_follows_their_starts(node):
    launch, tasks = node.begin(start(1, range(3)))
    node.task_finished(launch, tasks[0], 0, 0.5)
    assert not node.outbox.urgent
    for task in tasks[1:]:
        node.task_started(launch, task)
        node.task_finished(launch, task, 0, 0.25)
    assert node.outbox.urgent
    assert node.reports("indexes", "seconds") == [("task.started", [1, 2], None), ("task.finished", [0, 1, 2], 1.0)]


def test_a_lease_that_runs_out_returns_what_has_not_begun_and_lets_the_running_task_be(node):
    launch, tasks = node.begin(start(1, range(3), lease_s=0.25))
    [alarm] = node.told()
    node.alarm_rang(alarm)
    assert node.told() == [do.Recall(launch)]
    node.tasks_returned(launch, tasks[1:])
    assert node.reports("indexes") == [("lease.returned", [1, 2])]
    assert node.told() == []


def test_a_stop_signals_only_once_no_other_task_can_take_the_process(node):
    launch, tasks = node.begin(start(1, range(2)))
    node.ordered({"order": "stop", "grant": 1})
    assert node.told() == [do.Recall(launch)]
    node.tasks_returned(launch, tasks[1:])
    assert node.told() == [do.StopProcess(launch, 30)]
    node.task_finished(launch, tasks[0], 0, 1, "stopped")
    assert node.reports("exit_code", "ending") == [("lease.returned", None, None), ("task.finished", 0, "stopped")]


def test_a_task_that_ended_before_its_stop_keeps_its_outcome(node):
    launch, [task] = node.begin(start(1))
    node.ordered({"order": "stop", "grant": 1})
    node.task_finished(launch, task, 3, 1)
    assert node.reports("exit_code", "ending") == [("task.finished", 3, None)]


def test_a_stop_for_a_later_task_spares_the_running_one(node):
    launch, tasks = node.begin(start(1, range(2)))
    node.ordered({"order": "stop", "grant": 1, "workload": "7", "indexes": [1]})
    node.tasks_returned(launch, tasks[1:])
    assert node.told(do.StopProcess) == []


def test_a_stop_for_unknown_work_does_nothing(node):
    node.begin(start(1))
    node.ordered({"order": "stop", "grant": 2})
    node.ordered({"order": "stop", "grant": 1, "workload": "8"})
    assert node.told() == node.reports() == []


def test_a_time_limit_ends_its_own_task_and_never_the_next(node):
    launch, tasks = node.begin(start(1, range(2), time_s=90))
    [first_limit] = node.told()
    node.task_finished(launch, tasks[0], 0, 90)
    node.task_started(launch, tasks[1])
    [second_limit] = node.told()
    node.reports()
    node.time_ran_out(launch, first_limit.task)
    assert node.told() == []
    node.time_ran_out(launch, second_limit.task)
    node.task_finished(launch, tasks[1], 143, 90, "stopped")
    assert node.reports("ending") == [("task.finished", "timeout")]


def test_a_limit_order_changes_the_limit_of_the_running_task_and_of_those_that_wait(node):
    launch, tasks = node.begin(start(1, range(2), time_s=90))
    node.told()
    for grant, workload in (2, "7"), (1, "8"), (1, "7"):
        node.ordered({"order": "limit", "grant": grant, "workload": workload, "time_s": 200})
    node.task_finished(launch, tasks[0], 0, 150)
    node.task_started(launch, tasks[1])
    assert node.told() == [do.LimitTime(launch, task, 200) for task in tasks]


def test_a_repeated_stop_signals_once_and_with_a_warning_if_it_says_so(node):
    launch, _ = node.begin(start(1))
    for _ in range(2):
        node.ordered({"order": "stop", "grant": 1, "warn": True})
    assert node.told(do.StopProcess) == [do.StopProcess(launch, 30, warn=True)]


def record(grant, **fields):
    usual = {"workload": "7", "index": 0, "attempt": 1, "rank": None, "amounts": {"cpu": 1000}, "devices": []}
    return {"grant": grant, "grace_s": 30} | usual | fields


def test_adopted_commands_are_named_in_the_join_and_keep_their_slots():
    node = Machine({"tasks": 1, "zero_resource_tasks": 1})
    first, second, ended = (node.adopt(each) for each in (record(1), record(2, rank=3), record(4)))
    node.task_finished(*ended, 143, 1, "stopped")
    node.join(JOIN | {"boot": "b"})
    join, *_, finish = node.outbox.take()
    assert [(found["grant"], found.get("rank")) for found in join["found"]] == [(1, None), (2, 3), (4, None)]
    assert finish["ending"] == "stopped"
    node.ordered({"order": "welcome", "keep": [1, 2]}, start(5))
    for adopted in first, second:
        assert not any(isinstance(each, do.RunTasks) for each in node.instructions)
        node.task_finished(*adopted, 0, 1)
    assert isinstance(node.instructions[-1], do.RunTasks)


def test_a_welcome_kills_what_it_does_not_keep_unreported_and_its_gpus_wait_for_that(node):
    (stale, [task]), _ = node.begin(start(1, devices=[0])), node.begin(start(2, devices=[1]))
    node.ordered({"order": "stop", "grant": 1})
    node.told()
    node.ordered(start(3), {"order": "welcome", "keep": [2]}, start(4, devices=[0]), start(5, devices=[2]))
    said, kill, run = node.told()
    assert "job 7 index 0 attempt 1" in said.text
    assert (kill, run.launch.order["grant"]) == (do.StopProcess(stale, 0), 5)
    node.task_finished(stale, task, 137, 1, "stopped")
    assert [run.launch.order["grant"] for run in node.told(do.RunTasks)] == [4]
    assert node.reports() == []


def test_a_welcome_forgets_the_prepared_bundles_that_it_does_not_keep(node):
    node.ordered({"order": "prepare", "grant": 2, "bundles": [0]})
    node.interrupted()
    node.ordered({"order": "cordoned"}, {"order": "welcome", "keep": []})
    assert node.told(do.EndIncarnation)


def test_work_that_asks_for_nothing_waits_for_a_slot_and_holds_back_no_other(node):
    for grant in range(1000):
        node.ordered(start(grant, amounts={}))
    (launch, [task]), _ = node.told()
    node.ordered(start(1000))
    node.ordered(start(1001, amounts={}, kind="actor"))
    node.ordered({"order": "stop", "grant": 2})
    node.task_finished(launch, task, 0, 1)
    assert [run.launch.order["grant"] for run in node.told(do.RunTasks)] == [1000, 1001, 3]
    assert node.reports("grant") == [("lease.returned", 2), ("task.finished", 0)]


def test_two_ranks_on_one_node_report_and_stop_apart(node):
    ranks = [node.begin(start(1, gang={"rank": rank, "size": 2, "address": "n1", "port": 1})) for rank in (0, 1)]
    node.ordered({"order": "stop", "grant": 1})
    assert len(node.told(do.StopProcess)) == 2
    for launch, [task] in ranks:
        node.task_finished(launch, task, 143, 1, "stopped")
    assert node.reports("rank") == [("task.finished", 0), ("task.finished", 1)]


def test_a_node_that_cannot_start_a_job_is_cordoned_first_and_refuses_bundles_until_its_probe_passes(node):
    prepare = {"order": "prepare", "grant": 2, "bundles": [0]}
    launch, [task] = node.begin(start(1))
    node.task_finished(launch, task, None, 0, "node_fault", "No space left.")
    node.ordered(prepare)
    node.probed("No space left.")
    assert node.reports() == [("node.cordoned",), ("task.finished",), ("bundle.refused",)]
    node.probed(None)
    node.ordered(prepare)
    assert node.reports() == [("node.uncordoned",), ("bundle.prepared",)]


def test_missing_accounts_are_reported_on_change_and_looked_for_until_they_are_found(node):
    for _ in range(2):
        node.account_looked_up("bob", "No such account.")
    [alarm] = node.told(do.Alarm)
    node.alarm_rang(alarm)
    assert node.told() == [do.LookUpAccount("bob"), alarm]
    node.account_looked_up("bob", None)
    node.alarm_rang(alarm)
    assert not node.told(do.Alarm) and [users for _, users in node.reports("users")] == [["bob"], []]


def test_occupied_gpus_are_reported_on_change_and_our_own_use_is_not_counted(node):
    for filled, ours in ({0, 1}, {1}), ({0}, set()), ({0}, {0}), (set(), set()):
        node.gpus_measured(filled, ours)
    assert node.reports("devices") == [("node.gpus_occupied", [0]), ("node.gpus_occupied", [])]


def test_failed_gpus_are_reported_on_change(node):
    for failed, fault in (set(), None), ({1}, "It is lost."), ({1}, "It is lost."), (set(), None):
        node.gpus_checked(failed, fault)
    assert node.reports("devices", "reason") == [("node.gpus_failed", [1], "It is lost."), ("node.gpus_failed", [], "")]


def test_a_draining_node_runs_what_was_on_its_way_before_it_leaves(node):
    node.interrupted()
    node.ordered({"order": "prepare", "grant": 2, "bundles": [0]})
    assert node.reports() == [("node.cordoned",), ("bundle.refused",)]
    launch, [task] = node.begin(start(1))
    node.ordered({"order": "cordoned"})
    assert node.told(do.EndIncarnation) == []
    node.task_finished(launch, task, 0, 1)
    assert node.reports() == [("task.finished",), ("node.left",)]
    assert node.told(do.EndIncarnation) == [do.EndIncarnation(rejoin=False)]


def test_an_idle_node_drains_with_no_scheduler(node):
    node.interrupted()
    node.alarm_rang(*node.told(do.Alarm))
    assert node.told() == [do.EndIncarnation(rejoin=False)]


def test_what_a_second_interrupt_kills_is_lost_and_not_failed(node):
    launch, [task] = node.begin(start(1))
    node.interrupted()
    node.interrupted()
    assert node.told(do.StopProcess) == [do.StopProcess(launch, 30, warn=True)]
    node.task_finished(launch, task, 143, 1, "stopped")
    assert node.reports("ending") == [("node.cordoned", None)] * 2 + [("task.finished", "lost"), ("node.left", None)]


def test_a_suspended_node_ends_at_once_stops_nothing_and_does_not_leave(node):
    launch, tasks = node.begin(start(1, range(2)))
    node.suspended()
    assert node.told() == [do.Recall(launch), do.EndIncarnation(rejoin=False)]
    node.tasks_returned(launch, tasks[1:])
    node.task_finished(launch, tasks[0], 0, 1)
    assert node.reports() == [("node.cordoned",), ("lease.returned",), ("task.finished",)]


@pytest.mark.parametrize("answered", [True, False])
def test_a_drained_node_stops_its_jobs_itself_only_if_no_scheduler_answers(node, answered):
    launch, _ = node.begin(start(1))
    node.drained()
    node.drained()
    assert node.reports("drain") == [("node.cordoned", True)]
    if answered:
        node.ordered({"order": "cordoned"})
    for alarm in node.told(do.Alarm):
        node.alarm_rang(alarm)
    assert node.told(do.StopProcess) == ([] if answered else [do.StopProcess(launch, 30, warn=True)])


def test_a_dismissed_node_names_and_kills_its_attempts_before_it_joins_again(node):
    launch, [task] = node.begin(start(1))
    node.ordered({"order": "dismissed"})
    forget, said, _, signal = node.told()
    assert isinstance(forget, do.ForgetBoot)
    assert "job 7 index 0 attempt 1" in said.text
    assert signal == do.StopProcess(launch, 0)
    node.task_finished(launch, task, 137, 1, "stopped")
    assert node.told(do.EndIncarnation) == [do.EndIncarnation(rejoin=True)]
    assert node.reports() == [("node.left",)]


@pytest.mark.parametrize("seed", range(50))
def test_every_task_is_reported_exactly_once_whatever_comes_between(seed):
    chance, node = random.Random(seed), Node(slots=2)
    unbegun, alarms, ordered, reported = {}, [], Counter(), Counter()

    def advance():
        for instruction in node.told():
            match instruction:
                case do.RunTasks(launch, tasks):
                    unbegun[launch] = tasks
                case do.Recall(launch):
                    node.tasks_returned(launch, unbegun[launch])
                    unbegun[launch] = []
                case do.Alarm():
                    alarms.append(partial(node.alarm_rang, instruction))
                case do.LimitTime(launch, task):
                    alarms.append(partial(node.time_ran_out, launch, task))
        if busy := [launch for launch in unbegun if launch.tasks]:
            if (launch := chance.choice(busy)).running:
                ending = (
                    "stopped" if launch.signalled_grace_s is not None else chance.choice([None, None, "node_fault"])
                )
                node.task_finished(launch, launch.running, chance.randrange(2), 1, ending)
            else:
                node.task_started(launch, unbegun[launch].pop(0))

    for grant in range(60):
        indexes = range(chance.randint(1, 4))
        ordered.update((grant, index) for index in indexes)
        node.ordered(start(grant, indexes, lease_s=1, time_s=1, amounts=chance.choice([{}, {"cpu": 1}])))
        for _ in range(chance.randrange(8)):
            advance()
        node.ordered({"order": "stop", "grant": chance.randrange(grant + 9), "indexes": [chance.randrange(4)]})
        if alarms:
            alarms.pop(chance.randrange(len(alarms)))()
    while any(node.launches()):
        advance()
    for kind, grant, indexes in node.reports("grant", "indexes"):
        if kind in ("task.finished", "lease.returned"):
            reported.update((grant, index) for index in indexes)
    assert reported == ordered
