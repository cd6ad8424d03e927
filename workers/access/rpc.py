"""Questions to a process on another machine, over Pub/Sub, so that no answer reaches Redis's disk.

A question is JSON, and must be safe to repeat. An answer is a line of JSON followed by raw bytes. Asking for the next
chunk acknowledges the last, so the reader sets the pace and can go on after any outage.

Each account asks, and is answered, on channels of its own. So the channel proves who asks, and the server puts that in
the question as `asker`: a user's name, or None for the admin account. Whoever answers must check what they may see.
"""

import time
from collections.abc import Callable
from secrets import token_hex
from typing import Any, NamedTuple

import orjson
import redis

from ...events.errors import Unreachable
from ...events.transport.connection import LONGEST_BLOCK_S, Link
from ...events.transport.keys import Keys, glob_escaped
from ...events.transport.retry import RETRY_S, Retrier
from ...events.transport.subscription import Published, Subscriber, Subscription

CHUNK_BYTES = 512 << 10  # Far below what Redis buffers for a subscriber before it hangs up.
ANSWER_S = 3.0
RPC_TIMEOUT_S = 10.0
HOLD_S = 1.0
_LOOK_AGAIN_S = 0.02  # A held question waits for a file to grow, and only looking again shows that.

RpcRequest = dict[str, Any]


class RpcResponse(NamedTuple):
    fields: dict[str, Any]
    data: bytes = b""
    can_wait: bool = False  # Hold it back for up to `HOLD_S`, in case a better one comes.


class NoAnswer(Unreachable):
    """Nobody answers under that name, or it can't read what was asked for."""


class RpcServer(Subscriber):
    """While entered, a thread answers the questions that are put to `name`, through any outage."""

    def __init__(
        self, link: Link, name: str, answer: Callable[[RpcRequest], RpcResponse | None], *, as_owner: bool = False
    ) -> None:
        """With `as_owner`, it hears only the questions on the channels of the link's owner, which any account can."""
        of_users = None if as_owner else link.keys.channel("user", "*", "questions", glob_escaped(name))
        channel = link.keys.own_channel if as_owner else link.keys.channel
        super().__init__(link, channel("questions", name), self._serve, of_users)
        self._answer = answer
        self._held: list[tuple[float, Published]] = []  # Unanswered questions, each with when it must be answered.

    def _serve(self, questions: Subscription) -> None:
        question = questions.receive(_LOOK_AGAIN_S if self._held else LONGEST_BLOCK_S)
        if self._leaving.is_set():
            return
        now, held, self._held = time.monotonic(), self._held, []  # After an error, the askers ask again.
        if question:
            held.append((now + HOLD_S, question))
        self._held = [(until, asked) for until, asked in held if not self._settle(asked, may_hold=now < until)]

    def _settle(self, asked: Published, may_hold: bool) -> bool:
        """Answer a question, or return False to hold it a while longer."""
        keys = self._link.keys
        try:
            asker = keys.owner_of_channel(asked.channel.decode())
            question = orjson.loads(asked.data) | {"asker": asker}
            reply_to, number = question["reply"], int(question["number"]) % (1 << 63)
            if not str.startswith(reply_to, keys.of(asker).own_channel("answers", "")):
                return True
            answer = self._answer(question)
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
            return True  # It is no question of ours.
        except OSError as error:
            answer = RpcResponse({"error": str(error)})
        if answer and answer.can_wait and may_hold:
            return False
        if answer:
            self._link.redis.publish(reply_to, orjson.dumps(answer.fields | {"number": number}) + b"\n" + answer.data)
        return True


class RpcClient:
    """Puts questions to `RpcServer`s. One thread at a time may use it."""

    def __init__(self, link: Link, patience_s: float = RPC_TIMEOUT_S, *, as_owner: bool = False) -> None:
        """It asks as the link's account, or with `as_owner` as the link's owner, whom an admin may stand in for."""
        self.listeners = 0  # How many heard the last question.
        self._link, self._patience_s = link, patience_s
        self._keys = link.keys if as_owner else Keys(link.keys.cluster, link.keys.database, link.keys.account)
        self._channel = self._keys.own_channel("answers", token_hex(8))
        self._answers: Subscription | None = None
        self._asked = 0

    def close(self) -> None:
        if self._answers:
            self._answers.close()
        self._answers = None

    def ask(self, name: str, question: RpcRequest) -> RpcResponse:
        """Ask until `name` answers, or raise `NoAnswer` once the patience is spent.

        An outage of Redis is waited out however long it lasts, and `name` then gets time to reconnect.
        """
        give_up_at = time.monotonic() + self._patience_s
        while True:
            try:
                if answer := self.ask_once(name, question):
                    break
            except redis.RedisError as error:
                self.close()
                Retrier(self._link).wait_out(error)
                give_up_at = time.monotonic() + RPC_TIMEOUT_S
            if time.monotonic() >= give_up_at:
                raise NoAnswer(f"The files are kept by {name}, which doesn't answer. Start its worker to read them.")
            time.sleep(RETRY_S)
        if "error" in answer.fields:
            raise NoAnswer(f"The files are kept by {name}, which can't read them: {answer.fields['error']}")
        return answer

    def ask_once(self, name: str, question: RpcRequest, besides: int = 0) -> RpcResponse | None:
        """Ask, and return None if no answer comes. `besides` counts the listeners that are known not to answer."""
        if not self._answers:
            self._answers = Subscription(self._link, self._channel)
        self._asked += 1
        message = orjson.dumps(question | {"number": self._asked, "reply": self._channel})
        self.listeners = self._link.call("PUBLISH", self._keys.own_channel("questions", name), message)
        if self.listeners <= besides:
            return None
        give_up_at = time.monotonic() + ANSWER_S
        while (left_s := give_up_at - time.monotonic()) > 0:
            if received := self._answers.receive(left_s):
                header, _, data = received.data.partition(b"\n")
                if (fields := orjson.loads(header))["number"] == self._asked:
                    return RpcResponse(fields, data)
        return None
