"""Reaching a cluster from other machines."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import redis

from cohortq.events.transport.connection import connect
from tests.harness import COHORTQ, eventually, is_running, reserved_port


def test_a_port_needs_the_password_which_is_in_no_status_argument_or_job(cli):
    url = cli("up", "--detach", "--listen", "127.0.0.1:0").stdout.split()[0].removeprefix("COHORTQ_URL=")
    password, _, address = url.removeprefix("redis://:").partition("@")
    with pytest.raises(redis.AuthenticationError):
        connect(f"redis://{address}").redis.ping()
    supervisor = psutil.Process(int(next(cli.home.rglob("supervisor.pid")).read_text()))
    arguments = [word for process in (supervisor, *supervisor.children()) for word in process.cmdline()]
    shown = [cli("status").stdout, cli("status", "--json", "--url", url).stdout, cli("run", "--", "env").stdout]
    logs = [path.read_text() for path in cli.home.rglob("*.log")]
    assert password not in " ".join(arguments + shown + logs)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_cluster_runs_over_tls(make_server, make_cluster, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", reserved_port()
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names, "-keyout", key, "-out", certificate], check=True)
    make_server(tls_port=port, tls_key_file=key, tls_cert_file=certificate, tls_auth_clients="no", requirepass="secret")
    untrusting = f"rediss://:secret@127.0.0.1:{port}"
    cluster = make_cluster(url=f"{untrusting}?ssl_ca_certs={certificate}")
    assert cluster.cli("run", "--", "echo", "hi").stdout == "hi\n"
    assert "certificate" in cluster.cli.refusal("status", "--url", untrusting)


@pytest.fixture
def two_machines():
    """Command prefixes for two new network namespaces, with a link between them and to nothing else."""

    def ip(words):
        return subprocess.run(["ip", *words.split()], capture_output=True).returncode == 0

    first, second = names = [f"cohortq-{os.getpid()}-{number}" for number in (1, 2)]
    if not (shutil.which("ip") and os.geteuid() == 0 and ip(f"netns add {first}")):
        pytest.skip("making a network namespace needs root and iproute2")
    try:
        assert ip(f"netns add {second}")
        if not ip(f"link add wire netns {first} type veth peer name wire netns {second}"):
            pytest.skip("this kernel makes no veth pair")
        for number, name in enumerate(names, 1):
            assert ip(f"-n {name} address add 192.0.2.{number}/24 dev wire")
            assert ip(f"-n {name} link set wire up") and ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            ip(f"netns delete {name}")


def test_the_line_that_up_prints_joins_another_machine(two_machines, cli):
    first, second = two_machines
    up = [*first, *COHORTQ, "up", "--detach", "--no-node", "--listen", "0.0.0.0:6390"]
    line = subprocess.run(up, env=cli.env, stdout=subprocess.PIPE, text=True, check=True).stdout
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    elsewhere = cli.env | {"COHORTQ_HOME": str(cli.folder / "elsewhere"), "PATH": path}
    cli.started.append(subprocess.Popen([*second, "sh", "-c", line], env=elsewhere))
    eventually(lambda: cli.json("nodes"))
    assert "192.0.2.2" in cli("run", "--", "ip", "address").stdout


def test_a_node_that_is_cut_off_is_declared_dead_and_stops_its_stale_attempt_on_return(two_machines, cli):
    def set_wire(state):
        subprocess.run([*second, "ip", "link", "set", "wire", state], check=True)

    def states():
        return {node["name"]: node["state"] for node in cli.json("nodes")}

    first, second = two_machines
    up = [*first, *COHORTQ, "up", "--detach", "--listen", "192.0.2.1:6390"]
    line = subprocess.check_output(up, env=cli.env | {"COHORTQ_NODE_TIMEOUT": "3"}, text=True)
    far = {"COHORTQ_HOME": str(cli.folder / "far"), "COHORTQ_URL": line.split()[0].removeprefix("COHORTQ_URL=")}
    cli.started.append(subprocess.Popen([*second, *COHORTQ, "worker", "node", "--name", "far"], env=cli.env | far))
    eventually(lambda: "far" in states())
    script = "echo $$ > new; mv new pid$COHORTQ_ATTEMPT; until [ -e go ]; do sleep 0.05; done; echo $$ >> finishers"
    job = cli.submit("--node", "far", "--soft", "--", "sh", "-c", script)
    eventually((cli.folder / "pid1").exists)
    stale = int((cli.folder / "pid1").read_text())

    set_wire("down")
    eventually((cli.folder / "pid2").exists)
    eventually(lambda: states()["far"] == "dead")
    assert is_running(stale)

    set_wire("up")
    eventually(lambda: not is_running(stale) and states()["far"] == "ready")
    (cli.folder / "go").touch()
    cli("wait", job)
    assert (cli.folder / "finishers").read_text() == (cli.folder / "pid2").read_text()
    assert f"Stopped: job {job} index 0 attempt 1" in cli("status").stdout


def test_a_personal_cluster_needs_only_its_own_channels_and_a_shared_one_says_that_it_needs_all(
    make_cluster, make_server
):
    server = make_server(requirepass="secret")
    server.link.call("ACL", "SETUSER", "default", "resetchannels", "&cohortq:*")
    cluster = make_cluster(url=server.link.url)

    assert cluster.cli("run", "--", "echo", "hi").stdout == "hi\n"
    cluster.schedulers[0].kill()
    assert "Add &* to this user's ACL" in cluster.cli.refusal("worker", "scheduler", "--shared")
