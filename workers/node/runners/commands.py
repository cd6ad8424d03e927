"""Runs commands: a process for each task."""

from collections import deque
from typing import Any, NamedTuple

from ....events.ids import WorkloadId
from ....events.values.file_patterns import fill_pattern, symbol_values
from ....services.node.instructions import Task
from ...access.environments import Environments, parse_parts, script_in
from ...guard.messages import CommandExtras, NamedFilesSpec
from ..processes.environment import batch_environment, only_holds_node, task_environment
from ..processes.exits import Exit
from .protocol import Host, Slot

_HOLD_NODE = ["/bin/sleep", "2147483647"]
_OWN_STREAMS = ("/dev/stdout", "/dev/stderr")  # As a job's file, each means where its output goes in any case.


class _Stored(NamedTuple):
    """What a job has outside the log."""

    environment: dict[str, str]
    script: str | None = None


class CommandRunner:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._unbegun: dict[Slot, deque[Task]] = {}

    def run(self, slot: Slot) -> None:
        self._unbegun[slot] = deque(slot.tasks)
        programs = {task.workload: task.program for task in slot.tasks}
        workloads = [workload for workload, program in programs.items() if program.get("env")]

        def begin(replies: list[Any]) -> None:
            found = {workload: _Stored(slot.environment(None)) for workload in programs.keys() - workloads}
            for workload, parts in zip(workloads, map(parse_parts, replies), strict=True):
                script = script_in(parts) if "script" in parts else None
                if parts and (script or "script" not in programs[workload].get("env_parts", ())):
                    found[workload] = _Stored(slot.environment(parts.get("inherited"), parts.get("given")), script)
            self._next(slot, found)

        if workloads:
            stored = Environments(self._host.link.keys.of(slot.order.get("owner")))
            self._host.fetch(list(map(stored.reading, workloads)), begin)
        else:
            begin([])

    def recall(self, slot: Slot) -> None:
        slot.returned(self._unbegun.pop(slot, ()))

    def close(self) -> None:
        """There is nothing to stop, as this runner keeps no idle process."""

    def _next(self, slot: Slot, found: dict[WorkloadId, _Stored]) -> None:
        if not (unbegun := self._unbegun.get(slot)):
            self._unbegun.pop(slot, None)
            return
        task = unbegun.popleft()

        def exited(end: Exit) -> None:
            slot.finished(task, *end)
            self._next(slot, found)

        if task.workload not in found:
            what = "script" if "script" in task.program.get("env_parts", ()) else "environment"
            self._host.loop.call_soon(exited, Exit(126, 0, "unstartable", f"Its {what} is no longer in Redis."))
            return
        argv = [task.each if word == "{}" and task.each is not None else word for word in task.program["command"]]
        variables = task_environment(task)
        if "batch" in task.program:
            variables |= batch_environment(slot.order, task, self._host.name)
            argv = _HOLD_NODE if only_holds_node(slot.order, task) else argv
        slot.process = self._host.spawn(
            argv,
            found[task.workload].environment,
            task.program.get("chdir"),
            exited,
            owner=slot.order.get("owner"),
            variables=variables,
            output=slot.output(task),
            memory_bytes=slot.order["amounts"].get("memory"),
            command=slot.command(task),
            extras=None if only_holds_node(slot.order, task) else self._extras(slot, task, found[task.workload].script),
        )
        slot.started(task)

    def _extras(self, slot: Slot, task: Task, script: str | None) -> CommandExtras:
        extras: CommandExtras = {}
        rank = slot.order["gang"]["rank"] if "gang" in slot.order else 0
        if script:  # Slurm too runs a batch script from a folder of its own.
            extras["script"] = {"text": script, "beside_original": "batch" not in task.program}
        if "files" in task.program:
            extras["files"] = _named_files(task, rank, self._host.name)
        if "caller" in task.program and rank == 0:
            extras["terminal"] = task.program["caller"]["terminal"]
        return extras


def _named_files(task: Task, rank: int, node: str) -> NamedFilesSpec:
    files = task.program["files"]
    values = symbol_values(files, task.workload, task.number, rank, node)
    stdout, stderr = (
        None if pattern is None or pattern in _OWN_STREAMS else fill_pattern(pattern, values)
        for pattern in (files["output"], files["error"] or files["output"])
    )
    merge = stdout is not None and stdout == stderr and (files["error"] is not None or "batch" in task.program)
    return {"stdout": stdout, "stderr": stderr, "append": files["append"], "merge": merge}
