"""The node worker's process: it outlives each incarnation, obeys signals, and watches GPUs and old output."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from functools import partial
from secrets import token_hex
from typing import Any, NamedTuple

from ...events import limits
from ...events.errors import Refused
from ...events.reports import Join
from ...events.transport.connection import Link
from ...events.transport.retry import Retrier, first_contact
from ...events.values.amounts import GPU, MILLI, all_in_units, format_amounts
from ...services.node.machine import Machine
from ..access.accounts import is_admin, is_shared
from ..access.output import Attempt
from ..access.presence import Presence
from ..access.rpc import RpcClient, RpcRequest, RpcResponse, RpcServer
from ..access.running_use import PUBLISH_USE_EVERY_S
from ..access.unix_users import sole_user
from .gpus import Gpus
from .hardware import detect_cpu_and_memory
from .incarnation import Incarnation, attempt_of_task
from .job_access import JobAccess
from .measuring import MEASURE_EVERY_S, measure_tasks, publish_measurements
from .network import own_address
from .output.files import OutputFiles, history_id
from .output.retention import OutputRetention
from .output.server import answer_about_output
from .processes.guard_folder import GuardFolders, name_is_taken
from .processes.guard_pool import FoundCommand, GuardPool
from .roots_folder import refuse_a_users_folder
from .settings import NodeSettings
from .tunnels import TunnelServer

LOOK_AT_GPUS_EVERY_S = 5.0
LOOK_AT_DISK_EVERY_S = 1.0

logger = logging.getLogger("cohortq.node")


# What each signal tells the node's state machine.
SIGNALS: dict[signal.Signals, Callable[[Machine], None]] = {
    signal.SIGTERM: Machine.interrupted,
    signal.SIGINT: Machine.interrupted,
    signal.SIGUSR1: Machine.suspended,
    signal.SIGUSR2: Machine.drained,
}
_NO_HISTORY = "none"  # Stands for the cluster's history until a worker has reached it once.


class _Contact(NamedTuple):
    """What a node must learn from Redis before it joins."""

    history: str
    address: str


class Worker:
    def __init__(self, link: Link, settings: NodeSettings, on_contact: Callable[[], None]) -> None:
        self._link, self._settings, self._on_contact = link, settings, on_contact
        self._name = socket.gethostname() if settings.name is None else settings.name
        if not (0 < len(self._name) <= limits.NAME_LENGTH and self._name.isprintable()):
            raise Refused(f"{self._name[:80]!r} is no node name. Use 1 to {limits.NAME_LENGTH} printable characters.")
        self._gpus = Gpus(settings.resources)
        found = detect_cpu_and_memory() | ({GPU: self._gpus.count * MILLI} if self._gpus.count else {})
        self._capacity = found | settings.resources
        self._token = token_hex(8)
        self._folder = settings.folder.absolute()
        self._guard_folders = GuardFolders(self._folder, self._name, link)
        self._presence = Presence(link, f"node:{self._name}")
        self._job_access = JobAccess(link, self._folder, self._name)
        self._subscribers = ExitStack()
        self._incarnation: Incarnation | None = None
        self._has_contact = self._is_subscribed = self._leaving = False

    def serve(self) -> None:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._folder / "output").mkdir(0o700, exist_ok=True)
        except OSError as error:
            logger.warning("Can't make the folder for jobs' output: %s", error)  # The probe will cordon the node.
        with self._subscribers:
            asyncio.run(self._serve_histories())

    async def _serve_histories(self) -> None:
        """Adopt the guards of the history that the cluster had last, and change over whenever it has another."""
        loop = asyncio.get_running_loop()
        for number, event in SIGNALS.items():
            loop.add_signal_handler(number, self._signalled, event)
        history = self._guard_folders.last_history() or _NO_HISTORY
        while not self._leaving:
            folder, scratch = self._guard_folders.of_history(history), self._folder / "scratch"
            files, cap_bytes = OutputFiles(self._folder, history, self._name), self._settings.output_cap_bytes
            with closing(GuardPool(loop, self._name, folder, scratch, files, cap_bytes)) as guards:
                found, ours = [] if history == _NO_HISTORY else guards.adopt(), history
                while history == ours and not self._leaving:
                    history, found = await self._serve_incarnation(history, guards, found), []

    async def _serve_incarnation(self, history: str, guards: GuardPool, found: list[FoundCommand]) -> str:
        """Adopt, connect, join and serve, in that order. Returns the history that the cluster turned out to have."""
        cpus = self._capacity["cpu"] // MILLI
        machine = Machine({"tasks": max(256, 2 * cpus), "zero_resource_tasks": min(max(32, 4 * cpus), 128)})
        incarnation = Incarnation(
            self._name, self._link, machine, guards, self._gpus, self._presence, self._job_access.variables
        )
        with closing(incarnation):
            self._incarnation = incarnation
            for command in found:
                incarnation.adopt(command)
            contact = await self._contact_unless_ended(incarnation, waits=bool(found) or self._has_contact)
            if not contact:
                return history
            if contact.history == history:
                self._join(incarnation, guards, contact)
            elif any(machine.launches()):
                incarnation.tell(Machine.dismissed, "Redis no longer has the log that started this node's jobs.")
            else:
                return contact.history
            await incarnation.ended
            return contact.history

    async def _contact_unless_ended(self, incarnation: Incarnation, *, waits: bool) -> _Contact | None:
        """Reach Redis in a thread. With `waits`, even a server that doesn't answer is waited for, without end."""
        reached: Future[_Contact] = Future()

        def reach() -> None:
            try:
                if waits:
                    retrier = Retrier(self._link, "Jobs go on, and the node joins when it is back.")
                    reached.set_result(retrier.until_done(self._contact))
                else:
                    reached.set_result(first_contact(self._link, self._contact))
            except Exception as error:
                reached.set_exception(error)

        threading.Thread(target=reach, name="cohortq_contact", daemon=True).start()
        contact = asyncio.wrap_future(reached)
        either: list[asyncio.Future[Any]] = [contact, incarnation.ended]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return None if incarnation.ended.done() else contact.result()

    def _contact(self) -> _Contact:
        """Check that no live worker has our name, and learn the cluster's history and our address.

        If two workers pass the check at once, the scheduler dismisses one, which fails it when it tries to rejoin.
        """
        with closing(RpcClient(self._link)) as client:
            rivals = client.ask_once(f"node {self._name}", {"rival_of": self._token}, besides=self._is_subscribed)
        if rivals:
            raise name_is_taken(self._name)
        if not sole_user() and is_shared(self._link):
            refuse_a_users_folder(self._folder)
        if not self._has_contact:
            self._has_contact = True
            self._on_contact()
            logger.info("Node %s offers %s.", self._name, format_amounts(self._capacity))
        self._job_access.open()
        return _Contact(history_id(self._link), self._settings.address or own_address(self._link))

    def _join(self, incarnation: Incarnation, guards: GuardPool, contact: _Contact) -> None:
        if not self._is_subscribed:
            self._is_subscribed = True
            self._subscribers.enter_context(RpcServer(self._link, f"node {self._name}", self._answer))
            self._subscribers.enter_context(TunnelServer(self._link, self._name, lambda: self._incarnation))
            self._subscribers.enter_context(self._presence)
        offer: Join = {
            "type": "node.joined",
            "node": self._name,
            "address": contact.address,
            "resources": all_in_units(self._capacity),
            "labels": self._gpus.labels() | self._settings.labels,
            "taints": self._settings.taints,
        }
        if user := sole_user():
            offer["only_for"] = user
        if boot := guards.folder.boot():
            offer["boot"] = boot
        self._guard_folders.settle_on(contact.history)
        incarnation.machine.join(offer)
        _, failed, fault = self._gpus.readings()
        incarnation.machine.gpus_checked(failed, fault)  # With the join, so that nothing is placed on them meanwhile.
        incarnation.open()
        self._start_monitors(incarnation)

    def _signalled(self, event: Callable[[Machine], None]) -> None:
        is_urgent = event is Machine.suspended or (self._leaving and event is Machine.interrupted)
        self._leaving = True
        if not (incarnation := self._incarnation):
            return
        if not (incarnation.is_open or any(incarnation.machine.launches())):
            incarnation.abandon()
            return
        incarnation.tell(event)
        if is_urgent:
            incarnation.hurry()

    def _answer(self, question: RpcRequest) -> RpcResponse | None:
        if "rival_of" in question:
            is_exiting = self._leaving and self._incarnation and self._incarnation.ended.done()
            return None if question["rival_of"] == self._token or is_exiting else RpcResponse({})
        if not self._incarnation:
            return None
        return answer_about_output(question, self._incarnation.files, self._running, partial(is_admin, self._link))

    def _running(self) -> dict[Attempt, str | None]:
        """The attempts that run here or wait to, with their owners. Other threads call this, so it reads copies."""
        launches = self._incarnation.machine.launches() if self._incarnation else ()
        return {
            attempt_of_task(launch, task): launch.order.get("owner")
            for launch in launches
            for task in list(launch.tasks.values())
        }

    def _start_monitors(self, incarnation: Incarnation) -> None:
        def repeat(monitor: Callable[[Incarnation], None], every_s: float) -> None:
            while not incarnation.ended.done():
                with suppress(OSError):
                    monitor(incarnation)
                time.sleep(every_s)

        retention = OutputRetention(incarnation.files, self._settings.keep_output_s, self._settings.keep_output_bytes)

        def sweep_output(incarnation: Incarnation) -> None:
            if retention.is_due():
                retention.sweep({incarnation.files.stem(*each) for each in self._running().items()})

        monitors: list[tuple[Callable[[Incarnation], None], float]] = [
            (sweep_output, LOOK_AT_DISK_EVERY_S),
            (measure_tasks, MEASURE_EVERY_S),
            (publish_measurements, PUBLISH_USE_EVERY_S),
        ]
        for monitor in monitors + ([(self._look_at_gpus, LOOK_AT_GPUS_EVERY_S)] if self._gpus.real else []):
            threading.Thread(target=repeat, args=monitor, name=f"cohortq{monitor[0].__name__}", daemon=True).start()

    def _look_at_gpus(self, incarnation: Incarnation) -> None:
        ours = {device for launch in incarnation.machine.launches() for device in launch.order["devices"]}
        self._gpus.look()
        filled, failed, fault = self._gpus.readings()
        incarnation.tell_from_thread(Machine.gpus_measured, filled, ours)
        incarnation.tell_from_thread(Machine.gpus_checked, failed, fault)
