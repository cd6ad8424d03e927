"""Virtual nodes, which obey orders at once and report as real ones do."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple

from ...events.ids import TaskId, WorkloadId
from ...events.orders import Order, StartOrder, StopOrder
from ...projections.state.keyed_heap import KeyedHeap

GANG_PORT = 29500
STOPPED_EXIT_CODE = 128 + 15

Reports = dict[str, list[dict[str, Any]]]  # By incarnation.


class Run(NamedTuple):
    """How an attempt goes if nothing stops it."""

    seconds: float = inf
    exit_code: int = 0


@dataclass(slots=True, eq=False)
class _Slot:
    number: int
    incarnation: str
    order: StartOrder
    todo: deque[TaskId]
    lease_ends_at: float
    task: TaskId = (WorkloadId(""), 0)
    run: Run = field(default_factory=Run)
    began_at: float = 0.0
    ends_at: float = inf
    due: tuple[float, int] | None = None  # Its key in the agenda.


class VirtualNodes:
    def __init__(self, run_of: Callable[[WorkloadId, int], Run]) -> None:
        self._run_of = run_of
        self._slots: dict[int, list[_Slot]] = {}  # By grant. A gang has one a rank.
        self._agenda: KeyedHeap[tuple[float, int], _Slot] = KeyedHeap()
        self._opened = 0
        self._reports: Reports = {}

    def next_report_at(self) -> float:
        if self._reports:
            return -inf
        return self._agenda.first_key()[0] if self._agenda else inf

    def take_reports(self, now: float) -> Reports:
        while self._agenda and self._agenda.first_key()[0] <= now:
            self._wake(self._agenda.first(), now)
        reports, self._reports = self._reports, {}
        return reports

    def obey(self, incarnation: str, order: Order, now: float) -> None:
        if order["order"] == "start":
            self._start(incarnation, order, now)
        elif order["order"] == "stop":
            for slot in [slot for slot in self._slots.get(order["grant"], ()) if slot.incarnation == incarnation]:
                self._stop(slot, order, now)
        elif order["order"] == "prepare":
            vote = {"type": "bundle.prepared", "grant": order["grant"], "bundles": order["bundles"]}
            self.report(incarnation, vote | {"port": GANG_PORT} if order.get("port") else vote)
        elif order["order"] == "dismissed":
            self.kill(incarnation)

    def report(self, incarnation: str, report: dict[str, Any]) -> None:
        self._reports.setdefault(incarnation, []).append(report)

    def finish(self, grant: int, workload: str, exit_code: int, now: float) -> None:
        """Have what runs of a workload under a grant exit now."""
        for slot in [slot for slot in self._slots.get(grant, ()) if slot.task[0] == workload]:
            self._end_task(slot, now, exit_code=exit_code)

    def kill(self, incarnation: str) -> None:
        self._reports.pop(incarnation, None)
        for slot in [slot for slots in self._slots.values() for slot in slots if slot.incarnation == incarnation]:
            self._close(slot)

    def _start(self, incarnation: str, order: StartOrder, now: float) -> None:
        self._opened += 1
        todo = deque((tasks["workload"], index) for tasks in order["tasks"] for index in tasks["indexes"])
        slot = _Slot(self._opened, incarnation, order, todo, now + order.get("lease_s", inf))
        self._slots.setdefault(order["grant"], []).append(slot)
        self._begin_next(slot, now)

    def _begin_next(self, slot: _Slot, now: float) -> None:
        if not slot.todo:
            self._close(slot)
            return
        slot.task = slot.todo.popleft()
        slot.run, slot.began_at = self._run_of(*slot.task), now
        slot.ends_at = now + min(slot.run.seconds, slot.order["time_s"] or inf)
        self._tell(slot, "task.started", slot.task)
        self._plan(slot, min(slot.ends_at, slot.lease_ends_at) if slot.todo else slot.ends_at)

    def _wake(self, slot: _Slot, now: float) -> None:
        if now >= slot.lease_ends_at:
            self._give_back(slot, lambda task: True)
        if now < slot.ends_at:
            self._plan(slot, slot.ends_at)
        elif slot.run.seconds > (slot.order["time_s"] or inf):
            self._end_task(slot, now, exit_code=STOPPED_EXIT_CODE, ending="timeout")
        else:
            self._end_task(slot, now, exit_code=slot.run.exit_code)

    def _stop(self, slot: _Slot, order: StopOrder, now: float) -> None:
        def is_meant(task: TaskId) -> bool:
            workload, index = task
            return workload == order.get("workload", workload) and index in order.get("indexes", [index])

        self._give_back(slot, is_meant)
        if is_meant(slot.task):
            self._end_task(slot, now, exit_code=STOPPED_EXIT_CODE, ending="stopped")

    def _give_back(self, slot: _Slot, is_meant: Callable[[TaskId], bool]) -> None:
        for task in filter(is_meant, slot.todo):
            self._tell(slot, "lease.returned", task)
        slot.todo = deque(task for task in slot.todo if not is_meant(task))

    def _end_task(self, slot: _Slot, now: float, **outcome: object) -> None:
        self._tell(slot, "task.finished", slot.task, seconds=now - slot.began_at, **outcome)
        self._begin_next(slot, now)

    def _tell(self, slot: _Slot, what: str, task: TaskId, **details: object) -> None:
        if gang := slot.order.get("gang"):
            details["rank"] = gang["rank"]
        report = {"type": what, "grant": slot.order["grant"], "workload": task[0], "indexes": [task[1]]}
        self.report(slot.incarnation, report | details)

    def _plan(self, slot: _Slot, at: float) -> None:
        if slot.due:
            self._agenda.drop(slot.due)
        slot.due = (at, slot.number) if at < inf else None
        if slot.due:
            self._agenda.put(slot.due, slot)

    def _close(self, slot: _Slot) -> None:
        self._plan(slot, inf)
        slots = self._slots[slot.order["grant"]]
        slots.remove(slot)
        if not slots:
            del self._slots[slot.order["grant"]]
