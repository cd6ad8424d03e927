"""Every command and `Client` call, on a small cluster and a large one."""

import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import orjson

from cohortq import Client
from tests.harness import Cli

from .figures import Effort, Row, Target, seconds
from .large import LargeCluster, Size, live_scheduler
from .rig import live_cluster, publish
from .systems import Idler, noop

SMALL, LARGE = 0.001, 0.1  # Shares of the million.
TARGETS_MS = {"--help": 100, "submit": 250, "list": 300, "why": 1000, "submit --dry-run": 1000}
REAL = "--queue tools --node n1"  # The one node that isn't simulated.

# They run in this order, and leave the cluster as they found it.
COMMANDS = {
    "--help": "--help",
    "submit": "submit --name waits --queue q0 --cpus 4 -- true",
    "submit --dry-run": "submit --dry-run --queue q0 --cpus 4 -- true",
    "list": "list",
    "list --all": "list --all",
    "list --start": "list --start",
    "list --json": "list --json",
    "show": "show waits",
    "why": "why waits",
    "hold": "hold waits",
    "priority": "priority waits -5",
    "update": "update waits --time 1h",
    "release": "release waits",
    "cancel": "cancel waits",
    "run": f"run --name runs {REAL} -- echo hi",
    "logs": "logs runs",
    "rerun": "rerun runs",
    "wait": "wait runs",
    "run, with 20 MB of output": f"run {REAL} -- seq 2650000",
    "publish": "publish job.jsonl",
    "nodes": "nodes",
    "queues": "queues",
    "status": "status",
    "cordon": "cordon n1",
    "drain": "drain n1",
    "uncordon": "uncordon n1",
    "apply --dry-run": "apply --dry-run quotas.yaml",
    "apply": "apply quotas.yaml",
    "delete": "delete queue extra",
    "events --job": "events --job waits",
    "events --json": "events --json",
    "replay": "replay",
    "replay --verify": "replay --verify",
}

Steps = Iterator[tuple[str, Callable[[], object]]]


def commands(effort: Effort) -> Iterator[Row]:
    """Each command and `Client` call with 100,000 jobs waiting, and with 1,000."""
    small = _timings_ms(Size().times(SMALL), effort)
    large = _timings_ms(Size().times(LARGE * effort.size), effort)
    for name, took_ms in large.items():
        target = Target("at most", TARGETS_MS[name]) if name in TARGETS_MS else None
        yield Row(f"`{name}`", "ms", took_ms, "the small cluster", small[name], target)


def _timings_ms(size: Size, effort: Effort) -> dict[str, list[float]]:
    timings = defaultdict(list)
    with live_cluster() as cluster, live_scheduler(cluster) as scheduler:
        large = LargeCluster(scheduler, size)
        large.start()
        large.add_waiting()
        publish(cluster, {"type": "quotas.applied", "queues": {"tools": {}}})
        cluster.cli("queues")  # It returns once the projector has caught up.
        for _ in range(effort.runs):
            for steps in _command_steps(cluster.cli), _client_steps():
                for name, step in steps:
                    timings[name].append(seconds(step) * 1000)
    return timings


def _command_steps(cli: Cli) -> Steps:
    job = {"type": "workload.submitted", "queue": "q0", "resources": {"cpu": 4}, "command": ["true"]}
    (cli.folder / "job.jsonl").write_bytes(orjson.dumps(job))
    (cli.folder / "quotas.yaml").write_text("queues: {extra: {quota: {cpu: 1}}}")
    for name, line in COMMANDS.items():
        yield name, partial(cli, *shlex.split(line), timeout=None)


def _client_steps() -> Steps:
    yield "Client(), and shutdown", lambda: Client().shutdown()
    with Client() as client:
        real, large_argument = client.options(queue="tools", node="n1"), os.urandom(100_000_000)
        yield "Client.submit, the first", lambda: real.submit(noop).result()
        yield "Client.submit", lambda: real.submit(noop).result()
        yield "Client.submit, of 100 MB", lambda: real.submit(noop, large_argument).result()
        yield "Client.map, of 1,000", lambda: list(real.map(noop, range(1000)))
        yield "Client.actor, and a call", lambda: real.options(name="idler").actor(Idler).noop().result()
        yield "Client.get_actor, and a call", lambda: client.get_actor("idler").noop().result()
        yield "Client.kill", partial(client.kill, client.get_actor("idler"))
        yield "Client.group, and ready", lambda: real.group([{"cpu": 1}], name="room").ready()
        yield "Client.get_group", lambda: client.get_group("room")
        group = client.get_group("room")
        yield "Group.remove", lambda: group.remove().result()
        yield "Client.publish", lambda: client.publish({"type": "node.uncordoned", "node": "n1"})
        yield "Client.events, the first", lambda: next(client.events())
