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
from ...events.orders import NODE_PROTOCOL, LimitOrder, Order, PrepareOrder, SignalOrder, StartOrder, StopOrder
from ...events.values.used import Used
from . import instructions as do
from .instructions import CommandRecord, Launch, StopRequest, Task
from .report_queue import ReportQueue

PROBE_EVERY_S = 2.0
LOOK_UP_EVERY_S = 5.0  # How often accounts that were missing are looked for again.
CORDON_TIMEOUT_S = 3.0  # How long an idle node that drains waits for the scheduler to confirm its cordon.
DRAIN_TIMEOUT_S = 30.0  # How long a node waits for the scheduler to move its jobs, before it stops them itself.

# In the order that they come. `stopping` and `dismissed` both end all that runs.
Phase = Literal["serving", "draining", "stopping", "dismissed", "over"]


class Machine:
    def __init__(self, slots: reports.SlotCounts | None = None, outbox: ReportQueue | None = None) -> None:
        """`slots` limits how many tasks run at once. Without it, there is no limit."""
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
        self._missing_accounts: set[str] = set()
        self._fault: str | None = None  # Why the node can't start anything.
        self._unanswered_cordons = 0
        self._cordon_timed_out = False
        self._rejoin = True
        self._was_welcomed = False
        self._asked_to_be_emptied = False
        self._found: list[reports.FoundTask] = []
        self._dying: set[Launch] = set()  # Discarded launches whose processes may still use their GPUs.

    def adopt(self, record: CommandRecord) -> tuple[Launch, Task]:
        """Take over a command that an earlier worker began. Call it before `join`, and `task_finished` when it ends.

        It has a slot and runs already, with limits that its guard keeps, so no instruction follows.
        """
        grant, workload, index, rank = record["grant"], record["workload"], record["index"], record["rank"]
        order: StartOrder = {
            "order": "start",
            "grant": grant,
            "kind": "command",
            "amounts": record["amounts"],
            "devices": record["devices"],
            "time_s": None,
            "grace_s": record["grace_s"],
            "patience_s": (0, 0),
            "tasks": [{"workload": workload, "indexes": [index], "attempt": record["attempt"], "program": {}}],
        }
        if "owner" in record:
            order["owner"] = record["owner"]
        launch = self._add_launch(order, rank)
        [task] = launch.tasks.values()
        launch.running = task
        launch.adopted = launch.has_slot = launch.begun = launch.recalled = True
        self._free_slots[launch.zero_resource] -= 1
        found: reports.FoundTask = {"grant": grant, "workload": workload, "index": index}
        self._found.append(found if rank is None else {**found, "rank": rank})
        self._report(
            launch, {"type": "task.started", "grant": grant, "workload": workload, "indexes": [index], "adopted": True}
        )
        return launch, task

    def join(self, offer: reports.Join) -> None:
        """Ask to join the cluster, and tell the scheduler how many tasks it may send, and which commands were found."""
        offer = {**offer, "protocol": NODE_PROTOCOL}
        if "boot" in offer:
            offer["found"] = self._found
        self.outbox.add_join({**offer, "slots": self._slots} if self._slots else offer)

    def launches(self) -> Iterator[Launch]:
        """All launches. It walks over copies, so launches may end meanwhile, and other threads may call it."""
        return (launch for launches in list(self._grants.values()) for launch in list(launches))

    def ordered(self, *orders: Order) -> None:
        """Obey orders that came together. Nothing begins before the last is read, as that may take an earlier back."""
        for order in orders:
            if self.phase in ("dismissed", "over"):
                return
            self._obey(order)
        self._fill_slots(False)
        self._fill_slots(True)
        self._end_if_done()

    def _obey(self, order: Order) -> None:
        match order["order"]:
            case "start":
                self._start(order)
            case "stop":
                self._stop(order)
            case "limit":
                self._change_time_limit(order)
            case "signal":
                self._signal(order)
            case "prepare":
                self._prepare(order)
            case "commit" | "return":
                self._prepared -= {(order["grant"], bundle) for bundle in order["bundles"]}
            case "welcome":
                self._welcome(set(order["keep"]))
            case "cordoned":
                self._unanswered_cordons -= 1
            case "dismissed":
                self.dismissed("The scheduler declared this node dead.")

    def _welcome(self, keep: set[GrantId]) -> None:
        if not self._was_welcomed:
            self._was_welcomed = True
            self.instructions += do.StartHeartbeats(), do.Probe()
        self._prepared = {(grant, bundle) for grant, bundle in self._prepared if grant in keep}
        if unwanted := [each for each in self.launches() if each.order["grant"] not in keep and not each.discarded]:
            self._discard(unwanted, "The scheduler gave up on some of this node's jobs while it was out of touch.")

    def _discard(self, launches: list[Launch], why: str) -> None:
        """Kill these launches at once, and report nothing of them, as they may be running elsewhere by now."""
        running = [launch.running for launch in launches if launch.running]
        named = ", ".join(f"job {task.workload} index {task.number} attempt {task.attempt}" for task in running)
        self.instructions.append(
            do.TellOperator(f"{why} Stopped: {named or 'nothing, as nothing ran'}.", bool(running))
        )
        for launch in launches:
            launch.discarded = True
            self._dying.add(launch)
            self._request_stop(launch, list(launch.tasks), StopRequest("lost", 0))

    def _start(self, order: StartOrder) -> None:
        rank = order["gang"]["rank"] if "gang" in order else None
        launch = self._add_launch(order, rank)
        if rank is not None:  # A gang's `start` order is also its commit.
            self._prepared.discard((order["grant"], rank))
        self._waiting[launch.zero_resource][launch] = None
        if self.phase == "stopping":
            self._recall(launch)

    def _add_launch(self, order: StartOrder, rank: int | None) -> Launch:
        zero_resource = not order["amounts"] and order["kind"] != "actor" and rank is None
        launch = Launch(order, _tasks_of(order), rank, zero_resource)
        self._grants.setdefault(order["grant"], []).append(launch)
        if "on_loan" in order:  # Its caller's slot counts twice while it is here.
            self._free_slots[zero_resource] += 1
        return launch

    def _fill_slots(self, zero_resource: bool) -> None:
        waiting = self._waiting[zero_resource]
        while waiting and self._free_slots[zero_resource] > 0 and self.phase in ("serving", "draining"):
            if not (launch := next(filter(self._has_its_gpus, waiting), None)):
                return
            del waiting[launch]
            self._free_slots[zero_resource] -= 1
            launch.has_slot = True
            self.instructions.append(do.RunTasks(launch, list(launch.tasks.values())))

    def _has_its_gpus(self, launch: Launch) -> bool:
        """Whether no discarded launch is still on them. The scheduler counts those GPUs as free."""
        return not self._dying or all(
            set(dying.order["devices"]).isdisjoint(launch.order["devices"]) for dying in self._dying
        )

    def _change_time_limit(self, order: LimitOrder) -> None:
        for launch in self._grants.get(order["grant"], ()):
            launch.changed_time_s[order["workload"]] = order["time_s"]
            if launch.running and launch.running.workload == order["workload"]:
                self.instructions.append(do.LimitTime(launch, launch.running, order["time_s"]))

    def _signal(self, order: SignalOrder) -> None:
        for launch in self._grants.get(order["grant"], ()):
            if (task := launch.running) and task.workload == order["workload"] and task.number in order["indexes"]:
                self.instructions.append(do.SignalProcess(launch, task, order["signal"], order["all_processes"]))

    def _stop(self, order: StopOrder) -> None:
        indexes = set(order.get("indexes", ()))
        for launch in list(self._grants.get(order["grant"], ())):
            named = [
                (workload, index)
                for workload, index in launch.tasks
                if workload == order.get("workload", workload) and ("indexes" not in order or index in indexes)
            ]
            self._request_stop(
                launch, named, StopRequest("stopped", launch.order["grace_s"], warn=order.get("warn", False))
            )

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
        if time_s := launch.time_limit_s(task):
            self.instructions.append(do.LimitTime(launch, task, time_s))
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
        used: Used | None = None,
    ) -> None:
        if not launch.tasks.pop(task[:2], None):
            return
        launch.running = None
        if ending == "stopped" and (request := launch.stop_requests.get(task[:2])):
            ending, reason = request.ending, request.reason
        elif ending == "stopped" and not launch.adopted:  # If it is adopted, an earlier worker had it stopped.
            ending, reason = "lost", "Its process was stopped."
        elif ending == "node_fault":
            self.probed(reason or "The node can't start a job.")
            self._recall(launch)
        self._report_finish(launch, task, code, seconds, ending, reason, used)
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
                self._report_finish(launch, task, None, 0, ending, None, None)
            self.outbox.urgent = True
            self._release_if_empty(launch)
        self._signal_if_due(launch)

    def _report_finish(
        self,
        launch: Launch,
        task: Task,
        code: int | None,
        seconds: float,
        ending: Ending | None,
        reason: str | None,
        used: Used | None,
    ) -> None:
        report: reports.Finished = {
            "type": "task.finished",
            "grant": launch.order["grant"],
            "workload": task.workload,
            "indexes": [task.number],
            "exit_code": code,
            "seconds": seconds,
        }
        if used:
            report["used"] = used
        if ending:
            report["ending"] = ending
        if reason:
            report["reason"] = reason
        self._report(launch, report)

    def _report(self, launch: Launch, report: reports.TaskReport) -> None:
        if launch.rank is not None:
            report["rank"] = launch.rank
        if not launch.discarded:
            self.outbox.merge(report)

    def _release_if_empty(self, launch: Launch) -> None:
        if launch.tasks:
            return
        self.outbox.urgent = True
        self._dying.discard(launch)
        grant = launch.order["grant"]
        self._grants[grant].remove(launch)
        if not self._grants[grant]:
            del self._grants[grant]
        if "on_loan" in launch.order:
            self._free_slots[launch.zero_resource] -= 1
        if launch.has_slot:
            self.instructions.append(do.Release(launch))
            self._free_slots[launch.zero_resource] += 1
            self._fill_slots(launch.zero_resource)
        else:
            del self._waiting[launch.zero_resource][launch]
        self._end_if_done()

    def time_ran_out(self, launch: Launch, task: Task) -> None:
        if launch.running is task:
            self._request_stop(launch, [task[:2]], StopRequest("timeout", launch.order["grace_s"]))

    def alarm_rang(self, alarm: do.Alarm) -> None:
        match alarm.purpose:
            case "probe":
                self.instructions.append(do.Probe())
            case "accounts" if self._missing_accounts:
                self.instructions += *map(do.LookUpAccount, sorted(self._missing_accounts)), alarm
            case "cordon_timeout":
                self._cordon_timed_out = True
                self._end_if_done()
            case "drain_timeout" if self.phase == "draining" and self._unanswered_cordons > 0:
                self.instructions.append(do.TellOperator("No scheduler answers, so the node stops its jobs itself."))
                self._stop_all()
            case "lease" if alarm.launch:
                self._recall(alarm.launch)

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
            self.instructions.append(do.StopProcess(launch, stop_request.grace_s, stop_request.warn))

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
        elif fault and not self._fault and self.phase == "draining":
            self._refuse_nested_calls(fault)
        self._fault = fault

    def _cordon(self, reason: str, *, drain: bool = False) -> None:
        self._unanswered_cordons += 1
        cordon: reports.SelfCordon = {"type": "node.cordoned", "reason": reason}
        self.outbox.add({**cordon, "drain": True} if drain else cordon)

    def _refuse_nested_calls(self, reason: str) -> None:
        """A node that drains is still sent the calls that its jobs make, until its cordon has another reason."""
        if self._grants:
            self._cordon(reason)

    def account_looked_up(self, user: str, fault: str | None) -> None:
        """Report whose accounts are missing whenever that changes, so that their work goes to other nodes."""
        if bool(fault) == (user in self._missing_accounts):
            return
        if not self._missing_accounts:
            self.instructions.append(do.Alarm("accounts", LOOK_UP_EVERY_S))
        self._missing_accounts ^= {user}
        self.outbox.add({"type": "node.accounts_missing", "users": sorted(self._missing_accounts)})
        self.instructions.append(do.TellOperator(fault or f"The Unix account {user} is found now."))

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
        """The first time, take no more work, and leave when the rest is done. The second time, stop the rest."""
        self._rejoin = False
        if self.phase == "serving":
            self._begin_draining("Draining: what runs will finish. Interrupt again to stop it.", move_jobs=False)
        elif self.phase == "draining":
            self._stop_all()

    def drained(self) -> None:
        """Have the scheduler move what runs here, which costs no restart, and leave once nothing is left."""
        self._rejoin = False
        if self.phase in ("serving", "draining") and not self._asked_to_be_emptied:
            self._asked_to_be_emptied = True
            self._begin_draining("Draining: jobs that may restart are moved, and the rest finish.", move_jobs=True)
            self.instructions.append(do.Alarm("drain_timeout", DRAIN_TIMEOUT_S))

    def _begin_draining(self, notice: str, *, move_jobs: bool) -> None:
        self.phase = "draining"
        self._cordon(reports.WORKER_IS_DRAINING, drain=move_jobs)
        self.instructions.append(do.Alarm("cordon_timeout", CORDON_TIMEOUT_S))
        if self._grants:
            self.instructions.append(do.TellOperator(notice))

    def _stop_all(self) -> None:
        self.phase = "stopping"
        self._refuse_nested_calls("Its worker is stopping.")
        for launch in self.launches():
            request = StopRequest("lost", launch.order["grace_s"], "Its node's worker was stopped.", warn=True)
            self._request_stop(launch, list(launch.tasks), request)
        self._end_if_done()

    def suspended(self) -> None:
        """End at once, for a restart of the worker. It stops no task, and the node doesn't leave the cluster.

        The cordon keeps new work away until the next join, and has work that is pinned to this node wait for it.
        """
        if self.phase == "serving":
            self._cordon("Its worker is restarting.")
        elif self.phase == "draining":
            self._refuse_nested_calls("Its worker is restarting.")
        self.phase = "over"
        for launch in self.launches():
            self._recall(launch)
        self.instructions.append(do.EndIncarnation(rejoin=False))

    def dismissed(self, why: str) -> None:
        """Kill all that runs, and join again: the scheduler has lost track of it, and may have started it elsewhere."""
        if self.phase in ("dismissed", "over"):
            return
        self.phase = "dismissed"
        self.outbox.take()
        self.instructions.append(do.ForgetBoot())
        self._discard(list(self.launches()), why)
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._grants or self.phase in ("serving", "over"):
            return
        more_may_come = self._unanswered_cordons > 0 or self._prepared
        if self.phase == "draining" and more_may_come and not self._cordon_timed_out:
            return
        self.phase = "over"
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
