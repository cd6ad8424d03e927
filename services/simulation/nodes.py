"""Virtual nodes: the real node's state machine, with make-believe processes and a virtual clock.

A process starts at once, runs as its `Run` says, and exits at once when it is stopped.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ...events.ids import GrantId, WorkloadId
from ...events.log import Ending
from ...events.orders import Order
from ...events.reports import Report
from ...projections.state.keyed_heap import KeyedHeap
from ..node import instructions as do
from ..node.machine import Machine
from ..node.report_queue import ReportQueue

GANG_PORT = 29500
STOPPED_EXIT_CODE = 128 + 15


class Run(NamedTuple):
    """How an attempt goes if nothing stops it."""

    seconds: float = inf
    exit_code: int = 0


class _DirectOutbox(ReportQueue):
    """Hands on each report as it is made. A real node merges them only to save traffic."""

    def __init__(self, incarnation: str, reports: dict[str, list[Report]]) -> None:
        super().__init__()
        self._incarnation, self._reports = incarnation, reports

    def add(self, report: Report) -> None:
        self._reports.setdefault(self._incarnation, []).append(report)

    merge = add


@dataclass(slots=True, eq=False)
class _Slot:
    """Runs the tasks of one launch in turn."""

    number: int  # Of two slots that are due at the same time, the older goes first.
    machine: Machine
    launch: do.Launch
    unbegun: deque[do.Task]
    run: Run = Run()  # noqa: RUF009 (It is immutable.)
    began_at: float = 0.0
    time_limit: do.LimitTime | None = None  # Only if the running task will reach it.
    lease: do.Alarm | None = None
    lease_ends_at: float = inf
    due: tuple[float, int] | None = None  # Its key in the agenda.

    def ends_at(self) -> float:
        return self.began_at + (self.time_limit.time_s if self.time_limit else self.run.seconds)


class VirtualNodes:
    """All the nodes of a virtual cluster, by incarnation. One comes into being with its first order."""

    def __init__(self, run_of: Callable[[WorkloadId, int], Run]) -> None:
        self._run_of = run_of
        self._machines: dict[str, Machine] = {}
        self._slots: dict[GrantId, dict[do.Launch, _Slot]] = {}  # By grant. A gang has one for each rank.
        self._agenda: KeyedHeap[tuple[float, int], _Slot] = KeyedHeap()
        self._slots_opened = 0
        self._reports: dict[str, list[Report]] = {}

    def next_report_at(self) -> float:
        if self._reports:
            return -inf
        return self._agenda.first_key()[0] if self._agenda else inf

    def take_reports(self, now: float) -> dict[str, list[Report]]:
        """Play all that is due, and return what each incarnation has reported since the last call."""
        while self._agenda and self._agenda.first_key()[0] <= now:
            self._wake(self._agenda.first(), now)
        reports = self._reports.copy()
        self._reports.clear()
        return reports

    def report(self, incarnation: str, report: Report) -> None:
        self._reports.setdefault(incarnation, []).append(report)

    def obey(self, incarnation: str, order: Order, now: float) -> None:
        if order["order"] == "dismissed":  # A real node would join again. Here the scenario decides that.
            self.kill(incarnation)
            return
        if (machine := self._machines.get(incarnation)) is None:
            machine = self._machines[incarnation] = Machine(outbox=_DirectOutbox(incarnation, self._reports))
        machine.ordered(order)
        self._carry_out(machine, now)

    def finish(self, grant: GrantId, workload: WorkloadId, exit_code: int, now: float) -> None:
        """Have what runs of a workload under a grant exit now."""
        for launch, slot in list(self._slots.get(grant, {}).items()):
            if launch.running and launch.running.workload == workload:
                self._exit(slot, now, exit_code)
                self._carry_out(slot.machine, now)

    def kill(self, incarnation: str) -> None:
        """The node vanishes, with its processes and the reports that it hasn't sent."""
        self._reports.pop(incarnation, None)
        if machine := self._machines.pop(incarnation, None):
            for launch in machine.launches():
                if launch.has_slot:
                    self._close(launch)

    def _carry_out(self, machine: Machine, now: float) -> None:
        """Instructions that aren't named here concern a real machine's faults, heartbeats and operator."""
        instructions = machine.instructions
        while instructions:
            instruction = instructions.popleft()
            if isinstance(instruction, do.RunTasks):
                self._open(machine, instruction.launch, instruction.tasks, now)
            elif isinstance(instruction, do.Release):
                self._close(instruction.launch)
            elif isinstance(instruction, do.Alarm) and instruction.launch:
                slot = self._slot_of(instruction.launch)
                slot.lease, slot.lease_ends_at = instruction, now + instruction.after_s
                self._plan(slot)
            elif isinstance(instruction, do.LimitTime):
                self._limit_time(self._slot_of(instruction.launch), instruction, now)
            elif isinstance(instruction, do.Recall):
                self._return_unbegun(self._slot_of(instruction.launch))
            elif isinstance(instruction, do.StopProcess):
                self._exit(self._slot_of(instruction.launch), now, STOPPED_EXIT_CODE, "stopped")
            elif isinstance(instruction, do.FindPort):
                machine.port_found(instruction.order, GANG_PORT)

    def _slot_of(self, launch: do.Launch) -> _Slot:
        return self._slots[launch.order["grant"]][launch]

    def _open(self, machine: Machine, launch: do.Launch, tasks: list[do.Task], now: float) -> None:
        self._slots_opened += 1
        slot = _Slot(self._slots_opened, machine, launch, deque(tasks))
        self._slots.setdefault(launch.order["grant"], {})[launch] = slot
        self._begin_next(slot, now)

    def _begin_next(self, slot: _Slot, now: float) -> None:
        task = slot.unbegun.popleft()
        slot.run, slot.began_at, slot.time_limit = self._run_of(task.workload, task.number), now, None
        slot.machine.task_started(slot.launch, task)
        self._plan(slot)

    def _limit_time(self, slot: _Slot, limit: do.LimitTime, now: float) -> None:
        if limit.time_s < slot.run.seconds:  # A task that takes exactly its time limit succeeds.
            slot.time_limit = limit._replace(time_s=max(limit.time_s, now - slot.began_at))
        elif slot.time_limit:
            slot.time_limit = None
        else:
            return
        self._plan(slot)

    def _wake(self, slot: _Slot, now: float) -> None:
        """Play the next thing that is due in a slot: the end of its lease, or else that of its task."""
        if slot.lease and slot.unbegun and now >= slot.lease_ends_at:
            slot.machine.alarm_rang(slot.lease)
        elif slot.time_limit:
            slot.machine.time_ran_out(slot.launch, slot.time_limit.task)
        else:
            self._exit(slot, now, slot.run.exit_code)
        self._carry_out(slot.machine, now)

    def _exit(self, slot: _Slot, now: float, exit_code: int, ending: Ending | None = None) -> None:
        if task := slot.launch.running:
            slot.machine.task_finished(slot.launch, task, exit_code, now - slot.began_at, ending)
        if slot.unbegun and (exit_code or ending) and "chained" in slot.launch.order:
            self._return_unbegun(slot)
        elif slot.unbegun:
            self._begin_next(slot, now)

    def _return_unbegun(self, slot: _Slot) -> None:
        unbegun, slot.unbegun = slot.unbegun, deque()
        slot.machine.tasks_returned(slot.launch, unbegun)
        self._plan(slot)

    def _plan(self, slot: _Slot) -> None:
        """Enter in the agenda when the slot is next due."""
        if slot.due:
            self._agenda.drop(slot.due)
        due_at = min(slot.ends_at(), slot.lease_ends_at) if slot.unbegun else slot.ends_at()
        slot.due = (due_at, slot.number) if due_at < inf else None
        if slot.due:
            self._agenda.put(slot.due, slot)

    def _close(self, launch: do.Launch) -> None:
        slots = self._slots[launch.order["grant"]]
        if due := slots.pop(launch).due:
            self._agenda.drop(due)
        if not slots:
            del self._slots[launch.order["grant"]]
