"""Work that waits for other work, or for a time."""

import pytest

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.services.dry_run import dry_run
from cohortq.services.explain.explain import explain
from cohortq.services.explain.one_task import explain_task
from cohortq.services.simulation import Run, VirtualCluster
from tests.logs import job, portrait
from tests.services.stories import Story


def submit(story, name, **fields):
    story.submit(name, external=True, **fields)
    assert "error" not in story.receipt, story.receipt["error"]


def finish(story, name, index=0, exit_code=0):
    [grant] = [each.id for each in story.job(name).grants.values() if (each.workload, index) in each.tasks]
    story.publish(type="task.finished", workload=name, grant=grant, exit_code=exit_code)
    assert "error" not in story.receipt, story.receipt["error"]


def running(story, name):
    return sorted(story.job(name).granted_indexes())


def fate(story, name):
    if story.cluster.resolve(name) in story.cluster.ended:
        return story.outcome(name)
    return "runs" if running(story, name) else "waits"


@pytest.mark.parametrize("submitted_late", [False, True])
@pytest.mark.parametrize("awaited", ["first", "first[0]", "first_0"])
@pytest.mark.parametrize(
    ("end", "after", "after_any", "after_failure"),
    [
        ("succeeded", "runs", "runs", "cancelled"),
        ("failed", "failed", "runs", "runs"),
        ("cancelled", "failed", "runs", "runs"),
    ],
)
def test_each_condition_meets_each_outcome(end, after, after_any, after_failure, awaited, submitted_late):
    story = Story()
    submit(story, "first", array=None if awaited == "first" else "0-1")
    expected = {"after": after, "after_any": after_any, "after_failure": after_failure}

    def submit_waiters():
        for field in expected:
            submit(story, field, **{field: awaited})

    if not submitted_late:
        submit_waiters()
        assert {fate(story, field) for field in expected} == {"waits"}
    if end == "cancelled":
        story.publish(type="workload.cancelled", workload=awaited)
    else:
        finish(story, "first", exit_code=int(end == "failed"))
    if submitted_late:
        submit_waiters()
    assert {field: fate(story, field) for field in expected} == expected


def test_after_start_waits_until_every_task_has_started_or_ended():
    story = Story()
    submit(story, "server", array="0-2%1", held=True)
    submit(story, "client", after_start="server")
    submit(story, "early", after_start="server[0]")
    story.publish(type="workload.updated", workload="server", held=False)
    assert (fate(story, "early"), fate(story, "client")) == ("runs", "waits")
    finish(story, "server", 0)
    assert explain(story.cluster, story.job("client").id)["text"] == "It runs after the start of server."
    story.publish(type="workload.cancelled", workload="server[2]")
    submit(story, "late", after_start="server")
    assert (fate(story, "client"), fate(story, "late")) == ("runs", "runs")


def test_a_dry_run_tells_of_a_job_that_would_not_be_needed():
    story = Story()
    submit(story, "first")
    finish(story, "first")
    [ended] = dry_run(story.cluster, [job("cleanup", after_failure="first")])["failed"]
    assert ended["reason"] == "It was to run only if first failed, and that succeeded."


def test_a_group_has_started_once_it_is_committed():
    story = Story(n1={"cpu": 1})
    story.submit("group", reserve=True)
    submit(story, "next", after_start="group")
    assert fate(story, "next") == "waits"
    story.prepare("group", "n1")
    assert fate(story, "next") == "runs"


def test_each_task_follows_the_same_index_and_only_its_own_failure_flows_on():
    story = Story()
    submit(story, "a", array="0-3", retries=1)
    submit(story, "b", array="0-3", after_each="a")
    submit(story, "c", array="1-3", after_each="b")
    submit(story, "report", after="c")
    finish(story, "a", 2)
    finish(story, "a", 1, exit_code=1)
    assert (running(story, "b"), story.job("b").unfinished) == ([2], 4)  # A retry is no outcome.
    assert explain_task(story.cluster, story.job("c").id, 3)["text"] == "It runs after b[3]."

    finish(story, "a", 1, exit_code=1)
    reasons = [(event["indexes"], event["reason"]) for event in story.logged("task.ended")[1:]]
    assert reasons == [([1], f"It was to run after {name}[1], which failed.") for name in "ab"]
    for name, index in ("a", 0), ("a", 3), ("b", 3), ("b", 2), ("c", 2), ("c", 3):
        finish(story, name, index)
    assert [fate(story, name) for name in ("a", "b", "c", "report")] == ["failed", "runs", "failed", "failed"]


def test_an_array_can_follow_several_that_are_under_way_or_over():
    story = Story()
    submit(story, "over", array="0-9")
    submit(story, "going", array="0-20:2")
    for index in range(10):
        finish(story, "over", index, exit_code=int(index == 4))
    finish(story, "going", 0)
    story.publish(type="workload.cancelled", workload="going[2]")
    submit(story, "both", array="0-8:2", after_each=["over", "going"])
    assert (running(story, "both"), [*story.job("both").blocked.indexes()]) == ([0], [6, 8])
    story.publish(type="workload.cancelled", workload="both[6]")
    finish(story, "going", 6)
    finish(story, "going", 8)
    assert running(story, "both") == [0, 8]
    assert not (story.job("both").unmet or story.job("going").dependants)


def test_single_tasks_wait_for_given_tasks_of_other_jobs_with_nothing_charged():
    story = Story({"default": {"quota": {"cpu": 100}}})
    submit(story, "maps", array="0-3")
    submit(story, "sums", array="0-2", after_by_index={"0": ["maps[0]", "maps[1]"], "1": ["maps[2]", "maps[3]"]})
    assert story.cluster.quotas.queues["default"].used == {("default", "cpu"): 5000}
    finish(story, "maps", 0)
    assert running(story, "sums") == [2]
    story.publish(type="workload.cancelled", workload="maps[3]")
    assert story.logged("task.ended")[1]["reason"] == "It was to run after maps[3], which was cancelled."
    finish(story, "maps", 2)
    finish(story, "maps", 1)
    assert running(story, "sums") == [0, 2]


def test_a_singleton_waits_for_all_of_its_user_s_namesakes_even_if_the_last_is_cancelled():
    story, ids = Story(), []
    submit(story, "sync", user="bob")
    for _ in range(3):
        submit(story, "sync", user="ann", singleton=True)
        ids.append(story.receipt["workload"])
    story.publish(type="workload.cancelled", workload=ids[1])
    assert [fate(story, each) for each in ids] == ["runs", "cancelled", "waits"]
    finish(story, ids[0], exit_code=1)
    assert fate(story, ids[2]) == "runs"


def test_a_job_begins_at_its_time_and_holds_nobody_back_until_then():
    story = Story({"default": {"strategy": "StrictFIFO"}})
    submit(story, "later", begin="in 2h")
    submit(story, "dropped", begin=100)
    submit(story, "past", begin=0)
    story.publish(type="workload.cancelled", workload="dropped")
    assert (fate(story, "later"), fate(story, "past")) == ("waits", "runs")
    assert explain(story.cluster, story.job("later").id)["reason"] == "begin"
    story.reach_deadline()
    assert (story.now, fate(story, "later"), story.cluster.next_deadline()) == (7200, "runs", None)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"after": "sweep[10]"}, "There is no task 10 of sweep."),
        ({"after_any": "plain_0"}, "There is no task 0 of plain, which is not an array."),
        ({"after_each": "sweep"}, "after_each: only an array can follow sweep task by task."),
        ({"after_each": "plain", "array": "0-1"}, "after_each: plain is not an array."),
        ({"after_each": "sweep", "array": "1-10"}, "after_each: sweep has no task 10"),
        ({"after_by_index": {"2": "plain"}, "array": "0-1"}, "after_by_index: There is no task 2 of this job."),
        ({"singleton": True}, "singleton: it waits for jobs of the same name"),
        ({"begin": "soon"}, "begin: 'soon' is not a time."),
    ],
)
def test_a_dependency_that_makes_no_sense_is_refused(fields, error):
    story = Story()
    submit(story, "plain")
    submit(story, "sweep", array="0-9")
    story.submit(None, **fields)
    assert story.receipt["error"].startswith(error)


def test_a_job_s_own_name_wins_over_a_task_and_only_some_requests_take_a_task():
    story = Story()
    submit(story, "sweep", array="0-9")
    submit(story, "sweep_7")
    story.publish(type="workload.cancelled", workload="sweep_7")
    story.publish(type="workload.cancelled", workload="sweep_8")
    assert (fate(story, "sweep_7"), running(story, "sweep")) == ("cancelled", [0, 1, 2, 3, 4, 5, 6, 7, 9])
    story.publish(type="workload.cancelled", workload="sweep[8]")
    assert story.receipt["notices"] == ["Job sweep[8] had already ended: cancelled."]
    story.publish(type="workload.updated", workload="sweep[1]", held=True)
    assert story.receipt["error"].startswith("sweep[1] is one task, and this works only on a whole job.")


def test_a_long_chain_of_arrays_fails_task_by_task():
    story = Story().unchecked()
    submit(story, "step0", array="0-1")
    for number in range(1500):
        submit(story, f"step{number + 1}", array="0-1", after_each=f"step{number}")
    finish(story, "step0", 1, exit_code=1)
    assert [*story.job("step1500").blocked.indexes()] == [0]


def test_following_an_array_costs_the_same_at_any_size():
    def cost(tasks):
        virtual = VirtualCluster(run_of=lambda workload, index: Run(1 + index * 7 % 5), keep_events=True)
        virtual.join("n1", {"cpu": 8, "gpu": 4})
        array = f"0-{tasks - 1}"
        virtual.publish(job("a", array=array, resources={"gpu": 1}), job("b", array=array + "%2", after_each="a"))
        virtual.advance(200)
        state = virtual.cluster
        stored = snapshot.dump(state, Position(state.seq, 0))
        assert portrait(snapshot.load(stored).cluster) == portrait(state)
        virtual.publish({"type": "workload.cancelled", "workload": "a"})
        virtual.advance()
        assert not state.workloads
        return state.meter.work, len(virtual.events), len(stored)

    (work, events, size), (more_work, more_events, more_size) = cost(2_000), cost(10_000_000)
    assert (more_work, more_events) == (work, events) and more_size < size + 100


def test_a_singleton_finds_its_namesakes_without_a_walk_through_all_jobs():
    class NotWalked(dict):
        def values(self):
            raise AssertionError("It walked through all jobs.")

    story = Story(n1={"cpu": 2}).unchecked()
    story.submit("daily")
    first = story.job("daily").id
    story.submit("daily", singleton=True)
    second = story.job("daily").id
    story.cluster.workloads = NotWalked(story.cluster.workloads)
    story.finish(first)
    story.submit("daily", singleton=True)
    assert [each["workload"] for each in story.logged("workload.submitted")[0]["dependencies"]] == [second]


@pytest.mark.parametrize(("futures", "expected"), [("succeeded", "runs"), ("failed", "failed")])
def test_only_the_word_on_its_futures_ends_the_wait_for_them(futures, expected):
    story = Story()
    submit(story, "grad", after_futures="weights() of the actor server", client="c", held=True)
    submit(story, "next", after="grad")
    story.publish(type="workload.updated", workload="grad", held=False)
    assert explain(story.cluster, story.job("grad").id)["text"] == "It runs after weights() of the actor server."
    assert fate(story, "grad") == "waits"

    story.publish(type="workload.updated", workload="grad", futures=futures)
    assert (fate(story, "grad"), fate(story, "next")) == (expected, "waits" if expected == "runs" else "failed")


@pytest.mark.parametrize("fields", [{}, {"client": "c", "detached": True}])
def test_a_wait_for_futures_that_nobody_could_end_is_refused(fields):
    story = Story()
    story.submit("grad", external=True, after_futures="something", **fields)
    assert "only its client can end that wait" in story.receipt["error"]


def test_work_runs_after_the_start_of_external_work_that_had_to_wait_for_an_exit():
    story = Story({"default": {"quota": {"cpu": 1}, "preempt": True}}, n1={"cpu": 1})
    story.submit("victim")
    story.submit("urgent", external=True, priority=1)
    story.submit("watcher", after_start="urgent", resources={}, priority=1)
    story.finish("victim", 143, ending="stopped")
    assert story.job("watcher").grants
