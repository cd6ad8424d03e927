"""The formats in which a node takes data from users: contexts, calls, and what their processes answer.

A node worker may be root, and a user may write any bytes. So it never reads these with marshal, which trusts its
input, and each is checked against its type. A reader raises `ValueError` for whatever isn't as it should be.
"""

import json
import marshal
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec

from ....events import limits
from .wire import Call, Context, Failure

T = TypeVar("T")

_Name = Annotated[str, msgspec.Meta(max_length=limits.NAME_LENGTH)]
_Outcome = tuple[_Name | None, bytes, Annotated[float, msgspec.Meta(ge=0, le=limits.DURATION_S)]]  # A `CallOutcome`.

ActorCallEntry = tuple[_Name, int, Call]  # A client, its number for the call, and the call.

encode_for_node = msgspec.msgpack.Encoder(enc_hook=bytes).encode  # The hook is for `Held` bytes.

read_call_answer = msgspec.msgpack.Decoder(tuple[_Outcome, bool]).decode  # With whether it left processes running.
read_actor_answer = msgspec.msgpack.Decoder(tuple[_Outcome, int] | None).decode  # See `call_process.actors.NodeLine`.
read_actor_call = msgspec.msgpack.Decoder(ActorCallEntry).decode
read_failure = msgspec.msgpack.Decoder(Failure).decode
_read_payload = msgspec.msgpack.Decoder(tuple[list[bytes], list[int], list[bytes]]).decode


def encode_failure(summary: str, traceback: str, exception: bytes | None) -> bytes:
    """An error's text can hold a file name that isn't UTF-8."""
    texts = (text.encode(errors="backslashreplace").decode() for text in (summary, traceback))
    return encode_for_node([*texts, exception])


def encode_payload(calls: list[Call]) -> bytes:
    """A function that many of the calls have is written once."""
    places: dict[bytes, int] = {}
    chosen = [places.setdefault(function, len(places)) for function, _ in calls]
    return encode_for_node((list(places), chosen, [arguments for _, arguments in calls]))


def read_payload(stored: bytes) -> list[Call]:
    functions, chosen, arguments = _read_payload(stored)
    try:
        return list(zip(map(functions.__getitem__, chosen), arguments, strict=True))
    except IndexError:
        raise ValueError("A call has no function.") from None


def encode_context(context: Context) -> bytes:
    return json.dumps(context).encode()  # Unlike the other encoders, this one keeps paths that aren't UTF-8.


def read_context(stored: bytes) -> Context:
    try:
        return msgspec.convert(json.loads(stored), Context)
    except RecursionError:
        raise ValueError("It nests too deep.") from None


def read_stored(read: Callable[[bytes], T], stored: bytes, owner: str | None) -> T:
    """Read what lies in Redis, where cohortq 0.1 may have left it in marshal's format. Its work has no owner."""
    try:
        return read(stored)
    except ValueError:
        if owner:
            raise
    try:
        earlier: Any = marshal.loads(stored)
        return Context(*earlier) if read is read_context else earlier  # type: ignore[return-value]
    except (TypeError, EOFError) as error:
        raise ValueError(error) from None
