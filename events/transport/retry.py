"""The one policy for Redis's errors: which of them pass, how those are waited out, and what the operator is told.

An error *passes* if the same command can succeed later with no change on our side: the server is away, loading, busy,
full, unable to write, or being replaced by a replica. A long-lived loop waits those out with a `Retrier`. A command
that must not wait reports them with `reporting_errors`. A right that our Redis user lacks never passes.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any, TypeVar

import redis
from redis.exceptions import (
    AskError,
    ClusterCrossSlotError,
    ClusterDownError,
    MasterDownError,
    NoPermissionError,
    TryAgainError,
)

from .. import limits
from ..errors import CohortqError, Refused, Unreachable
from .connection import SOCKET_TIMEOUT_S, Link
from .sign_in import AccountAway
from .urls import redacted

T = TypeVar("T")

RETRY_S = 0.2
_SAME_OUTAGE_S = SOCKET_TIMEOUT_S + 5  # A cause that comes again within this time is not told again.

IN_CLUSTER_MODE = "is part of a Redis Cluster, which cohortq can't use. Use one server, or Sentinel."
_OUT_OF_REACH = "is out of reach"
# The codes of the error replies that pass, and what each says of the server.
_PASSING = {
    "LOADING": "is loading its data",
    "BUSY": "is busy with a script",
    "OOM": "is out of memory",
    "MISCONF": "can't write to its disk",
    "NOREPLICAS": "has too few replicas to take writes",
    "READONLY": "is a replica, which takes no writes",
    "MASTERDOWN": "is a replica that has lost its primary",
    "UNBLOCKED": "interrupted a read",
    "TRYAGAIN": "asks to be tried again",
}
# redis-py takes these codes out of an error's text, and gives the error a class instead.
_CODES_OF_CLASSES: dict[type[Exception], str] = {
    redis.BusyLoadingError: "LOADING",
    redis.OutOfMemoryError: "OOM",
    redis.ReadOnlyError: "READONLY",
    MasterDownError: "MASTERDOWN",
    TryAgainError: "TRYAGAIN",
    NoPermissionError: "NOPERM",
}
_WRAPPERS = re.compile(
    r"(?s)^.* of pipeline caused error: |^Transaction discarded because of: | script: (\w+, )?on @user_script:\d+\.$"
)
_DENIED_IN_SCRIPT = "ACL failure in script", "The user executing the script can't"
_RIGHTS_OF_ACCOUNT = (
    "An account may read the log and the views, use its own keys, and add to its own inbox while that holds under "
    f"{limits.INBOX_BYTES >> 20} MiB that the scheduler hasn't read."
)

logger = logging.getLogger("cohortq")


class Retrier:
    """Waits out errors for one loop: `with retrier:` swallows an error that passes, after a pause.

    The operator is told the cause and `meanwhile` once for each outage, however many threads meet it. With no
    `meanwhile`, an outage is not told. Errors of the classes in `also` count as outages. Any other is raised, except
    in a `background` thread: that has nobody to raise to, so it tells of any error of Redis and tries again.
    """

    def __init__(
        self,
        link: Link,
        meanwhile: str = "",
        *,
        also: tuple[type[Exception], ...] = (),
        background: bool = False,
        stop: threading.Event | None = None,
    ) -> None:
        self._link, self._meanwhile, self._also, self._background = link, meanwhile, also, background
        self._stop = stop or threading.Event()  # Once it is set, nothing is told and no pause is made.

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not (isinstance(error, Exception) and isinstance(error, (redis.RedisError, *self._also))):
            return False
        self.wait_out(error)
        return True

    def until_done(self, act: Callable[[], T]) -> T:
        """Call `act`, which must be safe to repeat, until it returns."""
        while True:
            with self:
                return act()

    def wait_out(self, error: Exception) -> None:
        """Pause before the next try, or raise if this error is not one to wait out."""
        state = _passing_state(error)
        is_expected = isinstance(error, self._also) and not (is_denial(error) or _is_of_cluster_mode(error))
        if not (state or is_expected or self._background):
            raise explained(error, self._link) from error
        if (self._meanwhile or not (state or is_expected)) and not self._stop.is_set():
            told = str(explained(error, self._link if is_denial(error) else None))
            self._tell_once(state or told, f"{told} {self._meanwhile}".rstrip())
        if isinstance(error, redis.TimeoutError):
            # Whatever silenced this connection has probably silenced the idle ones, and each would cost a timeout.
            self._link.redis.connection_pool.disconnect(inuse_connections=False)
        self._stop.wait(RETRY_S)

    def _tell_once(self, cause: str, text: str) -> None:
        now, troubles = time.monotonic(), self._link.troubles
        last_met_at, troubles[cause] = troubles.get(cause, -inf), now
        if now - last_met_at > _SAME_OUTAGE_S:
            logger.warning("%s", text)


@contextmanager
def reporting_errors(link: Link) -> Iterator[None]:
    """For a command that must not wait: an error of Redis is raised as `Unreachable` or `Refused`, with its cause."""
    try:
        yield
    except redis.RedisError as error:
        raise explained(error, link) from None


def first_contact(link: Link, act: Callable[[], T], patience_s: float = inf) -> T:
    """Call `act`, which is a process's first use of Redis.

    A server that answers with a passing error is waited for. One that doesn't answer raises `Unreachable` at once, as
    its address may be mistyped, unless sentinels know it: then a replica is about to take over.
    """
    give_up_at, retrier = time.monotonic() + patience_s, Retrier(link, "Waiting for it.")
    while True:
        try:
            return act()
        except redis.RedisError as error:
            is_expected_back = isinstance(error, AccountAway) or link.is_known_to_sentinels
            may_be_mistyped = _passing_state(error) == _OUT_OF_REACH and not is_expected_back
            if may_be_mistyped or time.monotonic() >= give_up_at:
                raise explained(error, link) from None
            retrier.wait_out(error)


def raise_passing(replies: list[Any]) -> list[Any]:
    """Raise the first of these replies that is a passing error. A script meets those only as it runs."""
    for reply in replies:
        if isinstance(reply, Exception) and passes(reply):
            raise reply
    return replies


def passes(error: Exception) -> bool:
    return _passing_state(error) is not None


def is_full(error: Exception) -> bool:
    return _code(error) == "OOM"


def is_denial(error: Exception) -> bool:
    """Whether Redis refused our password, or our user lacks a right."""
    return isinstance(error, redis.AuthenticationError) or _code(error) == "NOPERM"


def explained(error: Exception, link: Link | None = None) -> CohortqError:
    """The error as a user should read it. With a link, it names the server, and says what to do about a denial."""
    server, said = f"Redis at {redacted(link.url)}" if link else "Redis", _reply(error).rstrip(".")
    if not isinstance(error, redis.RedisError):
        return error if isinstance(error, CohortqError) else CohortqError(f"{said[:1].upper()}{said[1:]}.")
    if state := _OUT_OF_REACH if isinstance(error, redis.AuthenticationError) else _passing_state(error):
        return Unreachable(f"{server} {state}: {said}.")
    if is_denial(error) and link and link.keys.account:
        return Refused(f"Redis denies {link.keys.account} this: {said}. {_RIGHTS_OF_ACCOUNT}")
    if is_denial(error):
        return Refused(f"{server} denies this user {_lacking_right(said)}." if link else f"Redis denies this: {said}.")
    if _is_of_cluster_mode(error):
        return Refused(f"{server} {IN_CLUSTER_MODE}")
    return CohortqError(f"{server} failed: {said}.")


def _is_of_cluster_mode(error: Exception) -> bool:
    return isinstance(error, AskError | ClusterCrossSlotError | ClusterDownError) or "in cluster mode" in str(error)


def _passing_state(error: Exception) -> str | None:
    """What a passing error says of the server. None for any other error."""
    if code := _code(error):
        return _PASSING.get(code)
    is_lost = isinstance(error, redis.ConnectionError | redis.TimeoutError)
    return _OUT_OF_REACH if is_lost and not isinstance(error, redis.AuthenticationError) else None


def _code(error: Exception) -> str | None:
    """The code of an error reply, also of one that came from inside a script, a transaction or a pipeline."""
    if code := _CODES_OF_CLASSES.get(type(error)):
        return code
    if not isinstance(error, redis.ResponseError):
        return None
    reply = _reply(error)
    return "NOPERM" if reply.startswith(_DENIED_IN_SCRIPT) else reply.partition(" ")[0]


def _reply(error: Exception) -> str:
    return _WRAPPERS.sub("", str(error))


def _lacking_right(reply: str) -> str:
    if command := re.search(r"run the '(\S+)' command", reply):
        return f"the command {command[1].upper().replace('|', ' ')}. Add +{command[1]} to the user's ACL"
    if "channel" in reply:
        return "Pub/Sub channels. Add &cohortq:* to the user's ACL, and for RQ also &rq:* and &__keyspace@*"
    if "key" in reply:
        return "keys. Add ~cohortq:* to the user's ACL, and for RQ also ~rq:*"
    return f"a command that a script runs. Redis's ACL LOG names it: {reply}"
