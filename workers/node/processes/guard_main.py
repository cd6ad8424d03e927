"""A guard: a small process that runs one child at a time, and leaves none of its descendants behind.

It is a subreaper, so a descendant that detaches itself still falls to it. Its stdin is a socket from the node worker,
and when that closes, however the worker ended, it kills the tree. It runs as a script, and imports nothing of ours.
"""

import errno
import fcntl
import marshal
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

LEFTOVER_GRACE_S = 2.0  # For what is still there when the child has exited by itself.
_DISK_TRUSTED_S = 0.25
_KILL_AGAIN_S = 0.05
_HEADER_BYTES = 4
_MOST_FDS = 10
_PR_SET_CHILD_SUBREAPER = 36
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)
_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)

ExitFields = tuple[int | None, float, str | None, str | None]  # The fields of `runners.Exit`.


def send_message(peer: socket.socket, message: Any, fds: list[int] | None = None) -> None:
    body = marshal.dumps(message)
    framed = len(body).to_bytes(_HEADER_BYTES) + body
    if fds:
        framed = framed[socket.send_fds(peer, [framed], fds) :]
    if framed:
        peer.sendall(framed)


def receive_message(peer: socket.socket) -> tuple[Any, list[int]]:
    """The next message and its descriptors. The message is None once the peer is gone."""
    try:
        header, fds, _, _ = socket.recv_fds(peer, _HEADER_BYTES, _MOST_FDS)
        body, size = b"", int.from_bytes(header)
        while len(body) < size and (more := peer.recv(size - len(body))):
            body += more
        return marshal.loads(body), fds
    except (ConnectionError, EOFError):
        return None, []


def descendants(pid: int) -> list[int]:
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with suppress(OSError), open(f"/proc/{parent}/task/{thread}/children", "rb") as children:
                    found += map(int, children.read().split())
    return found[1:]


class Unstartable(Exception):
    """The fault is the job's, and another node would do no better. The arguments are an exit code and a reason."""


class Stream:
    """Copies a pipe to a file, which is made only once there is output.

    Given the file itself, a child would wipe it with every `echo > /dev/stderr`.
    """

    def __init__(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(path)  # A failover that lost writes can issue a workload's id twice.
        self.path, self.file = path, -1
        self.problem: str | None = None
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)

    def copy(self) -> bool:
        """Whether there was anything. A full disk costs the job its output, not its life."""
        try:
            chunk = os.read(self.source, 1 << 16)
        except BlockingIOError:
            return False
        try:
            if self.file < 0:
                os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
                self.file = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            while chunk:
                chunk = chunk[os.write(self.file, chunk) :]
        except OSError as error:
            self.problem = f"Some of its output was lost: {error.strerror}."
        return True

    def close(self) -> None:
        while self.copy():
            pass
        for fd in self.source, self.sink, self.file:
            if fd >= 0:
                os.close(fd)


class Guard:
    def __init__(self, node: str, scratch: str) -> None:
        self.node, self.scratch = node, scratch
        self.worker = socket.socket(fileno=0)
        self.orphaned = False
        self.disk_trusted_until = 0.0
        self.null = os.open(os.devnull, os.O_RDWR)
        self.child_exits, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for ignored in _IGNORED:
            signal.signal(ignored, signal.SIG_IGN)
        if sys.platform == "linux":
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    def serve(self) -> None:
        """A message is a child to start, or the grace of a stop. A stop that comes too late means nothing."""
        while not self.orphaned:
            message, fds = receive_message(self.worker)
            if message is None:
                return
            if isinstance(message, tuple):
                argv, environment, directory, output, numbers = message
                outcome = self.run(argv, environment, directory, output, dict(zip(numbers, fds, strict=True)))
                with suppress(ConnectionError):
                    send_message(self.worker, outcome)

    def run(
        self,
        argv: list[str],
        environment: dict[str, str],
        directory: str | None,
        output: str | None,
        fds: dict[int, int],
    ) -> ExitFields:
        streams: list[Stream] = []
        started_at = time.monotonic()
        ending: str | None
        try:
            try:
                self.check_disk()
                if output:
                    streams.extend(Stream(output + suffix) for suffix in (".out", ".err"))
                self.enter(directory)
                child = self.spawn(argv, environment | {"PWD": directory or self.scratch}, streams, fds)
            finally:
                for fd in fds.values():
                    os.close(fd)
        except Unstartable as error:
            (code, reason), ending = error.args, "unstartable"
        except OSError as error:
            code, ending, reason = None, "node_fault", f"Node {self.node} can't start a job: {error}."
        else:
            (code, ending), reason = self.watch(child, streams), None
        for stream in streams:
            stream.close()
            reason = reason or stream.problem
        self.leave(directory)
        if code != 0:
            self.disk_trusted_until = 0.0
        return code, time.monotonic() - started_at, ending, reason

    def check_disk(self) -> None:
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
            raise Unstartable(1, f"Node {self.node} can't enter {directory[:999]}: {error.strerror}.") from None

    def leave(self, directory: str | None) -> None:
        os.chdir("/")
        if not directory:
            try:
                os.rmdir(self.scratch)
            except OSError:
                import shutil

                shutil.rmtree(self.scratch, ignore_errors=True)

    def spawn(self, argv: list[str], environment: dict[str, str], streams: list[Stream], fds: dict[int, int]) -> int:
        for number, fd in fds.items():  # Out of the way of the numbers that the child wants.
            fds[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _MOST_FDS)
            os.close(fd)
        out, err = [stream.sink for stream in streams] or (self.null, self.null)
        actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in ({0: self.null, 1: out, 2: err} | fds).items()]
        if os.environ.get("PATH") != (path := environment.get("PATH", os.defpath)):
            os.environ["PATH"] = path  # It is our own that the search uses.
        try:
            return os.posix_spawnp(argv[0], argv, environment, file_actions=actions, setpgroup=0, setsigdef=_IGNORED)
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) in _EXHAUSTED:
                raise
            code = 127 if isinstance(error, FileNotFoundError | NotADirectoryError) else 126
            problem = getattr(error, "strerror", error)
            raise Unstartable(code, f"Node {self.node} can't run {argv[0][:999]!r}: {problem}.") from None

    def watch(self, child: int, streams: list[Stream]) -> tuple[int | None, str | None]:
        """Copy output and obey stops, until no process of the tree is left. Returns the code and the ending."""
        sources = {stream.source: stream for stream in streams}
        code: int | None = None
        ending: str | None = None
        kill_at: float | None = None
        while True:
            wait_s = None if kill_at is None else max(kill_at - time.monotonic(), 0)
            watched: list[Any] = [self.child_exits, *sources] + ([] if self.orphaned else [self.worker])
            ready, _, _ = select.select(watched, (), (), wait_s)
            now, grace_s = time.monotonic(), None
            for source in sources.keys() & ready:
                sources[source].copy()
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
                    _signal_tree(child, signal.SIGKILL)
                return code, ending
            if self.worker in ready:
                ordered_s, _ = receive_message(self.worker)
                self.orphaned = ordered_s is None
                if code is None:
                    ending = "stopped"
                grace_s = min(ordered_s or 0.0, grace_s or float("inf"))
            if grace_s is not None:
                if kill_at is None and grace_s:
                    _signal_tree(child, signal.SIGTERM, signal.SIGCONT)
                kill_at = min(now + grace_s, kill_at or float("inf"))
            if kill_at is not None and now >= kill_at:
                _signal_tree(child, signal.SIGKILL)
                kill_at = now + _KILL_AGAIN_S  # One may have forked meanwhile.


def _signal_tree(child: int, *signals: int) -> None:
    """Where the system doesn't list descendants, the child's process group has to do."""
    for pid in descendants(os.getpid()) or [-child]:
        for number in signals:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)


if __name__ == "__main__":
    Guard(*sys.argv[1:]).serve()
