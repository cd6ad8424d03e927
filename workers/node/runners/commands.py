"""Runs commands: a process for each task."""

from collections import deque
from typing import Any

from ....events.ids import WorkloadId
from ....services.node.instructions import Task
from ...access.environments import Environments, parse_parts
from ..processes.environment import batch_environment, only_holds_node, task_environment
from ..processes.exits import Exit
from .protocol import Host, Slot

# It waits to be stopped, and outlives the signals that are meant for the job's script or tasks.
_HOLD_NODE = ["/bin/sh", "-c", "trap '' HUP INT QUIT USR1 USR2 ALRM XCPU; exec /bin/sleep 2147483647"]


class CommandRunner:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._unbegun: dict[Slot, deque[Task]] = {}

    def run(self, slot: Slot) -> None:
        self._unbegun[slot] = deque(slot.tasks)
        programs = {task.workload: task.program for task in slot.tasks}
        workloads = [workload for workload, program in programs.items() if program.get("env")]

        def begin(replies: list[Any]) -> None:
            environments = {workload: slot.environment(None) for workload in programs.keys() - workloads}
            for workload, parts in zip(workloads, map(parse_parts, replies), strict=True):
                if parts:
                    environments[workload] = slot.environment(parts.get("inherited"), parts.get("given"))
            self._next(slot, environments)

        if workloads:
            stored = Environments(self._host.link.keys.of(slot.order.get("owner")))
            self._host.fetch(list(map(stored.reading, workloads)), begin)
        else:
            begin([])

    def recall(self, slot: Slot) -> None:
        slot.returned(self._unbegun.pop(slot, ()))

    def close(self) -> None:
        """There is nothing to stop, as this runner keeps no idle process."""

    def _next(self, slot: Slot, environments: dict[WorkloadId, dict[str, str]]) -> None:
        if not (unbegun := self._unbegun.get(slot)):
            self._unbegun.pop(slot, None)
            return
        task = unbegun.popleft()

        def exited(end: Exit) -> None:
            slot.finished(task, *end)
            self._next(slot, environments)

        if task.workload not in environments:
            self._host.loop.call_soon(exited, Exit(126, 0, "unstartable", "Its environment is no longer in Redis."))
            return
        argv = [task.each if word == "{}" and task.each is not None else word for word in task.program["command"]]
        variables = task_environment(task)
        if "batch" in task.program:
            variables |= batch_environment(slot.order, task, self._host.name)
            argv = _HOLD_NODE if only_holds_node(slot.order, task) else argv
        slot.process = self._host.spawn(
            argv,
            environments[task.workload],
            task.program.get("chdir"),
            exited,
            owner=slot.order.get("owner"),
            variables=variables,
            output=slot.output(task),
            memory_bytes=slot.order["amounts"].get("memory"),
            command=slot.command(task),
        )
        slot.started(task)
