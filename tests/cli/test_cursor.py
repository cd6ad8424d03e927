"""`cohortq events --cursor`."""

import json
import subprocess

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.events import events
from cohortq.events.codec import Position, position_of
from cohortq.events.errors import Refused
from cohortq.projections.fold import fold
from cohortq.projections.state.cluster import Cluster
from cohortq.workers.access.history import LiveHistory
from cohortq.workers.access.history.cursor import _thinned, open_cursor
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.projector.archiver import Archiver
from tests.harness import eventually
from tests.logs import append, export, job, new_cluster, passes, random_log, read_back


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "archive"))
    monkeypatch.setenv("COHORTQ_URL", server.url)


def invoke(*args):
    return CliRunner().invoke(events, args, catch_exceptions=False)


def printed(*args, cursor=("--cursor", "place")):
    return [json.loads(line)["seq"] for line in invoke(*cursor, "--json", *args).stdout.splitlines()]


def log_of(names):
    """Event 1 starts the term, and each later one is a pass of its own that submits a job."""
    virtual = new_cluster()
    for name in names:
        virtual.publish(job(name, held=True))
    return read_back(virtual.events)


def handled(path):
    return [json.loads(line)["seq"] for line in path.read_text().splitlines()] if path.exists() else []


def append_and_archive(link, log, state, **retention):
    archiver = Archiver(link, Retention(**{"redis_events": 20, "archive_s": 1e10} | retention))
    for logged in passes(log):
        append(link, logged)
        archiver.keep(fold(logged, state), position_of(logged[-1]))


@pytest.mark.parametrize("filters", [(), ("--queue", "a"), ("--node", "n1", "--type", "task"), ("--label=project=p1",)])
def test_runs_that_go_on_from_the_archive_print_together_what_one_would(link, filters):
    log, state, seen = passes(random_log(3, steps=25)), Cluster(), []
    for part in log[:9], log[9:30], log[30:]:
        append_and_archive(link, [event for logged in part for event in logged], state)
        seen += printed(*filters)
    assert seen == printed(*filters, cursor=()) != []
    assert printed(*filters) == [] and link.redis.xlen(link.keys.log) < state.seq / 2


def test_since_only_places_a_new_cursor_and_until_leaves_the_rest_for_later(link):
    append(link, (log := log_of("abcde"))[:3])
    assert printed("--since", "4") == []
    append(link, log[3:])
    assert printed("--since", "6", "--until", "5") == [4, 5]
    assert "job 6 (e)" in invoke("--cursor", "place").stdout


def test_the_cursor_stays_before_an_event_on_which_the_command_failed(link, tmp_path):
    append(link, log_of("abc"))
    command = "--cursor", "place", "--type", "workload", "--exec", "tee -a seen | grep -qv '\"b\"' || test -e mended"
    failed = invoke(*command)
    assert failed.exit_code == 1 and "code 1 on event 3" in failed.stderr
    (tmp_path / "mended").touch()
    assert invoke(*command).exit_code == invoke(*command).exit_code == 0
    assert handled(tmp_path / "seen") == [2, 3, 3, 4]


def test_a_follower_retries_is_alone_on_its_file_and_repeats_the_event_at_which_it_was_killed(
    link, server, cli, tmp_path
):
    append(link, (log := log_of("abc"))[:2])
    command = "cat >> seen; case $(wc -l < seen) in *1) exit 1;; *4) kill -KILL $PPID;; esac"
    follower = cli.start(
        "events", "-f", "--url", server.url, "--cursor", "place", "--exec", command, stderr=subprocess.PIPE
    )
    eventually(lambda: handled(tmp_path / "seen") == [1, 1, 2])
    with pytest.raises(Refused, match="Another process is using"):
        printed()
    append(link, log[2:])
    assert "It is run again in 1 s" in follower.communicate()[1]

    (tmp_path / "placeabcd1234.draft").touch()  # As a kill in the middle of a write leaves it.
    invoke("--cursor", "place", "--exec", "cat >> seen")

    assert handled(tmp_path / "seen") == [1, 1, 2, 3, 3, 4] and not list(tmp_path.glob("*.draft"))


@pytest.mark.parametrize("survived", ["ab", "abxyz"])
def test_after_a_failover_it_says_so_and_misses_nothing_of_the_new_history(link, caplog, survived):
    for event in log_of("abcd"):
        append(link, [event])
        printed()
    link.redis.delete(link.keys.log)
    append(link, log := log_of(survived))

    assert printed() == [event["seq"] for event in log[3:]]
    assert "Redis lost event 5" in caplog.text and "Going on after event 3" in caplog.text


def test_it_says_which_events_expired_before_it_came_back(link, caplog):
    log, state = log_of([""] * 80), Cluster()  # Each is refused, so nothing waits and snapshots come often.
    append_and_archive(link, log[:5], state)
    printed()
    append_and_archive(link, log[5:], state, archive_s=-1e10)
    origin_seq = LiveHistory(link).origin_seq()

    assert printed() == list(range(origin_seq + 1, 82))
    assert f"Events 6 to {origin_seq} expired" in caplog.text


def test_a_cursor_goes_on_in_an_export_of_its_own_log_and_nowhere_else(link, tmp_path):
    append(link, log_of("ab"))
    printed()
    assert printed(str(export(tmp_path / "later", log_of("abcd")))) == [4, 5]
    with pytest.raises(Refused, match="which this export lacks"):
        printed(str(export(tmp_path / "other", log_of("wxyz"))))
    link.redis.delete(link.keys.log)
    append(link, read_back([log_of("")[0] | {"scheduler": "another"}]))
    with pytest.raises(Refused, match="another log"):
        printed()


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ("--exec true", "--exec needs"),
        ("--cursor notes", "not a cursor's file"),
        ("--cursor .", "not a regular file"),
        ("--cursor missing/place", "can't be kept"),
    ],
)
def test_a_wrong_use_is_refused_and_overwrites_nothing(link, tmp_path, args, problem):
    append(link, log_of("a"))
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(Refused, match=problem):
        invoke(*args.split())
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_cursor_keeps_few_earlier_positions_and_yet_one_near_any_point(link):
    with open_cursor("place", LiveHistory(link)) as cursor:
        assert cursor.is_new
    positions = []
    for seq in range(5000):
        positions = _thinned([*positions, Position(seq)])
    assert len(positions) < 80
    for lost in 1, 10, 100, 1000:
        assert 4999 - max(each.seq for each in positions if each.seq <= 4999 - lost) <= 1.25 * lost
