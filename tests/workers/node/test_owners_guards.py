"""Guards that root starts for other users. The accounts are made up: the kernel needs only their numbers."""

import os
import resource
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from cohortq.workers.access.output import Attempt
from cohortq.workers.access.unix_users import UnixAccount
from cohortq.workers.guard.shared_output import GUARD_FD, PIPE_FDS, STEM_FD, stem_record
from cohortq.workers.node.processes import guard_pool
from tests.harness import eventually, is_running

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="Running work as other users needs root, on Linux."
)

ALICE = UnixAccount("alice", 61101, 61101, (61101, 62101), "/", "/bin/sh")
BOB = UnixAccount("bob", 61102, 61102, (61102,), "/", "/bin/sh")
TERMS = {"time_s": None, "grace_s": 600, "patience_s": (600, 600), "warning": None}
DETACH = "(setsid sh -c 'echo $$ > new; mv new pid; exec sleep 600' &); until [ -e pid ]; do sleep 0.01; done"


class Users:
    """Runs shell scripts on a bench, in a folder that all may write."""

    def __init__(self, bench, folder):
        self.bench, self.folder = bench, folder
        bench.guards.accounts.last_found |= {"alice": ALICE, "bob": BOB}

    def start(self, script, owner="alice", limits="", **options):
        self.stem = self.bench.guards.files.stem(Attempt("7"), owner)
        environment = {"PATH": "/usr/bin:/bin", "COHORTQ_LIMITS": limits}
        options = {"directory": str(self.folder), "environment": environment, "output": self.stem} | options
        argv = ["bash", "-c", script] if isinstance(script, str) else script
        return self.bench.start(*argv, owner=owner, **options)

    def run(self, script, owner="alice", **options):
        self.start(script, owner, **options)
        return self.bench.wait()

    def says(self, script, owner="alice", **options):
        end = self.run(script, owner, **options)
        assert end[::2] == (0, None), end
        return Path(self.stem + ".out").read_text().split()

    def await_pid(self):
        eventually((self.folder / "pid").exists)
        return int((self.folder / "pid").read_text())


@pytest.fixture
def users(bench):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Users(bench, Path(folder))


@pytest.mark.parametrize("limits", ["umask=027", "umask=027 nofile=40:50"])
def test_a_job_has_all_of_its_owners_ids_and_nothing_of_roots(users, limits):
    script = "grep -E '^(Uid|Gid|Groups|CapPrm)' /proc/$$/status | cut -f2-; umask; ls /proc/$$/fd; : > /dev/stderr"
    ids = ["61101"] * 9 + ["62101"]
    assert users.says(script, limits=limits) == [*ids, "0" * 16, "0027", "0", "1", "2"]


def test_a_guard_serves_one_user_with_the_groups_that_they_have_now(users, monkeypatch):
    first, other, again = (users.says("echo $PPID", owner) for owner in ("alice", "bob", "alice"))
    assert first == again != other
    monkeypatch.setattr(guard_pool, "MOST_IDLE_GUARDS", 2)
    users.bench.guards.accounts.last_found["alice"] = ALICE._replace(groups=(61101,))
    assert users.says("id -G") == ["61101"]
    eventually(lambda: not is_running(int(other[0])))


def test_a_job_cannot_look_into_its_guard_or_change_its_limits(users):
    tries = "cat /proc/$PPID/environ", "ls /proc/$PPID/fd", "prlimit --pid $PPID --nofile=1:1"
    assert users.says("; ".join(f"{each} > /dev/null || echo no" for each in tries)) == ["no"] * 3


def test_directories_and_programs_are_tried_with_the_owners_rights(users):
    (closed := users.folder / "closed").mkdir(0o700)
    (closed / "python").write_text("#!/bin/secret\n")
    (users.folder / "python").symlink_to(closed / "python")
    assert "Permission denied" in users.run("true", directory=str(closed)).reason
    assert f"the job's user may not enter {closed}. Install it where" in users.run(["./python"]).reason
    assert users.run(["python"], environment={"PATH": str(closed)}).code == 127


def test_a_job_gets_no_precedence_that_only_root_may_have(users):
    usual = os.nice(0)
    try:
        os.setpriority(os.PRIO_PROCESS, 0, -5)
    except PermissionError:
        pytest.skip("Root may not raise a priority here.")
    try:
        found = users.says("nice; ulimit -Hr; ulimit -He; ulimit -Hn", limits="nice=-5 rtprio=9:9 nofile=9:unlimited")
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, usual)
    assert found == ["0", "0", "0", str(resource.getrlimit(resource.RLIMIT_NOFILE)[1])]


@pytest.mark.parametrize("name", ["KILL", "STOP"])
def test_a_job_that_signals_its_guard_ends_with_all_that_it_detached(users, name):
    assert users.run(f"{DETACH}; kill -{name} $PPID; sleep 600").ending == "lost"
    assert not is_running(users.await_pid())
    assert users.run("true").code == 0


def test_that_holds_with_no_worker_too(users):
    process = users.start(f"{DETACH}; sleep 600", command=({"grant": 1}, TERMS))
    detached, warden = users.await_pid(), process.guard.process
    users.bench.guards.close()
    [guard] = psutil.Process(warden.pid).children()
    guard.send_signal(signal.SIGSTOP)
    warden.wait(60)
    assert not is_running(detached)
    assert [found.exit.ending for found in users.bench.adopt()] == ["lost"]


def test_a_job_that_hides_its_memory_from_its_own_user_is_still_held_to_its_limit(users):
    unreadable = "cp /bin/bash hidden; chmod 111 hidden; exec ./hidden"
    hog = f"""{unreadable} -c 'printf -v held %30000000s; sleep 600; :'"""
    assert users.run(hog, memory_bytes=10 << 20).ending == "memory"


def test_an_owners_command_is_adopted_and_obeys_its_new_worker(users):
    users.start(f"{DETACH}; sleep 600", command=({"grant": 1}, TERMS))
    detached = users.await_pid()
    [found] = users.bench.adopt()
    found.process.stop(600)
    assert users.bench.wait()[::2] == (143, "stopped")
    assert not is_running(detached)


def test_output_is_its_owners_file_which_no_user_can_reach(users):
    users.says("echo secret")
    stem = users.stem
    assert os.stat(stem + ".out").st_uid == ALICE.uid
    for folder in users.bench.guards.files.root.parents[:3]:
        folder.chmod(0o755)
    assert users.bench.guards.files.root.stat().st_mode & 0o077 == 0
    assert users.run(f"cat {stem}.out", "bob").code == 1
    endings = {users.run("true", directory=f"/proc/self/fd/{number}").ending for number in range(3, 16)}
    assert endings == {"unstartable"}


def test_a_scratch_folder_is_its_owners_and_is_removed_with_their_rights(users):
    (kept := users.folder / "roots").mkdir()
    (kept / "file").touch()
    folder, mode = users.says(f"ln -s {kept} link; cd / && cd - && stat -c %u:%a .", directory=None)
    assert (mode, os.path.exists(folder)) == ("61101:700", False)
    [folder] = users.says(f'pwd; rmdir "$PWD"; ln -s {kept} "$PWD"', directory=None)
    os.unlink(folder)
    assert (kept / "file").exists()


def test_a_call_can_name_no_output_outside_its_owners_folder_nor_block_its_guard(users):
    bobs = users.bench.guards.files.stem(Attempt("8"), "bob")
    for name, stem in ("bobs", bobs), ("elsewhere", f"{users.folder}/../x"):
        (users.folder / name).write_bytes(stem_record(stem))
    name_output = f"dd status=none conv=notrunc of=/dev/fd/{STEM_FD} if="
    stored = f"printf '?' >&{GUARD_FD}; read -d . <&{GUARD_FD}"
    users.run(f"{name_output}elsewhere; echo 1; {stored}; {name_output}bobs; echo 2; {stored}", runs_calls=True)
    root = users.bench.guards.files.root
    assert {str(file.relative_to(root)): file.read_text() for file in root.rglob("*.out")} == {
        "user-alice/7/0-1-0.out": "1\n",
        "user-alice/8/0-1-0.out": "2\n",
    }
    never_reads = f"head -c 5000 /dev/zero >&{GUARD_FD}; cat <&{PIPE_FDS[0]}; {DETACH}; sleep 600"
    process = users.start(never_reads, runs_calls=True)
    users.await_pid()
    process.stop(0)
    assert users.bench.wait().ending == "stopped"


def test_jobs_start_again_after_their_owners_output_folder_was_deleted(users):
    users.run("false")
    shutil.rmtree(users.bench.guards.files.root)
    assert users.run("true").ending == "node_fault"
    assert users.says("echo back") == ["back"]


def test_an_account_that_cannot_be_taken_on_runs_nothing_as_root(users):
    users.bench.guards.accounts.last_found["alice"] = ALICE._replace(groups=((1 << 32) - 1,))
    end = users.run("touch ran")
    assert end.ending == "unstartable" and "can't run work as alice" in end.reason
    assert not (users.folder / "ran").exists()
