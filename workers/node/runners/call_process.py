"""Starting a call process, and exchanging messages with it."""

import socket
from asyncio import TimerHandle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from ....events.log import Ending
from ....services.node.instructions import Task
from ... import call_process
from ...access.calls.from_users import read_actor_answer, read_call_answer
from ...access.calls.wire import CHANNEL_FD, Frames, framed
from ...guard.echo import ECHO_FD
from ...guard.process_tree import LEFTOVER_GRACE_S
from ...guard.stream_files import StreamReader
from ..processes.environment import task_environment
from ..processes.exits import Exit
from .payloads import LoadedCall
from .print_relay import PrintRelay
from .protocol import Host, Slot

GATHER_ANSWERS_S = 0.002  # How long an answer waits for those behind it, so that they share one write to Redis.

# The version is checked first, as another Python may lack cohortq. Then comes `sys.path`, on which cohortq may be.
_BOOT = """import sys
ours, theirs = "%d.%d" % sys.version_info[:2], {version!r}
if theirs and ours != theirs:
    sys.exit("it is Python %s on the node, and Python %s in the client" % (ours, theirs))
sys.path[:], sys.argv[1:] = sys.argv[1:], []
from {package} import serve
serve.{serve}()"""
_ERROR_LINE_LENGTH = 1000
_SIGNALLED = 128  # An exit code above this is that of a signal.


@contextmanager
def faults_reported(host: Host, slot: Slot, tasks: Sequence[Task]) -> Iterator[None]:
    """Report a failure to start a process, as for lack of descriptors, as the node's fault: it costs no restart."""
    try:
        yield
    except OSError as error:
        slot.returned(tasks[1:])
        slot.finished(tasks[0], None, 0, "node_fault", f"Node {host.name} can't start a job: {error}.")


class CallProcess:
    """A running call process. Its messages, and then its exit, are passed to callbacks on the node's event loop."""

    def __init__(
        self,
        host: Host,
        serve: Literal["serve_calls", "serve_actor"],
        slot: Slot,
        first: LoadedCall,
        on_messages: Callable[[list[Any]], None],
        on_exit: Callable[[Exit], None],
        fds: Mapping[int, int] | None = None,
    ) -> None:
        self.alive = True
        self.gather_s = GATHER_ANSWERS_S
        self._awaited = 0  # Replies that are due. Once all have come, they are passed on at once.
        context, owner = first.context, slot.order.get("owner")
        self._host, self._context, self._output = host, context, slot.output(first.task)
        self._has_misspoken = False
        self._on_messages, self._on_exit = on_messages, on_exit
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._frames = Frames(self._socket, read_call_answer if serve == "serve_calls" else read_actor_answer)
        self._unsent, self._waits_to_write = bytearray(), False
        self._gathered: list[Any] = []
        self._gathering: TimerHandle | None = None
        self._exit_deadline: TimerHandle | None = None
        boot = _BOOT.format(version=context.python_version, package=call_process.__name__, serve=serve)
        argv = [context.interpreter, "-c", boot, *context.path]
        self._prints = PrintRelay(host, owner, first.task) if context.shows_prints else None
        with theirs, ExitStack() as closing:
            given = {CHANNEL_FD: theirs.fileno(), **(fds or {})}
            if self._prints:
                given[ECHO_FD] = closing.enter_context(self._prints.guards_end).fileno()
            self.process = host.spawn(
                argv,
                slot.environment(context.environment) | task_environment(first.task) | host.keepers.variables(owner),
                context.directory,
                self._exited,
                owner=owner,
                output=self._output,
                memory_bytes=slot.order["amounts"].get("memory"),
                runs_calls=True,
                fds=given,
            )
        host.loop.add_reader(self._socket.fileno(), self._read)
        if self._prints:
            self._prints.open()
        self.send((context.argv, *context.script), replies=0)

    def send(self, message: Any, replies: int) -> None:
        if self.alive:
            self._awaited += replies
            self._unsent += framed(message)
            self._write()

    def expect_fewer(self, replies: int) -> None:
        self._awaited -= replies

    def let_exit(self, within_s: float) -> None:
        """Tell it that no more work comes, so it exits as a script does. If that takes too long, it is stopped."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        if self.alive:
            self._exit_deadline = self._host.loop.call_later(within_s, self.process.stop, LEFTOVER_GRACE_S)

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # Its exit follows.
        if self._unsent:
            self._host.loop.add_writer(self._socket.fileno(), self._write)
        elif self._waits_to_write:
            self._host.loop.remove_writer(self._socket.fileno())
        self._waits_to_write = bool(self._unsent)

    def _read(self) -> bool:
        """Returns whether there may be more to read."""
        try:
            messages = [] if self._has_misspoken else self._frames.read()
            if len(self._gathered) + len(messages) > self._awaited:
                raise ValueError("It answers what it wasn't asked.")
        except ValueError:
            self._has_misspoken, messages = True, []
            self.process.stop(0)
        except BlockingIOError:
            return False
        except ConnectionError:
            messages = []
        if not messages:
            self._host.loop.remove_reader(self._socket.fileno())
            return False
        self._gathered += messages
        if len(self._gathered) >= self._awaited:
            self.pass_on()
        elif not self._gathering:
            self._gathering = self._host.loop.call_later(self.gather_s, self.pass_on)
        return True

    def pass_on(self) -> None:
        """Pass on the messages that have gathered."""
        if self._gathering:
            self._gathering.cancel()
        messages, self._gathered, self._gathering = self._gathered, [], None
        self._awaited -= len(messages)
        if messages:
            if self._prints:
                self._prints.flush(is_idle=self._awaited <= 0)
            self._on_messages(messages)

    def _exited(self, exit: Exit) -> None:
        self.alive = False
        if self._exit_deadline:
            self._exit_deadline.cancel()
        while self._read():
            pass
        try:
            self.pass_on()
        finally:
            self._host.loop.remove_reader(self._socket.fileno())
            self._host.loop.remove_writer(self._socket.fileno())
            self._socket.close()
            if self._prints:
                self._prints.close()
            self._on_exit(exit)

    def ending(self, exit: Exit, *, began: bool) -> tuple[Ending, str | None]:
        """The ending and the reason to report for a task whose process exited without answering."""
        if self._has_misspoken:
            return "unstartable", f"Its process wrote to descriptor {CHANNEL_FD}, which is its line to the node."
        if exit.ending and exit.ending != "unstartable":
            return exit.ending, exit.reason
        if began or (exit.code or 0) > _SIGNALLED:
            return "lost", f"Its process on node {self._host.name} exited with code {exit.code}."
        cause = exit.reason or f"it exited with code {exit.code}"
        with suppress(OSError, IndexError), StreamReader(self._output + ".err") as errors:
            end, _ = errors.read(max(0, errors.size - _ERROR_LINE_LENGTH), _ERROR_LINE_LENGTH)
            cause = exit.reason or end.decode(errors="replace").splitlines()[-1]
        return "unstartable", (
            f"Node {self._host.name} can't start the client's Python, {self._context.interpreter}: "
            f"{cause.rstrip('.')}. Each node needs it, with the worker's version of cohortq, and the client's "
            "directory, at the same paths."
        )
