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
from .hardware import Gpus, detect_cpu_and_memory, own_address
from .incarnation import LAST_REPORTS_S, Incarnation, attempt_of_task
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
        self._life: Incarnation | None = None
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
            asyncio.run(self._live(files, address, presence))

    def _prepare_to_join(self) -> tuple[OutputFiles, str]:
        """Of two workers that pass this at once, the scheduler dismisses one, which then fails it."""
        with closing(RpcClient(self._link)) as asker:
            rivals = asker.ask_once(f"node {self._name}", {"rival_of": self._token}, besides=bool(self._life))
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

    async def _live(self, files: OutputFiles, address: str, presence: Presence) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._signalled, Machine.interrupted)
        loop.add_signal_handler(signal.SIGINT, self._signalled, Machine.interrupted)
        loop.add_signal_handler(signal.SIGUSR1, self._signalled, Machine.suspended)
        logger.info("Node %s offers %s.", self._name, format_amounts(self._capacity))
        with closing(GuardPool(loop, self._name, self._settings.folder.absolute() / "scratch")) as guards:
            while not self._leaving:
                life = Incarnation(self._name, self._link, self._machine(address), guards, self._gpus, files, presence)
                with closing(life):
                    self._life = life
                    life.open()
                    self._start_chores(life)
                    if not await life.ended:
                        return
                if prepared := await asyncio.to_thread(self._prepare_to_rejoin):
                    files, address = prepared

    def _machine(self, address: str) -> Machine:
        join = {
            "type": "node.joined",
            "node": self._name,
            "address": address,
            "resources": all_in_units(self._capacity),
            "labels": self._gpus.labels() | self._settings.labels,
            "taints": self._settings.taints,
        }
        cpus = self._capacity["cpu"] // MILLI
        return Machine(join, slots=max(256, 2 * cpus), weightless_slots=min(max(32, 4 * cpus), 128))

    def _signalled(self, event: Callable[[Machine], None]) -> None:
        impatient = self._leaving or event is Machine.suspended
        self._leaving = True
        if life := self._life:
            life.tell(event)
            if impatient:
                life.loop.call_later(SHUTDOWN_GRACE_S + LAST_REPORTS_S, life.abandon)

    def _answer(self, question: RpcRequest) -> RpcResponse | None:
        if "rival_of" in question:
            return None if question["rival_of"] == self._token else RpcResponse({})
        return answer_about_output(question, self._life.files, self._running) if self._life else None

    def _running(self) -> set[Attempt]:
        """What has begun or may yet. Other threads call this, so it reads copies."""
        works = self._life.machine.works() if self._life else ()
        return {attempt_of_task(work, task) for work in works for task in list(work.tasks.values())}

    def _start_chores(self, life: Incarnation) -> None:
        def repeat(chore: Callable[[Incarnation], None], every_s: float) -> None:
            while not life.ended.done():
                with suppress(OSError):
                    chore(life)
                time.sleep(every_s)

        chores = [(self._measure_memory, MEASURE_MEMORY_EVERY_S), (self._sweep_output, SWEEP_OUTPUT_EVERY_S)]
        for chore in chores + ([(self._look_at_gpus, LOOK_AT_GPUS_EVERY_S)] if self._gpus.real else []):
            threading.Thread(target=repeat, args=chore, name=f"cohortq{chore[0].__name__}", daemon=True).start()

    def _measure_memory(self, life: Incarnation) -> None:
        for work, slot in list(life.slots.items()):
            task, process, limit = work.running, slot.process, work.order["amounts"].get("memory")
            if task and limit and isinstance(process, GuardedProcess) and (guard := process.guard):
                life.tell_from_thread(Machine.memory_measured, work, task, tree_bytes(guard.process.pid, limit))

    def _look_at_gpus(self, life: Incarnation) -> None:
        ours = {device for work in life.machine.works() for device in work.order["devices"]}
        life.tell_from_thread(Machine.gpus_measured, self._gpus.filled(), ours)

    def _sweep_output(self, life: Incarnation) -> None:
        running = set(map(life.files.stem, self._running()))
        life.files.sweep(self._settings.keep_output_s, self._settings.keep_output_bytes, running)
