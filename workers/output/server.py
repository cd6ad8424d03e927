"""A node's answers to readers of its output. Pub/Sub carries them, so no output reaches Redis's disk.

A question is JSON. An answer is a line of JSON, followed by raw bytes of stdout and then of stderr.
"""

import time
from collections.abc import Callable, Container
from threading import Event
from typing import Any

import orjson
import redis

from ...events.connection import LONGEST_BLOCK_S, Link
from .files import CHUNK_BYTES, STREAMS, Attempt, OutputFiles

HOLD_S = 1.0  # A follower's question waits this long for output, which is well within its own timeout.
_LOOK_EVERY_S = 0.02  # A file can't be blocked on.

Question = dict[str, Any]


def channel_of(link: Link, node: str) -> str:
    return link.keys("output", "node", node)


class OutputServer:
    def __init__(
        self, link: Link, node: str, worker: str, files: OutputFiles, running: Callable[[], Container[Attempt]]
    ) -> None:
        self.files = files
        self.listening = Event()
        self._link, self._node, self._worker, self._running = link, node, worker, running

    def serve(self, closed: Event) -> None:
        while not closed.is_set():
            try:
                with self._link.redis.pubsub() as questions:  # type: ignore[no-untyped-call]
                    questions.subscribe(channel_of(self._link, self._node))
                    self._listen(questions, closed)
            except redis.RedisError:
                closed.wait(0.2)

    def _listen(self, questions: Any, closed: Event) -> None:
        """Returns if the connection goes silent."""
        held: list[tuple[float, bytes]] = []
        pinged = False
        while not closed.is_set():
            message = questions.get_message(timeout=_LOOK_EVERY_S if held else LONGEST_BLOCK_S)
            now = time.monotonic()
            if message:
                pinged = False
                self.listening.set()
                if message["type"] == "message":
                    held.append((now + HOLD_S, message["data"]))
            elif not held:
                if pinged:
                    return
                questions.ping()
                pinged = True
            held = [(until, asked) for until, asked in held if not self._dispose_of(asked, may_hold=now < until)]

    def _dispose_of(self, asked: bytes, may_hold: bool) -> bool:
        try:
            question = orjson.loads(asked)
            if question["ask"] == "rival" and question["worker"] == self._worker:
                return True
            try:
                answer, chunks = self._answer(question)
            except OSError as error:
                answer, chunks = {"error": str(error)}, b""
            if may_hold and question.get("follow") and answer.get("running") and not chunks:
                return False
            self._link.redis.publish(question["reply"], orjson.dumps(answer | {"id": question["id"]}) + b"\n" + chunks)
        except (ValueError, TypeError, KeyError):
            pass  # It was no question of ours.
        return True

    def _answer(self, question: Question) -> tuple[dict[str, Any], bytes]:
        match question["ask"]:
            case "list":
                sizes = self.files.sizes(question["workload"])
                return {"sizes": [[*attempt[1:], size] for attempt, size in sizes.items()]}, b""
            case "read":
                attempt = Attempt(*question["attempt"])
                running = attempt in self._running()  # Before the read, so that its last words aren't missed.
                out, err = (self.files.read(attempt, *at) for at in zip(STREAMS, question["offsets"], strict=True))
                more = CHUNK_BYTES in (len(out), len(err))
                return {"running": running, "more": more, "stdout_bytes": len(out)}, out + err
        return {}, b""
