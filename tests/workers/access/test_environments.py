from hashlib import sha256

import orjson
import pytest
import redis

from cohortq.workers.access.environments import Environments, parse_parts
from cohortq.workers.access.history import latest_state
from cohortq.workers.projector.archiver import Archiver
from tests.harness import eventually
from tests.logs import append, job, new_cluster, read_back


def store(link, by_job, part="given"):
    for command in Environments(link.keys).storing({each: {part: variables} for each, variables in by_job.items()}):
        link.call(*command)


def environment_of(link, job):
    parts = parse_parts(link.call(*Environments(link.keys).reading(job)))
    return parts.get("inherited", {}) | parts.get("given", {}) if parts else None


def remove(link, *jobs):
    for command in Environments(link.keys).removing(jobs):
        link.call(*command)


def used_bytes(link):
    return link.redis.info("memory")["used_memory"]


def test_an_environment_lasts_until_the_last_job_that_has_it_is_removed(link):
    store(link, {"1": {"A": "1"}, "2": {"A": "1"}, "3": {}})
    store(link, {"4": {"A": "1"}})
    remove(link, "1", "2", "1")
    assert [environment_of(link, job) for job in "1234"] == [None, None, {}, {"A": "1"}]
    remove(link, "3", "4")
    assert link.redis.keys() == []


@pytest.mark.parametrize("by_an_earlier_version", [False, True])
def test_a_full_redis_gives_up_the_oldest_environments_of_ended_jobs_and_no_other(link, by_an_earlier_version):
    virtual = new_cluster()
    ids = [receipt["workload"] for receipt in virtual.publish(*(job(f"j{number}") for number in range(900)))]
    waiting, ended, unseen = ids[:50], ids[50:], "99999"
    virtual.publish(*({"type": "workload.cancelled", "workload": each} for each in ended))
    append(link, read_back(virtual.events))
    environments = {each: {"JOB": each, "PADDING": "x" * 8000} for each in [*ids, unseen]}
    if by_an_earlier_version:
        link.redis.mset({link.keys("env", each): orjson.dumps(its) for each, its in environments.items()})
    else:
        store(link, environments)
    link.redis.config_set("maxmemory", used_bytes(link) - 500_000)
    with pytest.raises(redis.OutOfMemoryError):
        link.redis.set("more", 1)

    Archiver(link).keep(*latest_state(link))

    assert link.redis.set("more", 1)
    assert environment_of(link, ended[0]) is None
    assert all(environment_of(link, each) == environments[each] for each in [*waiting, ended[-1], unseen])


def test_many_jobs_with_large_environments_leave_a_small_redis_usable(make_server, make_cluster):
    cluster = make_cluster(url=make_server(maxmemory="16mb").url)
    shared = {"GREETING": "hello", "PADDING": "x" * 8000}
    waiting = cluster.submit("/bin/sh", "-c", "echo $GREETING", held=True, env=shared)
    for _ in range(26):
        cluster.publish(*[job("equal", held=True, env=shared)] * 50)
    assert used_bytes(cluster.link) < 8 << 20

    # Each of these has its own, so they fit only if those of the ended ones go.
    first = None
    for start in range(0, 1500, 50):
        eventually(lambda: used_bytes(cluster.link) < 14 << 20)
        jobs = [job(f"k{n}", held=True, env=shared | {"N": str(n)}) for n in range(start, start + 50)]
        ids = [receipt["workload"] for receipt in cluster.publish(*jobs)]
        cluster.publish(*({"type": "workload.cancelled", "workload": each} for each in ids))
        first = first or ids[0]

    assert "its environment is gone" in cluster.cli.refusal("rerun", first)
    cluster.cli("release", waiting)
    cluster.cli("wait", waiting)
    assert cluster.cli("logs", waiting).stdout == "hello\n"
    exported = cluster.cli("events", "--json").stdout
    assert "PADDING" not in exported and sha256(orjson.dumps(shared)).hexdigest()[:16] not in exported
