"""Commands that run on with no worker, as seen by a program that won't adopt them, such as `cohortq down`."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import orjson

from ...events.errors import Refused
from ...events.transport.connection import Link
from ..guard.messages import (
    GUARD_PROTOCOL,
    AdoptMessage,
    AskMessage,
    StopMessage,
    WaitMessage,
    receive_message,
    send_json,
)
from .processes.guard_folder import GuardFolders

_ANSWER_PATIENCE_S = 5.0


class KeptCommand:
    def __init__(self, guard: socket.socket, answer: WaitMessage) -> None:
        self.until = time.time() + answer["left_s"]  # When its guard kills it, unless a worker has adopted it.
        self.grace_s = answer["grace_s"]
        self._guard = guard

    def stop(self) -> None:
        """Have its guard end it, with its grace period. The node's next worker reports that."""
        _say(self._guard, {"say": "adopt", "protocol": GUARD_PROTOCOL})  # Or its patience could cut the grace short.
        _say(self._guard, {"say": "stop", "grace_s": self.grace_s, "warn": True})

    def await_end(self) -> None:
        self._guard.settimeout(None)
        receive_message(self._guard)


@contextmanager
def kept_commands(link: Link, folder: Path, node: str) -> Iterator[list[KeptCommand]]:
    """The running commands that the node's last worker at this link left. No worker can adopt them meanwhile.

    It doesn't use Redis. It raises `Refused` if a worker has the node, or if a guard can't be asked.
    """
    folders = GuardFolders(folder, node, link)
    history = folders.last_history()
    if not (history and (guards := folders.of_history(history)).path.exists()):
        yield []
        return
    with closing(guards), ExitStack() as connections:
        guards.claim()
        found = []
        for stem, version in guards.stems().items():
            if guard := guards.connect(stem):
                connections.enter_context(guard)
                if version != str(GUARD_PROTOCOL):
                    raise Refused(f"Node {node} still has jobs that another version of cohortq began. Use that one.")
                if answer := _ask(guard, node):
                    found.append(KeptCommand(guard, answer))
        yield found


def _ask(guard: socket.socket, node: str) -> WaitMessage | None:
    """None if the guard has no command, or that has just ended."""
    guard.settimeout(_ANSWER_PATIENCE_S)
    _say(guard, {"say": "ask"})
    try:
        answer: WaitMessage | None = receive_message(guard)[0]
    except TimeoutError:
        raise Refused(f"A job of node {node} may still run, but its guard process doesn't answer.") from None
    return answer if answer and answer.get("left_s") else None


def _say(guard: socket.socket, message: AskMessage | AdoptMessage | StopMessage) -> None:
    with suppress(ConnectionError):  # A guard that has ended shows when its socket is read.
        send_json(guard, orjson.dumps(message))
