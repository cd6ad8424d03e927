"""A node from one join until its worker ends or joins again. This feeds its state machine, and does what that says."""

import asyncio
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any, Concatenate, ParamSpec, TypeVar

from ...events.errors import CohortqError, Refused
from ...events.log import Ending
from ...events.orders import NODE_PROTOCOL, Order, PrepareOrder
from ...events.signals import addressed_name
from ...events.transport.connection import Command, Link
from ...events.workload_specs import Kind
from ...services.node import instructions as do
from ...services.node.instructions import CommandRecord, Task
from ...services.node.machine import Machine
from ..access import incidents
from ..access.health import Progress
from ..access.output import Attempt
from ..access.presence import Presence
from ..access.unix_users import UnixAccount
from ..guard.messages import CommandTerms
from .gpus import Gpus
from .keepers import Keepers
from .network import address_toward, free_port
from .processes.environment import only_holds_node, owners_environment, slot_environment
from .processes.exits import Exit
from .processes.guard_pool import FoundCommand, GuardPool
from .runners.protocol import Process, Runner
from .runners.registry import make_runner
from .uplink import Uplink

REPORT_DELAY_S = 0.02  # How long a report waits for others, unless a slot waits for the answer.
LAST_REPORTS_S = 2.0  # How long a worker that leaves waits for Redis.
FORGET_EVERY_S = 0.5  # How often the records of commands whose reports Redis has taken are dropped.
_PORTS_REMEMBERED = 1000

logger = logging.getLogger("cohortq.node")

P = ParamSpec("P")
T = TypeVar("T")


class NodeSlot:
    """A launch as its runner sees it. It implements `runners.protocol.Slot`."""

    def __init__(self, incarnation: "Incarnation", launch: do.Launch, tasks: list[Task]) -> None:
        self.order, self.tasks = launch.order, tasks
        self.process: Process | None = None
        self.started_at = 0.0  # When its running task did, on the event loop's clock.
        self._incarnation, self._launch = incarnation, launch
        self._login: dict[str, str] = {}
        self._defaults, self._fixed = slot_environment(
            launch.order, incarnation.name, incarnation.gpus.ids(launch.order["devices"])
        )
        self._defaults |= incarnation.way_to_cluster(launch.order.get("owner"))

    def belongs_to(self, account: UnixAccount) -> None:
        defaults, self._login = owners_environment(account)
        self._defaults |= defaults

    def started(self, task: Task) -> None:
        self.started_at = self._incarnation.loop.time()
        self._incarnation.tell(Machine.task_started, self._launch, task)

    def finished(
        self, task: Task, code: int | None, seconds: float, ending: Ending | None = None, reason: str | None = None
    ) -> None:
        self._incarnation.writes_wait = True
        if self.process and self.order["kind"] == "command":
            self._incarnation.ended_commands.append(self.process)
        used = self.process.charge_task() if self.process else None
        self._incarnation.tell(Machine.task_finished, self._launch, task, code, seconds, ending, reason, used)

    def returned(self, tasks: Sequence[Task]) -> None:
        self._incarnation.tell(Machine.tasks_returned, self._launch, tasks)

    def environment(
        self, inherited: Mapping[str, str] | None, given: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        return {**self._defaults, **(inherited or {}), **self._login, **(given or {}), **self._fixed}

    def command(self, task: Task) -> tuple[CommandRecord, CommandTerms]:
        warning = task.program.get("signal")
        if warning and only_holds_node(self.order, task):  # Rank 0 is warned. This one must last while that responds.
            warning = {"name": "CONT", "before_s": warning["before_s"]}
        return self._launch.record(task), {
            "time_s": self._launch.time_limit_s(task),
            "grace_s": self.order["grace_s"],
            "patience_s": self.order["patience_s"],
            "warning": (addressed_name(warning), warning["before_s"]) if warning else None,
        }

    def output(self, task: Task) -> str:
        return self._incarnation.files.stem(attempt_of_task(self._launch, task), self.order.get("owner"))


def attempt_of_task(launch: do.Launch, task: Task) -> Attempt:
    return Attempt(task.workload, task.number, task.attempt, launch.rank or 0)


class Incarnation:
    """Implements `runners.protocol.Host` for its runners, and `Listener` for its uplink.

    Until it is opened it uses no Redis, but looks after the commands that it has adopted, and keeps their reports.
    The future `ended` is resolved when it is over, with whether the worker should join again.
    """

    def __init__(
        self,
        name: str,
        link: Link,
        machine: Machine,
        guards: GuardPool,
        gpus: Gpus,
        presence: Presence,
        way_to_cluster: Callable[[str | None], dict[str, str]],
    ) -> None:
        self.way_to_cluster = way_to_cluster  # The variables by which an owner's jobs reach the cluster.
        self.name, self.link, self.machine, self.gpus, self.files = name, link, machine, gpus, guards.files
        self.loop = asyncio.get_running_loop()
        self.spawn, self._guards = guards.spawn, guards
        self.keepers = Keepers(self.loop, guards.accounts.last_found, way_to_cluster)
        self.is_open = False
        self.ended_commands: list[Process] = []  # Those whose reports are in the machine's outbox.
        self.slots: dict[do.Launch, NodeSlot] = {}
        self.ended: asyncio.Future[bool] = self.loop.create_future()
        self.writes_wait = False  # Whether the writes are a finished task's, which can wait for its report.
        self._presence = presence
        self._uplink = Uplink(link, self)
        self._loop_progress = Progress()
        self._runners: dict[Kind, Runner] = {}
        self._awaiting_account: set[NodeSlot] = set()  # Their runners don't have them yet.
        self._alarms: dict[tuple[str, do.Launch | None], asyncio.TimerHandle] = {}
        self._ports: deque[int] = deque(maxlen=_PORTS_REMEMBERED)
        self._writes: list[Command] = []
        self._flush_timer: asyncio.TimerHandle | None = None
        self._sent_commands: deque[tuple[int, list[Process]]] = deque()  # Ended ones, by the batch of their reports.
        self._acting_soon = False
        self._has_joined = False
        self._waits_for_redis = True
        self._rejoin = False

    def adopt(self, found: FoundCommand) -> None:
        launch, task = self.machine.adopt(found.record)
        slot = self.slots[launch] = NodeSlot(self, launch, [task])
        slot.process = found.process
        found.process.on_exit = lambda exit: slot.finished(task, *exit)
        if found.exit:
            found.process.on_exit(found.exit)
        else:
            logger.info("Adopted job %s index %d attempt %d.", task.workload, task.number, task.attempt)

    def open(self) -> None:
        self.is_open = True
        self._uplink.open()
        self._presence.is_stalled = self.is_stalled
        self._act_soon()

    def close(self) -> None:
        self._presence.sender, self._presence.is_stalled = None, lambda: False
        self._uplink.close()
        self.keepers.close()
        self._forget_reported()
        for alarm in self._alarms.values():
            alarm.cancel()
        for runner in self._runners.values():
            runner.close()

    def tell(self, method: Callable[Concatenate[Machine, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        """Call a method of the state machine, and have the instructions that follow carried out.

        That happens on the loop's next turn, so that no runner is called from inside itself.
        """
        method(self.machine, *args, **kwargs)
        if self.machine.instructions or self.machine.outbox.urgent or not self._flush_timer:
            self._act_soon()  # Otherwise there are only reports, which the timer will send.

    def tell_from_thread(
        self, method: Callable[Concatenate[Machine, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self._from_thread(lambda: self.tell(method, *args, **kwargs))

    def fetch(self, commands: Sequence[Command], on_replies: Callable[[list[Any]], None]) -> None:
        self._uplink.fetch(commands, lambda replies: self._from_thread(on_replies, replies))

    def transfer(self, move: Callable[[Event], T], on_done: Callable[[T | CohortqError], None]) -> None:
        self._uplink.transfer(move, lambda outcome: self._from_thread(on_done, outcome))

    def is_stalled(self) -> bool:
        """Whether the event loop or the writing of reports makes no progress. Another thread asks each second."""
        self._loop_progress.expect()
        with suppress(RuntimeError):  # The loop has closed.
            self._from_thread(self._loop_progress.made)
        return self._loop_progress.is_stalled() or self._uplink.progress.is_stalled()

    def write(self, *commands: Command) -> None:
        self._writes += commands
        self.writes_wait = False
        self._act_soon()

    def ordered(self, orders: list[Order]) -> None:
        self._from_thread(self._take_orders, orders)

    def join_refused(self, reason: str) -> None:
        if "no such field" in reason:  # The first release's scheduler knows no versions, nor some fields of a join.
            reason = (
                f"it is older than this worker, which speaks version {NODE_PROTOCOL} of the nodes' protocol. "
                f"Upgrade the schedulers first. It said: {reason}"
            )
        self._from_thread(self._end, Refused(f"The scheduler refused node {self.name}: {reason}"))

    def history_lost(self) -> None:
        self.tell_from_thread(Machine.dismissed, "Redis lost writes that it had acknowledged.")

    def all_written(self) -> None:
        self._from_thread(self._end)

    def abandon(self) -> None:
        """End now, even if some reports are unwritten."""
        self._rejoin = False
        self._end()

    def _abandon_unless_owing(self) -> None:
        if self._uplink.owes_outcomes and self._waits_for_redis:
            logger.warning("Waiting for Redis to take the outcomes of jobs. Interrupt again to exit without that.")
        else:
            self.abandon()

    def hurry(self) -> None:
        """Once all tasks have ended, wait only a moment for Redis. The next worker reports commands that it missed."""
        self._waits_for_redis = False
        if self.machine.phase == "over":
            self.loop.call_later(LAST_REPORTS_S, self.abandon)

    def _end(self, error: Exception | None = None) -> None:
        if self.ended.done():
            return
        if error:
            self.ended.set_exception(error)
        else:
            self.ended.set_result(self._rejoin)

    def _from_thread(self, callback: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        if not self.ended.done():
            self.loop.call_soon_threadsafe(partial(callback, *args, **kwargs))

    def _take_orders(self, orders: list[Order]) -> None:
        self._forget_reported()
        self.machine.ordered(*orders)
        self._act()

    def _act_soon(self) -> None:
        if not self._acting_soon:
            self._acting_soon = True
            self.loop.call_soon(self._act)

    def _act(self) -> None:
        self._acting_soon = False
        instructions, outbox = self.machine.instructions, self.machine.outbox
        while instructions and not self.ended.done():
            try:
                self._carry_out(instructions.popleft())
            except Exception:
                logger.exception("An instruction failed. Other jobs go on.")
        if outbox.urgent or (self._writes and not self.writes_wait):
            self._flush()
        elif (outbox or self._writes) and not self._flush_timer:
            self._flush_timer = self.loop.call_later(REPORT_DELAY_S, self._flush)

    def _flush(self) -> None:
        if not self.is_open:
            return
        if self._flush_timer:
            self._flush_timer.cancel()
        writes, self._writes, self._flush_timer = self._writes, [], None
        self._uplink.send(writes, self.machine.outbox.take())
        if self.ended_commands:
            self._sent_commands.append((self._uplink.batches_sent, self.ended_commands))
            self.ended_commands = []
            if ("forget", None) not in self._alarms:
                self._forget_regularly()

    def _forget_regularly(self) -> None:
        self._cancel_alarm("forget", None)
        self._forget_reported()
        if self._sent_commands:
            self._alarms["forget", None] = self.loop.call_later(FORGET_EVERY_S, self._forget_regularly)

    def _forget_reported(self) -> None:
        """Drop the records of commands whose reports are in Redis. If our join is refused, those count for nothing."""
        while self._has_joined and self._sent_commands and self._sent_commands[0][0] <= self._uplink.batches_written:
            for process in self._sent_commands.popleft()[1]:
                process.forget()

    def _carry_out(self, instruction: do.Instruction) -> None:
        match instruction:
            case do.RunTasks(launch, tasks):
                self._run(launch, tasks)
            case do.Recall(launch) if launch.tasks:
                self._recall(self.slots[launch])
            case do.StopProcess(launch, grace_s, warn) if launch.tasks and (process := self.slots[launch].process):
                process.stop(grace_s, warn=warn)
            case do.SignalProcess(launch, task, name, all_processes) if launch.running is task:
                if (process := self.slots[launch].process) and not only_holds_node(launch.order, task):
                    process.send_signal(name, all_processes=all_processes)
            case do.LimitTime(launch, task, time_s) if launch.running is task:
                self._limit_time(launch, task, time_s)
            case do.Release(launch):
                del self.slots[launch]
                self._cancel_alarm("lease", launch)
                self._cancel_alarm("time_limit", launch)
            case do.Alarm(purpose, after_s, about):
                self._cancel_alarm(purpose, about)
                self._alarms[purpose, about] = self.loop.call_later(after_s, self._ring, instruction)
            case do.Probe():
                self.spawn([sys.executable, "-V"], {}, None, self._probe_exited, output=f"{self.files.root}/probe")
            case do.LookUpAccount(user):
                self._guards.accounts.find(user, partial(self._account_looked_up, user))
            case do.FindPort(order):
                self._find_port(order)
            case do.StartHeartbeats():
                self._presence.sender, self._has_joined = self._uplink.incarnation, True
                logger.info("Node %s has joined.", self.name)
            case do.ForgetBoot():
                self._guards.folder.forget_boot()
            case do.TellOperator(text, is_incident):
                logger.warning("%s", text)
                if is_incident:
                    self.write(*incidents.record(self.link.keys, f"Node {self.name}: {text}"))
            case do.EndIncarnation(rejoin):
                self._rejoin = rejoin
                self._flush()
                self._uplink.finish()
                if not self.is_open:
                    self._end()
                elif not rejoin:
                    self.loop.call_later(LAST_REPORTS_S, self._abandon_unless_owing)

    def _run(self, launch: do.Launch, tasks: list[Task]) -> None:
        slot = self.slots[launch] = NodeSlot(self, launch, tasks)
        if "owner" in slot.order:
            self._awaiting_account.add(slot)
            self._guards.accounts.find(slot.order["owner"], partial(self._run_as, slot))
        else:
            self._hand_to_runner(slot)

    def _run_as(self, slot: NodeSlot, account: UnixAccount | str) -> None:
        """Run the slot's tasks as their owner, or fail the first with the reason why not, and return the rest."""
        if slot not in self._awaiting_account or self.ended.done():
            return
        self._awaiting_account.remove(slot)
        if isinstance(account, UnixAccount):
            slot.belongs_to(account)
            self._hand_to_runner(slot)
        else:
            slot.finished(slot.tasks[0], 126, 0, "unstartable", account)
            slot.returned(slot.tasks[1:])
            self._account_looked_up(slot.order["owner"], account)

    def _account_looked_up(self, user: str, account: UnixAccount | str) -> None:
        if not self.ended.done():
            self.tell(Machine.account_looked_up, user, None if isinstance(account, UnixAccount) else account)

    def _recall(self, slot: NodeSlot) -> None:
        if slot in self._awaiting_account:
            self._awaiting_account.remove(slot)
            slot.returned(slot.tasks)
        else:
            self._runners[slot.order["kind"]].recall(slot)

    def _hand_to_runner(self, slot: NodeSlot) -> None:
        try:
            if (kind := slot.order["kind"]) not in self._runners:
                self._runners[kind] = make_runner(kind, self)
            self._runners[kind].run(slot)
        except Exception as error:
            for task in slot.tasks:
                slot.finished(task, None, 0, "lost", f"Node {self.name} failed to run it: {error!r:.500}")
            raise

    def _limit_time(self, launch: do.Launch, task: Task, time_s: float) -> None:
        """A command's guard keeps its time. A guard can't do so for calls, as it doesn't see one follow another."""
        slot = self.slots[launch]
        if slot.process and launch.order["kind"] == "command":
            slot.process.limit_time(time_s)
            return
        self._cancel_alarm("time_limit", launch)
        self._alarms["time_limit", launch] = self.loop.call_at(
            slot.started_at + time_s, lambda: self.tell(Machine.time_ran_out, launch, task)
        )

    def _find_port(self, order: PrepareOrder) -> None:
        if port := free_port(avoid=self._ports):  # An earlier gang may not have bound its port yet.
            self._ports.append(port)

        def answer_with_address() -> None:
            self.tell_from_thread(Machine.port_found, order, port, address_toward(order["peer"]))

        if "peer" in order:
            threading.Thread(target=answer_with_address, daemon=True).start()  # Looking up a name can be slow.
        else:
            self.machine.port_found(order, port)

    def _ring(self, alarm: do.Alarm) -> None:
        self.tell(Machine.alarm_rang, alarm)

    def _cancel_alarm(self, purpose: str, launch: do.Launch | None) -> None:
        if alarm := self._alarms.pop((purpose, launch), None):
            alarm.cancel()

    def _probe_exited(self, end: Exit) -> None:
        self.tell(Machine.probed, end.reason)
