"""The order in which a pass takes its inputs."""

from cohortq.services.intake.receive import Message
from cohortq.services.scheduler import run_pass
from tests.services.stories import Story


def two_external_jobs():
    story = Story()
    story.submit("early", external=True, time=10)
    story.submit("late", external=True, time=20)
    return story


def finished(name):
    return Message("a producer", [{"type": "task.finished", "workload": name}])


def test_a_report_counts_before_a_deadline_that_passed_while_it_was_unread():
    story = two_external_jobs()
    run_pass(story.cluster, 100, [finished("early")], heard_until=100)
    assert (story.outcome("early"), story.outcome("late")) == ("succeeded", "failed")


def test_a_deadline_waits_until_all_that_was_sent_before_it_is_read():
    story = two_external_jobs()
    run_pass(story.cluster, 100, [], heard_until=15)
    run_pass(story.cluster, 100, [finished("late")], heard_until=100)
    assert (story.outcome("early"), story.outcome("late")) == ("failed", "succeeded")


def test_a_pass_with_no_input_and_no_deadline_logs_nothing():
    story = two_external_jobs()
    assert run_pass(story.cluster, 5, heard_until=5).events == []
    assert run_pass(story.cluster, 100).events == []
