"""`up`, `down`, and the cluster that a first command starts."""

import os
import signal
import socket
import stat
import subprocess

import psutil
import pytest

from cohortq.workers.access.local import server
from cohortq.workers.access.local.home import Home
from tests.harness import PATIENCE_S, eventually, is_running


def home_of(cli):
    return Home(cli.home, "default")


def supervisor_of(cli):
    return psutil.Process(int(home_of(cli).pid_file.read_text()))


def family_of(cli):
    return [supervisor := supervisor_of(cli), *supervisor.children(recursive=True)]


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


def test_crashed_children_restart_and_none_outlives_a_killed_supervisor(cli):
    cli("up", "--detach")
    for child in supervisor_of(cli).children():
        if child.name() != "sh":
            child.kill()
    eventually(lambda: cli("status", check=False).returncode == 0)
    job = start_sleeper(cli)
    family = family_of(cli)
    family[0].kill()
    await_end(family)
    assert cli("run", "--after", job, "--", "echo", "hi").stdout == "hi\n"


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
