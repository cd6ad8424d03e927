"""A process inside a running job, driven from any machine: the caller's end of a `guard.tunnel`.

The caller publishes on a channel of its own account, which proves who it is, and listens on another. The node's end is
in `node.tunnels`.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from secrets import token_hex

import orjson
import redis

from ...events.errors import Refused
from ...events.transport.connection import LONGEST_BLOCK_S, Link
from ...events.transport.keys import Keys
from ...events.transport.subscription import Subscriber, Subscription
from ...projections.views.records import FINISHED
from ..guard.descriptors import await_ready, in_background, write_fully
from ..guard.tunnel import FRAME_BYTES, HANG_UP, KEEPALIVE_S, RECORD_BYTES, Carries, StartRequest, Tunnel
from .output import Attempt
from .views import Views

CUT_OFF = 255  # The exit code if the process's own never came, as with ssh.
REFUSAL = b"\xff"  # Starts a node's reason for refusing the caller. No frame starts so.
_FIRST_KEEPALIVES_S = 0.1  # Until the node answers. It may be just about to start the task.
_SILENT_AFTER_S = 3.0
_CTRL_C = b"\x03"


def node_channel(keys: Keys, node: str) -> str:
    return keys.own_channel("tunnels", node)


def caller_channel(keys: Keys, tunnel_id: str) -> str:
    return keys.own_channel("tunnel", tunnel_id)


class RemoteProcess:
    """Starts `command` beside one rank of a running task, or with None takes the streams of the task's own command.

    It runs as the job's owner and within the job's limits, and ends with the job or with this process. It outlasts an
    outage of Redis and a restart of the node's worker, and only waits meanwhile if it has much to write.

    `streams` are our descriptors for its stdin, stdout and stderr. They are copied, so the caller may close its own.
    `variables` are added to the job's, or without `inherit` replace them. Those that tell a process its node, its GPUs
    and the way to its cluster stay the node's in any case. `terminal` gives it one, with these rows and columns.
    """

    def __init__(
        self,
        link: Link,
        node: str,
        attempt: Attempt,
        command: Sequence[str] | None,
        streams: Sequence[int],
        *,
        variables: Mapping[str, str] | None = None,
        inherit: bool = True,
        directory: str | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> None:
        self.exit_code: int | None = None  # After `wait`: None if it never came.
        self.problem: str | None = None  # After `wait`: why it couldn't start, or why its exit code never came.
        self.write_error: OSError | None = None  # After `wait`: why its output couldn't be written here.
        self._link, self._node, self._attempt, self._has_terminal = link, node, attempt, terminal is not None
        keys, tunnel_id = Keys(link.keys.cluster, link.keys.database, link.keys.account), token_hex(16)
        self._channel, self._address = node_channel(keys, node), orjson.dumps([tunnel_id, *attempt]) + b"\n"
        self._refusal: str | None = None
        self._was_answered, self._heard_at = False, time.monotonic()
        self._tunnel, self._closed = Tunnel(), threading.Event()
        request: StartRequest = {
            "command": list(command or ()),
            "variables": dict(variables or {}),
            "inherit": inherit,
            "directory": directory,
            "terminal": terminal,
        }
        self._tunnel.send(Carries.START, _encoded(None if command is None else request))
        self._subscriber = Subscriber(link, caller_channel(keys, tunnel_id), self._listen).__enter__()
        stdin, stdout, stderr = map(os.dup, streams)
        self._threads = in_background(self._transmit), in_background(self._write_output, stdout, stderr)
        in_background(self._read_input, stdin)
        in_background(self._watch_job)

    @property
    def is_silent(self) -> bool:
        """Whether nothing has come from its node for some seconds."""
        return time.monotonic() - self._heard_at > _SILENT_AFTER_S

    def wait(self) -> int:
        """Wait for its end and its last output. Returns its exit code, which is 128 + N after signal N, or `CUT_OFF`.

        Raises `Refused` if the caller may not enter the job.
        """
        for thread in self._threads:
            thread.join()
        if self._refusal:
            raise Refused(self._refusal)
        return CUT_OFF if self.exit_code is None else self.exit_code

    def send_signal(self, number: int) -> None:
        """Signal its process group."""
        self._tunnel.send(Carries.SIGNAL, signal.Signals(number).name.removeprefix("SIG").encode())

    def resize(self, rows: int, columns: int) -> None:
        self._tunnel.send(Carries.WINDOW_SIZE, orjson.dumps([rows, columns]))

    def hang_up(self, problem: str | None = None) -> None:
        """End it, if it still runs."""
        if not self._closed.is_set():
            self.problem = problem
            self._closed.set()
            self._tunnel.close()

    def _transmit(self) -> None:
        while frame := self._tunnel.next_frame(KEEPALIVE_S if self._was_answered else _FIRST_KEEPALIVES_S):
            self._publish(frame)
        self._publish(HANG_UP)  # If this one is lost, the node finds that nobody listens any more.
        self._subscriber.__exit__()

    def _publish(self, frame: bytes) -> None:
        try:
            self._link.call("PUBLISH", self._channel, self._address + frame)
        except redis.RedisError:  # The tunnel repeats what is lost, and the subscriber tells of the outage.
            self._closed.wait(_FIRST_KEEPALIVES_S)

    def _listen(self, subscription: Subscription) -> None:
        if not (message := subscription.receive(LONGEST_BLOCK_S)):
            return
        self._was_answered, self._heard_at = True, time.monotonic()
        if message.data.startswith(REFUSAL):
            self._refusal = message.data.removeprefix(REFUSAL).decode(errors="replace")
            self.hang_up()
        elif message.data == HANG_UP:
            self.hang_up(f"{self._node} has hung up, so some output may be missing.")
        elif (record := self._tunnel.take_frame(message.data)) and record.carries is Carries.EXIT:
            self.exit_code, problem = orjson.loads(record.body)
            self.hang_up(problem)

    def _read_input(self, stdin: int) -> None:
        with open(stdin, "rb", buffering=0) as source:
            is_keyboard = self._has_terminal and source.isatty()
            while not self._closed.is_set():
                if not await_ready({stdin: select.POLLIN}, KEEPALIVE_S) or self._closed.is_set():
                    continue
                try:
                    chunk = source.read(RECORD_BYTES)
                except OSError as error:  # Passing on an end of input would make a part look like the whole.
                    return self.hang_up(f"Its input can't be read: {error.strerror}.")
                if chunk is None:
                    continue
                if is_keyboard and not chunk:
                    return self.hang_up("Its terminal has gone.")
                if is_keyboard and _CTRL_C in chunk and self.is_silent:
                    return self.hang_up(f"{self._node} doesn't answer.")
                if not (self._tunnel.send(Carries.STDIN, chunk) and chunk):
                    break
        return None

    def _write_output(self, stdout: int, stderr: int) -> None:
        try:
            while record := self._tunnel.receive():
                write_fully(stdout if record.carries is Carries.STDOUT else stderr, record.body)
        except OSError as error:
            self.write_error = error
            self.hang_up()
        finally:
            os.close(stdout)
            os.close(stderr)

    def _watch_job(self) -> None:
        """A node that has died says nothing, so during a silence the job's record is asked."""
        while not self._closed.wait(KEEPALIVE_S):
            with suppress(redis.RedisError):
                if self.is_silent and self._attempt_has_ended():
                    self.hang_up(f"Job {self._attempt.workload} no longer runs on {self._node}.")

    def _attempt_has_ended(self) -> bool:
        """A lost one may be reinstated when its node is back, so it counts only once the job has gone on without it."""
        records = Views(self._link).records([self._attempt.workload])
        if not records or records[0]["state"] in FINISHED:
            return True
        return any(
            (run["index"], run["attempt"]) == (self._attempt.task, self._attempt.number) and run.get("ending") != "lost"
            for run in records[0]["ended_runs"]
        ) or ("tasks" not in records[0] and records[0]["attempts"] > self._attempt.number)


def _encoded(request: StartRequest | None) -> bytes:
    try:
        encoded = orjson.dumps(request)
    except orjson.JSONEncodeError:
        raise Refused("The command, its directory and its variables must be UTF-8.") from None
    if len(encoded) > FRAME_BYTES // 2:
        raise Refused(f"The command and its variables take more than {FRAME_BYTES // 2:,} bytes, which is the limit.")
    return encoded
