"""The Compose file and the systemd units run what they say."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cohortq.cli.dispatch import cohortq
from cohortq.events.transport.connection import connect
from tests.harness import ROOT, eventually, reserved_port, server_program

SERVICES = YAML(typ="safe").load(ROOT / "compose.yaml")["services"]


def filled(text, password):
    """What Compose makes of a value."""
    return re.sub(
        r"\$\$|\$\{(\w+):-([^}]*)\}",
        lambda match: "$" if not match[1] else password if match[1] == "COHORTQ_PASSWORD" else match[2],
        text,
    )


def start_redis(cli, password, port):
    """The service's own command, on a free loopback port in place of its container's."""
    program = cli.folder / "valkey-server"
    program.write_text(f"#!/bin/sh\nexec '{server_program()}' --bind 127.0.0.1 --port {port} \"$@\"\n")
    program.chmod(0o700)
    service = SERVICES["redis"]
    env = {name: filled(value, password) for name, value in service["environment"].items()}
    env["PATH"] = f"{cli.folder}:{os.environ['PATH']}"
    command = [filled(word, password) for word in service["command"]]
    cli.started.append(subprocess.Popen(command, env=env, cwd=cli.folder))
    return cli.started[-1]


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_accepts_the_file():
    listed = subprocess.check_output(["docker-compose", "config", "--services"], cwd=ROOT, text=True)
    assert sorted(listed.split()) == ["node", "projector", "redis", "scheduler"]


def test_the_compose_services_own_commands_make_a_cluster(cli):
    port = reserved_port()
    start_redis(cli, "secret", port)
    url = filled(SERVICES["node"]["environment"]["COHORTQ_URL"], "secret").replace("redis:6379", f"127.0.0.1:{port}")
    cli.env["COHORTQ_URL"] = url
    eventually(connect(url).redis.ping)
    for name in ("scheduler", "projector", "node"):
        program, *arguments = (filled(word, "secret") for word in SERVICES[name]["command"])
        assert program == "cohortq"
        for replica in range(SERVICES[name].get("deploy", {}).get("replicas", 1)):
            cli.start(*arguments, *(["--name", f"container-{replica}"] if name == "node" else []))

    def whole():
        status = cli.json("status", check=False)
        return status["nodes"] == {"ready": 2} and status["standbys"] and not status["problems"]

    eventually(whole)
    assert cli("run", "--", "echo", "hi").stdout == "hi\n" and cli.json("whoami")["shared"]


def test_the_compose_server_does_not_start_without_a_password(cli):
    assert start_redis(cli, "", reserved_port()).wait(30) != 0


@pytest.mark.parametrize("unit", sorted((ROOT / "deploy").glob("*.service")), ids=lambda unit: unit.name)
def test_each_systemd_unit_starts_a_worker_that_exists(unit):
    program, group, role = re.search(r"^ExecStart=(\S+) (\S+) (\S+)", unit.read_text(), re.MULTILINE).groups()
    assert Path(program).name == "cohortq"
    assert role in cohortq.get_command(None, group).commands


@pytest.mark.parametrize("role", ["scheduler", "projector", "node", "rq"])
def test_each_worker_has_a_unit_that_starts_after_a_local_redis(role):
    lines = re.findall(r"^After=(.*)", (ROOT / "deploy" / f"cohortq-{role}.service").read_text(), re.MULTILINE)
    assert {"redis.service", "redis-server.service", "valkey.service"} <= set(" ".join(lines).split())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    for unit in (ROOT / "deploy").glob("*.service"):
        (tmp_path / unit.name).write_text(
            unit.read_text().replace("/opt/cohortq/bin", str(Path(sys.executable).parent))
        )
    verified = subprocess.run(["systemd-analyze", "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert verified.returncode == 0 and "cohortq-" not in verified.stderr, verified.stderr
