"""Reading a job's output from any machine.

The reader asks for one chunk at a time, by offset. So it sets the pace, and can ask again after any outage.
"""

import time
from collections.abc import Callable
from secrets import token_hex
from typing import Any, Self

import orjson

from ...events.connection import OUTAGES, Link
from ...events.errors import Unreachable
from .files import Attempt
from .server import channel_of

__all__ = ["Attempt", "NodeAway", "OutputReader", "Write", "stream_output"]

ANSWER_S = 3.0
PATIENCE_S = 10.0

Write = Callable[[bytes], object]


class NodeAway(Unreachable):
    """The node that holds the output doesn't answer."""


class OutputReader:
    """Remembers how much of each attempt it has passed on. One thread at a time may use it."""

    def __init__(self, link: Link, patience_s: float = PATIENCE_S) -> None:
        self._link, self._patience_s = link, patience_s
        self._channel = link.keys("output", "reader", token_hex(8))
        self._answers: Any = None
        self._asked = 0
        self._offsets: dict[Attempt, tuple[int, int]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._answers:
            self._answers.close()
        self._answers = None

    def unread(self, node: str, workload: str) -> list[Attempt]:
        """The attempts on a node that have output which `copy` hasn't passed on yet."""
        answer, _ = self._ask(node, {"ask": "list", "workload": workload})
        sizes = {Attempt(workload, task, number, rank): size for task, number, rank, size in answer["sizes"]}
        return [attempt for attempt, size in sizes.items() if size > sum(self._offsets.get(attempt, ()))]

    def copy(self, node: str, attempt: Attempt, stdout: Write, stderr: Write, *, follow: bool = False) -> None:
        """Pass on what the attempt has written since the last call. With `follow`, go on until it has ended."""
        while True:
            at_out, at_err = self._offsets.get(attempt, (0, 0))
            question = {"ask": "read", "attempt": list(attempt), "offsets": [at_out, at_err], "follow": follow}
            answer, chunks = self._ask(node, question)
            out, err = chunks[: answer["stdout_bytes"]], chunks[answer["stdout_bytes"] :]
            self._offsets[attempt] = at_out + len(out), at_err + len(err)
            for write, chunk in (stdout, out), (stderr, err):
                if chunk:
                    write(chunk)
            if not (answer["more"] or (follow and answer["running"])):
                return

    def has_rival(self, node: str, worker: str) -> bool:
        """Whether a live worker other than this one answers to a node's name."""
        return self._ask_once(node, {"ask": "rival", "worker": worker}) is not None

    def _ask(self, node: str, question: dict[str, Any]) -> tuple[Any, bytes]:
        """Outages of Redis are waited out, however long, and the node then has its time to come back."""
        give_up_at = time.monotonic() + self._patience_s
        while True:
            try:
                if answered := self._ask_once(node, question):
                    break
            except OUTAGES:
                self.__exit__()
                give_up_at = time.monotonic() + PATIENCE_S
            if time.monotonic() >= give_up_at:
                raise NodeAway(f"The output is kept on node {node}, which doesn't answer. Start its worker to read it.")
            time.sleep(0.1)
        if problem := answered[0].get("error"):
            raise NodeAway(f"Node {node} can't read the output: {problem}")
        return answered

    def _ask_once(self, node: str, question: dict[str, Any]) -> tuple[Any, bytes] | None:
        if not self._answers:
            self._answers = self._link.redis.pubsub()  # type: ignore[no-untyped-call]
            self._answers.subscribe(self._channel)
            self._answers.get_message(timeout=ANSWER_S)  # Only once this confirms it can no answer be missed.
        self._asked += 1
        message = orjson.dumps(question | {"id": self._asked, "reply": self._channel})
        if not self._link.redis.publish(channel_of(self._link, node), message):
            return None
        give_up_at = time.monotonic() + ANSWER_S
        while (left_s := give_up_at - time.monotonic()) > 0:
            received = self._answers.get_message(timeout=left_s)
            if received and received["type"] == "message":
                header, _, chunks = received["data"].partition(b"\n")
                if (answer := orjson.loads(header))["id"] == self._asked:
                    return answer, chunks
        return None


def stream_output(link: Link, node: str, attempt: Attempt, stdout: Write, stderr: Write) -> None:
    """Pass on all that an attempt writes, until it ends. Call it once its `task.started` is in the log, or later.

    Raises `NodeAway` if its node stays silent for `PATIENCE_S` while Redis answers.
    """
    with OutputReader(link) as reader:
        reader.copy(node, attempt, stdout, stderr, follow=True)
