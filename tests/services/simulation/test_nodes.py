"""Virtual nodes behave as real ones do, because the same state machine drives them."""

from cohortq.services.simulation.nodes import Run, VirtualNodes


def lease(nodes, indexes, **fields):
    tasks = [{"workload": "7", "indexes": indexes, "attempt": 1, "program": {}}]
    order = {"order": "start", "grant": 1, "kind": "command", "amounts": {"cpu": 1000}, "devices": [], "tasks": tasks}
    nodes.obey("n1", order | {"time_s": None, "grace_s": 30} | fields, now=0)


def reports(nodes, now):
    return [(each["type"], *each["indexes"], each.get("ending")) for each in nodes.take_reports(now).get("n1", ())]


def test_a_stop_of_one_task_of_a_lease_returns_all_that_have_not_begun():
    nodes = VirtualNodes(lambda workload, index: Run())
    lease(nodes, [0, 1, 2])
    assert reports(nodes, 0) == [("task.started", 0, None)]
    nodes.obey("n1", {"order": "stop", "grant": 1, "workload": "7", "indexes": [0]}, now=1)
    assert reports(nodes, 1) == [
        ("lease.returned", 1, None),
        ("lease.returned", 2, None),
        ("task.finished", 0, "stopped"),
    ]


def test_a_lease_runs_its_tasks_in_turn_until_it_expires():
    nodes = VirtualNodes(lambda workload, index: Run(2))
    lease(nodes, [0, 1, 2], lease_s=3)
    assert reports(nodes, 2) == [("task.started", 0, None), ("task.finished", 0, None), ("task.started", 1, None)]
    assert reports(nodes, 3) == [("lease.returned", 2, None)]
    assert reports(nodes, 4) == [("task.finished", 1, None)]


def test_a_task_may_take_exactly_its_time_limit_and_no_longer():
    nodes = VirtualNodes(lambda workload, index: Run(5 + index))
    lease(nodes, [0, 1], time_s=5)
    assert reports(nodes, 5)[1] == ("task.finished", 0, None)
    assert reports(nodes, 10) == [("task.finished", 1, "timeout")]


def test_a_changed_time_limit_counts_from_the_start_of_the_task():
    nodes = VirtualNodes(lambda workload, index: Run(8))
    lease(nodes, [0, 1], time_s=5)
    limit = {"order": "limit", "grant": 1, "workload": "7"}
    nodes.obey("n1", limit | {"time_s": 9}, now=4)
    assert reports(nodes, 8)[1] == ("task.finished", 0, None)
    nodes.obey("n1", limit | {"time_s": 1}, now=10)
    assert nodes.next_report_at() == 10
    assert reports(nodes, 10) == [("task.finished", 1, "timeout")]
