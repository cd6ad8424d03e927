"""The projector and its readers, on fakeredis."""

import random
from concurrent.futures import ThreadPoolExecutor

import orjson
import pytest

from cohortq.events.errors import Refused, Unreachable
from cohortq.projections.views import projection as pure_views
from cohortq.projections.views.records import FINISHED, UNFINISHED
from cohortq.services.explain.explain import summary
from cohortq.services.simulation import Run
from cohortq.workers.access import views as reader
from cohortq.workers.access.history import HistoryCut
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.access.views import Views
from cohortq.workers.projector.archiver import Archiver
from cohortq.workers.projector.process import Projector
from cohortq.workers.projector.view_store import Diverged, ViewsTakenOver
from tests.projections.stage import Stage
from tests.workers.access.test_environments import environment_of, store


@pytest.fixture
def stage():
    stage = Stage()
    stage.join("n1", {"cpu": 1})
    return stage


@pytest.fixture
def views(fake_link):
    return Views(fake_link)


def project(stage, link, projector=None, rebuild=False):
    stage.write_to(link)
    projector = projector or Projector(link, Archiver(link), rebuild)
    projector.advance()
    return projector


def stored(views):
    """Every key of the views but their position."""
    server = views.link.redis
    keys = set(server.keys(views.keys.prefix + "*")) - {views.keys.position.encode()}

    def parsed(key):
        """The order of a record's fields means nothing."""
        return {field: orjson.loads(value) for field, value in server.hgetall(key).items()}

    return {key: parsed(key) if server.type(key) == b"hash" else server.zrange(key, 0, -1) for key in keys}


def random_step(stage, dice):
    job = dice.choice([*stage.cluster.workloads, "none"])
    node, queue = f"n{dice.randrange(3)}", dice.choice("ab")
    quotas = {name: {"cohort": "lab", "quota": {"cpu": dice.randint(1, 4)}, "reclaim": True} for name in "ab"}
    kind = dice.choice([{}, {}, {"array": "0-7%3"}, {"replicas": 2}, {"after": [job]}, {"held": True}, {"retries": 1}])
    work = dice.choice([{"command": ["x"], **kind}] * 5 + [{"reserve": True, "time": 9}, {"external": True}])
    submission = {"name": dice.choice("uvwxyz"), "user": dice.choice("pq"), "resources": {"cpu": dice.randint(1, 2)}}
    match dice.randrange(12):
        case 0:
            stage.publish({"type": "quotas.applied", "queues": quotas})
        case 1 if node in stage.cluster.nodes.by_name and stage.cluster.nodes.by_name[node].alive:
            stage.kill(node)
        case 1 | 2:
            stage.join(node, {"cpu": 3})
        case 3:
            stage.publish({"type": "workload.cancelled", "workload": job, "force": True})
        case 4:
            stage.publish({"type": "workload.updated", "workload": job, "held": False, "priority": dice.randrange(3)})
        case 5 if dice.random() < 0.3:
            stage.publish({"type": "quotas.deleted", "kind": "queue", "name": queue})
        case 5 | 6 | 7:
            stage.wait(dice.random() * 5)
        case _:
            stage.publish({"type": "workload.submitted", "queue": queue, **submission, **work})


@pytest.mark.parametrize("seed", range(8))
def test_views_are_the_same_however_often_the_projector_wrote_or_restarted(fake_link, views, seed, monkeypatch):
    monkeypatch.setattr(pure_views, "JOBS_KEPT", 10)
    dice = random.Random(seed)
    stage = Stage(run_of=lambda workload, index: Run(dice.choice([0.01, 2, 8]), int(dice.random() < 0.2)))
    projector = None
    for _ in range(150):
        random_step(stage, dice)
        if dice.random() < 0.5:
            projector = project(stage, fake_link, projector if dice.random() < 0.9 else None)
    project(stage, fake_link, projector)
    grown, pure = stored(views), stage.projection()
    assert views.workloads((*UNFINISHED, *FINISHED))[0] == pure.workloads(summary)
    assert (views.nodes(), views.queues(), views.totals()) == (pure.nodes(), pure.queues(), pure.totals())
    project(stage, fake_link, rebuild=True)
    assert stored(views) == grown


def test_a_job_is_found_by_id_and_a_name_means_its_latest_job(stage, fake_link, views):
    first, second = stage.submit("train"), stage.submit("train", command=["echo", "{}"], each=["a", "b"])
    project(stage, fake_link)
    assert (views.workload(first)["id"], views.workload("train")["id"]) == (first, second)
    assert views.submission(views.workload(second))["each"] == ["a", "b"]
    with pytest.raises(Refused, match="Did you mean 'train'"):
        views.workload("trian")
    assert views.find("not UTF-8: \udcff") is None and views.workloads(user="\udcff") == ([], 0)


def test_a_listing_is_narrowed_and_bounded_and_counts_the_rest(stage, fake_link, views):
    ids = [stage.submit(user=user) for user in "aabab"]
    project(stage, fake_link)
    records, total = views.workloads(["pending"], queues=["default"], user="a", limit=1)
    assert ([record["id"] for record in records], total) == ([ids[3]], 2)


def test_an_old_record_goes_with_its_name_and_its_environment(stage, fake_link, views, monkeypatch):
    monkeypatch.setattr(pure_views, "JOBS_KEPT", 1)
    old, new = (stage.submit(name, env={"A": "1"}) for name in ("old", "new"))
    store(fake_link, {old: {"A": "1"}, new: {"A": "1"}})
    stage.finish(old)
    projector = project(stage, fake_link)
    assert views.find("old") and environment_of(fake_link, old)
    stage.finish(new)
    project(stage, fake_link, projector)
    assert not views.find("old") and not views.find(old) and views.counts()["succeeded"] == 1
    assert (environment_of(fake_link, old), environment_of(fake_link, new)) == (None, {"A": "1"})


def test_a_projector_that_was_replaced_writes_nothing(stage, fake_link, views):
    first = project(stage, fake_link)
    project(stage, fake_link)
    stage.submit("train")
    with pytest.raises(ViewsTakenOver):
        project(stage, fake_link, first)
    assert not views.find("train")


def test_views_of_a_lost_tail_are_dropped(stage, fake_link, views):
    stage.submit("lost")
    projector = project(stage, fake_link)
    fake_link.redis.delete(fake_link.keys.log)
    survivor = Stage()
    survivor.join("n1", {"cpu": 1})
    survivor.submit("kept")
    survivor.submit("also kept")
    with pytest.raises(HistoryCut):
        project(survivor, fake_link, projector)
    project(survivor, fake_link)
    assert [record["name"] for record in views.workloads()[0]] == ["kept", "also kept"]


def test_a_projector_notices_that_its_writes_were_lost(stage, fake_link, views):
    projector = project(stage, fake_link)
    fake_link.redis.delete(*fake_link.redis.keys(views.keys.prefix + "*"))
    stage.submit()
    with pytest.raises(Diverged):
        project(stage, fake_link, projector)


def test_a_reader_says_so_when_no_projector_runs(stage, fake_link, views, monkeypatch):
    monkeypatch.setattr(reader, "START_UP_S", 0.01)
    stage.write_to(fake_link)
    with pytest.raises(Unreachable, match="No projector runs"):
        views.catch_up()


def test_waiting_for_a_job_ends_when_it_does_or_when_the_time_is_up(stage, link):
    views, job = Views(link), stage.submit()
    projector = project(stage, link)
    assert views.wait(job, timeout_s=0.01) is None
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(views.wait, job, 60)
        stage.finish(job, exit_code=3)
        project(stage, link, projector)
        assert waiting.result()["exit_code"] == 3


def test_a_redis_that_is_all_but_full_loses_the_oldest_records_of_ended_jobs(stage, link, monkeypatch):
    monkeypatch.setattr("cohortq.workers.projector.archiver.LOOK_EVERY_S", 0)
    waiting = stage.submit(held=True)
    ended = [stage.submit(held=True, command=["echo", "x" * 8000]) for _ in range(400)]
    for job in ended:
        stage.publish({"type": "workload.cancelled", "workload": job})
    stage.write_to(link)
    projector = Projector(link, Archiver(link, Retention(redis_events=500)))
    projector.advance()
    link.redis.config_set("maxmemory", int(link.redis.info("memory")["used_memory"] / 0.97))

    projector.advance()

    memory, views = link.redis.info("memory"), Views(link)
    assert memory["used_memory"] < 0.91 * memory["maxmemory"]
    assert not views.find(ended[0]) and views.find(ended[200]) and views.find(waiting)
