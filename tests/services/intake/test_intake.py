import pytest

from tests.services.stories import Story

JOB = {"type": "workload.submitted", "command": ["true"], "queue": "research"}


@pytest.fixture
def story():
    return Story({"research": {"max_time": "1h"}}, n1={"cpu": 4, "gpu": 8})


@pytest.mark.parametrize(
    ("event", "message"),
    [
        ([], "An event is a JSON object"),
        ({"type": "workload.submited"}, "Did you mean 'workload.submitted'?"),
        ({"type": "workload.admitted"}, "only the scheduler and the nodes"),
        (JOB | {"resorces": {}}, "resorces: there is no such field. Did you mean 'resources'?"),
        (JOB | {"queue": "reserch"}, "Did you mean 'research'?"),
        (JOB | {"queue": None}, "must name one: research"),
        (JOB | {"command": "echo hi"}, "list of arguments"),
        (JOB | {"command": ["a\0b"]}, "NUL"),
        (JOB | {"command": ["\ud800"]}, "command[0]"),
        (JOB | {"resources": {"memory": "4 bananas"}}, "is not an amount"),
        (JOB | {"resources": {"cpu": float("nan")}}, "is not an amount"),
        (JOB | {"retries": 1 << 70}, "retries"),
        (JOB | {"time": "2h"}, "above the 1h that research allows"),
        (JOB | {"name": "42"}, "could be taken for a job's id"),
        (JOB | {"after": "nobody"}, "There is no job named 'nobody'"),
        (JOB | {"array": "0-99999999"}, "the limit is 10,000,000"),
        (JOB | {"each": ["a"]}, "has no argument {}"),
        ({"type": "node.capacity_changed", "node": "n2", "resources": {}}, "There is no node named 'n2'"),
        ({"type": "task.finished", "workload": "9"}, "There is no job 9"),
    ],
)
def test_a_bad_event_is_rejected_with_its_cause_and_harms_no_other(story, event, message):
    story.send([event, JOB])
    assert message in story.receipts[0]["error"]
    assert story.logged("event.rejected")[0]["reason"].startswith(story.receipts[0]["error"])
    assert len(story.logged("workload.admitted")) == 1


def test_a_key_is_accepted_once_even_after_its_job_ended(story):
    story.submit("once", queue="research", key="k")
    first = story.receipt["workload"]
    story.finish("once")
    story.submit("once", queue="research", key="k")
    assert story.receipt == {"repeated": True, "workload": first} and story.events == []


def test_a_job_that_no_node_could_hold_is_told_so_with_the_numbers(story):
    story.submit("train", queue="research", resources={"gpu": 16})
    assert story.receipt["notices"] == ["train stays pending. It asks for 16 gpu, but the largest node (n1) has 8."]


def test_braces_inside_an_argument_are_never_taken_for_a_line_in_silence(story):
    story.send([JOB | {"command": ["echo", "--lr={}"], "each": ["a"]}])
    assert "To use a line inside an argument" in story.receipt["error"]
    story.send([JOB | {"command": ["python", "-c", "d = {}", "{}"], "each": ["a"]}])
    assert "stays as it is" in story.receipt["notices"][0]


def test_a_job_that_fails_as_it_arrives_is_told_so(story):
    story.submit("lost", queue="research", affinity={"node": "n11"})
    assert story.receipt["notices"] == ["lost will fail. Its node n11 is unknown. Did you mean 'n1'?"]
    assert story.outcome("lost") == "failed"
    story.submit("next", queue="research", after=["lost"])
    assert story.receipt["notices"] == [f"next has failed. {story.logged('workload.ended')[0]['reason']}"]
    story.submit("soft", queue="research", affinity={"node": "n11", "soft": True})
    assert "notices" not in story.receipt


def test_a_logged_rejection_says_which_event_it_was(story):
    story.send([JOB | {"name": "a", "key": "k1", "retries": -1}])
    assert story.logged("event.rejected")[0]["reason"] == story.receipt["error"] + " (name 'a', key 'k1')"


def test_an_environment_stays_out_of_the_log(story):
    story.submit("job", queue="research", env={"TOKEN": "hunter2"})
    assert "hunter2" not in str(story.events) + str(story.orders)


def test_another_user_s_job_is_cancelled_only_by_force(story):
    story.submit("job", queue="research", user="owner")
    story.publish(type="workload.cancelled", workload="owner/job", user="other")
    assert "belongs to owner" in story.receipt["error"]
    story.publish(type="workload.cancelled", workload="owner/job", user="other", force=True)
    assert story.outcome("job") == "cancelled"


def test_cohorts_cannot_form_a_cycle(story):
    def cohort(name, parent):
        return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Cohort", "metadata": {"name": name}} | {
            "spec": {"parentName": parent}
        }

    story.publish(type="quotas.applied", manifests=[cohort("a", "b")])
    story.publish(type="quotas.applied", manifests=[cohort("b", "a")])
    assert "a → b → a" in story.receipt["error"]


@pytest.mark.parametrize(("begin", "notices"), [(1000, 1), (8190, 0), ("now", 0), ("in 1h", 0)])
def test_a_time_to_begin_that_has_long_passed_gets_a_notice(begin, notices):
    story = Story(n1={"cpu": 1})
    story.now = 8200
    story.submit("train", begin=begin)
    assert story.receipt.get("notices", []) == ["Its time to begin passed 2h ago, so it may start at once."] * notices
