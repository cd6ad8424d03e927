"""Questions to a process on another machine, over Pub/Sub, so that no answer reaches Redis's disk.

A question is JSON, and must be safe to repeat. An answer is a line of JSON followed by raw bytes. Asking for the next
chunk acknowledges the last, so the reader sets the pace and can go on after any outage.
"""

import threading
import time
from collections.abc import Callable
from secrets import token_hex
from typing import Any, NamedTuple, Self

import orjson
import redis

from ...events.errors import Unreachable
from ...events.transport.connection import LONGEST_BLOCK_S, OUTAGES, Link

CHUNK_BYTES = 512 << 10  # Far below what Redis buffers for a subscriber before it hangs up.
ANSWER_S = 3.0
RPC_TIMEOUT_S = 10.0
HOLD_S = 1.0
_LOOK_AGAIN_S = 0.02  # What is held waits for a file to grow, which can't be blocked on.

RpcRequest = dict[str, Any]


class RpcResponse(NamedTuple):
    fields: dict[str, Any]
    data: bytes = b""
    can_wait: bool = False  # Hold it back for up to `HOLD_S`, in case a better one comes.


class NoAnswer(Unreachable):
    """Nobody answers under that name, or it can't read what was asked for."""


class RpcServer:
    """While entered, a thread answers the questions that are put to `name`, through any outage."""

    def __init__(self, link: Link, name: str, answer: Callable[[RpcRequest], RpcResponse | None]) -> None:
        self._link, self._channel, self._answer = link, link.keys("questions", name), answer
        self._tried = threading.Event()
        self._leaving = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._serve, name="cohortq-answers", daemon=True).start()
        self._tried.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()

    def _serve(self) -> None:
        while not self._leaving.is_set():
            try:
                with self._link.redis.pubsub() as questions:
                    questions.subscribe(self._channel)
                    self._listen_until_silent(questions)
            except redis.RedisError:
                self._tried.set()
                self._leaving.wait(0.2)

    def _listen_until_silent(self, questions: Any) -> None:
        held: list[tuple[float, bytes]] = []
        pinged = False
        while True:
            message = questions.get_message(timeout=_LOOK_AGAIN_S if held else LONGEST_BLOCK_S)
            self._tried.set()
            if self._leaving.is_set() or (pinged and not message):
                return
            now = time.monotonic()
            if pinged := not (message or held):
                questions.ping()
            elif message and message["type"] == "message":
                held.append((now + HOLD_S, message["data"]))
            held = [(until, asked) for until, asked in held if not self._settle(asked, may_hold=now < until)]

    def _settle(self, asked: bytes, may_hold: bool) -> bool:
        try:
            question = orjson.loads(asked)
            reply_to, number = question["reply"], question["number"]
            answer = self._answer(question)
        except (ValueError, TypeError, KeyError):
            return True  # It is no question of ours.
        except OSError as error:
            answer = RpcResponse({"error": str(error)})
        if answer and answer.can_wait and may_hold:
            return False
        if answer:
            self._link.redis.publish(reply_to, orjson.dumps(answer.fields | {"number": number}) + b"\n" + answer.data)
        return True


class RpcClient:
    """One thread at a time may use it."""

    def __init__(self, link: Link, patience_s: float = RPC_TIMEOUT_S) -> None:
        self._link, self._patience_s = link, patience_s
        self._channel = link.keys("answers", token_hex(8))
        self._answers: Any = None
        self._asked = 0

    def close(self) -> None:
        if self._answers:
            self._answers.close()
        self._answers = None

    def ask(self, name: str, question: RpcRequest) -> RpcResponse:
        """Outages of Redis are waited out, however long, and `name` then has its time to come back."""
        give_up_at = time.monotonic() + self._patience_s
        while True:
            try:
                if answer := self.ask_once(name, question):
                    break
            except OUTAGES:
                self.close()
                give_up_at = time.monotonic() + RPC_TIMEOUT_S
            if time.monotonic() >= give_up_at:
                raise NoAnswer(f"The files are kept by {name}, which doesn't answer. Start its worker to read them.")
            time.sleep(0.1)
        if "error" in answer.fields:
            raise NoAnswer(f"The files are kept by {name}, which can't read them: {answer.fields['error']}")
        return answer

    def ask_once(self, name: str, question: RpcRequest, besides: int = 0) -> RpcResponse | None:
        """`besides` counts the listeners that are known not to answer."""
        if not self._answers:
            self._answers = self._link.redis.pubsub()
            self._answers.subscribe(self._channel)
            self._answers.get_message(timeout=ANSWER_S)  # Once this confirms it, no answer can be missed.
        self._asked += 1
        message = orjson.dumps(question | {"number": self._asked, "reply": self._channel})
        listeners: Any = self._link.redis.publish(self._link.keys("questions", name), message)
        if listeners <= besides:
            return None
        give_up_at = time.monotonic() + ANSWER_S
        while (left_s := give_up_at - time.monotonic()) > 0:
            received = self._answers.get_message(timeout=left_s)
            if received and received["type"] == "message":
                header, _, data = received["data"].partition(b"\n")
                if (fields := orjson.loads(header))["number"] == self._asked:
                    return RpcResponse(fields, data)
        return None
