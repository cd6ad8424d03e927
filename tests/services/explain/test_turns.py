"""`why` says whose turn it is, which reservation is in the way and on what estimate, and when `per_user` is."""

from cohortq.events.moments import format_time
from cohortq.services.explain.explain import explain, summary
from cohortq.services.standing import standing_of
from tests.services.stories import Story

HOUR = 3600


def why(story, name):
    return explain(story.cluster, story.job(name).id)


def label(story, name):
    return f"{name} (job {story.job(name).id}) of {story.job(name).user}"


def ran_three_times(story, user, seconds, **fields):
    for _ in range(3):
        story.submit("earlier", user=user, **fields)
        story.now += seconds
        story.finish("earlier")


def test_the_job_that_goes_first_is_named_with_both_users_usage_as_of_the_question():
    story = Story(n1={"gpu": 4, "cpu": 64})
    story.submit("flood", user="ann", array="0-99", resources={"gpu": 1})
    story.submit("mine", user="bob", resources={"gpu": 1})
    turn = standing_of(story.cluster, story.job("flood").id, None, 2 * HOUR)["turn"]
    assert turn["text"] == (
        f"In the queue default, {label(story, 'mine')} goes first, as users take turns, and bob has used less."
        " Lately, bob has used nothing and ann has used 7.97 gpu-hours."
    )
    assert [(each["user"], round(each["hours"])) for each in turn["usage"]] == [("bob", 0), ("ann", 8)]


def test_each_rule_of_the_order_has_its_words():
    story = Story(n1={"cpu": 1})
    story.submit("hog", user="ann", time="9d")
    story.submit("second", user="ann")
    story.submit("third", user="ann")
    assert "goes first, as it was submitted earlier." in why(story, "third")["text"]
    assert why(story, "second")["turn"]["text"].startswith("It goes first in the queue default. It is reserved a start")
    story.submit("patient", user="bob")
    assert "and bob holds less now." in why(story, "third")["text"]
    story.now = 25 * HOUR
    story.submit("fresh", user="cat")
    assert "as it has waited 1d 1h, and bob has nothing running there." in why(story, "fresh")["text"]
    story.submit("urgent", user="ann", priority=5)
    assert "as its priority is 5 and this job's is 0." in why(story, "fresh")["text"]


def test_a_job_that_anything_may_still_pass_is_not_promised_a_reserved_start():
    story = Story(n1={"cpu": 2})
    story.submit("flood", user="ann", array="0-99")
    story.submit("wide", user="bob", resources={"cpu": 2})
    assert why(story, "wide")["turn"]["text"] == (
        "It goes first in the queue default. But jobs with no time limit are in its way, so any job that fits may pass"
        f" it until {format_time(story.now + 600)}. From then on, room is reserved for it."
    )
    assert "It is reserved a start in" in standing_of(story.cluster, story.job("wide").id, None, 601)["turn"]["text"]


def test_a_reservation_is_named_with_the_estimates_that_it_rests_on():
    story = Story(n1={"cpu": 4})
    ran_three_times(story, "ann", 600, resources={"cpu": 2})
    story.submit("running", user="ann", resources={"cpu": 2}, time="5h")
    story.submit("wide", user="bob", resources={"cpu": 4})
    story.submit("long", user="cat")
    [obstacle] = why(story, "long")["obstacles"]
    assert obstacle["reserved_start"] == story.now + 600
    assert obstacle["text"].startswith(f"It could delay {label(story, 'wide')}, which is reserved a start in 10m, at ")
    assert obstacle["text"].endswith(
        "By then running is expected to have ended: its run time of 10m is an estimate from its user's last runs."
        " This job is expected to run for 1h: a guess, as it has no time limit and no past runs to go by."
        " With a --time below 10m, it would pass."
    )
    story.reach_deadline()
    assert "it has outlived an estimate of 10m" in why(story, "long")["text"]


def test_a_user_who_has_delayed_a_reservation_is_told_why_estimates_no_longer_count():
    story = Story(n1={"cpu": 4})
    ran_three_times(story, "ann", 60)
    story.submit("running", user="cat", resources={"cpu": 2}, time=100)
    story.submit("wide", user="bob", resources={"cpu": 4})
    story.submit("passer", user="ann", time="5h")
    story.now += 100
    story.finish("running")
    story.now += 700
    story.submit("next", user="ann", time="5h")
    assert "passed that one on an estimate and ran late" in why(story, "next")["text"]


def test_a_job_at_its_users_limit_is_told_the_limit_and_what_counts_against_it():
    story = Story({"lab": {"quota": {"gpu": 8}, "per_user": {"gpu": 2}}}, n1={"gpu": 8, "cpu": 8})
    for name, gpus in ("running", 2), ("more", 1), ("huge", 3):
        story.submit(name, queue="lab", user="ann", resources={"gpu": gpus})
    assert "huge stays pending. It needs 3 gpu, and the per_user limit" in story.receipt["notices"][0]
    limit = "It needs 1 gpu, and the per_user limit of lab lets one user hold at most 2 gpu."
    [obstacle] = why(story, "more")["obstacles"]
    assert obstacle["text"] == f"{limit} Already, ann holds 2 gpu there."
    assert [holder["name"] for holder in obstacle["holders"]] == ["running"]
    assert summary(story.cluster, story.job("more").shape) == limit
    assert why(story, "huge")["obstacles"][0]["never"]
