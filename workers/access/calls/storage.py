"""Where calls and their results are kept in Redis, among their owner's keys. None of it is in the log.

A client deletes what it no longer needs, and renews the rest. So what a killed client leaves expires after `KEPT_S`.
Large functions, arguments and results are not here: see `values`.
"""

from itertools import chain

from ....events.errors import Refused
from ....events.transport.connection import SILENCE_S, Command, Link, checked
from ....events.transport.keys import Keys
from ....events.transport.retry import explained
from ....events.transport.slices import SLICE_BYTES, in_bounded_runs
from ....events.transport.streams import FULL, MAILBOX_TTL_S
from .from_users import encode_failure
from .wire import CallResult, pack, unpack

KEPT_S = MAILBOX_TTL_S
IN_RESULTS = b"\0kept"  # No pickle is this.
_WRITTEN_TWICE_BYTES = 4096  # For a larger result, that costs more than one more read by its client.
TINY_RESULT_BYTES = 1024  # Hardly larger than the failure that would replace it.


def payload_key(keys: Keys, name: str) -> str:
    """A list of calls, by task index. An actor's has one: its class and that class's arguments."""
    return keys.own("python", "payload", name)


def context_key(keys: Keys, name: str) -> str:
    """A `Context`. Detached work has one of its own, named as its payload is."""
    return keys.own("python", "context", name)


def calls_key(keys: Keys, payload: str) -> str:
    """A stream of the unanswered calls to an actor. An entry's `call` is an `ActorCallEntry`."""
    return keys.own("python", "calls", payload)


def results_key(keys: Keys, payload: str) -> str:
    """A hash of what a payload's calls returned, by index, for the calls that have those as inputs."""
    return keys.own("python", "results", payload)


def storing_single(keys: Keys, name: str, result: bytes) -> list[Command]:
    """The commands that store a result under its `inputs.single_name`."""
    return [("HSET", key := results_key(keys, name), 0, result), ("EXPIRE", key, KEPT_S)]


def keeping(keys: Keys, client: str, results: list[CallResult]) -> list[Command]:
    """The commands that store calls' results as inputs, and then their `delivery`.

    A call that needs one may be on its way, so each is stored. One that is too large to write twice is delivered as
    `IN_RESULTS`.
    """
    returned: dict[str, list[tuple[int, bytes]]] = {}
    for payload, number, fate, body in results:
        if fate == "returned":
            returned.setdefault(payload, []).append((number, body))
    commands: list[Command] = []
    for payload, pairs in returned.items():
        key, runs = results_key(keys, payload), in_bounded_runs(pairs, [len(body) for _, body in pairs])
        commands += *(("HSET", key, *chain.from_iterable(run)) for run, _ in runs), ("EXPIRE", key, KEPT_S)
    delivered = [
        (*each[:3], IN_RESULTS) if len(each[3]) > _WRITTEN_TWICE_BYTES and each[2] == "returned" else each
        for each in results
    ]
    return commands + delivery(keys, client, delivered)


def fetch_kept(link: Link, results: list[CallResult]) -> list[CallResult]:
    """Delivered results, with what was stored in the place of each `IN_RESULTS`."""
    if not (kept := [(payload, number) for payload, number, _, body in results if body == IN_RESULTS]):
        return results
    reads = [("HGET", results_key(link.keys, payload), number) for payload, number in kept]
    bodies = dict(zip(kept, checked(link.exchange(reads, SILENCE_S)), strict=True))

    def fetched(payload: str, number: int) -> CallResult:
        if body := bodies[payload, number]:
            return payload, number, "returned", body
        return payload, number, "raised", undeliverable(Refused(FULL if body == b"" else "Redis has lost it."))

    return [fetched(*each[:2]) if each[3] == IN_RESULTS else each for each in results]


def keys_of(keys: Keys, payload: str) -> list[str]:
    """All that can be deleted once a workload has ended, but for its results, which other calls may still need."""
    return [payload_key(keys, payload), context_key(keys, payload), calls_key(keys, payload)]


def delivery(keys: Keys, client: str, results: list[CallResult]) -> list[Command]:
    """The commands that send results to a client, each of about a slice at most.

    Results share the scheduler's stream to a client, so they arrive ahead of the news that their tasks ended.
    """
    mailbox = keys.mailbox(client)
    return [*(("XADD", mailbox, "*", "results", entry) for entry in _entries(results)), ("EXPIRE", mailbox, KEPT_S)]


def _entries(results: list[CallResult]) -> list[bytes]:
    if len(packed := pack(results)) <= SLICE_BYTES or not (half := len(results) // 2):
        return [packed]
    return _entries(results[:half]) + _entries(results[half:])


def undeliverable(cause: Exception) -> bytes:
    """An encoded `Failure`, to send in place of a result that can't reach its client."""
    return encode_failure(f"The call ran, but its result couldn't be delivered. {explained(cause)}", "", None)


def without_bulk(command: Command, cause: Exception) -> Command:
    """The command as it is, unless it is a `delivery` or a `keeping`: then failures replace all but tiny results."""
    if command[0] == "HSET":
        return tuple(b"" if isinstance(word, bytes) and len(word) > TINY_RESULT_BYTES else word for word in command)
    if tuple(command[2:4]) != ("*", "results"):
        return command
    results = [
        (payload, number, "raised", undeliverable(cause))
        if len(body) > TINY_RESULT_BYTES
        else (payload, number, fate, body)
        for payload, number, fate, body in unpack(command[4])
    ]
    return *command[:4], pack(results)
