"""Starting a program as a shell would, with its submitter's umask, niceness and resource limits."""

import errno
import fcntl
import os
import resource
import termios
from typing import NoReturn

from .diagnosis import find_file, is_plain_script, why_it_cannot_run
from .messages import MOST_FDS, ProcessLimits

_EXHAUSTED = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_REPORT_BYTES = 4
# What tells a process its job, its node, its GPUs and the way to its cluster. A caller can't change these.
_OF_THE_NODE = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"} | {
    f"COHORTQ_{name}" for name in ("JOB", "INDEX", "ATTEMPT", "NODE", "RANK", "URL", "URL_FILE", "SHARED", "CLUSTER")
}


class Unstartable(Exception):
    """The fault is the job's, and another node would do no better. The arguments are an exit code and what failed."""


class Spawner:
    """Starts children that have one inheritance. How that differs from the guard's own state is worked out once."""

    def __init__(self, environment: dict[str, str], limits: ProcessLimits) -> None:
        self._environment, self.umask = environment, limits.get("umask")
        self._rlimits = _rlimits_to_set(limits.get("rlimits", {}))
        self._nicer_by = max(0, limits["nice"] - os.nice(0)) if "nice" in limits else 0
        self._limits, self._path = limits, environment.get("PATH", os.defpath)

    def beside(self, variables: dict[str, str], given: dict[str, str], inherit: bool) -> "Spawner":
        """One for a process beside a child that has `variables`. `given` add to its environment, or replace it."""
        of_child = self._environment | variables
        environment = {name: value for name, value in of_child.items() if inherit or name in _OF_THE_NODE}
        return Spawner(environment | {name: given[name] for name in given.keys() - _OF_THE_NODE}, self._limits)

    def spawn(self, argv: list[str], variables: dict[str, str], fds: dict[int, int], terminal: bool = False) -> int:
        """Start a child in a process group of its own, and return its id. An `OSError` is the node's fault.

        `variables` are added to its environment. `fds` are the descriptors that it gets, by its own numbers. With
        `terminal`, it leads a session, which is controlled by the terminal that is its stdin.
        """
        environment, moved = self._environment | variables, {}
        try:
            if os.environ.get("PATH") != self._path:
                os.environ["PATH"] = self._path  # The search for a program uses our own.
            for number, fd in fds.items():  # Out of the way of the numbers that the child wants. 0 to 2 are set first.
                if number > 2:
                    moved[number] = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, MOST_FDS)
            fds = fds | moved
            try:
                return self._start(argv, environment, fds, terminal)
            except OSError as error:
                if error.errno == errno.ENOEXEC and (script := find_file(argv[0])) and is_plain_script(script):
                    return self._start(["/bin/sh", "--", script, *argv[1:]], environment, fds, terminal)
                raise
        except OSError as error:
            if error.errno in _EXHAUSTED:
                raise
            if error.errno == errno.EACCES and "/" not in argv[0] and not find_file(argv[0]):
                error = OSError(errno.ENOENT, os.strerror(errno.ENOENT))  # It was only a folder on PATH that is closed.
            code = 127 if isinstance(error, FileNotFoundError | NotADirectoryError) else 126
            raise Unstartable(code, f"run {argv[0][:999]!r}: {why_it_cannot_run(argv[0], error)}") from None
        except ValueError as error:
            raise Unstartable(126, f"run {argv[0][:999]!r}: {error}.") from None
        finally:
            for fd in moved.values():
                os.close(fd)

    def _start(self, argv: list[str], environment: dict[str, str], fds: dict[int, int], terminal: bool) -> int:
        """Start the program, by the quick `posix_spawn` if possible.

        For a umask, the guard changes its own for a moment. It couldn't undo limits or niceness, so those need a fork.
        """
        own_umask = None if self.umask is None else os.umask(self.umask)
        try:
            if self._rlimits or self._nicer_by or terminal:
                return _fork_and_exec(argv, environment, fds, self._rlimits, self._nicer_by, terminal)
            actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in fds.items()]
            return os.posix_spawnp(argv[0], argv, environment, file_actions=actions, setpgroup=0)
        finally:
            if own_umask is not None:
                os.umask(own_umask)


def _rlimits_to_set(wanted: dict[int, tuple[int, int]]) -> dict[int, tuple[int, int]]:
    """The wanted limits, lowered to our hard limits, less those that the child inherits from us anyway."""

    def lower(one: int, other: int) -> int:
        return min(one, other, key=lambda limit: (limit == resource.RLIM_INFINITY, limit))

    different = {}
    for kind, (soft, hard) in wanted.items():
        if (ours := resource.getrlimit(kind)) == (soft, hard):
            continue
        hard = lower(hard, ours[1])
        if (allowed := (lower(soft, hard), hard)) != ours:
            different[kind] = allowed
    return different


def _fork_and_exec(
    argv: list[str],
    environment: dict[str, str],
    fds: dict[int, int],
    rlimits: dict[int, tuple[int, int]],
    nicer_by: int,
    terminal: bool,
) -> int:
    """Start the program in a fork. That reports a failure through a pipe, which a successful `exec` closes."""
    program = argv[0] if "/" in argv[0] else find_file(argv[0])  # Here, as all that a fork does is slow.
    if not program:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

    def become_program() -> NoReturn:
        if terminal:
            os.setsid()
            fcntl.ioctl(fds[0], termios.TIOCSCTTY, 0)
        else:
            os.setpgid(0, 0)
        for number, fd in fds.items():
            os.dup2(fd, number)
        os.nice(nicer_by)
        for kind, limit in rlimits.items():
            resource.setrlimit(kind, limit)
        os.execve(program, argv, environment)

    source, sink = os.pipe()
    with open(source, "rb", buffering=0) as report:
        try:
            if not (child := os.fork()):
                try:
                    sink = fcntl.fcntl(sink, fcntl.F_DUPFD_CLOEXEC, MOST_FDS)  # Out of the way of `fds`.
                    become_program()
                except BaseException as error:
                    os.write(sink, (getattr(error, "errno", None) or errno.EINVAL).to_bytes(_REPORT_BYTES))
                finally:
                    os._exit(126)
        finally:
            os.close(sink)
        if not (number := int.from_bytes(report.read(_REPORT_BYTES))):
            return child
    os.waitpid(child, 0)
    # An error of 0 blames the job: under its limits, even a lack of memory or descriptors isn't the node's fault.
    raise OSError(0 if number in _EXHAUSTED else number, os.strerror(number))
