"""The node worker's process: it outlives each incarnation, and watches memory, GPUs and old output."""

import asyncio
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from secrets import token_hex

from ...events import limits
from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.transport.retry import Retrier, first_contact
from ...events.values.amounts import GPU, MILLI, all_in_units, format_amounts
from ...services.node.machine import SHUTDOWN_GRACE_S, Machine
from ..access.output import Attempt
from ..access.presence import Presence
from ..access.rpc import RpcClient, RpcRequest, RpcResponse, RpcServer
from .gpus import Gpus
from .hardware import detect_cpu_and_memory
from .incarnation import LAST_REPORTS_S, Incarnation, attempt_of_task
from .network import own_address
from .output.files import OutputFiles, history_id
from .output.server import answer_about_output
from .processes.guard_pool import GuardedProcess, GuardPool
from .processes.memory import tree_bytes
from .settings import NodeSettings

MEASURE_MEMORY_EVERY_S = 0.2
LOOK_AT_GPUS_EVERY_S = 5.0
SWEEP_OUTPUT_EVERY_S = 300.0

logger = logging.getLogger("cohortq.node")


class Worker:
    def __init__(self, link: Link, settings: NodeSettings) -> None:
        self._link, self._settings = link, settings
        self._name = socket.gethostname() if settings.name is None else settings.name
        if not (0 < len(self._name) <= limits.NAME_LENGTH and self._name.isprintable()):
            raise Refused(f"{self._name[:80]!r} is no node name. Use 1 to {limits.NAME_LENGTH} printable characters.")
        self._gpus = Gpus(settings.resources)
        found = detect_cpu_and_memory() | ({GPU: self._gpus.count * MILLI} if self._gpus.count else {})
        self._capacity = found | settings.resources
        self._token = token_hex(8)
        self._incarnation: Incarnation | None = None
        self._leaving = False

    def serve(self) -> None:
        try:
            self._settings.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._settings.folder / "output").mkdir(0o700, exist_ok=True)
        except OSError as error:
            logger.warning("Can't make the folder for jobs' output: %s", error)  # The probe will cordon the node.
        files, address = first_contact(self._link, self._prepare_to_join)
        with (
            RpcServer(self._link, f"node {self._name}", self._answer),
            Presence(self._link, f"node:{self._name}") as presence,
        ):
            asyncio.run(self._serve_incarnations(files, address, presence))

    def _prepare_to_join(self) -> tuple[OutputFiles, str]:
        """Check that no live worker has our name, and return where output goes and our address.

        If two workers pass the check at once, the scheduler dismisses one, which fails it when it tries to rejoin.
        """
        with closing(RpcClient(self._link)) as client:
            rivals = client.ask_once(f"node {self._name}", {"rival_of": self._token}, besides=bool(self._incarnation))
        if rivals:
            raise Refused(f"A node named {self._name} is running already. Give this one another, with --name.")
        files = OutputFiles(self._settings.folder.absolute(), history_id(self._link), self._name)
        return files, self._settings.address or own_address(self._link)

    def _prepare_to_rejoin(self) -> tuple[OutputFiles, str] | None:
        """Waits out any outage. Returns None if the worker is told to leave meanwhile."""
        while not self._leaving:
            with Retrier(self._link, "The node joins again when it is back."):
                return self._prepare_to_join()
        return None

    async def _serve_incarnations(self, files: OutputFiles, address: str, presence: Presence) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._signalled, Machine.interrupted)
        loop.add_signal_handler(signal.SIGINT, self._signalled, Machine.interrupted)
        loop.add_signal_handler(signal.SIGUSR1, self._signalled, Machine.suspended)
        logger.info("Node %s offers %s.", self._name, format_amounts(self._capacity))
        scratch = self._settings.folder.absolute() / "scratch"
        with closing(GuardPool(loop, self._name, scratch, self._settings.output_cap_bytes)) as guards:
            while not self._leaving:
                incarnation = Incarnation(
                    self._name, self._link, self._machine(address), guards, self._gpus, files, presence
                )
                with closing(incarnation):
                    self._incarnation = incarnation
                    incarnation.open()
                    self._start_monitors(incarnation)
                    if not await incarnation.ended:
                        return
                if prepared := await asyncio.to_thread(self._prepare_to_rejoin):
                    files, address = prepared

    def _machine(self, address: str) -> Machine:
        cpus = self._capacity["cpu"] // MILLI
        machine = Machine({"tasks": max(256, 2 * cpus), "zero_resource_tasks": min(max(32, 4 * cpus), 128)})
        machine.join(
            {
                "type": "node.joined",
                "node": self._name,
                "address": address,
                "resources": all_in_units(self._capacity),
                "labels": self._gpus.labels() | self._settings.labels,
                "taints": self._settings.taints,
            }
        )
        _, failed, fault = self._gpus.readings()
        machine.gpus_checked(failed, fault)  # With the join, so that nothing is placed on them meanwhile.
        return machine

    def _signalled(self, event: Callable[[Machine], None]) -> None:
        must_end_soon = self._leaving or event is Machine.suspended
        self._leaving = True
        if incarnation := self._incarnation:
            incarnation.tell(event)
            if must_end_soon:
                incarnation.loop.call_later(SHUTDOWN_GRACE_S + LAST_REPORTS_S, incarnation.abandon)

    def _answer(self, question: RpcRequest) -> RpcResponse | None:
        if "rival_of" in question:
            return None if question["rival_of"] == self._token else RpcResponse({})
        return answer_about_output(question, self._incarnation.files, self._running) if self._incarnation else None

    def _running(self) -> set[Attempt]:
        """The attempts that run here or wait to. Other threads call this, so it reads copies."""
        launches = self._incarnation.machine.launches() if self._incarnation else ()
        return {attempt_of_task(launch, task) for launch in launches for task in list(launch.tasks.values())}

    def _start_monitors(self, incarnation: Incarnation) -> None:
        def repeat(monitor: Callable[[Incarnation], None], every_s: float) -> None:
            while not incarnation.ended.done():
                with suppress(OSError):
                    monitor(incarnation)
                time.sleep(every_s)

        monitors = [(self._measure_memory, MEASURE_MEMORY_EVERY_S), (self._sweep_output, SWEEP_OUTPUT_EVERY_S)]
        for monitor in monitors + ([(self._look_at_gpus, LOOK_AT_GPUS_EVERY_S)] if self._gpus.real else []):
            threading.Thread(target=repeat, args=monitor, name=f"cohortq{monitor[0].__name__}", daemon=True).start()

    def _measure_memory(self, incarnation: Incarnation) -> None:
        for launch, slot in list(incarnation.slots.items()):
            task, process, limit = launch.running, slot.process, launch.order["amounts"].get("memory")
            if task and limit and isinstance(process, GuardedProcess) and (guard := process.guard):
                incarnation.tell_from_thread(
                    Machine.memory_measured, launch, task, tree_bytes(guard.process.pid, limit)
                )

    def _look_at_gpus(self, incarnation: Incarnation) -> None:
        ours = {device for launch in incarnation.machine.launches() for device in launch.order["devices"]}
        self._gpus.look()
        filled, failed, fault = self._gpus.readings()
        incarnation.tell_from_thread(Machine.gpus_measured, filled, ours)
        incarnation.tell_from_thread(Machine.gpus_checked, failed, fault)

    def _sweep_output(self, incarnation: Incarnation) -> None:
        running = set(map(incarnation.files.stem, self._running()))
        incarnation.files.sweep(self._settings.keep_output_s, self._settings.keep_output_bytes, running)
