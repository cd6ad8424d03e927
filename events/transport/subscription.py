"""Listening to Pub/Sub channels. A subscriber only reads, so it has to ping to tell a quiet line from a dead one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple, Self

import redis

from .connection import LONGEST_BLOCK_S, SILENCE_S, Link
from .retry import Retrier, explained, is_denial, passes


class Published(NamedTuple):
    channel: bytes
    data: bytes


class Subscription:
    """One connection's subscription to some channels. Nothing that is published after it is made is missed.

    Its methods raise `redis.TimeoutError` if the server leaves a ping unanswered for `silence_s`. After any error,
    close it and make a new one. One thread at a time may use it.
    """

    def __init__(
        self, link: Link, *channels: str | bytes, pattern: str | None = None, silence_s: float = SILENCE_S
    ) -> None:
        self._pubsub: Any = link.redis.pubsub()
        self._silence_s = silence_s
        self._unread: deque[Published] = deque()
        self._heard_at = time.monotonic()
        try:
            self._pubsub.subscribe(*channels)
            self._read_until("subscribe")
            self.has_pattern = pattern is not None and self._add_pattern(pattern)
        except BaseException:
            self.close()
            raise

    def _add_pattern(self, pattern: str) -> bool:
        """False if Redis denies it, as it does unless the user may use all channels. Only shared clusters need one."""
        try:
            self._pubsub.psubscribe(pattern)
            self._read_until("psubscribe")
        except redis.exceptions.NoPermissionError:
            return False
        return True

    def close(self) -> None:
        self._pubsub.close()

    def include(self, channel: str, wanted: bool) -> None:
        """Subscribe to one more channel, or leave it, unless that is so already."""
        if wanted != (channel.encode() in self._pubsub.channels):
            (self._pubsub.subscribe if wanted else self._pubsub.unsubscribe)(channel)
            self._read_until("subscribe" if wanted else "unsubscribe")

    def receive(self, timeout_s: float) -> Published | None:
        """The next message, or None if there is none within `timeout_s`. It may also return None sooner."""
        if not self._unread:
            self._read(min(timeout_s, LONGEST_BLOCK_S))
            if time.monotonic() - self._heard_at >= LONGEST_BLOCK_S:
                self._ping()
        return self._unread.popleft() if self._unread else None

    def drain(self) -> list[Published]:
        """All that was published before this call, as the answer to a ping comes after it."""
        self._ping()
        messages, self._unread = list(self._unread), deque()
        return messages

    def _ping(self) -> None:
        self._pubsub.ping()
        try:
            self._read_until("pong")
        except redis.ResponseError as error:
            # A server that is busy or can't write answers with an error, and keeps the subscription.
            if not passes(error):
                raise
            self._heard_at = time.monotonic()

    def _read_until(self, wanted_type: str) -> None:
        while (found_type := self._read(self._silence_s)) != wanted_type:
            if found_type is None:
                raise redis.TimeoutError(f"A subscription got no answer for {self._silence_s:g} s")

    def _read(self, timeout_s: float) -> str | None:
        """Read one reply, keep it if it is a message, and return its type."""
        if not (reply := self._pubsub.get_message(timeout=timeout_s)):
            return None
        self._heard_at = time.monotonic()
        if reply["type"] in ("message", "pmessage"):
            self._unread.append(Published(reply["channel"], reply["data"]))
        return str(reply["type"])


class Subscriber:
    """While entered, a thread stays subscribed to a channel and a pattern, and calls `take_turn` again and again.

    After an error it subscribes anew, through any outage, and what was published meanwhile is lost. Entering waits for
    the first try, and raises if Redis denies our user the channel.
    """

    def __init__(
        self, link: Link, channel: str, take_turn: Callable[[Subscription], None], pattern: str | None = None
    ) -> None:
        self._link, self._channel, self._take_turn, self._pattern = link, channel, take_turn, pattern
        self._tried = threading.Event()
        self._leaving = threading.Event()
        self._denial: Exception | None = None
        self._thread = threading.Thread(target=self._stay_subscribed, name=f"subscriber of {channel}", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self._tried.wait()
        if self._denial:
            raise explained(self._denial, self._link)
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()

    def _stay_subscribed(self) -> None:
        retrier = Retrier(self._link, background=True, stop=self._leaving)
        while not self._leaving.is_set():
            try:
                with closing(Subscription(self._link, self._channel, pattern=self._pattern)) as subscription:
                    self._tried.set()
                    while not self._leaving.is_set():
                        self._take_turn(subscription)
            except redis.RedisError as error:
                if is_denial(error) and not self._tried.is_set():
                    self._denial = error
                    self._leaving.set()
                self._tried.set()
                retrier.wait_out(error)
