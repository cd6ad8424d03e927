"""One incarnation of a node, as a state machine with no I/O and no clock.

Orders and what happened to processes go in, through its public methods. Reports come out in `outbox`, and
`instructions` say what to do. Each task of a `start` order gets exactly one `task.finished` or `lease.returned`.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from math import inf
from typing import Literal

from ...events import reports
from ...events.ids import GrantId, TaskId
from ...events.log import Ending
from ...events.orders import NODE_PROTOCOL, Order, PrepareOrder, StartOrder, StopOrder
from ...events.values.amounts import format_amount
from . import instructions as do
from .instructions import Launch, StopRequest, Task
from .report_queue import ReportQueue

PROBE_EVERY_S = 2.0
CORDON_TIMEOUT_S = 3.0  # How long an idle node that drains waits for the scheduler to confirm its cordon.
SHUTDOWN_GRACE_S = 3.0

# In the order that they come. `stopping` and `dismissed` both end what runs, and `dismissed` reports none of it.
Phase = Literal["serving", "draining", "stopping", "dismissed", "over"]


class Machine:
    def __init__(self, slots: reports.SlotCounts | None = None, outbox: ReportQueue | None = None) -> None:
        """With no `slots`, it runs any number of tasks at once."""
        self.outbox = ReportQueue() if outbox is None else outbox
        self.instructions: deque[do.Instruction] = deque()
        self.phase: Phase = "serving"
        self._slots = slots
        self._grants: dict[GrantId, list[Launch]] = {}  # A gang can have several ranks here.
        # Both of these are by `Launch.zero_resource`.
        self._free_slots: list[float] = [slots["tasks"], slots["zero_resource_tasks"]] if slots else [inf, inf]
        self._waiting: tuple[dict[Launch, None], ...] = {}, {}
        self._prepared: set[tuple[GrantId, int]] = set()  # Grants and their bundles that wait for a commit or a return.
        self._occupied_gpus: set[int] = set()
        self._gpu_failures: tuple[set[int], str | None] = set(), None
        self._fault: str | None = None  # Why the node can't start anything.
        self._unanswered_cordons = 0
        self._cordon_timed_out = False
        self._rejoin = True
        self._suspended = False

    def join(self, offer: reports.Join) -> None:
        """Ask to join the cluster, and tell the scheduler how many tasks it may send."""
        offer = {**offer, "protocol": NODE_PROTOCOL}
        self.outbox.add({**offer, "slots": self._slots} if self._slots else offer)

    def launches(self) -> Iterator[Launch]:
        """Walks over copies, so launches may end meanwhile, and other threads may call it."""
        return (launch for launches in list(self._grants.values()) for launch in list(launches))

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
                self.instructions += do.StartHeartbeats(), do.Probe()
            case "cordoned":
                self._unanswered_cordons -= 1
            case "dismissed":
                self.dismissed("The scheduler declared this node dead.")
        self._end_if_done()

    def _start(self, order: StartOrder) -> None:
        rank = order["gang"]["rank"] if "gang" in order else None
        zero_resource = not order["amounts"] and order["kind"] != "actor" and rank is None
        launch = Launch(order, _tasks_of(order), rank, zero_resource)
        if rank is not None:  # A gang's `start` order is also its commit.
            self._prepared.discard((order["grant"], rank))
        self._grants.setdefault(order["grant"], []).append(launch)
        self._waiting[zero_resource][launch] = None
        if self.phase == "stopping":
            self._recall(launch)
        self._fill_slots(zero_resource)

    def _fill_slots(self, zero_resource: bool) -> None:
        waiting = self._waiting[zero_resource]
        while waiting and self._free_slots[zero_resource] and self.phase in ("serving", "draining"):
            del waiting[launch := next(iter(waiting))]
            self._free_slots[zero_resource] -= 1
            launch.has_slot = True
            self.instructions.append(do.RunTasks(launch, list(launch.tasks.values())))

    def _stop(self, order: StopOrder) -> None:
        indexes = set(order.get("indexes", ()))
        for launch in list(self._grants.get(order["grant"], ())):
            named = [
                (workload, index)
                for workload, index in launch.tasks
                if workload == order.get("workload", workload) and ("indexes" not in order or index in indexes)
            ]
            self._request_stop(launch, named, StopRequest("stopped", launch.order["grace_s"]))

    def _prepare(self, order: PrepareOrder) -> None:
        if refusal := self._fault or (None if self.phase == "serving" else "The node is draining."):
            self._refuse(order, refusal)
            return
        self._prepared |= {(order["grant"], bundle) for bundle in order["bundles"]}
        if order.get("port"):
            self.instructions.append(do.FindPort(order))
        else:
            self.outbox.add({"type": "bundle.prepared", "grant": order["grant"], "bundles": order["bundles"]})

    def port_found(self, order: PrepareOrder, port: int | None, address: str | None = None) -> None:
        if not port:
            self._refuse(order, "The node has no free port.")
            return
        vote: reports.Prepared = {"type": "bundle.prepared", "grant": order["grant"], "bundles": order["bundles"]}
        vote["port"] = port
        if address:
            vote["address"] = address
        self.outbox.add(vote)

    def _refuse(self, order: PrepareOrder, why: str) -> None:
        self.outbox.add({"type": "bundle.refused", "grant": order["grant"], "bundles": order["bundles"], "reason": why})

    def task_started(self, launch: Launch, task: Task) -> None:
        launch.running = task
        grant = launch.order["grant"]
        self._report(
            launch, {"type": "task.started", "grant": grant, "workload": task.workload, "indexes": [task.number]}
        )
        if not launch.begun and "lease_s" in launch.order:  # Timed from now, or a slow first start would use it up.
            self.instructions.append(do.Alarm("lease", launch.order["lease_s"], launch))
        if time_s := launch.order["time_s"]:
            self.instructions.append(do.Alarm("time_limit", time_s, launch, task))
        launch.begun = True
        if launch.stop_requests:
            self._signal_if_due(launch)

    def task_finished(
        self,
        launch: Launch,
        task: Task,
        code: int | None,
        seconds: float,
        ending: Ending | None = None,
        reason: str | None = None,
    ) -> None:
        if not launch.tasks.pop(task[:2], None):
            return
        launch.running = None
        if ending == "stopped":
            ending, _, reason = launch.stop_requests.get(task[:2]) or StopRequest("lost", 0, "Its process was stopped.")
        elif ending == "node_fault":
            self.probed(reason or "The node can't start a job.")
            self._recall(launch)
        self._report_finish(launch, task, code, seconds, ending, reason)
        self._release_if_empty(launch)

    def tasks_returned(self, launch: Launch, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if not launch.tasks.pop(task[:2], None):
                continue
            if launch.rank is None:
                grant, workload = launch.order["grant"], task.workload
                self._report(
                    launch, {"type": "lease.returned", "grant": grant, "workload": workload, "indexes": [task.number]}
                )
            else:  # A gang can't take one rank back, as the others may run.
                ending = launch.stop_requests[task[:2]].ending if task[:2] in launch.stop_requests else "lost"
                self._report_finish(launch, task, None, 0, ending, None)
            self.outbox.urgent = True
            self._release_if_empty(launch)
        self._signal_if_due(launch)

    def _report_finish(
        self, launch: Launch, task: Task, code: int | None, seconds: float, ending: Ending | None, reason: str | None
    ) -> None:
        if self._suspended and ending == "lost":  # The node's next join has it restarted.
            return
        report: reports.Finished = {
            "type": "task.finished",
            "grant": launch.order["grant"],
            "workload": task.workload,
            "indexes": [task.number],
            "exit_code": code,
            "seconds": seconds,
        }
        if ending:
            report["ending"] = ending
        if reason:
            report["reason"] = reason
        self._report(launch, report)

    def _report(self, launch: Launch, report: reports.TaskReport) -> None:
        if launch.rank is not None:
            report["rank"] = launch.rank
        if self.phase != "dismissed":
            self.outbox.merge(report)

    def _release_if_empty(self, launch: Launch) -> None:
        if launch.tasks:
            return
        self.outbox.urgent = True
        grant = launch.order["grant"]
        self._grants[grant].remove(launch)
        if not self._grants[grant]:
            del self._grants[grant]
        if launch.has_slot:
            self.instructions.append(do.Release(launch))
            self._free_slots[launch.zero_resource] += 1
            self._fill_slots(launch.zero_resource)
        else:
            del self._waiting[launch.zero_resource][launch]
        self._end_if_done()

    def memory_measured(self, launch: Launch, task: Task, used_bytes: int) -> None:
        if launch.running is task and used_bytes > (limit := launch.order["amounts"]["memory"]):
            used, asked = format_amount("memory", used_bytes), format_amount("memory", limit)
            reason = f"It used {used} of memory, and asked for {asked}. Raise --mem."
            self._request_stop(launch, [task[:2]], StopRequest("memory", 0, reason))

    def alarm_rang(self, alarm: do.Alarm) -> None:
        purpose, _, launch, task = alarm
        if purpose == "probe":
            self.instructions.append(do.Probe())
        elif purpose == "cordon_timeout":
            self._cordon_timed_out = True
            self._end_if_done()
        elif purpose == "lease" and launch:
            self._recall(launch)
        elif launch and task and launch.running is task:
            self._request_stop(launch, [task[:2]], StopRequest("timeout", launch.order["grace_s"]))

    def _request_stop(self, launch: Launch, tasks: list[TaskId], stop_request: StopRequest) -> None:
        """Stop these tasks, and return all of the launch's that haven't begun.

        The first request for a task decides its ending and reason. A later one can only shorten its grace.
        """
        for task in tasks:
            first = launch.stop_requests.get(task, stop_request)
            launch.stop_requests[task] = first._replace(grace_s=min(first.grace_s, stop_request.grace_s))
        if tasks:
            self._recall(launch)
            self._signal_if_due(launch)

    def _recall(self, launch: Launch) -> None:
        if launch.tasks and not launch.recalled:
            launch.recalled = True
            if launch.has_slot:
                self.instructions.append(do.Recall(launch))
            else:
                self.tasks_returned(launch, list(launch.tasks.values()))

    def _signal_if_due(self, launch: Launch) -> None:
        """Stop the running task's process if that was requested, but only once the launch has no other task left.

        Until then, a warm process could move on to the next task, and the signal would hit that one.
        """
        if not launch.running or len(launch.tasks) > 1:
            return
        stop_request = launch.stop_requests.get(launch.running[:2])
        if stop_request and stop_request.grace_s != launch.signalled_grace_s:
            launch.signalled_grace_s = stop_request.grace_s
            self.instructions.append(do.StopProcess(launch, stop_request.grace_s))

    def probed(self, fault: str | None) -> None:
        """Cordon the node while it can't start anything, and lift the cordon once it can. A failed start counts too."""
        if fault:
            self.instructions.append(do.Alarm("probe", PROBE_EVERY_S))
        if bool(fault) != bool(self._fault) and self.phase == "serving":
            self.instructions.append(
                do.TellOperator(f"{fault} It is cordoned until it can." if fault else "Back in service.")
            )
            if fault:
                self._cordon(fault)
            else:
                self.outbox.add({"type": "node.uncordoned"})
        self._fault = fault

    def _cordon(self, reason: str) -> None:
        self._unanswered_cordons += 1
        self.outbox.add({"type": "node.cordoned", "reason": reason})

    def gpus_measured(self, filled: set[int], ours: set[int]) -> None:
        """Report the GPUs that other programs use: those with memory in use, which none of our jobs has.

        While one of our jobs has a GPU, we can't tell whose memory it is, so that GPU's status stays as it was.
        """
        if (occupied := (filled - ours) | (self._occupied_gpus & ours)) != self._occupied_gpus:
            self._occupied_gpus = occupied
            self.outbox.add({"type": "node.gpus_occupied", "devices": sorted(occupied)})

    def gpus_checked(self, failed: set[int], fault: str | None) -> None:
        """Report which GPUs are out of service, and why, whenever that changes."""
        if (failed, fault) != self._gpu_failures:
            self._gpu_failures = failed, fault
            self.outbox.add({"type": "node.gpus_failed", "devices": sorted(failed), "reason": fault or ""})
            self.instructions.append(do.TellOperator(fault or "All GPUs are back in service."))

    def interrupted(self) -> None:
        """The first time, take no more work, and leave when the rest is done. The second time, end the rest."""
        self._rejoin = False
        if self.phase == "serving":
            self.phase = "draining"
            self._cordon("Its worker is draining.")
            self.instructions.append(do.Alarm("cordon_timeout", CORDON_TIMEOUT_S))
            if self._grants:
                self.instructions.append(
                    do.TellOperator("Draining: what runs will finish. Interrupt again to stop it.")
                )
        elif self.phase == "draining":
            self.phase = "stopping"
            self._end_all(SHUTDOWN_GRACE_S, "Its node's worker was stopped.")

    def suspended(self) -> None:
        """End what runs, for a restart of the worker, without leaving the cluster.

        So work that is pinned to this node goes on waiting for it. What was ended restarts at the node's next join.
        """
        self._rejoin, self._suspended = False, True
        if self.phase == "serving" and self._grants:  # Or the tasks that it returns would be sent straight back.
            self._cordon("Its worker is stopping.")
        if self.phase in ("serving", "draining"):
            self.phase = "stopping"
            self._end_all(SHUTDOWN_GRACE_S, "Its node's worker was stopped.")

    def dismissed(self, why: str) -> None:
        """Kill all that runs, and join again: the scheduler has lost track of it, and may have started it elsewhere."""
        if self.phase in ("dismissed", "over"):
            return
        self.phase = "dismissed"
        running = [launch.running for launch in self.launches() if launch.running]
        named = ", ".join(f"job {task.workload} index {task.number} attempt {task.attempt}" for task in running)
        self.instructions.append(
            do.TellOperator(f"{why} Stopped: {named or 'nothing, as nothing ran'}.", bool(running))
        )
        self.outbox.take()
        self._end_all(0, why)

    def _end_all(self, grace_s: float, reason: str) -> None:
        for launch in self.launches():
            self._request_stop(
                launch, list(launch.tasks), StopRequest("lost", min(grace_s, launch.order["grace_s"]), reason)
            )
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._grants or self.phase in ("serving", "over"):
            return
        more_may_come = self._unanswered_cordons > 0 or self._prepared
        if self.phase == "draining" and more_may_come and not self._cordon_timed_out:
            return
        self.phase = "over"
        if not self._suspended:
            self.outbox.add({"type": "node.left"})
        self.instructions.append(do.EndIncarnation(self._rejoin))


def _tasks_of(order: StartOrder) -> dict[TaskId, Task]:
    by_id = {}
    for tasks in order["tasks"]:
        workload, each, client = tasks["workload"], tasks.get("each"), tasks.get("client")
        for place, index in enumerate(tasks["indexes"]):
            line = each[place] if each else None
            by_id[workload, index] = Task(workload, index, tasks["attempt"], tasks["program"], line, client)
    return by_id
