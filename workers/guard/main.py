"""The guard's process.

It is a subreaper, so a descendant that detaches itself still falls to it. Its stdin is a socket from the node worker,
and when that closes, however the worker ended, it kills the child's whole tree.
"""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress

from .diagnosis import crlf_problem
from .messages import ChildSpec, ExitFields, receive_message, send_message
from .output import Output
from .process_tree import LEFTOVER_GRACE_S, adopt_orphans, signal_tree
from .shared_output import SharedOutput
from .spawn import Unstartable, spawn

_DISK_TRUSTED_S = 0.25  # After a successful check of the disk, children start with no new one for this long.
_KILL_AGAIN_S = 0.05
_SURVIVED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)


def _set_up_signals() -> int:
    """Returns a descriptor that becomes readable when a child exits.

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
    def __init__(self, node: str, scratch: str, output_cap_bytes: int) -> None:
        self.node, self.scratch, self.output_cap_bytes = node, scratch, output_cap_bytes
        self.worker = socket.socket(fileno=0)
        self.orphaned = False  # The worker is gone.
        self.disk_trusted_until = 0.0
        self.null = os.open(os.devnull, os.O_RDWR)
        self.child_exits = _set_up_signals()
        adopt_orphans()

    def serve(self) -> None:
        """Run each child that the worker asks for. A stop that comes after its child has ended is ignored."""
        while not self.orphaned:
            message, fds = receive_message(self.worker)
            if message is None:
                return
            if not isinstance(message, float):
                outcome = self.run(message, dict(zip(message["fd_numbers"], fds, strict=True)))
                with suppress(ConnectionError):
                    send_message(self.worker, outcome)

    def run(self, spec: ChildSpec, fds: dict[int, int]) -> ExitFields:
        output, directory, started_at = None, spec["directory"], time.monotonic()
        ending: str | None
        reason: str | None
        try:
            try:
                for fd in fds.values():
                    os.set_inheritable(fd, False)
                self.check_disk()
                output = self.open_output(spec)
                self.enter(directory)
                all_fds = dict.fromkeys(range(3), self.null) | (output.child_fds if output else {}) | fds
                environment = spec["environment"] | {"PWD": directory or self.scratch}
                child = spawn(spec["argv"], environment, all_fds, spec["limits"])
            finally:
                for fd in fds.values():
                    os.close(fd)
        except Unstartable as error:
            code, ending, reason = error.args[0], "unstartable", f"Node {self.node} can't {error.args[1]}"
        except OSError as error:
            code, ending, reason = None, "node_fault", f"Node {self.node} can't start a job: {error}."
        else:
            (code, ending), reason = self.watch(child, output), None
            # With `#!/usr/bin/env python` and CRLF, the child does start: it is `env` that finds no "python\r".
            if code == 127 and not ending and (problem := crlf_problem(spec["argv"][0])):
                ending, reason = "unstartable", f"Node {self.node} can't run {spec['argv'][0][:999]!r}: {problem}"
        output_problem = output.close() if output else None
        self.leave(directory)
        if code != 0:
            self.disk_trusted_until = 0.0
        return code, time.monotonic() - started_at, ending, reason or output_problem

    def open_output(self, spec: ChildSpec) -> Output | None:
        if spec["output"] and spec["runs_calls"]:
            return SharedOutput(spec["output"], self.output_cap_bytes, self.scratch + ".stem")
        return Output(spec["output"], self.output_cap_bytes) if spec["output"] else None

    def check_disk(self) -> None:
        """Raise an `OSError` if no file can be written."""
        if (now := time.monotonic()) >= self.disk_trusted_until:
            os.makedirs(os.path.dirname(self.scratch), 0o700, exist_ok=True)
            file = os.open(probe := self.scratch + ".probe", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, bytes(4096))
            finally:
                os.close(file)
                os.unlink(probe)
            self.disk_trusted_until = now + _DISK_TRUSTED_S

    def enter(self, directory: str | None) -> None:
        if not directory:
            os.makedirs(self.scratch, 0o700, exist_ok=True)
            os.chdir(self.scratch)
            return
        try:
            os.chdir(directory)
        except OSError as error:
            raise Unstartable(1, f"enter {directory[:999]}: {error.strerror}.") from None

    def leave(self, directory: str | None) -> None:
        os.chdir("/")
        if not directory:
            try:
                os.rmdir(self.scratch)
            except OSError:
                import shutil

                shutil.rmtree(self.scratch, ignore_errors=True)

    def watch(self, child: int, output: Output | None) -> tuple[int | None, str | None]:
        """Copy output and obey stops, until no process of the tree is left. Returns the exit code and the ending."""
        code: int | None = None
        ending: str | None = None
        kill_at: float | None = None
        while True:
            wait_s = None if kill_at is None else max(kill_at - time.monotonic(), 0)
            watched = [self.child_exits, *(output.watched_fds if output else ())]
            watched += [] if self.orphaned else [self.worker.fileno()]
            ready, _, _ = select.select(watched, (), (), wait_s)
            now, grace_s = time.monotonic(), None
            for fd in ready:
                if output and fd in output.watched_fds:
                    output.on_readable(fd)
            if self.child_exits in ready:
                os.read(self.child_exits, 4096)
            try:
                while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                    if reaped[0] == child:
                        code = os.waitstatus_to_exitcode(reaped[1])
                        code = code if code >= 0 else 128 - code
                        grace_s = None if ending else LEFTOVER_GRACE_S
            except ChildProcessError:
                if sys.platform != "linux":
                    signal_tree(child, signal.SIGKILL)
                return code, ending
            if self.worker.fileno() in ready:
                ordered_s, _ = receive_message(self.worker)
                self.orphaned = ordered_s is None
                if code is None:
                    ending = "stopped"
                grace_s = min(ordered_s or 0.0, grace_s or float("inf"))
            if grace_s is not None:
                if kill_at is None and grace_s:
                    signal_tree(child, signal.SIGTERM, signal.SIGCONT)
                kill_at = min(now + grace_s, kill_at or float("inf"))
            if kill_at is not None and now >= kill_at:
                signal_tree(child, signal.SIGKILL)
                kill_at = now + _KILL_AGAIN_S  # One may have forked meanwhile.
