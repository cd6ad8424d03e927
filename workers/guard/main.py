"""The guard's process.

It is a subreaper, so a descendant that detaches itself still falls to it. Its stdin is a socket from the node worker,
which closes however the worker ends. The guard then kills its child's whole tree, unless the child is a command: that
runs on for its patience, and meanwhile a new worker can adopt the guard through its named socket.

On a shared cluster a guard serves one user, and is that user: see `owner` and `warden`.
"""

import errno
import json
import os
import select
import signal
import socket
import time
from contextlib import suppress
from functools import partial

from .callers import Callers
from .child import LAST_OUTPUT_S, Child
from .diagnosis import crlf_problem
from .echo import ECHO_FD
from .journal import append_line, open_journal
from .messages import GUARD_PROTOCOL, ChildSpec, ExitMessage, encode_exit, receive_message, send_json
from .named_files import NamedFiles
from .output import Output
from .owner import Owner, OwnerSpec
from .process_streams import ProcessStreams
from .process_tree import adopt_orphans
from .script_copy import ScriptCopy
from .shared_output import SharedOutput
from .spawn import Spawner, Unstartable
from .tunnel import StartRequest
from .warden import fork_under_warden

_DISK_TRUSTED_S = 0.25  # After a successful check of the disk, children start with no new one for this long.
_STUCK_S = 120  # How long an owner's guard may take to start a child, or to tidy up after one.
_OWNERS_LIMITS = (errno.EAGAIN, errno.EDQUOT)  # On processes and on disk space. Other users don't share them.
_SURVIVED = {signal.Signals[f"SIG{name}"] for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "PIPE", "XFSZ")}


def _set_up_signals() -> int:
    """Set how signals are handled, and return a descriptor that becomes readable when a child exits.

    A child would inherit a signal that is blocked or ignored, as by `nohup` or by Python itself, so none is left so.
    Those that mustn't end the guard get a handler that does nothing, which `exec` resets.
    """
    readable, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in signal.valid_signals():
        if number == signal.SIGCHLD or number in _SURVIVED:
            signal.signal(number, lambda *_: None)
        elif signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return readable


class Guard:
    def __init__(
        self, node: str, stem: str, listener: int, scratch_folder: str, output_cap_bytes: int, owner: OwnerSpec | None
    ) -> None:
        self.node, self.stem, self.scratch_folder, self.output_cap_bytes = node, stem, scratch_folder, output_cap_bytes
        self.journal: int | None = None
        self.owner: Owner | None = None
        if owner:
            fork_under_warden([listener])
            self.journal = open_journal(stem)  # The owner couldn't.
            self.owner = Owner(owner)
        self.scratch = ""  # The present child's scratch folder.
        self.first_worker = socket.socket(fileno=0)
        self.worker: socket.socket | None = self.first_worker
        self.listener = socket.socket(fileno=listener)
        self.listener.set_inheritable(False)
        self.spawner = Spawner({}, {})
        self.disk_trusted_until = 0.0
        self.null = os.open(os.devnull, os.O_RDWR)
        self.child_exits = _set_up_signals()
        adopt_orphans()

    def serve(self) -> None:
        """Run each child that the first worker asks for. A message about a child that has ended is ignored."""
        while self.worker is self.first_worker:
            message, fds = receive_message(self.first_worker)
            if message is None:
                return
            if message["say"] == "run":
                self.run(message, dict(zip(message["fd_numbers"], fds, strict=True)))
            elif fds:
                os.close(fds[0])

    def run(self, spec: ChildSpec, fds: dict[int, int]) -> None:
        argv, directory, extras = spec["argv"], spec["directory"], spec["extras"]
        output = streams = script = None
        exit: ExitMessage
        if spec["inheritance"]:
            self.spawner = Spawner(**spec["inheritance"])
        self.scratch = (
            f"{self.scratch_folder}/cohortq-{os.urandom(8).hex()}"  # So that no other user can make it first.
        )
        self.die_if_stuck_for(_STUCK_S)
        try:
            try:
                for fd in fds.values():
                    os.set_inheritable(fd, False)
                if self.owner:
                    self.owner.check_identity()
                if spec["terms"] and self.journal is None:
                    self.journal = open_journal(self.stem)
                self.check_disk()
                output = self.open_output(spec, fds.get(ECHO_FD))
                self.enter(directory)
                if "files" in extras and output and spec["terms"]:
                    output.copy_to(NamedFiles(extras["files"], self.spawner.umask, spec["terms"]["time_s"]))
                if "script" in extras:
                    script = ScriptCopy(extras["script"], argv, self.scratch + ".script")
                    argv = script.argv
                    if script.steps_file:
                        spec["variables"]["COHORTQ_STEPS"] = script.steps_file
                all_fds = {0: self.null, **(output.child_fds if output else {1: self.null, 2: self.null}), **fds}
                all_fds.pop(ECHO_FD, None)
                if "terminal" in extras:
                    streams = ProcessStreams(extras["terminal"])
                    all_fds |= streams.child_fds
                spec["variables"]["PWD"] = directory or self.scratch
                pid = self.spawner.spawn(argv, spec["variables"], all_fds, bool(extras.get("terminal")))
            finally:
                for fd in fds.values():
                    os.close(fd)
        except Unstartable as error:
            reason = f"Node {self.node} can't {error.args[1]}"
            exit = {"code": error.args[0], "seconds": 0, "ending": "unstartable", "reason": reason, "memory_bytes": []}
        except OSError as error:
            reason = f"Node {self.node} can't start a job: {error}."
            exit = {"code": None, "seconds": 0, "ending": "node_fault", "reason": reason, "memory_bytes": []}
            if self.owner and error.errno in _OWNERS_LIMITS:
                exit["code"], exit["ending"] = 126, "unstartable"
                exit["reason"] = f"{reason} Its owner has reached their limit of processes or of disk space there."
        else:
            self.die_if_stuck_for(0)
            child = Child(pid, spec)
            callers = Callers(child, partial(self.start_beside, spec), self.node, streams)
            if streams:
                streams.close_child_fds()
            exit, streams = self.watch(child, output, callers), None  # Its callers have closed those.
            self.die_if_stuck_for(_STUCK_S)
            # With `#!/usr/bin/env python` and CRLF, the child does start: it is `env` that finds no "python\r".
            if exit["code"] == 127 and not exit["ending"] and (problem := crlf_problem(argv[0])):
                exit["ending"] = "unstartable"
                exit["reason"] = f"Node {self.node} can't run {argv[0][:999]!r}: {problem}"
        if streams:
            streams.close()
        if script:
            script.remove()
        output_problem = output.close() if output else None
        if not exit["ending"]:  # Or this would stand in the place of the cause, such as its time limit.
            exit["reason"] = exit["reason"] or output_problem
        if exit["code"] != 0:
            self.disk_trusted_until = 0.0
        encoded = encode_exit(exit)
        if spec["terms"] and self.journal is not None:
            with suppress(OSError):  # On a full disk, only a worker that is here now learns of the exit.
                append_line(self.journal, b'{"exit":%b}' % encoded)
        self.leave(directory)
        self.die_if_stuck_for(0)
        if self.worker:
            with suppress(ConnectionError):
                send_json(self.worker, encoded)

    def start_beside(self, spec: ChildSpec, request: StartRequest, streams: ProcessStreams) -> int:
        """Start a caller's process beside the child of `spec`, and return its id."""
        spawner = self.spawner.beside(spec["variables"], request["variables"], request["inherit"])
        directory = os.path.normpath(os.path.join(spec["variables"]["PWD"], request["directory"] or ""))
        self.die_if_stuck_for(_STUCK_S)
        try:
            self.enter(directory)
            return spawner.spawn(request["command"], {"PWD": directory}, streams.child_fds, streams.is_terminal)
        finally:
            self.die_if_stuck_for(0)

    def die_if_stuck_for(self, seconds: int) -> None:
        """Have SIGALRM end an owner's guard after this long, or never for 0. The warden then ends the job.

        Only `watch` enforces limits and obeys the worker, and a user can hold up the rest, as by a file that hangs.
        """
        if self.owner:
            signal.alarm(seconds)

    def open_output(self, spec: ChildSpec, echo_fd: int | None) -> Output | None:
        if not (stem := spec["output"]):
            return None
        if self.owner:
            stem = self.owner.reachable(stem)
        if spec["runs_calls"]:
            return SharedOutput(stem, self.output_cap_bytes, self.scratch + ".stem", echo_fd)
        return Output(stem, self.output_cap_bytes)

    def check_disk(self) -> None:
        """Raise an `OSError` if no file can be written."""
        if (now := time.monotonic()) >= self.disk_trusted_until:
            os.makedirs(self.scratch_folder, 0o700, exist_ok=True)
            folder = self.owner.output_folder if self.owner else self.scratch_folder
            file = os.open(probe := f"{folder}/{os.path.basename(self.scratch)}.probe", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, bytes(4096))
            finally:
                os.close(file)
                os.unlink(probe)
            self.disk_trusted_until = now + _DISK_TRUSTED_S

    def enter(self, directory: str | None) -> None:
        if not directory:
            os.makedirs(self.scratch, 0o700)
            os.chdir(self.scratch)
            return
        try:
            os.chdir(directory)
        except OSError as error:
            raise Unstartable(1, f"enter {directory[:999]}: {error.strerror}.") from None
        if self.owner:
            self.owner.check_directory()

    def leave(self, directory: str | None) -> None:
        os.chdir("/")
        if not directory:
            try:
                os.rmdir(self.scratch)
            except OSError:
                import shutil

                shutil.rmtree(self.scratch, ignore_errors=True)

    def watch(self, child: Child, output: Output | None, callers: Callers) -> ExitMessage:
        """Copy output, enforce limits and obey the worker, until no process of the child's tree is left."""
        while True:
            has_contact = self.await_news(min(child.next_duty_at(), callers.next_duty_at()), output)
            if exit := child.reap(callers.note_exit):
                self.deliver_last_output(exit, child, output, callers)
                return exit
            if has_contact:
                self.hear_worker(child, callers)
            child.do_duties()
            callers.do_duties()

    def deliver_last_output(self, exit: ExitMessage, child: Child, output: Output | None, callers: Callers) -> None:
        """Wait until the named files and the callers have all of it, so that whoever sees the job's end finds it."""
        callers.note_end_of_job(exit["code"])
        ended_at, files = time.monotonic(), output.named_files if output else None
        if output and files:
            output.drain()
            files.finish()
        while (is_owed := callers.are_owed_own_output or (files and not files.is_written)) or callers.are_present:
            due_at = child.last_output_due_at(ended_at) if is_owed else ended_at + LAST_OUTPUT_S
            if (now := time.monotonic()) >= due_at:
                break
            if self.await_news(min(due_at, callers.next_duty_at(), now + LAST_OUTPUT_S), None):
                self.hear_worker(child, callers)
            callers.do_duties()
        callers.close()

    def await_news(self, due_at: float, output: Output | None) -> bool:
        """Wait for anything to happen, and copy the output that has come. Returns whether a worker is to be heard."""
        contact, sources = (self.worker or self.listener).fileno(), output.fds_to_watch() if output else ()
        ready, _, _ = select.select([self.child_exits, contact, *sources], (), (), max(due_at - time.monotonic(), 0))
        for fd in ready:
            if output and fd in sources:
                output.on_readable(fd)
        if self.child_exits in ready:
            os.read(self.child_exits, 4096)
        return contact in ready

    def hear_worker(self, child: Child, callers: Callers) -> None:
        if self.worker:
            self.obey(self.worker, child, callers)
        else:
            self.worker, _ = self.listener.accept()

    def obey(self, worker: socket.socket, child: Child, callers: Callers) -> None:
        """Act on the worker's next message. A hang-up, or an unknown message, leaves us with no worker."""
        message, fds = receive_message(worker)
        match message:
            case {"say": "stop", "grace_s": grace_s, "warn": warn}:
                child.stop("stopped", grace_s, warn=warn)
            case {"say": "signal", "name": name, "all_processes": all_processes}:
                child.send_signal(name, all_processes=all_processes)
            case {"say": "limit", "time_s": time_s}:
                child.limit_time(time_s)
            case {"say": "adopt", "protocol": protocol} if protocol == GUARD_PROTOCOL:
                child.gain_worker()
            case {"say": "measure", "gpu_memory_bytes": memory_bytes, "gpu_busy": busy}:
                child.gauge.note_gpus(memory_bytes, busy)
                with suppress(ConnectionError):
                    send_json(worker, json.dumps(child.gauge.so_far()).encode())
            case {"say": "caller", "name": name}:
                for fd in fds:  # It is missing if we have no descriptor left.
                    os.set_inheritable(fd, False)
                    callers.connect(name, socket.socket(fileno=fd))
            case {"say": "drop_unconnected_callers"}:
                callers.drop_unconnected()
            case {"say": "ask"}:
                with suppress(ConnectionError):
                    send_json(worker, json.dumps(child.patience_left()).encode())
            case _:
                worker.close()
                self.worker = None
                os.dup2(self.null, 2)  # Whoever reads the worker's stderr must not wait for us to close it.
                child.lose_worker()
