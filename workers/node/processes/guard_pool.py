"""All of a node worker's guards: those that it starts, and those that it adopts from an earlier worker."""

import logging
import os
import socket
import subprocess
from asyncio import AbstractEventLoop, TimerHandle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orjson

from ....events.errors import Refused
from ....services.node.instructions import CommandRecord
from ...access.submitter import LIMITS_VARIABLE, parse_limits
from ...access.unix_users import UnixAccount
from ...guard.journal import JOURNAL_SUFFIX, read_journal
from ...guard.messages import (
    GUARD_PROTOCOL,
    ChildSpec,
    CommandExtras,
    CommandTerms,
    ExitMessage,
    receive_message,
    send_spec,
)
from ...guard.owner import OwnerSpec
from ...guard.process_tree import LEFTOVER_GRACE_S
from ..output.files import OutputFiles
from .exits import Exit
from .guard_folder import GuardFolder
from .guards import GuardedProcess, GuardHandle
from .owners import OwnersAccounts

GUARD_IDLE_S = 30.0  # A guard that was idle for between one and two of these exits.
MOST_IDLE_GUARDS = 256  # With this many of other users, the start of a new guard ends the longest idle.
OWNERS_SCRATCH = Path("/tmp")  # Users can't enter a root worker's own folder.
JOURNAL_COMMANDS = 1000  # A guard with this many in its journal runs no more until that can be emptied.

logger = logging.getLogger("cohortq.node")


class FoundCommand(NamedTuple):
    """A command that an earlier worker began. Set its process's `on_exit` at once, unless it has an `exit` already."""

    record: CommandRecord
    process: GuardedProcess
    exit: Exit | None


class GuardPool:
    """A guard whose child has ended waits to run the next one of the same user."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        node: str,
        folder: GuardFolder,
        scratch: Path,
        files: OutputFiles,
        output_cap_bytes: int,
    ) -> None:
        self.folder, self.files, self.accounts = folder, files, OwnersAccounts(loop, node)
        self._loop, self._node, self._scratch, self._output_cap_bytes = loop, node, scratch, output_cap_bytes
        self._all: set[GuardHandle] = set()
        self._idle: list[GuardHandle] = []  # The longest idle first.
        self._retirement: TimerHandle | None = None

    def adopt(self) -> list[FoundCommand]:
        """Take the folder over, and return its commands. Raises `Refused` if a worker or another version has it."""
        try:
            self.folder.claim()
        except OSError:  # No guard can start either, so the node's probe will say why.
            self.folder.was_out_of_reach = True
            return []
        try:
            stems = self.folder.stems()
            self._clear_other_versions({stem: each for stem, each in stems.items() if each != str(GUARD_PROTOCOL)})
            return [found for stem in self.folder.stems() for found in self._adopt_guard(stem)]
        except OSError as error:
            raise Refused(f"Node {self._node} can't adopt the jobs in {self.folder.path}: {error}.") from None

    def _clear_other_versions(self, versions: dict[str, str]) -> None:
        """Refuse to go on beside a guard that we can't speak to, as we can't tell which GPUs its job has."""
        for stem, version in versions.items():
            if connection := self.folder.connect(stem):
                connection.close()
                raise Refused(
                    f"Node {self._node} has jobs that this version of cohortq can't adopt: their guards speak version "
                    f"{version}, and this worker {GUARD_PROTOCOL}. They still run. Start the worker that began them "
                    "and drain the node, or try again once their patience has run out and they were killed."
                )
        for stem in versions:
            with suppress(FileNotFoundError):
                if os.path.getsize(stem + JOURNAL_SUFFIX):
                    self._distrust(stem, "it is another version's")
            self.folder.remove(stem)

    def _distrust(self, stem: str, why: str) -> None:
        logger.warning("Can't read %s%s, as %s. The node's earlier jobs count as lost.", stem, JOURNAL_SUFFIX, why)
        self.folder.forget_boot()

    def _adopt_guard(self, stem: str) -> list[FoundCommand]:
        """Return the commands in a guard's journal, and watch the guard if its last one still runs.

        It connects before it reads, so that a guard which is found dead has written all that it ever will.
        """
        guard = GuardHandle(stem, self.folder.connect(stem), pid=0)
        try:
            entries = read_journal(stem)
        except ValueError as error:
            self._distrust(stem, f"it is damaged ({error})")
            guard.say({"say": "adopt", "protocol": GUARD_PROTOCOL})
            guard.say({"say": "stop", "grace_s": 0, "warn": False})
            entries = []
        found, guard.unreported = [], len(entries)
        for entry in entries:
            process = GuardedProcess(lambda _: None)
            process.on_reported = partial(self._on_reported, guard)
            process.use.note_exit(entry.get("exit", {}).get("used"))
            if guard.connection and entry is entries[-1] and "exit" not in entry:
                guard.pid, guard.child, process.guard = entry["guard"], process, guard
            found.append(
                FoundCommand(entry["began"], process, None if guard.child else Exit.from_guard(entry.get("exit")))
            )
        if guard.child:
            guard.say({"say": "adopt", "protocol": GUARD_PROTOCOL})
            self._watch(guard)
        else:
            self._let_go(guard)
        return found

    def spawn(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        directory: str | None,
        on_exit: Callable[[Exit], None],
        *,
        owner: str | None = None,
        variables: Mapping[str, str] | None = None,
        output: str | None = None,
        memory_bytes: int | None = None,
        runs_calls: bool = False,
        fds: Mapping[int, int] | None = None,
        command: tuple[CommandRecord, CommandTerms] | None = None,
        extras: CommandExtras | None = None,
    ) -> GuardedProcess:
        """See `runners.protocol.Host.spawn`."""
        child, fds = GuardedProcess(on_exit), fds or {}
        try:
            limits = parse_limits(environment.get(LIMITS_VARIABLE, ""))
        except Refused as error:
            self._loop.call_soon(on_exit, Exit(126, 0, "unstartable", str(error)))
            return child
        account = None if owner is None else self.accounts.last_found[owner]
        try:
            chosen = child.guard = self._take_guard(account, command[0] if command else None)
        except (OSError, Refused) as error:
            self._loop.call_soon(on_exit, Exit(None, 0, "node_fault", f"Node {self._node} can't start a job: {error}."))
            return child
        chosen.child = child
        if command:
            child.time_s, child.on_reported = command[1]["time_s"], partial(self._on_reported, chosen)
        spec: ChildSpec = {
            "say": "run",
            "argv": list(argv),
            "inheritance": None,
            "variables": dict(variables or {}),
            "directory": directory,
            "memory_bytes": memory_bytes,
            "output": output,
            "runs_calls": runs_calls,
            "fd_numbers": list(fds),
            "terms": command[1] if command else None,
            "extras": extras or {},
        }
        if environment != chosen.environment:
            chosen.environment, passed_on = dict(environment), dict(environment)
            passed_on.pop(LIMITS_VARIABLE, None)
            spec["inheritance"] = {"environment": passed_on, "limits": limits}
        assert chosen.connection
        with suppress(ConnectionError):  # Its death shows when its socket is read.
            send_spec(chosen.connection, spec, list(fds.values()))
        return child

    def close(self) -> None:
        """Leave commands running for the next worker. Wait a moment for guards to kill every other child."""
        ending = [guard.process for guard in self._all if not (guard.child and guard.child.on_reported)]
        self._idle.clear()
        for guard in list(self._all):
            self._let_go(guard)
        self.folder.close()
        with suppress(subprocess.TimeoutExpired):
            for process in filter(None, ending):
                process.wait(LEFTOVER_GRACE_S)

    def _take_guard(self, account: UnixAccount | None, record: CommandRecord | None) -> GuardHandle:
        """An idle guard of this user, or else a new one, with the record of the command to run in its journal."""
        for place in reversed(range(len(self._idle))):
            if self._idle[place].account == account:  # So once a user's groups change, they get new guards.
                guard = self._idle.pop(place)
                break
        else:
            guard = self._start_guard(account)
        try:
            if record:
                guard.record(record)
        except OSError:
            guard.retire()  # Its folder may be gone, and a new guard's start makes that again.
            raise
        return guard

    def _start_guard(self, account: UnixAccount | None) -> GuardHandle:
        if len(self._idle) >= MOST_IDLE_GUARDS:
            self._idle.pop(0).retire()
        owner: OwnerSpec | None = None
        if account and not os.geteuid():  # Any other worker is that user already.
            name, uid, gid, groups = account[:4]
            output_folder = self.files.make_folder_of(name, uid, gid)
            owner = {"name": name, "uid": uid, "gid": gid, "groups": list(groups), "output_folder": output_folder}
        scratch = OWNERS_SCRATCH if owner else self._scratch
        guard = GuardHandle.start(self.folder, self._node, scratch, self._output_cap_bytes, owner)
        guard.account = account
        self._watch(guard)
        return guard

    def _watch(self, guard: GuardHandle) -> None:
        assert guard.connection
        self._all.add(guard)
        self._loop.add_reader(guard.connection, self._on_readable, guard, guard.connection)

    def _on_readable(self, guard: GuardHandle, connection: socket.socket) -> None:
        exit, _ = receive_message(connection, orjson.loads)
        if exit and "so_far" in exit and guard.child:
            guard.child.use.note_answer(exit)
            return
        child, guard.child = guard.child, None
        if exit and guard.process:
            if exit["ending"] == "node_fault" and guard.account:
                guard.retire()  # Its user's output folder may be gone, and a new guard's start makes that again.
            elif guard.recorded < JOURNAL_COMMANDS:
                self._keep_idle(guard)
        else:
            if child and child.on_reported:  # A guard can end just as it is adopted, with its exit written but unsent.
                exit = exit or _last_exit(guard.stem)
            if child and not exit:
                guard.kill_leftovers()
            self._let_go(guard)
            if guard.process:
                guard.process.wait()
        if child:
            child.guard = None
            child.use.note_exit(exit and exit.get("used"))
            child.on_exit(Exit.from_guard(exit))

    def _on_reported(self, guard: GuardHandle) -> None:
        """Redis has the end of one of the guard's commands. Once it has them all, the journal isn't needed."""
        guard.unreported -= 1
        if guard.unreported:
            return
        if not guard.connection:
            self.folder.remove(guard.stem)
            return
        if guard.recorded >= JOURNAL_COMMANDS:
            self._keep_idle(guard)
        guard.empty_journal()

    def _keep_idle(self, guard: GuardHandle) -> None:
        guard.idle_since = self._loop.time()
        self._idle.append(guard)
        self._retirement = self._retirement or self._loop.call_later(GUARD_IDLE_S, self._retire)

    def _retire(self) -> None:
        while self._idle and self._loop.time() - self._idle[0].idle_since >= GUARD_IDLE_S:
            self._idle.pop(0).retire()
        self._retirement = self._loop.call_later(GUARD_IDLE_S, self._retire) if self._idle else None

    def _let_go(self, guard: GuardHandle) -> None:
        """Hang up on a guard. Its files stay for as long as they tell of a command whose end Redis doesn't have."""
        if guard.connection:
            self._loop.remove_reader(guard.connection)
        guard.disconnect()
        self._all.discard(guard)
        if guard in self._idle:
            self._idle.remove(guard)
        if not guard.unreported:
            self.folder.remove(guard.stem)


def _last_exit(stem: str) -> ExitMessage | None:
    with suppress(OSError, ValueError, LookupError):
        exit: ExitMessage = read_journal(stem)[-1]["exit"]
        return exit
    return None
