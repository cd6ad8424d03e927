"""Keeping output, and reading it from elsewhere."""

import os
import random
import time
from itertools import product
from math import inf
from pathlib import Path
from types import SimpleNamespace

import orjson
import pytest

from cohortq.workers.access.file_transfer import FileServer, fetch
from cohortq.workers.access.output import Attempt, NodeAway, OutputReader
from cohortq.workers.access.rpc import CHUNK_BYTES, RpcServer
from cohortq.workers.guard.stream_files import OVER_SHARE, StreamWriter
from cohortq.workers.node.output.files import OutputFiles
from cohortq.workers.node.output.retention import OutputRetention
from cohortq.workers.node.output.server import answer_about_output


@pytest.fixture
def files(tmp_path):
    return OutputFiles(tmp_path, "history", "../n1")


def write(files, attempt, data, stream=".out", age_s=0, owner=None):
    path = Path(files.stem(attempt, owner) + stream)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(data)
    os.utime(path, (time.time() - age_s,) * 2)


def is_admin(asker):
    return asker in (None, "carol")


def serving(link, files, running=()):
    return RpcServer(link, "node n1", lambda question: answer_about_output(question, files, lambda: running, is_admin))


def test_binary_output_arrives_whole_through_a_restart_of_redis_and_is_never_stored_there(server, files):
    data, out, err = random.Random(0).randbytes(5 * CHUNK_BYTES), [], []
    write(files, Attempt("7"), data)
    write(files, Attempt("7"), b"\xff\n\0", ".err")

    def take(chunk):
        out.append(chunk)
        if len(out) == 2:
            server.restart()

    with serving(server.link, files), OutputReader(server.link) as reader:
        reader.copy("n1", Attempt("7"), take, err.append, follow=True)
    assert (b"".join(out), err) == (data, [b"\xff\n\0"])
    assert server.link.redis.dbsize() == 0


def test_a_follower_gets_an_attempts_last_words(link, files):
    running, heard = {Attempt("7")}, []
    write(files, Attempt("7"), b"first")

    def take(chunk):
        heard.append(chunk)
        if running:
            write(files, running.pop(), b"last")

    with serving(link, files, running), OutputReader(link) as reader:
        reader.copy("n1", Attempt("7"), take, take, follow=True)
    assert heard == [b"first", b"last"]


def test_a_tail_is_the_end_of_each_stream(link, files):
    write(files, Attempt("7"), b"0123456789")
    write(files, Attempt("7"), b"ab", ".err")
    with serving(link, files), OutputReader(link) as reader:
        assert reader.tail("n1", Attempt("7"), 3) == (b"789", b"ab")


def test_a_large_array_is_listed_in_pages(link, files, monkeypatch):
    monkeypatch.setattr("cohortq.workers.access.output.TASKS_IN_ANSWER", 2)
    attempts = [Attempt("7", task, number) for task in (1, 2, 10, 11, 30) for number in (1, 2)]
    for attempt in attempts:
        write(files, attempt, b"hi")
    with serving(link, files), OutputReader(link) as reader:
        assert sorted(reader.unread("n1", "7")) == attempts
        assert sorted(reader.unread("n1", "7", only_task=10)) == attempts[4:6]
        assert reader.unread("n1", "7", only_task=3) == []


def test_a_node_that_is_away_is_named(link):
    with OutputReader(link, patience_s=0) as reader, pytest.raises(NodeAway, match="node n1"):
        reader.unread("n1", "7")


def test_a_malformed_question_harms_no_other(link, files):
    write(files, Attempt("7", 3, 2, 1), b"hi")
    with serving(link, files), OutputReader(link) as reader:
        odd = [None, True, -1, 1e308, (1 << 64) - 1, "", "9" * 999, "../..", "\0", [], [[]], [1e308] * 2, {"a": 1}]
        listing = {"workload": "7", "first_task": 0, "most_tasks": 1, "owner": None}
        reading = {"attempt": ["7", 3, 2, 1], "offsets": [0, 0], "follow": True, "owner": None}
        reply = {"reply": link.keys.own_channel("answers", "r"), "number": 1}
        for usual in listing, reading:
            for field, value in product(usual, [*odd, *([each] * 2 for each in odd)]):
                question = orjson.dumps(usual | reply | {field: value})
                link.redis.publish(link.keys.channel("questions", "node n1"), question)
        for question in b"", b"[]", b'{"reply":"r","number":1,"workload":"..","first_task":0,"most_tasks":1}':
            link.redis.publish(link.keys("questions", "node n1"), question)
        assert reader.unread("n1", "7") == [Attempt("7", 3, 2, 1)]


def test_output_goes_by_age_and_then_oldest_first_by_size_but_not_while_it_is_written(files):
    for task, age_s in enumerate([5000, 4000, 300, 200, 100]):
        write(files, Attempt("7", task), bytes(100_000), age_s=age_s)
    running = {files.stem(Attempt("7", 0))}
    OutputRetention(files, 1000, 10**9).sweep(running)
    assert sorted(attempt.task for attempt in files.sizes("7", 0, 9)) == [0, 2, 3, 4]
    OutputRetention(files, 1000, 150_000).sweep(running)
    assert sorted(attempt.task for attempt in files.sizes("7", 0, 9)) == [0, 4]
    OutputRetention(files, 0, 0).sweep(())
    assert list(files.root.iterdir()) == []


def test_the_output_of_a_retired_name_is_swept_by_a_node_that_shares_its_folder(files, tmp_path):
    retired, quiet = (OutputFiles(tmp_path, "history", name) for name in ("retired", "quiet"))
    for node in files, retired, quiet:
        write(node, Attempt("7"), b"x", age_s=10**6)
        os.utime(node.root, (0, 0))
    OutputRetention(quiet, 10**10, 10**9).sweep(())
    OutputRetention(files, 1000, 10**9).sweep({files.stem(Attempt("7"))})
    assert not retired.root.exists()
    assert quiet.sizes("7", 0, 1) == files.sizes("7", 0, 1) == {Attempt("7"): 1}


def test_a_file_server_serves_its_own_folder_only(link, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served/a").write_bytes(b"x" * CHUNK_BYTES + b"y")
    (tmp_path / "b").touch()
    with FileServer(link, "keeper", tmp_path / "served"):
        assert b"".join(fetch(link, "keeper", "a", offset=1)) == b"x" * (CHUNK_BYTES - 1) + b"y"
        with pytest.raises(FileNotFoundError):
            list(fetch(link, "keeper", "../b"))


def ask(files, asker, **question):
    return answer_about_output({"asker": asker, **question}, files, tuple, is_admin)


def test_only_its_owner_and_admins_get_a_jobs_output(files):
    write(files, Attempt("7"), b"secret", owner="alice")
    write(files, Attempt("7"), b"forged", owner="bob")
    reading = {"attempt": ["7"], "offsets": [0, 0], "follow": False}
    listing = {"workload": "7", "first_task": 0, "most_tasks": 1}
    assert {ask(files, asker, owner="alice", **reading).data for asker in ("alice", "carol", None)} == {b"secret"}
    for question in reading, listing:
        refusal = "Only its owner, alice, or an admin may read this job's output, and you are bob."
        assert ask(files, "bob", owner="alice", **question) == ({"refused": refusal}, b"", False)
        assert "Only an admin" in ask(files, "bob", **question).fields["refused"]
    assert ask(files, "bob", owner="bob", **reading).data == b"forged"


def test_no_link_in_a_users_folder_is_read_or_swept_through(files, tmp_path):
    (tmp_path / "roots").mkdir()
    (secret := tmp_path / "roots/0-1-0.out").write_text("secret")
    write(files, Attempt("7", 1), b"own", owner="alice")
    folder = Path(files.folder_of("alice"))
    (folder / "7/0-1-0.out").symlink_to(secret)
    os.mkfifo(folder / "7/2-1-0.out")
    (folder / "7/odd.out").touch()
    (folder / "8").symlink_to(secret.parent)
    (folder / OVER_SHARE).symlink_to(tmp_path / "made")
    assert (files.sizes("7", 0, 9, "alice"), files.sizes("8", 0, 9, "alice")) == ({Attempt("7", 1): 3}, {})
    for attempt in ["7", 0], ["7", 2], ["8", 0]:
        with pytest.raises(OSError):
            ask(files, "alice", owner="alice", attempt=attempt, offsets=[0, 0], follow=False)
    OutputRetention(files, 0, 0).sweep({files.stem(Attempt("7", 1), "alice")})
    assert secret.exists() and not (tmp_path / "made").exists()


def kept_tasks(files, owner):
    return sorted(attempt.task for attempt in files.sizes("7", 0, 99, owner))


def test_those_who_have_most_output_lose_theirs_first(files):
    write(files, Attempt("7"), bytes(100_000), age_s=900, owner="alice")
    for task in range(5):
        write(files, Attempt("7", task), bytes(100_000), age_s=500 - 100 * task, owner="bob")
    OutputRetention(files, 1000, 350_000).sweep(())
    assert (kept_tasks(files, "alice"), kept_tasks(files, "bob")) == ([0], [3, 4])


def test_a_user_holds_no_more_of_a_small_disk_than_they_leave_free(files, monkeypatch):
    disk = SimpleNamespace(f_frsize=1, f_blocks=1_000_000, f_bavail=700_000)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    monkeypatch.setattr("cohortq.workers.node.output.retention._MOST_TIME_SWEEPING", inf)
    retention = OutputRetention(files, 1000, 10**9)
    write(files, Attempt("7"), bytes(50_000), age_s=900, owner="alice")
    retention.sweep(())
    assert not retention.is_due()
    for task in range(5):
        write(files, Attempt("7", task), bytes(100_000), age_s=500 - 100 * task, owner="bob")
    disk.f_bavail = 200_000
    assert retention.is_due()
    retention.sweep(())
    assert (kept_tasks(files, "alice"), kept_tasks(files, "bob")) == ([0], [3, 4])


def test_while_a_users_running_jobs_hold_too_much_only_that_users_streams_stop_growing(files):
    def stored_of_a_megabyte(owner, task):
        writer = StreamWriter(path := files.stem(Attempt("8", task), owner) + ".out", 1 << 30)
        writer.write(bytes(1 << 20))
        writer.close()
        return os.path.getsize(path)

    retention = OutputRetention(files, 1000, 100_000)
    write(files, Attempt("7"), bytes(200_000), owner="bob")
    retention.sweep({files.stem(Attempt("7"), "bob")})
    assert (stored_of_a_megabyte("bob", 0), stored_of_a_megabyte("alice", 0)) == (64 << 10, 1 << 20)
    retention.sweep(())
    assert stored_of_a_megabyte("bob", 1) == 1 << 20
