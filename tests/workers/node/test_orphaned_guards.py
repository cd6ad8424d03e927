"""What a guard does for its command with no worker, and what the next worker finds."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from cohortq.events.errors import Refused
from cohortq.workers.node.processes import guard_folder, guard_pool
from tests.harness import eventually, is_running

RECORD = {"grant": 1, "workload": "7", "index": 0}
TERMS = {"time_s": None, "grace_s": 600, "patience_s": (600, 600), "warning": None}
UNTIL_GO = ": > up; until [ -e go ]; do sleep 0.02; done"
WARNED = "trap 'echo warned; : > warned' USR1; trap 'echo terminated; exit 1' TERM"


def command(bench, script, memory_bytes=None, **terms):
    return bench.start("sh", "-c", script, command=(RECORD, TERMS | terms), memory_bytes=memory_bytes)


def end_with_no_worker(bench, process, act=lambda: None):
    """The exit that the next worker finds."""
    guard = process.guard.process
    bench.guards.close()
    act()
    guard.wait(60)
    [found] = bench.adopt()
    assert found.record == RECORD
    return found.exit


def files(bench):
    return {file.name: file.stat().st_size for file in bench.guards.folder.path.glob("v*")}


def test_an_exit_with_no_worker_is_kept_with_all_output_until_it_is_reported(bench):
    process = command(bench, f"{UNTIL_GO}; seq 50000; exit 7")
    assert end_with_no_worker(bench, process, (bench.folder / "go").touch)[::2] == (7, None)
    assert bench.output().split() == list(map(str, range(1, 50001)))
    [found] = bench.adopt()
    found.process.forget()
    assert not files(bench) and not bench.adopt()


def test_exits_that_the_worker_heard_of_but_did_not_report_are_found_again(bench):
    for code in 1, 2, 3:
        process = command(bench, f"exit {code}")
        bench.wait()
        if code == 1:
            process.forget()
    assert [found.exit.code for found in bench.adopt()] == [2, 3]


def test_a_journal_is_bounded_and_its_guard_serves_again_once_it_is_emptied(bench, monkeypatch):
    monkeypatch.setattr(guard_pool, "JOURNAL_COMMANDS", 1)
    first = command(bench, "echo $PPID >> guards")
    for _ in range(2):
        bench.wait()
        command(bench, "echo $PPID >> guards")
        first.forget()
    bench.wait()
    one, other, again = bench.await_file("guards").split()
    assert one == again != other


def test_an_adopted_command_outlasts_its_patience_and_obeys_its_new_worker(bench):
    command(bench, f"sleep 1.5; {UNTIL_GO}", patience_s=(1, 1))
    [found] = bench.adopt()
    bench.await_file("up")
    found.process.stop(600)
    assert bench.wait()[::2] == (143, "stopped")


def test_a_command_is_killed_with_its_whole_tree_once_its_patience_has_run_out(bench):
    process = command(bench, "setsid sleep 600 & echo $$ $! > new; mv new pids; sleep 600", patience_s=(0.1, 0.3))
    pids = bench.await_file("pids").split()
    assert end_with_no_worker(bench, process)[::2] == (137, "lost")
    assert not any(is_running(int(pid)) for pid in pids)


def test_what_is_no_command_ends_with_its_worker_at_once(bench):
    bench.start("sh", "-c", "echo $$ > new; mv new pid; exec sleep 600")
    pid = int(bench.await_file("pid"))
    assert not bench.adopt()
    eventually(lambda: not is_running(pid))


def test_the_warning_and_the_time_limit_come_with_no_worker(bench):
    process = command(bench, f"{WARNED}; {UNTIL_GO}", time_s=1.5, warning=("USR1", 0.7))
    assert end_with_no_worker(bench, process)[::2] == (1, "timeout")
    assert bench.output() == "warned\nterminated\n"


def test_the_memory_limit_holds_with_no_worker(bench):
    hog = f"{sys.executable} -S -c 'import time; data = bytes(range(256)) * 300_000; time.sleep(600)'"
    exit = end_with_no_worker(bench, command(bench, hog, memory_bytes=40 << 20))
    assert exit.ending == "memory" and "asked for 40Mi" in exit.reason


def test_a_stop_that_is_under_way_goes_on_with_no_worker(bench):
    process = command(bench, f"trap '' TERM; {UNTIL_GO}")
    bench.await_file("up")
    process.stop(0.3)
    assert end_with_no_worker(bench, process)[::2] == (137, "stopped")


def test_a_changed_limit_moves_the_warning_and_counts_from_the_start(bench):
    process = command(bench, f"{WARNED}; {UNTIL_GO}", time_s=6000, warning=("USR1", 600))
    bench.await_file("up")
    process.limit_time(600.1)
    bench.await_file("warned")
    process.limit_time(500)
    process.limit_time(0.01)
    assert bench.wait().ending == "timeout"
    assert bench.output() == "warned\nterminated\n"


def test_a_stop_with_a_warning_signals_the_main_process_alone_and_what_that_leaves_gets_sigterm(bench):
    helper = f'sh -c "{WARNED}; {UNTIL_GO}"'
    process = command(bench, f"trap 'echo saved; exit 0' USR1; {helper} & wait", warning=("USR1", 60))
    bench.await_file("up")
    process.stop(600, warn=True)
    assert bench.wait()[::2] == (0, "stopped")
    assert bench.output() == "saved\nterminated\n"


def test_the_command_of_an_adopted_guard_that_is_killed_is_lost_and_ends(bench):
    command(bench, "echo $$ > new; mv new pid; exec sleep 600")
    pid = int(bench.await_file("pid"))
    [found] = bench.adopt()
    psutil.Process(found.process.guard.pid).kill()
    assert bench.wait().ending == "lost"
    eventually(lambda: not is_running(pid))


def test_a_second_worker_takes_nothing_from_the_first(bench, monkeypatch):
    monkeypatch.setattr(guard_folder, "HANDOVER_S", 0.1)
    command(bench, UNTIL_GO)
    with pytest.raises(Refused, match="n1 is running already"):
        (second := bench.new_pool()).adopt()
    second.close()
    (bench.folder / "go").touch()
    assert bench.wait()[::2] == (0, None)


def test_the_files_of_another_boot_or_history_are_not_read_and_those_that_are_stale_are_deleted(bench, monkeypatch):
    command(bench, "true")
    bench.wait()
    old, boot = bench.guards.folder.path, bench.guards.folder.boot()
    other = bench.new_pool("other")
    assert not other.adopt() and other.folder.boot() != boot
    other.close()
    assert bench.adopt() and bench.guards.folder.boot() == boot
    monkeypatch.setattr(guard_folder, "_this_boot", lambda: "next")
    assert not bench.adopt() and bench.guards.folder.boot() != boot
    bench.folders.settle_on("h")
    assert (old.exists(), other.folder.path.exists(), bench.folders.last_history()) == (False, True, "h")


def test_a_dead_guards_process_id_is_never_used(bench, cli):
    stranger = cli.start("worker", "--help", stdout=subprocess.DEVNULL, start_new_session=True)
    stranger.send_signal(signal.SIGSTOP)
    entry = json.dumps({"began": RECORD, "guard": stranger.pid})
    Path(bench.guards.folder.new_stem() + ".jsonl").write_text(entry + "\n")
    [found] = bench.adopt()
    assert found.exit.ending == "lost" and stranger.poll() is None


def test_commands_start_again_after_the_folder_was_deleted_and_the_boot_changes(bench):
    boot = bench.guards.folder.boot()
    bench.run("true")
    shutil.rmtree(bench.guards.folder.path)
    for ending in "node_fault", None:
        command(bench, "true")
        assert bench.wait().ending == ending
    assert bench.adopt() and bench.guards.folder.boot() != boot


def test_a_damaged_journal_changes_the_boot(bench):
    boot = bench.guards.folder.boot()
    Path(bench.guards.folder.new_stem() + ".jsonl").write_text('{"beg\n')
    assert not bench.adopt() and bench.guards.folder.boot() != boot


def test_a_worker_does_not_start_beside_a_guard_of_another_version_nor_deny_that_its_job_began(bench, monkeypatch):
    guard, boot = command(bench, UNTIL_GO).guard.process, bench.guards.folder.boot()
    monkeypatch.setattr(guard_pool, "GUARD_PROTOCOL", 2)
    with pytest.raises(Refused, match="speak version 1, and this worker 2"):
        bench.adopt()
    (bench.folder / "go").touch()
    guard.wait(60)
    assert not bench.adopt() and not files(bench)
    assert bench.guards.folder.boot() != boot
