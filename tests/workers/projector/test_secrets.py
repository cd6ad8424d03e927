"""The variables that a job inherited go when it succeeds, and a week after any other ending."""

import orjson
import pytest

from cohortq.cli.jobspec.rerun_environment import check_may_rerun, environment_of_rerun
from cohortq.events import limits
from cohortq.events.errors import Refused
from cohortq.events.log import LOG_FORMAT
from cohortq.projections.views.projection import INHERITED_KEPT_S
from cohortq.services.passes.current import RULES
from cohortq.workers.access.calls.storage import context_key, payload_key
from cohortq.workers.access.environments import Environments, removing_all_ended
from cohortq.workers.access.views import Views
from tests.projections.stage import Stage
from tests.workers.access.test_environments import environment_of
from tests.workers.projector.test_projector import project

GIVEN, INHERITED = {"LR": "0.1"}, {"TOKEN": "secret", "LR": "1"}


@pytest.fixture
def stage(monkeypatch):
    """The projector's clock is the stage's."""
    stage = Stage()
    stage.join("n1", {"cpu": 8})
    monkeypatch.setattr("cohortq.workers.projector.process.time.time", lambda: stage.now)
    monkeypatch.setenv("LOGNAME", "ann")
    return stage


def share(stage):
    stage.record([{"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s", "shared": True}])
    stage.publish(*({"type": "user.identified", "name": name} for name in ("ann", "bob")))


def submit(stage, link, user="ann", **fields):
    job = stage.submit(env=GIVEN, inherited_env=INHERITED, user=user, **fields)
    keys = link.keys.of(user if stage.cluster.shared else None)
    for command in Environments(keys).storing({job: {"inherited": INHERITED, "given": GIVEN}}):
        link.call(*command)
    return job


@pytest.mark.parametrize("projector_was_down", [False, True])
def test_they_go_with_a_success_or_after_a_week_and_given_ones_stay(stage, fake_link, projector_was_down):
    good, bad, waiting = submit(stage, fake_link), submit(stage, fake_link), submit(stage, fake_link, held=True)
    stage.finish(good)
    stage.finish(bad, 1)
    stage.wait(INHERITED_KEPT_S - 1)
    projector = project(stage, fake_link)
    assert [environment_of(fake_link, job) for job in (good, bad)] == [GIVEN, INHERITED | GIVEN]
    stage.wait(1)
    project(stage, fake_link, None if projector_was_down else projector)
    assert [environment_of(fake_link, job) for job in (bad, waiting)] == [GIVEN, INHERITED | GIVEN]


def test_so_do_the_context_of_detached_work_and_an_environment_of_the_first_release(stage, fake_link):
    keys, old = fake_link.keys, stage.submit(env={})
    call = stage.submit("call", command=None, payload="p", context="p", detached=True)
    stored = keys("env", old), context_key(keys, "p"), payload_key(keys, "p")
    fake_link.redis.mset(dict.fromkeys(stored, orjson.dumps(INHERITED)))
    stage.finish(old)
    stage.finish(call)
    project(stage, fake_link)
    assert fake_link.redis.mget(stored) == [None, None, orjson.dumps(INHERITED)]


def test_a_rerun_has_its_job_s_variables_while_they_last_and_never_another_user_s(
    stage, fake_link, monkeypatch, capsys
):
    def rerun(job):
        fields = environment_of_rerun(fake_link, Views(fake_link).find(job))
        return (
            fields.get("env"),
            fields["inherited_env"]["TOKEN"],
            "your present environment" in capsys.readouterr().err,
        )

    monkeypatch.setenv("TOKEN", "mine")
    good, bad, bobs = (submit(stage, fake_link, user) for user in ("ann", "ann", "bob"))
    for job, exit_code in (good, 0), (bad, 1), (bobs, 1):
        stage.finish(job, exit_code)
    project(stage, fake_link)
    assert [*map(rerun, (good, bad, bobs))] == [(GIVEN, "mine", True), (GIVEN, "secret", False), (None, "mine", True)]


def test_on_a_shared_cluster_not_even_root_reruns_another_user_s_job(stage, fake_link, monkeypatch):
    share(stage)
    stage.finish(job := submit(stage, fake_link))
    project(stage, fake_link)
    check_may_rerun(fake_link, record := Views(fake_link).find(job))
    monkeypatch.setenv("LOGNAME", "root")
    with pytest.raises(Refused, match=f"sudo -u ann cohortq rerun {job}"):
        check_may_rerun(fake_link, record)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda server, key: server.set(key, "text"),
        lambda server, key: server.hset(key, mapping=dict.fromkeys([*server.hkeys(key), b"\xff"], b'{"A=":1}')),
    ],
)
@pytest.mark.parametrize("name", ["digests", "bodies", "uses"])
def test_a_user_who_spoils_their_environments_harms_nobody_else(stage, link, name, spoil):
    share(stage)
    anns, bobs = submit(stage, link, "ann"), submit(stage, link, "bob")
    spoil(link.redis, link.keys.of("bob").own("environments", name))
    assert environment_of(link.of("bob"), bobs) == (INHERITED | GIVEN if name == "uses" else None)
    stage.finish(bobs)
    stage.finish(anns)
    project(stage, link)
    assert environment_of(link.of("ann"), anns) == GIVEN
    for command in removing_all_ended(link, stage.cluster):
        link.call(*command)
    assert environment_of(link.of("ann"), anns) is None


def test_what_is_kept_of_one_user_s_ended_jobs_is_bounded_in_bytes(stage, fake_link, monkeypatch):
    monkeypatch.setattr(limits, "BYTES_OF_USER", 25_000)
    share(stage)
    jobs = []
    for user in "ann", "bob", "bob", "bob":
        jobs.append(submit(stage, fake_link, user, command=["x" * 10_000]))
        stage.finish(jobs[-1], 1)
    project(stage, fake_link)
    assert [bool(Views(fake_link).find(job)) for job in jobs] == [True, False, True, True]
    assert environment_of(fake_link.of("bob"), jobs[1]) is None
