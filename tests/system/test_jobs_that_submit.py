"""On a personal cluster too, a job reaches the cluster that runs it, and what it submits goes to its queue."""

import subprocess
import sys

from cohortq.events.transport.connection import connect
from cohortq.events.transport.urls import parse_url
from cohortq.workers.access.history import LiveHistory
from tests.harness import COHORTQ, PATIENCE_S, reserved_port

NESTING = """
from cohortq import Client

def submit(name):
    with Client() as client:
        client.options(name=name).submit(int).result()

with Client() as client:
    for queue in "a", "b":
        client.options(queue=queue).submit(submit, f"from-call-in-{queue}").result()
"""


def test_commands_and_calls_submit_to_their_own_cluster_and_queue_whatever_their_submitter_had(cli):
    named = {"COHORTQ_CLUSTER": "lab"}
    started = cli("up", "--detach", "--resources", "cpu=4", "--listen", f"127.0.0.1:{reserved_port()}", env=named)
    assert "All work runs as" in started.stderr and "--shared" in started.stderr
    url = started.stdout.split()[0].removeprefix("COHORTQ_URL=")
    cli.env |= named | {"COHORTQ_URL": url, "COHORTQ_HOME": str(cli.folder / "laptop"), "COHORTQ_QUEUE": "a"}
    cli("apply", "-", input="queues: {a: {quota: {cpu: 4}}, b: {quota: {cpu: 4}}}")

    inner = *COHORTQ, "run", "--name", "from-command-in-b", "--", "env"
    variables = cli("run", "--url", url, "--queue", "b", "--", *inner, env={"COHORTQ_URL": "unix:///gone"}).stdout
    subprocess.run([sys.executable, "-c", NESTING], env=cli.env, cwd=cli.folder, check=True, timeout=PATIENCE_S)

    submitted = [event for event in LiveHistory(connect(url, "lab")).events(0) if event["type"] == "workload.submitted"]
    queues = {event.get("name"): event["queue"] for event in submitted}
    assert queues.items() >= {"from-command-in-b": "b", "from-call-in-a": "a", "from-call-in-b": "b"}.items()
    assert parse_url(url).options["password"] not in variables and not (cli.folder / "laptop").exists()
    assert cli.json("whoami").items() >= {"admin": True, "shared": False}.items()
    assert "personal cluster" in cli.refusal("token")
