"""`up`, `down`, and the cluster that a first command starts."""

import os
import signal
import socket
import stat
import subprocess

import psutil
import pytest

from cohortq.events.transport.connection import connect
from cohortq.workers.access.local import server
from cohortq.workers.access.local.home import Home
from cohortq.workers.access.local.start_settings import StartSettings
from tests.harness import PATIENCE_S, eventually, is_running, reserved_port


def home_of(cli):
    return Home(cli.home, "default")


def supervisor_of(cli):
    return psutil.Process(int(home_of(cli).pid_file.read_text()))


def family_of(cli):
    return [supervisor := supervisor_of(cli), *supervisor.children(recursive=True)]


def child_of(cli, role):
    return next(child for child in supervisor_of(cli).children() if role in child.cmdline())


def await_end(processes):
    eventually(lambda: not any(is_running(process.pid) for process in processes))


def start_sleeper(cli):
    """A job that runs until it is stopped, the first time, and succeeds the next."""
    job = cli.submit("--", "sh", "-c", "test -e started || { touch started; exec sleep 600; }")
    eventually((cli.folder / "started").exists)
    return job


def test_two_first_commands_start_one_cluster_which_stops_when_idle(cli):
    cli.env["COHORTQ_IDLE_TIMEOUT"] = "3"
    runs = [cli.start("run", "--", "echo", word, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for word in "ab"]
    eventually(home_of(cli).address)
    family = family_of(cli)
    outputs, notices = zip(*(run.communicate(timeout=PATIENCE_S) for run in runs), strict=True)
    assert outputs == ("a\n", "b\n")
    assert "".join(notices).count("Starting the local cluster") == 1
    await_end(family)
    assert "down" in cli.refusal("status")


def test_accepted_jobs_survive_down_and_up(cli):
    cli("up", "--detach", "--resources", "cpu=1")
    running = start_sleeper(cli)
    pinned = cli.submit("--node", cli.json("nodes")[0]["name"], "--restarts", "0", "--", "true")
    family = family_of(cli)
    assert "--force" in cli.refusal("down")
    assert "other settings" in cli.refusal("up", "--detach", "--no-node")
    cli("down", "--force")
    await_end(family)
    cli("up", "--detach", "--resources", "cpu=1")
    cli("wait", running, pinned)
    assert [node["state"] for node in cli.json("nodes")] == ["ready"]
    cli("down")


def start_stubborn_job(cli, *flags):
    """The process of a job that runs until there is a file `finish`. On SIGTERM it writes `asked`, and goes on."""
    script = "trap 'touch asked' TERM; echo $$ >> pids; echo began; until test -e finish; do sleep .1; done; echo end"
    cli.submit("--name", "stubborn", *flags, "--", "sh", "-c", script)
    return psutil.Process(int(eventually(lambda: (pids := cli.folder / "pids").exists() and pids.read_text())))


def test_a_job_outlasts_a_crash_of_the_node_or_the_supervisor_and_down_with_keep_jobs(cli):
    cli("up", "--detach")
    job = start_stubborn_job(cli, "--restarts", "0")
    incarnation = cli.json("nodes")[0]["incarnation"]
    child_of(cli, "node").kill()
    eventually(lambda: cli.json("nodes")[0]["incarnation"] != incarnation)

    workers = supervisor_of(cli).children()
    supervisor_of(cli).kill()
    await_end(workers)
    assert "1 job runs on" in cli.refusal("down")
    cli("up", "--detach")

    assert "Run `cohortq up` by 20" in cli("down", "--keep-jobs").stderr
    assert is_running(job.pid) and not home_of(cli).address()
    (cli.folder / "finish").touch()
    assert cli("run", "--after", "stubborn", "--", "echo", "hi").stdout == "hi\n"
    assert cli("logs", "stubborn").stdout == "began\nend\n"
    assert not (cli.folder / "asked").exists()


@pytest.mark.parametrize("kept", [False, True], ids=["up", "kept"])
def test_down_with_force_waits_while_a_job_uses_its_grace(cli, kept):
    cli("up", "--detach")
    job = start_stubborn_job(cli, "--lost-after", "5m")
    if kept:
        cli("down", "--keep-jobs")
    down = cli.start("down", "--force")
    eventually((cli.folder / "asked").exists)
    assert down.poll() is None and is_running(job.pid)
    (cli.folder / "finish").touch()
    assert down.wait(PATIENCE_S) == 0 and not is_running(job.pid)

    cli("up", "--detach")
    cli("wait", "stubborn")
    assert cli.json("show", "stubborn")["attempts"] == 2


def test_the_cluster_remembers_how_it_was_started_until_it_is_told_to_forget(cli):
    flags = "--listen", f"127.0.0.1:{reserved_port()}", "--resources", "cpu=1,licence=3"
    join_line = cli("up", "--detach", *flags, env={"COHORTQ_NODE_TIMEOUT": "1m"}).stdout
    assert cli("up", "--detach", *flags).stdout == join_line
    assert "down --keep-jobs" in cli.refusal("up", "--detach", "--resources", "cpu=2")
    cli("down")

    said = cli("run", "--resource", "licence=3", "--", "true").stderr
    assert "--resources cpu=1,licence=3 --listen 127.0.0.1:" in said and "--forget" in said
    assert child_of(cli, "scheduler").environ()["COHORTQ_NODE_TIMEOUT"] == "1m"
    assert not home_of(cli).transient_mark.exists()  # Other machines may depend on it, so it never stops by itself.
    cli("down")

    assert "COHORTQ_NODE_TIMEOUT" in cli.refusal("up", "--detach", "--no-node", env={"COHORTQ_NODE_TIMEOUT": "soon"})
    resized = cli("up", "--detach", "--resources", "cpu=2")  # The start that failed is not remembered.
    assert resized.stdout == join_line and "--listen" in resized.stderr and "--resources" not in resized.stderr
    assert cli.json("nodes")[0]["capacity"]["cpu"] == 2
    cli("down")

    forgotten = cli("up", "--detach", "--forget", "--no-node")
    assert not forgotten.stdout and "keeps" not in forgotten.stderr
    assert StartSettings.remembered_in(home_of(cli)) == StartSettings(node=False)


def test_a_flag_replaces_only_its_own_setting():
    earlier = StartSettings(node=False, resources="cpu=1", host="::1", port=7000)
    assert earlier.flags() == ["--no-node", "--listen [::1]:7000"]
    assert earlier.with_flags(None, None, None) == earlier
    assert earlier.with_flags(True, None, None).flags() == ["--resources cpu=1", "--listen [::1]:7000"]
    assert earlier.with_flags(None, "gpu=2", None).flags() == ["--resources gpu=2", "--listen [::1]:7000"]
    assert earlier.with_flags(None, None, ("127.0.0.1", 0)).flags() == ["--no-node", "--listen 127.0.0.1:7000"]


def test_the_settings_of_the_first_release_are_read_and_damaged_ones_are_named(cli):
    home = home_of(cli)
    home.folder.mkdir(parents=True)
    home.settings_file.write_text('{"node":true,"resources":null,"host":"127.0.0.1","port":6390,"address":"127.0.0.1"}')
    assert StartSettings.remembered_in(home) == StartSettings(host="127.0.0.1", port=6390)
    home.settings_file.write_text("{")
    assert "--forget" in cli.refusal("up", "--detach")


def test_down_refuses_while_it_cannot_tell_that_nothing_runs(cli):
    cli("up", "--detach", "--no-node")
    (scheduler := child_of(cli, "scheduler")).suspend()
    link = connect(home_of(cli).address())
    link.redis.xadd(link.keys.inbox, {"event": '{"type": "workload.submitted", "command": ["true"]}'})
    assert "scheduler" in cli.refusal("down")
    scheduler.resume()

    (socket_path := home_of(cli).socket_path()).rename(socket_path.with_name("elsewhere"))
    assert "Redis" in cli.refusal("down")
    cli("down", "--force")
    assert not home_of(cli).address()


def test_a_command_says_when_the_cluster_runs_another_version(cli):
    cli("up", "--detach", "--no-node")
    assert not cli("nodes", "--json").stderr
    home_of(cli).version_file.write_text("0.0.9")
    assert "runs cohortq 0.0.9" in cli("nodes").stderr

    home_of(cli).version_file.unlink()
    assert "first release" in cli("up", "--detach").stderr
    cli("down")


def test_crashed_children_restart_and_none_outlives_a_killed_supervisor(cli):
    cli("up", "--detach")
    for child in supervisor_of(cli).children():
        if child.name() != "sh":
            child.kill()
    eventually(lambda: cli("status", check=False).returncode == 0)
    assert cli("run", "--", "echo", "hi").stdout == "hi\n"
    family = family_of(cli)
    family[0].kill()
    await_end(family)


def test_up_in_the_foreground_is_private_whatever_its_path_and_ends_on_ctrl_c(cli):
    cli.home = cli.folder / ("a long/näme %20 " * 8 + "?")
    cli.env["COHORTQ_HOME"] = str(cli.home)
    up = cli.start("up", "--no-node", start_new_session=True)
    eventually(home_of(cli).address)
    assert cli.json("status")["leader"] and cli.json("nodes") == []
    paths = [home_of(cli).socket_path().parent, cli.home, *cli.home.rglob("*")]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    family = family_of(cli)
    os.killpg(up.pid, signal.SIGINT)
    assert up.wait(PATIENCE_S) == 0
    await_end(family)


def test_up_takes_the_place_of_an_idle_cluster_that_started_by_itself(cli):
    cli.submit("--resource", "licence=1", "--name", "waiting", "--", "true")
    cli("up", "--detach", "--resources", "licence=1")
    assert cli("wait", "waiting").returncode == 0


def test_a_cluster_whose_folder_is_deleted_ends(cli):
    cli("up", "--detach", "--no-node")
    family = family_of(cli)
    cli.home.rename(cli.folder / "trash")
    await_end(family)
    assert not cli.home.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--resources", "cpu"], "NAME=VALUE"),
        (["--resources", "cpu=many"], "not an amount"),
        (["--resources", "cpu=1", "--no-node"], "--no-node"),
        (["--listen", "6390"], "HOST:PORT"),
    ],
)
def test_a_wrong_flag_starts_nothing(cli, flags, cause):
    assert cause in cli.refusal("up", "--detach", *flags)
    assert not cli.home.exists()


def test_a_wrong_idle_timeout_is_named(cli):
    assert "COHORTQ_IDLE_TIMEOUT: 'soon'" in cli.refusal("up", "--detach", env={"COHORTQ_IDLE_TIMEOUT": "soon"})


def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert address in cli.refusal("up", "--detach", "--listen", address)


def test_a_server_that_cannot_start_says_why(cli):
    folder = home_of(cli).folder / "appendonlydir"
    folder.mkdir(parents=True)
    (folder / "appendonly.aof.manifest").write_text("nonsense\n")
    assert "server.log" in cli.refusal("up", "--detach")
    assert not home_of(cli).address()


@pytest.mark.parametrize(("version", "used"), [("6.2.1", False), ("7.0.0", True)])
def test_a_server_on_path_is_used_if_it_is_new_enough(tmp_path, monkeypatch, version, used):
    program = tmp_path / "redis-server"
    program.write_text(f"#!/bin/sh\necho Redis server v={version}\n")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (server.server_program() == str(program)) is used
