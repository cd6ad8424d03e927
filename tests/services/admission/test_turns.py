"""Users take turns in Backfill, and nobody has to give a time limit."""

import random

import pytest

from cohortq.projections.state.ledger import RESOURCES_KEPT
from cohortq.projections.state.run_times import KINDS_KEPT, RunTimes
from cohortq.services.admission.backfill import UNTIMED_PASSING_S
from cohortq.services.explain.obstacles import obstacles
from cohortq.services.simulation import swf
from tests.services.admission.lab import DAY, HOUR, MINUTE, Lab
from tests.services.cycle.test_parking import work_of
from tests.services.stories import Story


def test_a_trace_with_no_limits_waits_about_as_little_as_with_them():
    chance, trace, now = random.Random(1), swf.Trace(32), 0
    habits = [(chance.choice([1, 1, 2, 4, 8, 24]), chance.choice([60, 600, 3600, 10_000])) for _ in range(12)]
    for number in range(400):
        processors, run_s = habits[user := chance.randrange(len(habits))]
        now += chance.expovariate(0.8 * 32 / (sum(size * seconds for size, seconds in habits) / len(habits)))
        trace.jobs.append(swf.Job(number, now, run_s * chance.uniform(0.7, 1.3), processors, 3 * run_s, user))
    with_limits, without = (swf.play_trace(each, "Backfill") for each in (trace, swf.without_limits(trace)))
    assert without["mean_wait_s"] < 1.5 * with_limits["mean_wait_s"]
    assert without["mean_wait_s"] < swf.play_trace(trace, "StrictFIFO")["mean_wait_s"] / 2


def test_a_blocked_job_holds_only_the_node_that_it_needs():
    lab = Lab(**{f"n{number}": {"cpu": 8, "gpu": 8} for number in range(8)})
    for number in range(8):
        lab.submit("ada", f"week{number}", 7 * DAY, resources={"gpu": 1}, affinity={"node": f"n{number}"})
    lab.submit("bo", "wide", HOUR, resources={"gpu": 8})
    lab.wait(UNTIMED_PASSING_S + 1)
    lab.submit("cy", "sweep", 8 * DAY, resources={"gpu": 1}, array="0-99")
    assert lab.started_since(0)["sweep"] == 49


def test_one_user_s_array_holds_nobody_back():
    lab = Lab(n1={"cpu": 4})
    lab.submit("ada", "array", HOUR, array="0-9999")
    lab.wait(MINUTE)
    lab.submit("bo", "one", HOUR)
    lab.wait(HOUR)
    assert lab.start_of("one") == HOUR


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("fair_sharing", [False, True])
def test_a_wide_job_that_must_borrow_is_reserved_for(external, fair_sharing):
    queues = {name: {"cohort": "lab", "quota": {"cpu": 2}} for name in ("ada", "bo", "cy", "di")}
    lab = Lab(queues, fair_sharing, n1={"cpu": 8})
    for number in range(8):
        lab.submit("ada", f"small{number}", 50 + 7 * number, queue="ada", array="0-999%1", external=external)
    lab.submit("bo", "wide", HOUR, queue="bo", resources={"cpu": 6}, external=external)
    lab.wait(UNTIMED_PASSING_S + 4 * MINUTE)
    assert lab.start_of("wide")


def test_a_reservation_that_must_borrow_leaves_an_owner_its_own_quota():
    lab = Lab({name: {"cohort": "lab", "quota": {"cpu": 2}} for name in ("ada", "bo", "cy")}, n1={"cpu": 6})
    lab.submit("ada", "running", HOUR, queue="ada", time="1h")
    lab.submit("bo", "wide", HOUR, queue="bo", resources={"cpu": 6})
    lab.submit("cy", "tasks", DAY, queue="cy", array="0-1", time="1d")
    lab.submit("cy", "borrower", DAY, queue="cy", time="2d")
    assert lab.started_since(0) == {"running": 1, "tasks": 2}


@pytest.mark.parametrize(("reclaim", "restarts", "preempts"), [(True, 3, True), (True, 0, False), (False, 3, False)])
@pytest.mark.parametrize("fair_sharing", [False, True])
def test_a_gpu_job_reclaims_its_node_from_a_sweep_that_no_quota_lists(reclaim, restarts, preempts, fair_sharing):
    queues = {name: {"cohort": "lab", "quota": {"gpu": 2}, "reclaim": reclaim} for name in ("gpus", "cpus")}
    lab = Lab(queues, fair_sharing, n1={"cpu": 8, "gpu": 4})
    lab.submit("ada", "sweep", DAY, queue="cpus", array="0-99", restarts=restarts)
    lab.submit("bo", "train", HOUR, queue="gpus", resources={"cpu": 2, "gpu": 1})
    lab.wait(MINUTE)
    assert (lab.start_of("train") is not None, lab.job("sweep").granted) == (preempts, 6 if preempts else 8)


@pytest.mark.parametrize("slots", [1, 4])
def test_behind_a_flood_that_is_two_days_old_a_new_user_takes_the_next_free_slots(slots):
    lab = Lab(n1={"cpu": slots})
    lab.submit("ada", "flood", HOUR, array="0-9999")
    lab.wait(2 * DAY + MINUTE)
    lab.submit("bo", "new", HOUR, array=f"1-{3 * slots}")
    lab.wait(3 * HOUR)
    assert lab.started_since(2 * DAY + MINUTE) == {"new": 3 * slots}


@pytest.mark.parametrize("run_s", [HOUR, 0.01], ids=["long", "leased"])
@pytest.mark.parametrize("passing", [False, True])
def test_two_floods_share_evenly(run_s, passing):
    lab = Lab(n1={"cpu": 4, "gpu": 1})
    if passing:  # Both pass a job that waits for a GPU.
        lab.submit("cy", "holder", 100 * DAY, resources={"gpu": 1})
        lab.submit("di", "blocked", HOUR, resources={"gpu": 1}, priority=1)
    lab.submit("ada", "first", run_s, array="0-99999")
    lab.submit("bo", "second", run_s, array="0-99999")
    lab.wait(40 * HOUR if run_s == HOUR else 6)
    started = lab.started_since(0)
    assert started["first"] == pytest.approx(started["second"], rel=0.15)


def test_usage_halves_in_a_week_and_is_a_share_of_the_scarcest_resource():
    lab = Lab({"q": {"quota": {"cpu": 64, "gpu": 4}}})
    lab.submit("ada", "job", 7 * DAY, queue="q", resources={"cpu": 8, "gpu": 2}, external=True)
    lab.wait(7 * DAY)
    shares = [lab.cluster.usage_of(lab.cluster.quotas.queues["q"], "ada", days * DAY) for days in (7, 14, 17.5)]
    assert [each.share for each in shares] == pytest.approx([0.25, 0.125, 0.125 / 2**0.5], rel=1e-4)
    assert shares[0].resource == "gpu"


@pytest.mark.parametrize(("waited", "first"), [(23 * HOUR, "light"), (25 * HOUR, "heavy")])
def test_a_job_that_has_waited_a_day_while_its_user_runs_nothing_goes_first(waited, first):
    lab = Lab(n1={"cpu": 1})
    lab.teach("ada", DAY)
    lab.submit("cy", "running", waited)
    lab.submit("ada", "heavy", HOUR)
    lab.wait(waited - 1)
    lab.submit("bo", "light", HOUR)
    lab.wait(1)
    assert lab.starts[-1][1] == first


def test_held_back_work_starts_when_it_is_overdue_though_nothing_else_happens():
    lab = Lab(n1={"cpu": 2})
    lab.teach("ada", 30 * DAY, resources={"cpu": 2})
    lab.submit("cy", "running", 9 * DAY, time="9d")
    lab.submit("bo", "wide", HOUR, resources={"cpu": 2})
    lab.submit("bo", "beside", 9 * DAY, resources={}, time="9d", priority=1)
    lab.submit("ada", "long", 30 * DAY)
    lab.wait(2 * DAY)
    assert lab.start_of("long") == 91 * DAY


def test_the_expected_run_time_is_the_median_of_the_last_three_of_a_kind_or_else_of_any():
    lab = Lab(n1={"cpu": 1})

    def expected(user="ada", **fields):
        receipt = lab.submit(user, "probe", 1, held=True, **fields)
        return lab.cluster.estimate(lab.cluster.workloads[receipt["workload"]])

    lab.teach("ada", 5, exit_code=1)
    lab.teach(None, 5)
    assert [expected(), expected(time="2h"), expected(None)] == [(HOUR, "default"), (2 * HOUR, "limit"), expected()]
    for seconds in 900, 100, 300, 200:
        lab.submit("ada", "train", seconds, command=["train"])
        lab.wait(seconds)
    lab.teach("ada", 50, time="20s")
    assert [expected(command=["train"]), expected(command=["new"])] == [(200, "history"), (20, "history")]
    assert expected(time="10s") == (10, "limit")


def test_a_user_s_history_is_bounded():
    run_times = RunTimes()
    for kind in range(2 * KINDS_KEPT):
        run_times.record("ada", kind, 1, attempts=1000)
    assert sum(map(len, run_times.by_user["ada"].values())) == 3 * KINDS_KEPT


def test_when_a_job_outlives_its_expected_time_others_may_pass_with_no_event():
    lab = Lab(n1={"cpu": 2})
    lab.submit("ada", "running", 7 * DAY)
    lab.submit("bo", "wide", HOUR, resources={"cpu": 2})
    lab.wait(HOUR / 2)
    lab.submit("cy", "small", HOUR)
    lab.wait(DAY)
    assert lab.start_of("small") == HOUR


@pytest.mark.parametrize("seed", range(12))
def test_users_whose_jobs_always_outlast_their_history_each_delay_a_blocked_job_at_most_once(seed):
    chance, lab, users = random.Random(seed), Lab(n1={"cpu": 8}), ["ada", "bo", "cy"]
    for user in users:
        lab.teach(user, chance.uniform(5, 50))
    lab.submit("di", "running", HOUR, time="1h")
    lab.submit("ed", "wide", HOUR, resources={"cpu": 8}, priority=1)
    lab.wait(UNTIMED_PASSING_S)
    wide, passes, runs = lab.job("wide"), {user: {} for user in users}, {}
    for number in range(300):
        user, name = chance.choice(users), f"job{number}"
        lab.submit(user, "probe", 1, held=True)
        runs[name] = min(10 * HOUR, lab.cluster.estimate(lab.job("probe")).seconds * chance.uniform(2, 30))
        lab.publish(type="workload.cancelled", workload=lab.job("probe").id)
        lab.submit(user, name, runs[name])
        for its_user, grants in (wide.passers or {}).items():
            for grant in filter(None, map(lab.cluster.grants.get, grants)):
                passer = lab.cluster.workloads[grant.workload].name
                passes[its_user][passer] = grants[grant.id]
        lab.wait(chance.uniform(1, 10 * MINUTE))
        if lab.start_of("wide"):
            break
    assert lab.start_of("wide") and any(passes.values())
    for user, reserved in passes.items():
        overruns = [at for name, at in reserved.items() if lab.start_of(name) + runs[name] > at]
        assert all(lab.start_of(name) < min(overruns) for name in reserved if overruns), user


@pytest.mark.parametrize("strategy", ["Backfill", "StrictFIFO", "BestEffortFIFO", "BalancedFIFO"])
def test_per_user_limits_each_user_and_holds_no_other_back(strategy):
    lab = Lab({"q": {"per_user": {"gpu": 2}, "strategy": strategy}}, n1={"cpu": 8, "gpu": 8})
    lab.submit("ada", "too-wide", HOUR, queue="q", resources={"gpu": 3})
    lab.submit("ada", "sweep", HOUR, queue="q", resources={"gpu": 1}, array="0-9")
    lab.submit("ada", "cpu", HOUR, queue="q")
    lab.submit("bo", "other", 9 * HOUR, queue="q", resources={"gpu": 2})
    assert lab.started_since(0) == {"sweep": 2, "cpu": 1, "other": 1}
    assert lab.job("too-wide").shape.parking.never
    lab.wait(HOUR)
    assert lab.started_since(HOUR) == {"sweep": 2}


def test_per_user_counts_what_runs_when_it_is_set_and_lets_go_when_it_is_lifted():
    lab, queue = Lab({"q": {"strategy": "BestEffortFIFO"}}, n1={"cpu": 3}), {"strategy": "BestEffortFIFO"}
    lab.submit("ada", "first", DAY, queue="q", array="0-9")
    lab.submit("bo", "second", DAY, queue="q", array="0-9")
    lab.publish(type="quotas.applied", queues={"q": queue | {"per_user": "cpu=2"}})
    lab.virtual.join("n2", {"cpu": 4})
    assert (lab.job("first").granted, lab.job("second").granted) == (3, 2)
    lab.publish(type="quotas.applied", queues={"q": queue})
    assert lab.job("first").granted == 5


@pytest.mark.parametrize("behind_a_wide_job", [False, True])
def test_a_completion_costs_the_same_however_many_users_wait(behind_a_wide_job):
    def cost(users):
        story = Story(n1={"cpu": 9}).unchecked()
        for number in range(4):
            story.submit(f"running{number}", resources={"cpu": 2}, time="1h")
        if behind_a_wide_job:
            story.submit("wide", resources={"cpu": 9}, priority=1)
        job = {"type": "workload.submitted", "command": ["true"], "resources": {"cpu": 2}, "time": "2h"}
        story.send([job | {"user": f"user{number}"} for number in range(users)])
        story.finish("running0")
        return work_of(lambda: story.finish("running1"))

    assert cost(users=1000) < 1.05 * cost(users=50)


def test_freed_room_is_filled_from_however_many_users_may_pass():
    story = Story(n1={"cpu": 100, "gpu": 1})
    story.submit("holder", resources={"gpu": 1})
    story.submit("all-cpus", resources={"cpu": 100})
    story.submit("blocked", resources={"gpu": 1}, priority=1)
    story.send([{"type": "workload.submitted", "command": ["true"], "user": f"user{number}"} for number in range(120)])
    story.finish("all-cpus")
    assert story.free() == {"n1": 0}


def test_work_that_waited_under_the_released_rules_takes_turns_after_an_upgrade():
    story = Story()
    story.fact(type="term.started", format=1, rules=1, scheduler="old")
    story.report("n1", type="node.joined", node="n1", resources={"cpu": 1})
    story.submit("flood", user="ada", array="0-9")
    story.submit("late", user="bo")
    story.fact(type="term.started", format=2, rules=2, scheduler="new")
    story.now += HOUR
    story.finish("flood")
    assert story.job("late").granted


@pytest.mark.parametrize("strategy", ["Backfill", "StrictFIFO"])
def test_a_user_s_later_jobs_do_not_pass_their_job_at_per_user_for_ever(strategy):
    lab = Lab({"q": {"per_user": {"gpu": 4}, "strategy": strategy}}, n1={"gpu": 8})
    lab.submit("ada", "old", 2 * HOUR, queue="q", resources={"gpu": 2})
    lab.submit("ada", "wide", HOUR, queue="q", resources={"gpu": 3})
    for number in range(3):
        lab.submit("ada", f"small{number}", (7 + number) * MINUTE, queue="q", resources={"gpu": 1}, array="0-999%1")
    lab.wait(HOUR)
    assert lab.cluster.quotas.queues["q"].held_by("ada") == {"gpu": 3000}  # One fits beside the wide one too.
    lab.wait(HOUR)
    assert lab.start_of("wide") == 2 * HOUR


@pytest.mark.parametrize("change", [{"type": "workload.cancelled"}, {"type": "workload.updated", "held": True}])
def test_what_waited_behind_a_job_at_per_user_says_so_and_starts_when_that_leaves_the_line(change):
    story = Story({"default": {"per_user": {"gpu": 2}}}, n1={"gpu": 8})
    story.submit("old", resources={"gpu": 1})
    story.submit("wide", resources={"gpu": 2})
    story.now += UNTIMED_PASSING_S
    story.submit("small", resources={"gpu": 1})
    [obstacle] = obstacles(story.cluster, story.job("small"))
    assert "is kept for wide" in obstacle["text"]
    story.publish(**change, workload="wide")
    assert story.job("small").granted


def test_made_up_resources_do_not_pile_up_in_a_user_s_usage():
    story = Story(n1={"cpu": 1}).unchecked()
    for number in range(RESOURCES_KEPT + 5):
        story.submit("outside", user="ada", external=True, resources={f"thing{number}": 1})
        story.finish("outside")
    story.submit("real", user="ada")
    story.finish("real")
    held = story.cluster.quotas.queues["default"].held_by("ada")
    assert len(held) == RESOURCES_KEPT + 1 and "cpu" in held


def test_held_back_work_is_tried_again_when_a_late_launch_puts_the_reserved_start_off():
    story = Story(n1={"cpu": 4})
    story.submit("old", resources={"cpu": 4})
    grant = story.grant("old")
    story.publish(type="workload.cancelled", workload="old")
    story.submit("next", resources={"cpu": 2}, time="1h")
    story.submit("wide", resources={"cpu": 4})
    story.now += MINUTE
    story.submit("small", time="1h")
    assert not story.job("small").granted
    story.report("n1", type="task.finished", grant=grant.id, workload=grant.workload, indexes=[0], exit_code=143)
    assert story.job("small").granted
