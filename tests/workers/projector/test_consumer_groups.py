"""Trimming waits for the log's consumer groups, within bounds."""

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.status import status
from cohortq.events.codec import position_of
from cohortq.workers.access.history import LiveHistory, latest_state
from cohortq.workers.access.history.consumer_groups import consumer_reports, first_seq_in_redis
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.dashboard.metrics import _lags
from cohortq.workers.projector.archiver import Archiver
from tests.logs import append, job, new_cluster, read_back


@pytest.fixture(autouse=True)
def _quick_archiver(tmp_path, monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "archive"))
    monkeypatch.setattr("cohortq.workers.projector.archiver.LOOK_EVERY_S", 0)


def logged(link, events=200, **fields):
    """Write a log of this many passes of one event, with a group `g` at its start."""
    virtual = new_cluster()
    for number in range(events - 1):
        virtual.publish(job(f"j{number}", held=True, **fields) if fields else {"type": "wrong"})
    append(link, read_back(virtual.events))
    link.redis.xgroup_create(link.keys.log, "g", "0")


def read(link, count, acknowledge=True, group="g"):
    [(_, entries)] = link.redis.xreadgroup(group, "a", {link.keys.log: ">"}, count=count)
    if acknowledge:
        link.redis.xack(link.keys.log, group, *(entry for entry, _ in entries))


def keeper(link, **retention):
    archiver = Archiver(link, Retention(**{"redis_events": 50, "archive_s": 1e10} | retention))
    return lambda: archiver.keep(*latest_state(link))


def problems(link):
    return " ".join(problem for report in consumer_reports(link) for problem in report.problems())


def test_the_log_is_archived_but_stays_until_every_group_has_acknowledged_it(link):
    logged(link)
    link.redis.xgroup_create(link.keys.log, "quick", "$")
    keep = keeper(link)
    read(link, 30)
    read(link, 1, acknowledge=False)
    read(link, 60)

    keep()
    assert (first_seq_in_redis(link), LiveHistory(link).catalog.marks().archived.seq) == (31, 150)
    assert "'g' lags by 170 events" in problems(link) and "quick" not in problems(link)

    link.redis.xack(link.keys.log, "g", "31-0")
    keep()
    assert first_seq_in_redis(link) == 92

    link.redis.xgroup_destroy(link.keys.log, "g")
    keep()
    assert first_seq_in_redis(link) == 150 and not problems(link)


def test_a_group_past_the_bound_is_told_exactly_what_it_lost(link):
    logged(link)
    read(link, 10)
    read(link, 2, acknowledge=False)
    read(link, 8)

    keeper(link, consumer_lag_events=100)()

    assert first_seq_in_redis(link) == 101
    assert "'g' lost 82 events" in problems(link) and "--since 11 --until 100" in problems(link)
    read(link, 100)
    keeper(link)()  # The two that it can never acknowledge hold nothing back.
    assert first_seq_in_redis(link) == 150 and "lags" not in problems(link) and "lost 82" in problems(link)


def test_status_and_metrics_name_a_group_that_lags_and_has_lost_events(link, server, monkeypatch):
    monkeypatch.setattr("cohortq.cli.commands.status.START_UP_S", 0)
    logged(link)
    keeper(link, consumer_lag_events=100)()

    told = CliRunner().invoke(status, ["--url", server.url]).stdout
    assert "'g' lags by 100 events" in told and "'g' lost 100 events" in told
    samples = {(each.name, *each.labels.values()): each.value for family in _lags(link) for each in family.samples}
    assert samples["cohortq_consumer_lag_events", "g"] == samples["cohortq_consumer_lost_events", "g"] == 100


def test_a_group_that_is_made_after_a_trim_has_lost_nothing(link):
    logged(link)
    read(link, 200)
    keeper(link)()
    link.redis.xgroup_create(link.keys.log, b"late\xff", "0")
    keeper(link)()
    assert [(each.name, each.lag_events, each.loss) for each in consumer_reports(link)][1] == ("late\\xff", 51, None)


def test_a_full_redis_takes_from_a_stalled_group_only_what_makes_room(link):
    logged(link, command=["echo", "x" * 20_000])
    link.redis.xgroup_create(link.keys.log, "nearly-there", "195-0")
    keep = keeper(link, redis_events=100_000)
    link.redis.config_set("maxmemory", link.redis.info("memory")["used_memory"] - 100_000)

    keep()

    assert link.redis.set("more", 1)
    assert "'g' lost" in problems(link) and "'nearly-there' lost" not in problems(link)
    assert [event["seq"] for event in LiveHistory(link).events()] == list(range(1, 201))


def test_nothing_is_trimmed_that_the_archive_lacks_after_a_failover(link):
    logged(link, 20)
    assert not LiveHistory(link).catalog.trim(10, {})
    assert position_of(next(LiveHistory(link).events())).seq == first_seq_in_redis(link) == 1
