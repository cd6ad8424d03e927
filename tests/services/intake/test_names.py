"""Names and keys are each user's own."""

import pytest

from tests.logs import job
from tests.services.stories import Story


@pytest.fixture
def story():
    return Story()


def submit(story, name, user, **fields):
    story.submit(name, user=user, **fields)
    return story.receipt.get("workload") or story.receipt["error"]


def test_a_name_means_one_s_own_latest_job_or_else_one_that_names_no_user(story):
    _, anns, nobodys, bobs = (submit(story, "train", user) for user in ("ann", "ann", None, "bob"))
    meant = {user: story.cluster.resolve("train", user) for user in ("ann", "bob", "cy", None)}
    assert meant == {"ann": anns, "bob": bobs, "cy": nobodys, None: bobs}
    submit(story, "report", "ann", after=["train", "bob/train"])
    assert story.events[0]["after"] == [anns, bobs]


def test_a_name_never_binds_to_another_user_s_job(story):
    submit(story, "train", "ann")
    assert submit(story, "report", "bob", after="train").endswith("For the one that ann has, write ann/train.")
    assert submit(story, "report", "bob", after="trian") == "There is no job named 'trian'."
    assert submit(story, "report", "bob", after="ann/trian").endswith("Did you mean 'ann/train'?")


def test_one_s_own_name_with_a_slash_comes_before_another_user_s_job(story):
    anns, nested, bobs = submit(story, "train", "ann"), submit(story, "a/b", "ann"), submit(story, "ann/train", "bob")
    resolve = story.cluster.resolve
    assert (resolve("ann/train", "bob"), resolve("ann/train", "cy")) == (bobs, anns)
    assert resolve("a/b", "ann") == resolve("ann/a/b", "bob") == nested


def test_each_user_can_have_a_group_of_one_name(story):
    anns, bobs = (submit(story, "pool", user, reserve=True) for user in ("ann", "bob"))
    assert f"taken by job {anns}" in submit(story, "pool", "ann")
    submit(story, "inside", "ann", group="pool")
    assert story.events[0]["group"] == anns != bobs
    assert "USER/NAME" in submit(story, "inside", "cy", group="pool")


def test_a_key_is_repeated_only_by_its_own_user_or_by_an_event_that_names_none(story):
    anns, bobs = (submit(story, "train", user, key="k") for user in ("ann", "bob"))
    story.publish(type="workload.cancelled", workload="train", user="ann", key="stop")
    assert [submit(story, "train", user, key="k") for user in ("ann", "bob")] == [anns, bobs]
    assert submit(story, "train", None, key="k") in (anns, bobs)
    story.publish(type="workload.cancelled", workload="train", user="bob", key="stop")
    assert not story.cluster.workloads


def test_a_flood_pushes_out_only_its_own_user_s_keys_and_ended_jobs(story, monkeypatch):
    for module in "state.cluster", "fold.workloads":
        monkeypatch.setattr(f"cohortq.projections.{module}.ENDED_KEPT", 10)
    story.share(ann=[], bob=[])
    for user, count in ("ann", 3), ("bob", 40):
        for number in range(count):
            story.by(user).send(
                [job(f"j{number}", key=f"j{number}"), {"type": "workload.cancelled", "workload": f"j{number}"}]
            )
    cluster = story.cluster
    assert len(cluster.ended) <= 10 and sum(map(len, cluster.keys.values())) <= 10
    for find in cluster.resolve, cluster.earlier_use:
        assert find("j0", "ann") and find("j39", "bob") and not find("j0", "bob")
