"""Which runner runs each kind of work."""

from importlib import import_module

from ....events.workload_specs import Kind
from .protocol import Host, Runner

# A runner is made as `Class(host)` when its kind first arrives, so a node imports only what it runs.
RUNNERS: dict[Kind, tuple[str, str]] = {
    "command": (".commands", "CommandRunner"),
    "call": (".calls", "CallRunner"),
    "actor": (".actors", "ActorRunner"),
    "rq": (".rq", "RqRunner"),
}


def make_runner(kind: Kind, host: Host) -> Runner:
    module, name = RUNNERS[kind]
    runner: Runner = getattr(import_module(module, __package__), name)(host)
    return runner
