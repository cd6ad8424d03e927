"""Finding the Unix account of a job's owner, and running whole jobs under it."""

import asyncio
import os
import threading
from contextlib import closing

import pytest

from cohortq.events.errors import Refused
from cohortq.events.transport.connection import connect
from cohortq.events.transport.streams import Sender
from cohortq.workers.access.unix_users import UnixAccount
from cohortq.workers.node.processes import owners
from cohortq.workers.node.roots_folder import refuse_a_users_folder
from tests.harness import PATIENCE_S, eventually, is_running


@pytest.fixture
def find(monkeypatch):
    """Looks accounts up as a worker with uid 1000. The name service never answers about `slow`."""
    answered = threading.Event()

    def look_up(name):
        if name == "slow":
            answered.wait()
        return UnixAccount(name, {"alice": 1000, "bob": 1001}[name], 100, (100,), "/", "/bin/sh")

    def find(*names):
        futures = [loop.create_future() for _ in names]
        for name, future in zip(names, futures, strict=True):
            accounts.find(name, future.set_result)
        return loop.run_until_complete(asyncio.wait_for(futures[-1], PATIENCE_S))

    monkeypatch.setattr(owners, "look_up_account", look_up)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with closing(asyncio.new_event_loop()) as loop:
        accounts = owners.OwnersAccounts(loop, "n1")
        yield find
        answered.set()


def test_a_worker_that_is_not_root_refuses_another_users_work_and_a_missing_account_is_named(find):
    assert find("alice").uid == 1000
    assert "can't run work as bob" in find("bob")
    assert "Node n1 has no Unix account named dave" in find("dave")


def test_a_name_service_that_hangs_holds_up_only_that_users_work_and_not_for_ever(find, monkeypatch):
    assert find("slow", "alice").name == "alice"
    monkeypatch.setattr(owners, "LOOK_UP_PATIENCE_S", 0.01)
    assert "its name service gave no answer" in find("slow")


def test_a_root_worker_refuses_a_folder_in_a_users_home(lab):
    refuse_a_users_folder(lab.root.folder / ".cohortq")
    with pytest.raises(Refused, match="home/alice is another user's"):
        refuse_a_users_folder(lab.alice.folder / ".cohortq")


def test_a_job_has_its_owners_login_variables_unless_it_is_given_others(lab):
    script = "echo $HOME $USER $LOGNAME $SHELL"
    laptop = {"HOME": "/Users/a", "USER": "a", "LOGNAME": "a", "SHELL": "/bin/zsh"}
    printed = lab.alice("run", "--env", "SHELL=/bin/fish", "--", "sh", "-c", script, env=laptop).stdout
    assert printed.split() == [str(lab.alice.folder), "alice", "alice", "/bin/fish"]


def test_a_gangs_ranks_run_as_their_owner_and_outlast_down_with_keep_jobs_but_not_with_force(make_lab):
    lab = make_lab()
    lab.up("--resources", "cpu=2")
    command, pid_file = ["sh", "-c", "id -un; echo $$ >> pids; exec sleep 600"], lab.bob.folder / "pids"
    gang = {"type": "workload.submitted", "command": command, "chdir": str(lab.bob.folder), "bundles": [{"cpu": 1}] * 2}
    [receipt] = Sender(connect(lab.bob.token())).ask([gang])["receipts"]
    job = receipt["workload"]
    eventually(lambda: pid_file.exists() and len(pid_file.read_text().split()) == 2)
    pids = list(map(int, pid_file.read_text().split()))

    lab.root("down", "--keep-jobs")
    lab.root("up", "--detach")
    assert lab.bob("logs", job).stdout == "bob\nbob\n"
    assert all(map(is_running, pids)) and lab.bob.json("show", job)["attempts"] == 1

    lab.root("down", "--force")
    assert not any(map(is_running, pids))
