"""Views are rebuilt from what is left of the archive, and at worst from the snapshot in Redis."""

import shutil

import pytest

from cohortq.events.errors import Unreachable
from cohortq.events.moments import When
from cohortq.projections.fold import fold
from cohortq.projections.views.records import FINISHED, UNFINISHED
from cohortq.workers.access import incidents, rpc
from cohortq.workers.access.history import LiveHistory, archive
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.access.history.why import why
from cohortq.workers.access.views import Views
from cohortq.workers.projector import view_store
from cohortq.workers.projector.archiver import Archiver
from cohortq.workers.projector.process import Projector
from tests.workers.projector.test_archive import SMALL, long_log, run


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "archive"))
    monkeypatch.setattr(archive, "HOLDER_PATIENCE_S", 0.01)
    monkeypatch.setattr(rpc, "ANSWER_S", 0.1)
    return tmp_path / "archive" / "default"


def catch_up(link, rebuild=False):
    with Archiver(link, SMALL) as archiver:
        projector = Projector(link, archiver, rebuild)
        while projector.position.seq < len(long_log()):
            projector.advance()


def listed(link, states):
    return {record["id"] for record in Views(link).workloads(states, limit=1000)[0]}


def assert_views_start_after(link, seq):
    ended = {each["workload"] for each in long_log()[seq:] if each["type"] == "workload.ended"}
    assert listed(link, FINISHED) == ended
    assert listed(link, UNFINISHED) == fold(long_log()).workloads.keys()


def assert_loss_is_told(link, seq):
    assert_views_start_after(link, seq)
    assert f"snapshot at event {seq}. Jobs that ended before it are no longer listed" in incidents.recent(link)[-1][1]


@pytest.mark.parametrize("cause", ["a rebuild", "another layout", "no views"])
def test_with_no_archive_the_views_start_from_the_snapshot_in_redis(link, folder, monkeypatch, cause):
    run(link, long_log())
    if cause != "no views":
        catch_up(link)
    if cause == "another layout":
        monkeypatch.setattr(view_store, "LAYOUT", b"later")
    seq = LiveHistory(link).catalog.marks().snapshot_seq
    shutil.rmtree(folder)

    catch_up(link, rebuild=cause == "a rebuild")

    assert_loss_is_told(link, seq)


def test_a_projector_on_another_machine_takes_the_views_over_whole(link, tmp_path, monkeypatch):
    run(link, long_log())
    catch_up(link)
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "elsewhere"))
    catch_up(link)
    assert_views_start_after(link, 0)
    assert not incidents.recent(link)


def flip_a_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(b""), flip_a_byte])
def test_one_bad_segment_costs_only_what_precedes_the_next_sound_snapshot_until_it_is_back(link, folder, spoil):
    run(link, long_log())
    catalog = LiveHistory(link).catalog
    segment = catalog.segments()[8]
    bad_snapshot, sound_snapshot, *_ = (each for each in catalog.snapshots() if each.seq > segment.seq)
    shutil.copytree(folder, folder.with_name("backup"))
    spoil(folder / segment.file)
    spoil(folder / bad_snapshot.file)

    catch_up(link)
    assert_loss_is_told(link, sound_snapshot.seq)

    shutil.copytree(folder.with_name("backup"), folder, dirs_exist_ok=True)
    catch_up(link, rebuild=True)
    assert_views_start_after(link, 0)


def test_without_the_snapshot_that_an_expired_log_starts_from_the_next_one_serves(link, folder):
    run(link, long_log(), Retention(redis_events=100, archive_bytes=30_000, archive_s=1e10))
    origin, following, *_ = LiveHistory(link).catalog.snapshots()
    (folder / origin.file).unlink()
    catch_up(link)
    assert_loss_is_told(link, following.seq)


def test_views_that_lag_behind_a_lost_archive_are_built_anew(link, folder):
    halfway = long_log()[100]["pass"] - 1
    run(link, long_log()[:halfway])
    Projector(link, Archiver(link, SMALL)).advance()
    run(link, long_log()[halfway:], state=fold(long_log()[:halfway]))
    seq = LiveHistory(link).catalog.marks().snapshot_seq
    shutil.rmtree(folder)
    catch_up(link)
    assert_loss_is_told(link, seq)


def test_readers_give_what_needs_no_archive_and_say_where_that_starts(link, folder):
    run(link, long_log())
    history = LiveHistory(link)
    seq = history.catalog.marks().snapshot_seq
    shutil.rmtree(folder)

    assert history.lead_up(When(), 10_000)[1] == list(history.events(seq)) == long_log()[seq:]
    assert why(history, min(fold(long_log()).ended, key=int))["text"].startswith("It has ended")
    with pytest.raises(Unreachable, match=f"Events from {seq + 1} on need no archive"):
        list(history.events())
