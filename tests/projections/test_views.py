"""What the views say of workloads, nodes and queues."""

import pytest

from cohortq.projections import snapshot
from cohortq.projections.views import projection as views
from cohortq.projections.views.projection import Projection
from cohortq.services.explain.explain import summary
from cohortq.services.simulation import Run
from tests.projections.stage import Stage
from tests.services.stories import Story


@pytest.fixture
def stage():
    stage = Stage()
    stage.join("n1", {"cpu": 2, "gpu": 2, "memory": "8Gi"})
    return stage


def test_a_job_is_pending_then_running_then_has_its_outcome(stage):
    stage.submit("first", resources={"cpu": 2})
    stage.submit("second", resources={"cpu": 1.5}, user="ana")
    second = stage.jobs()["second"]
    assert (second["state"], second["attempts"], second["nodes"], second["exit_code"]) == ("pending", 0, [], None)
    assert (second["waits"]["reason"], second["resources"], second["user"]) == ("nodes", {"cpu": 1.5}, "ana")

    stage.wait(30)
    stage.finish("first")
    second = stage.jobs()["second"]
    assert (second["state"], second["attempts"], second["nodes"], second["waits"]) == ("running", 1, ["n1"], None)
    assert second["started_at"] - second["submitted_at"] == 30

    stage.finish("second", exit_code=7)
    outcomes = {name: (job["state"], job["exit_code"]) for name, job in stage.jobs().items()}
    assert outcomes == {"first": ("succeeded", 0), "second": ("failed", 7)}


def test_each_attempt_is_a_run_and_nodes_are_those_of_the_latest(stage):
    stage.submit("train")
    stage.join("n2", {"cpu": 1})
    stage.kill("n1")
    train = stage.jobs()["train"]
    assert (train["state"], train["attempts"], train["nodes"]) == ("running", 2, ["n2"])
    assert [(run["attempt"], run["node"], "ended_at" in run) for run in train["runs"]] == [
        (1, "n1", True),
        (2, "n2", False),
    ]


def test_a_gang_is_one_attempt_on_all_its_nodes(stage):
    stage.join("n2", {"cpu": 2})
    stage.submit("gang", resources={"cpu": 2}, replicas=2)
    gang = stage.jobs()["gang"]
    assert (gang["state"], gang["attempts"], gang["nodes"]) == ("running", 1, ["n1", "n2"])


@pytest.mark.parametrize("kind", ["reserve", "external"])
def test_work_with_no_process_runs_once_it_has_its_room(stage, kind):
    stage.submit("it", **{kind: True})
    assert stage.jobs()["it"]["state"] == "running"
    stage.tell("workload.cancelled", workload="it")
    assert stage.jobs()["it"]["state"] == "cancelled"


def test_held_and_dependent_jobs_have_reasons_of_their_own(stage):
    stage.submit("data", held=True)
    stage.submit("train", after=["data"])
    jobs = stage.jobs()
    assert jobs["data"]["waits"]["reason"] == "held"
    assert jobs["train"]["waits"] == {"reason": "dependency", "text": "Waits for data."}


def test_an_array_counts_its_tasks_and_keeps_the_failed_indexes():
    stage = Stage(run_of=lambda workload, index: Run(1, int(index in (3, 4, 5, 250))))
    stage.join("n1", {"cpu": 2})
    stage.submit("sweep", array="0-299")
    assert stage.jobs()["sweep"]["tasks"]["running"] == 2
    stage.tell("workload.cancelled", workload="sweep", indexes=[0, 299])
    stage.advance()
    sweep = stage.jobs()["sweep"]
    assert sweep["tasks"] == {"total": 300, "pending": 0, "running": 0, "succeeded": 294, "failed": 4, "cancelled": 2}
    assert (sweep["state"], sweep["failed_indexes"], sweep["attempts"], len(sweep["runs"])) == (
        "failed",
        "3-5,250",
        1,
        100,
    )


def test_all_tasks_of_an_array_fail_with_its_dependency(stage):
    stage.submit("data")
    stage.submit("sweep", array="0-90:10", after=["data"])
    stage.finish("data", exit_code=1)
    sweep = stage.jobs()["sweep"]
    assert (sweep["tasks"]["failed"], sweep["failed_indexes"]) == (10, "0-90:10")


def test_a_node_shows_who_has_each_gpu_and_which_others_occupy(stage):
    stage.send([{"type": "node.gpus_occupied", "devices": [0]}], stage.cluster.nodes.by_name["n1"].incarnation)
    job = stage.submit(resources={"cpu": 0.5, "gpu": 0.25})
    [node] = stage.projection().nodes()
    assert (node["state"], node["free"]) == ("ready", {"cpu": 1.5, "gpu": 1.75, "memory": 8 << 30})
    assert node["gpus"] == [
        {"device": 0, "free": 1, "occupied": True, "jobs": []},
        {"device": 1, "free": 0.75, "occupied": False, "jobs": [job]},
    ]


def test_a_loan_is_shared_among_the_lenders_by_what_each_can_lend():
    stage = Stage()
    stage.join("n1", {"cpu": 20})
    queues = {"a": {"quota": {"cpu": 2}}, "b": {"quota": {"cpu": 6}}, "c": {"quota": {"cpu": 8}, "lend": {"cpu": 2}}}
    stage.tell("quotas.applied", queues={name: {"cohort": "lab", **queue} for name, queue in queues.items()})
    stage.submit(queue="a", resources={"cpu": 6})
    stage.submit(queue="a", resources={"cpu": 6})
    records = {queue["name"]: queue for queue in stage.projection().queues()}
    figures = {name: [records[name]["quotas"][0][key] for key in ("used", "borrowed", "lent")] for name in queues}
    assert figures == {"a": [6, 4, 0], "b": [0, 0, 3], "c": [0, 0, 1]}
    assert (records["a"]["running"], records["a"]["pending"]) == (1, 1)


def test_views_can_start_from_a_snapshot(stage):
    stage.submit("running")
    stage.submit("sweep", array="0-9")
    projection = Projection(snapshot.load(snapshot.dump(stage.cluster, stage.written)).cluster)
    known = len(stage.events)
    assert [record["state"] for record in projection.workloads(summary)] == ["running", "running"]
    stage.finish("running")
    for event in stage.events[known:]:
        projection.apply(event)
    running, sweep = projection.workloads(summary)
    assert (running["state"], running["nodes"]) == ("succeeded", ["n1"])
    assert (sweep["tasks"]["running"], sweep["tasks"]["pending"]) == (2, 8)


def test_an_event_changes_only_the_records_that_it_touches(stage):
    stage.submit("first", resources={"cpu": 2})
    stage.publish(*[{"type": "workload.submitted", "command": ["true"], "resources": {"cpu": 2}}] * 1000)
    stage.wait(60)
    changes = changes_by(stage, lambda: stage.finish("first"))
    assert len(changes.workloads) <= 3 and len(changes.waits) == 1


def test_calls_do_not_push_finished_jobs_out(stage, monkeypatch):
    monkeypatch.setattr(views, "CALLS_KEPT", 2)
    stage.finish(stage.submit("job"))
    for name in "abc":
        stage.publish({"type": "workload.submitted", "name": name, "payload": name, "context": "x", "client": "c"})
        stage.finish(name)
    assert list(stage.jobs()) == ["job", "b", "c"]


def test_a_record_says_who_changed_its_job(stage):
    job = stage.submit("train", user="ana", array="0-9")
    stage.tell("workload.updated", workload=job, held=True, priority=5, user="bo")
    stage.tell("workload.cancelled", workload=job, indexes=[7])
    changes = [(change["what"], change["sender"]) for change in stage.jobs()["train"]["changes"]]
    assert changes == [("held and priority set to 5", "bo"), ("task 7 cancelled", None)]


def changes_by(stage, change):
    """What the projector would write for the events that `change` logs."""
    projection, known = stage.projection(), len(stage.events)
    projection.take_changes(summary)
    change()
    for event in stage.events[known:]:
        projection.apply(event)
    return projection.take_changes(summary)


def stored_after(stage, change):
    return {record["name"]: record for record, _ in changes_by(stage, change).workloads}


def test_a_record_is_stored_anew_when_its_dependency_is_met_or_its_time_to_begin_comes(stage):
    stage.submit("first")
    for name, waits in ("in line", {}), ("next", {"after": "first"}), ("later", {"begin": "in 1m"}):
        stage.submit(name, resources={"cpu": 4}, **waits)
    assert "shape" in stored_after(stage, lambda: stage.finish("first"))["next"]
    assert "shape" in stored_after(stage, lambda: stage.wait(100))["later"]


def test_a_record_is_stored_anew_when_a_change_of_quotas_moves_it_to_a_shape_that_exists(stage):
    def use(strategy):
        stage.tell("quotas.applied", queues={"default": {"strategy": strategy}})

    stage.submit("early", user="ana", resources={"cpu": 4})
    use("StrictFIFO")
    stage.submit("late", user="ana", resources={"cpu": 4})
    stage.submit("nobody's", resources={"cpu": 4})
    stored = stored_after(stage, lambda: use("Backfill"))
    assert stored["late"]["shape"] == stored["early"]["shape"]


def test_a_cancelled_task_of_an_array_of_gangs_has_no_rank_running(stage):
    stage.submit("sweep", array="0-1", replicas=2, resources={"cpu": 0.5})
    stage.tell("workload.cancelled", workload="sweep[0]")
    stage.events = [event for event in stage.events if event["type"] != "task.finished"]  # They are yet to exit.
    tasks = stage.jobs()["sweep"]["tasks"]
    assert (tasks["running"], tasks["pending"], tasks["cancelled"]) == (1, 0, 1)


def test_a_record_that_is_made_from_the_state_has_no_run_for_a_rank_that_has_exited():
    story = Story(n1={"cpu": 2})
    story.submit("gang", replicas=2)
    story.prepare("gang", "n1")
    for rank in 0, 1:
        task = {"grant": story.grant("gang").id, "workload": story.job("gang").id, "indexes": [0], "rank": rank}
        story.report("n1", type="task.started", **task)
    story.finish("gang", rank=0)
    [record] = Projection(story.cluster).workloads(summary)
    assert [run["rank"] for run in record["open_runs"].values()] == [1]


def test_a_queue_is_stored_anew_though_the_record_of_its_job_is_dropped_before_the_next_write(stage, monkeypatch):
    monkeypatch.setattr(views, "JOBS_KEPT", 1)
    stage.tell("quotas.applied", queues={"a": {}, "b": {}})
    for name in "ab":
        stage.submit(name, queue=name, held=True)
    cancels = [{"type": "workload.cancelled", "workload": name} for name in "ab"]
    assert changes_by(stage, lambda: stage.publish(*cancels)).queues["a"]["pending"] == 0
