"""Labels, and the end event that repeats them."""

import pytest

from tests.services.stories import Story


def test_the_end_of_a_workload_can_be_read_without_its_submission():
    story = Story(n1={"cpu": 1})
    story.submit("train", user="ann", key="k1", labels={"project": "vision", "try": 2})
    story.finish("train")
    [ended] = story.logged("workload.ended")
    repeated = {"name": "train", "user": "ann", "queue": "default", "labels": {"project": "vision", "try": "2"}}
    assert repeated.items() <= ended.items() and ended["key"] == "k1"


def test_the_key_of_a_workload_that_has_ended_still_leads_to_it():
    story = Story(n1={"cpu": 1})
    story.submit("train", key="k1")
    job = story.receipt["workload"]
    story.finish("train")
    story.submit("train", key="k1")
    assert story.receipt["workload"] == job and not story.logged("workload.submitted")


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ({f"k{number}": "" for number in range(33)}, "at most 32"),
        ({"k": "v" * 254}, "at most 253"),
        ({"k" * 254: "v"}, "at most 253"),
        ({"": "v"}, "at least 1"),
        ({"a=b": "v"}, "holds `=`"),
        ({"k": ["v"]}, "string"),
        (["k=v"], "dictionary"),
    ],
)
def test_labels_past_a_limit_are_refused(labels, problem):
    story = Story()
    story.submit("train", labels=labels)
    assert story.receipt["error"].startswith("labels") and problem in story.receipt["error"]
