import errno
import os
from functools import cache

import pytest
import redis

from cohortq.client.projection import project
from cohortq.events.codec import Position, position_of
from cohortq.events.errors import DamagedLog, Refused
from cohortq.events.moments import When
from cohortq.projections.fold import fold
from cohortq.projections.state.cluster import Cluster
from cohortq.workers.access.history import Export, HistoryCut, LiveHistory, latest_state, live
from cohortq.workers.access.history.catalog import ArchiveFile
from cohortq.workers.access.history.follower import follow_log
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.projector.archiver import Archiver
from tests.logs import append, job, new_cluster, passes, portrait, random_log, read_back

SMALL = Retention(redis_events=100, archive_s=1e10)


@cache
def long_log():
    return random_log(3, steps=150)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "archive"))
    return tmp_path / "archive" / "default"


def run(link, events, retention=SMALL, state=None):
    """Commit each pass and keep the log, as a scheduler and a projector would."""
    archiver, state = Archiver(link, retention), state or Cluster()
    for logged in passes(events):
        append(link, logged)
        archiver.keep(fold(logged, state), position_of(logged[-1]))
    return archiver


def lose_tail(link, events, kept):
    link.redis.delete(link.keys.log)
    append(link, events[:kept])


def two_histories():
    """They share their first events, and then go different ways."""
    logs = []
    for names in ("abcd", "abxyz"):
        virtual = new_cluster()
        for name in names:
            virtual.publish(job(name))
        logs.append(read_back(virtual.events))
    return *logs, next(event["seq"] for event in logs[0] if event.get("name") == "c") - 1


def test_old_events_leave_redis_for_private_files_and_still_read_as_one_log(link, folder):
    run(link, long_log())

    assert link.redis.xlen(link.keys.log) < len(long_log()) / 2
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == 0o700
    for after_seq in (0, 1, 57, len(long_log()) - 1, len(long_log()), 10**9):
        assert list(LiveHistory(link).events(after_seq)) == long_log()[after_seq:]


def test_the_state_at_any_moment_is_that_of_folding_from_the_start(link):
    run(link, long_log())
    history = LiveHistory(link)
    for logged in passes(long_log())[::23]:
        by_seq = fold(long_log()[: logged[-1]["seq"]])
        by_time = fold(event for event in long_log() if event["time"] <= logged[0]["time"])
        assert portrait(history.state_at(When(seq=logged[0]["seq"])).cluster) == portrait(by_seq)
        assert portrait(history.state_at(When(time=logged[0]["time"])).cluster) == portrait(by_time)


def test_the_lead_up_to_a_moment_does_not_depend_on_where_snapshots_fell(link):
    run(link, long_log())
    state, recent = LiveHistory(link).lead_up(When(), 200)
    assert recent == long_log()[-200:]
    assert portrait(state.cluster) == portrait(fold(long_log()[:-200]))


def test_a_restart_needs_no_archive(link, folder):
    run(link, long_log())
    folder.rename(folder.with_name("gone"))

    state, position = latest_state(link)

    assert position == position_of(long_log()[-1])
    assert portrait(state) == portrait(fold(long_log()))


def test_a_damaged_snapshot_is_passed_over(link):
    run(link, long_log())
    link.redis.hset(link.keys("history"), "snapshot", LiveHistory(link).catalog.latest_snapshot()[:-1])
    assert portrait(latest_state(link).cluster) == portrait(fold(long_log()))


def test_another_machine_reads_the_archive_from_the_projector(link, tmp_path, monkeypatch):
    with run(link, long_log()):
        monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "elsewhere"))
        assert list(LiveHistory(link).events()) == long_log()


def test_a_damaged_segment_is_named(link, folder):
    run(link, long_log())
    segment = sorted(folder.glob("*.gz"))[2]
    segment.write_bytes(segment.read_bytes()[:-9])
    with pytest.raises(DamagedLog, match=segment.name):
        list(LiveHistory(link).events())


def test_reads_end_with_a_pass_however_long_it_is(fake_link, monkeypatch):
    monkeypatch.setattr(live, "BATCH_EVENTS", 3)
    append(fake_link, events := long_log()[:200])
    batches = [batch.events for batch in LiveHistory(fake_link).batches()]
    assert [event for batch in batches for event in batch] == events
    assert all(batch[0]["pass"] == batch[0]["seq"] for batch in batches)


def test_nothing_is_trimmed_that_the_latest_snapshot_does_not_cover(link):
    append(link, long_log())
    last = position_of(long_log()[50])
    assert not LiveHistory(link).catalog.add_segment(0, last, ArchiveFile("file", "holder", 1, last.seq, 0))
    assert link.redis.xlen(link.keys.log) == len(long_log())


def test_a_full_disk_loses_nothing_and_the_archive_catches_up_later(link, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        run(link, long_log())
    assert link.redis.xlen(link.keys.log) == len(long_log())
    assert not list(folder.iterdir())

    Archiver(link, SMALL).keep(*latest_state(link))
    assert link.redis.xlen(link.keys.log) < len(long_log()) / 2
    assert list(LiveHistory(link).events()) == long_log()


def test_a_full_redis_is_freed_before_the_retention_is_reached(link):
    virtual = new_cluster()
    virtual.publish(*(job(f"j{number}", command=["echo", "x" * 10_000]) for number in range(200)))
    append(link, events := read_back(virtual.events))
    link.redis.config_set("maxmemory", link.redis.info("memory")["used_memory"] - 500_000)
    with pytest.raises(redis.OutOfMemoryError):
        link.redis.set("more", 1)

    Archiver(link).keep(*latest_state(link))

    assert link.redis.set("more", 1)
    assert list(LiveHistory(link).events()) == events


@pytest.mark.parametrize("limit", [{"archive_bytes": 30_000, "archive_s": 1e10}, {"archive_s": -1e10}])
def test_what_expires_leaves_a_log_that_replays_from_a_snapshot(link, folder, cli, server, limit):
    run(link, long_log(), Retention(redis_events=100, **limit))
    history = LiveHistory(link)
    origin = history.origin()

    assert list(history.events()) == long_log()[origin.position.seq :] != long_log()
    listed = history.catalog.snapshots() + history.catalog.segments()
    assert {path.name for path in folder.iterdir()} == {"holder", *(archive_file.file for archive_file in listed)}
    with pytest.raises(Refused, match=f"kept only from event {origin.position.seq}"):
        history.state_at(When(seq=5))
    with pytest.raises(HistoryCut, match="expired"):
        history.read(position_of(long_log()[5]))

    path = folder.parent / "log.jsonl"
    path.write_text(cli("events", "--json", "--url", server.url, env={"COHORTQ_ARCHIVE": str(folder.parent)}).stdout)
    assert portrait(Export(path).state_at().cluster) == portrait(fold(long_log()))
    assert cli.json("replay", path, "--verify")["verified"]


def test_snapshots_are_spaced_further_apart_as_more_work_waits():
    assert Retention().events_between_snapshots(10) == 50_000
    assert Retention().events_between_snapshots(1_000_000) == 2_000_000


def test_a_snapshot_is_taken_sooner_while_the_log_is_still(link, monkeypatch):
    monkeypatch.setattr("cohortq.workers.projector.archiver.LOOK_EVERY_S", 0)
    append(link, events := long_log())
    archiver, catalog = Archiver(link, Retention(redis_events=4 * len(events))), LiveHistory(link).catalog
    archiver.keep(*latest_state(link))
    assert catalog.marks().snapshot_seq == 0
    archiver.keep(*latest_state(link))
    assert catalog.marks().snapshot_seq == len(events)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE_SIZE", "lots")
    with pytest.raises(Refused, match="COHORTQ_ARCHIVE_SIZE: 'lots'"):
        Retention.from_environment()


def test_a_snapshot_of_a_history_that_was_lost_is_not_stored(link):
    lost, survived, _ = two_histories()
    append(link, survived)
    Archiver(link, Retention(redis_events=10)).keep(fold(lost), position_of(lost[-1]))
    assert latest_state(link).position == position_of(survived[-1])


@pytest.mark.parametrize("regrown", [False, True])
def test_a_reader_notices_that_a_failover_lost_its_position(link, regrown):
    lost, survived, shared = two_histories()
    append(link, survived if regrown else survived[:shared])
    with pytest.raises(HistoryCut, match="lost"):
        LiveHistory(link).read(position_of(lost[-1]))
    assert LiveHistory(link).read(Position())


def test_a_follower_goes_on_from_the_last_event_that_survived(link):
    lost, survived, shared = two_histories()
    append(link, lost)
    following = follow_log(link)
    assert next(following).events == lost

    lose_tail(link, survived, len(survived))

    assert next(following).events == survived[shared:]


def test_a_users_projection_sees_each_event_once_and_is_rebuilt_after_a_cut(link, server, tmp_path):
    def names(state, event):
        if event["type"] == "workload.submitted":
            state["names"] = state.get("names", "") + event["name"]

    def projected():
        return project(names, tmp_path / "names.json", url=server.url)

    lost, survived, shared = two_histories()
    append(link, lost[:shared])
    assert projected() == projected() == {"names": "ab"}
    append(link, lost[shared:])
    assert projected() == {"names": "abcd"}
    lose_tail(link, survived, len(survived))
    assert projected() == {"names": "abxyz"}


def test_a_follower_that_is_no_longer_wanted_ends_though_the_log_is_still(link, monkeypatch):
    monkeypatch.setattr("cohortq.workers.access.history.follower.LONGEST_BLOCK_S", 0.01)
    assert list(follow_log(link, wanted=iter([True, False]).__next__)) == []
