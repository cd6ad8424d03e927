"""One incarnation of a node, as a state machine with no I/O and no clock.

Orders and what happened to processes go in, through its public methods. Reports come out in `outbox`, and
`instructions` say what to do. Each task of a `start` order gets exactly one `task.finished` or `lease.returned`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Literal

from ...events.log import Ending
from ...events.orders import Order, PrepareOrder, StartOrder, StopOrder
from ...events.values.amounts import format_amount
from ...events.values.durations import format_duration
from . import instructions as do
from .instructions import StopRequest, Task, TaskId, Work
from .report_queue import Report, ReportQueue

PROBE_EVERY_S = 2.0
CORDON_PATIENCE_S = 3.0  # An idle node that drains waits no longer for a scheduler.
SHUTDOWN_GRACE_S = 3.0

# In the order that they come. `stopping` and `dismissed` end what runs, and the second reports nothing.
Phase = Literal["serving", "draining", "stopping", "dismissed", "over"]


class Machine:
    def __init__(self, join: Report, slots: int, weightless_slots: int) -> None:
        """Tasks that ask for nothing have slots of their own, as the scheduler sends any number of them."""
        self.outbox = ReportQueue()
        self.instructions: deque[do.Instruction] = deque()
        self.phase: Phase = "serving"
        self._grants: dict[int, list[Work]] = {}  # A gang can have several ranks here.
        self._free_slots = {False: slots, True: weightless_slots}
        self._waiting: dict[bool, dict[Work, None]] = {False: {}, True: {}}
        self._prepared: set[tuple[int, int]] = set()  # Grants and bundles, between the two phases.
        self._occupied: set[int] = set()
        self._fault: str | None = None
        self._unanswered_cordons = 0
        self._patient = True
        self._rejoin = True
        self._suspended = False
        self.outbox.add(join)

    def works(self) -> Iterator[Work]:
        return (work for works in list(self._grants.values()) for work in list(works))

    def ordered(self, order: Order) -> None:
        if self.phase in ("dismissed", "over"):
            return
        match order["order"]:
            case "start":
                self._start(order)
            case "stop":
                self._stop(order)
            case "prepare":
                self._prepare(order)
            case "commit" | "return":
                self._prepared -= {(order["grant"], bundle) for bundle in order["bundles"]}
            case "welcome":
                self.instructions += do.Beat(), do.Probe()
            case "cordoned":
                self._unanswered_cordons -= 1
            case "dismissed":
                self.dismissed("The scheduler declared this node dead.")
        self._end_if_done()

    def _start(self, order: StartOrder) -> None:
        rank = order["gang"]["rank"] if "gang" in order else None
        weightless = not order["amounts"] and order["kind"] != "actor" and rank is None
        work = Work(order, {task[:2]: task for task in _tasks_of(order)}, rank, weightless)
        self._prepared.discard((order["grant"], rank or 0))
        self._grants.setdefault(order["grant"], []).append(work)
        self._waiting[weightless][work] = None
        if self.phase == "stopping":
            self._recall(work)
        self._fill_slots(weightless)

    def _fill_slots(self, weightless: bool) -> None:
        waiting = self._waiting[weightless]
        while waiting and self._free_slots[weightless] and self.phase in ("serving", "draining"):
            del waiting[work := next(iter(waiting))]
            self._free_slots[weightless] -= 1
            work.has_slot = True
            self.instructions.append(do.RunTasks(work, list(work.tasks.values())))

    def _stop(self, order: StopOrder) -> None:
        indexes = set(order.get("indexes", ()))
        for work in list(self._grants.get(order["grant"], ())):
            named = [
                (workload, index)
                for workload, index in work.tasks
                if workload == order.get("workload", workload) and ("indexes" not in order or index in indexes)
            ]
            self._request_stop(work, named, StopRequest("stopped", work.order["grace_s"]))

    def _prepare(self, order: PrepareOrder) -> None:
        if refusal := self._fault or (None if self.phase == "serving" else "The node is draining."):
            self._vote("bundle.refused", order, reason=refusal)
            return
        self._prepared |= {(order["grant"], bundle) for bundle in order["bundles"]}
        if order.get("port"):
            self.instructions.append(do.FindPort(order))
        else:
            self._vote("bundle.prepared", order)

    def port_found(self, order: PrepareOrder, port: int | None) -> None:
        if port:
            self._vote("bundle.prepared", order, port=port)
        else:
            self._vote("bundle.refused", order, reason="The node has no free port.")

    def _vote(self, kind: str, order: PrepareOrder, **details: object) -> None:
        self.outbox.add({"type": kind, "grant": order["grant"], "bundles": order["bundles"], **details})

    def task_started(self, work: Work, task: Task) -> None:
        work.running = task
        self._report("task.started", work, task)
        if not work.begun and "lease_s" in work.order:  # From now, so that a slow first start can't spend the lease.
            self.instructions.append(do.Alarm("lease", work.order["lease_s"], work))
        if time_s := work.order["time_s"]:
            self.instructions.append(do.Alarm("limit", time_s, work, task))
        work.begun = True
        self._signal_if_due(work)

    def task_finished(
        self,
        work: Work,
        task: Task,
        code: int | None,
        seconds: float,
        ending: Ending | None = None,
        reason: str | None = None,
    ) -> None:
        if not work.tasks.pop(task[:2], None):
            return
        work.running = None
        if ending == "stopped":
            ending, _, reason = work.stop_requests.get(task[:2]) or StopRequest("lost", 0, "Its process was stopped.")
        elif ending == "node_fault":
            self.probed(reason or "The node can't start a job.")
            self._recall(work)
        self._report("task.finished", work, task, seconds, exit_code=code, ending=ending, reason=reason)
        self._release_if_empty(work)

    def tasks_returned(self, work: Work, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if not work.tasks.pop(task[:2], None):
                continue
            if work.rank is None:
                self._report("lease.returned", work, task)
            else:  # A gang can't take one rank back, as the others may run.
                ending = work.stop_requests[task[:2]].ending if task[:2] in work.stop_requests else "lost"
                self._report("task.finished", work, task, exit_code=None, ending=ending)
            self.outbox.urgent = True
            self._release_if_empty(work)
        self._signal_if_due(work)

    def _report(self, kind: str, work: Work, task: Task, seconds: float = 0, **outcome: object) -> None:
        if self.phase != "dismissed" and not (self._suspended and outcome.get("ending") == "lost"):
            self.outbox.add_task(kind, work.order["grant"], work.rank, task.workload, task.number, seconds, **outcome)

    def _release_if_empty(self, work: Work) -> None:
        if work.tasks:
            return
        self.outbox.urgent = True
        grant = work.order["grant"]
        self._grants[grant].remove(work)
        if not self._grants[grant]:
            del self._grants[grant]
        if work.has_slot:
            self.instructions.append(do.Release(work))
            self._free_slots[work.weightless] += 1
            self._fill_slots(work.weightless)
        else:
            del self._waiting[work.weightless][work]
        self._end_if_done()

    def memory_measured(self, work: Work, task: Task, used_bytes: int) -> None:
        if work.running is task and used_bytes > (limit := work.order["amounts"]["memory"]):
            used, asked = format_amount("memory", used_bytes), format_amount("memory", limit)
            reason = f"It used {used} of memory, and asked for {asked}. Raise --mem."
            self._request_stop(work, [task[:2]], StopRequest("memory", 0, reason))

    def alarm_rang(self, alarm: do.Alarm) -> None:
        purpose, _, work, task = alarm
        if purpose == "probe":
            self.instructions.append(do.Probe())
        elif purpose == "patience":
            self._patient = False
            self._end_if_done()
        elif purpose == "lease" and work:
            self._recall(work)
        elif work and task and work.running is task:
            reason = f"It reached its time limit of {format_duration(work.order['time_s'] or 0)}."
            self._request_stop(work, [task[:2]], StopRequest("timeout", work.order["grace_s"], reason))

    def _request_stop(self, work: Work, tasks: list[TaskId], stop_request: StopRequest) -> None:
        """A task's first doom names its ending. A later one can only hasten it."""
        for task in tasks:
            first = work.stop_requests.get(task, stop_request)
            work.stop_requests[task] = first._replace(grace_s=min(first.grace_s, stop_request.grace_s))
        if tasks:
            self._recall(work)
            self._signal_if_due(work)

    def _recall(self, work: Work) -> None:
        if work.tasks and not work.recalled:
            work.recalled = True
            if work.has_slot:
                self.instructions.append(do.Recall(work))
            else:
                self.tasks_returned(work, list(work.tasks.values()))

    def _signal_if_due(self, work: Work) -> None:
        """Only when the doomed task is the slot's last, or the signal could hit the next one in the same process."""
        stop_request = (
            work.stop_requests.get(work.running[:2])
            if work.stop_requests and work.running and len(work.tasks) == 1
            else None
        )
        if stop_request and stop_request.grace_s != work.signalled_grace_s:
            work.signalled_grace_s = stop_request.grace_s
            self.instructions.append(do.Signal(work, stop_request.grace_s))

    def probed(self, fault: str | None) -> None:
        """Every start of a job is a probe too."""
        if fault:
            self.instructions.append(do.Alarm("probe", PROBE_EVERY_S))
        if bool(fault) != bool(self._fault) and self.phase == "serving":
            self.instructions.append(do.Say(f"{fault} It is cordoned until it can." if fault else "Back in service."))
            if fault:
                self._cordon(fault)
            else:
                self.outbox.add({"type": "node.uncordoned"})
        self._fault = fault

    def _cordon(self, reason: str) -> None:
        self._unanswered_cordons += 1
        self.outbox.add({"type": "node.cordoned", "reason": reason})

    def gpus_measured(self, filled: set[int], ours: set[int]) -> None:
        """What fills a GPU that none of our jobs has must be another's. One that we use keeps its last verdict."""
        if (occupied := (filled - ours) | (self._occupied & ours)) != self._occupied:
            self._occupied = occupied
            self.outbox.add({"type": "node.gpus_occupied", "devices": sorted(occupied)})

    def interrupted(self) -> None:
        """The first time, take no more work, and leave when the rest is done. The second time, end the rest."""
        self._rejoin = False
        if self.phase == "serving":
            self.phase = "draining"
            self._cordon("Its worker is draining.")
            self.instructions.append(do.Alarm("patience", CORDON_PATIENCE_S))
            if self._grants:
                self.instructions.append(do.Say("Draining: what runs will finish. Interrupt again to stop it."))
        elif self.phase == "draining":
            self.phase = "stopping"
            self._end_all(SHUTDOWN_GRACE_S, "Its node's worker was stopped.")

    def suspended(self) -> None:
        """End what runs, but don't leave. What waits for this node waits on, and its next join restarts the rest."""
        self._rejoin, self._suspended = False, True
        if self.phase == "serving" and self._grants:  # Or what it returns meanwhile would be sent straight back.
            self._cordon("Its worker is stopping.")
        if self.phase in ("serving", "draining"):
            self.phase = "stopping"
            self._end_all(SHUTDOWN_GRACE_S, "Its node's worker was stopped.")

    def dismissed(self, why: str) -> None:
        """The scheduler no longer knows what runs here, and may have started it elsewhere."""
        if self.phase in ("dismissed", "over"):
            return
        self.phase = "dismissed"
        running = [work.running for work in self.works() if work.running]
        named = ", ".join(f"job {task.workload} index {task.number} attempt {task.attempt}" for task in running)
        self.instructions.append(do.Say(f"{why} Stopped: {named or 'nothing, as nothing ran'}.", bool(running)))
        self.outbox.take()
        self._end_all(0, why)

    def _end_all(self, grace_s: float, reason: str) -> None:
        for work in self.works():
            self._request_stop(work, list(work.tasks), StopRequest("lost", min(grace_s, work.order["grace_s"]), reason))
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._grants or self.phase in ("serving", "over"):
            return
        if self.phase == "draining" and self._patient and (self._unanswered_cordons > 0 or self._prepared):
            return
        self.phase = "over"
        if not self._suspended:
            self.outbox.add({"type": "node.left"})
        self.instructions.append(do.End(self._rejoin))


def _tasks_of(order: StartOrder) -> Iterator[Task]:
    for tasks in order["tasks"]:
        each = tasks.get("each")
        for place, index in enumerate(tasks["indexes"]):
            line = each[place] if each else None
            yield Task(tasks["workload"], index, tasks["attempt"], tasks["program"], line, tasks.get("client"))
