"""How a call gets its *inputs*: the results of the futures among its arguments.

Each future is pickled as its position in a list of inputs, which travels with the pickled arguments. An input is the
result itself if the client had that, and else its name. By that name the node finds the result in Redis, or the call
process finds it among those of the same lease.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from ....events.errors import CohortqError
from ..values.outlines import Store
from . import pickles
from .from_users import encode_for_node
from .wire import Call

ResultName = tuple[str, int]  # The name of a payload and the index of a call in it, or a `single_name` and 0.
Input = bytes | ResultName

INPUTS_MARK = b"\0inputs:"  # No pickle or outline starts so.
# What a client sends after a call to an actor, under the same number, to have its result stored as an input.
KEEP_RESULT: Call = b"", b"keep"

_read_inputs = msgspec.msgpack.Decoder(tuple[list[Input], bytes]).decode


class _Pickling(threading.local):
    """What the arguments that this thread is pickling or loading refer to."""

    futures: dict[Any, int] | None = None  # Each with its position.
    values: Sequence[object] = ()


_pickling = _Pickling()


def dumps_with_futures(
    args: Sequence[object], kwargs: Mapping[str, object], callee: str, store: Store
) -> tuple[bytes, list[Any]]:
    """Pickle arguments, and list the futures in them. If there are any, the pickle needs `with_inputs`."""
    futures: dict[Any, int] = {}
    _pickling.futures = futures
    try:
        return pickles.dumps_arguments(args, kwargs, callee, store), [*futures]
    finally:
        _pickling.futures = None


def reduce_future(future: object) -> tuple[Callable[[int], object], tuple[int]]:
    """What a future is pickled as."""
    if (futures := _pickling.futures) is None:
        raise TypeError("a future can only be among the arguments of a call. Pass it as one, or use its result()")
    return _input_at, (futures.setdefault(future, len(futures)),)


def _input_at(position: int) -> object:
    return _pickling.values[position]


def with_inputs(arguments: bytes, inputs: Sequence[Input]) -> bytes:
    return INPUTS_MARK + encode_for_node((inputs, arguments))


def split_inputs(arguments: bytes) -> tuple[list[Input], bytes]:
    """Undo `with_inputs`. A node may read a user's bytes with this: what it can't read has no inputs."""
    try:
        return _read_inputs(arguments[len(INPUTS_MARK) :]) if arguments.startswith(INPUTS_MARK) else ([], arguments)
    except ValueError:
        return [], arguments


def single_name(actor: str, client: str, number: int) -> str:
    """The name of one result that is no task's. `actor` is the payload of the actor whose node stores it, if any."""
    return f"{actor}/{client}/{number}"


def actor_in(name: str) -> str | None:
    """The `actor` of a `single_name`. None for any other name."""
    return name.partition("/")[0] if "/" in name else None


def named_inputs(arguments: bytes) -> list[ResultName]:
    return [each for each in split_inputs(arguments)[0] if isinstance(each, tuple)]


def last_word(inputs: Sequence[Input]) -> Call:
    """What a client sends after a call to an actor, under the same number, once that call's wait is over.

    It has no method, and its inputs replace those of the call. With none, one has failed, and the call must not run.
    """
    return b"", with_inputs(b"", inputs)


def filled_in(arguments: bytes, find: Callable[[ResultName], bytes | None]) -> bytes:
    """The arguments, with each result that can be found in the place of its name."""
    inputs, pickled = split_inputs(arguments)
    filled = [each if isinstance(each, bytes) else find(each) or each for each in inputs]
    return with_inputs(pickled, filled) if inputs else arguments


def loads_with_inputs(arguments: bytes, what: str, where: str) -> Any:
    """Load arguments, with the value of each input in the place of its future."""
    if not arguments.startswith(INPUTS_MARK):
        return pickles.loads(arguments, what, where)
    inputs, pickled = split_inputs(arguments)
    results = [each for each in inputs if isinstance(each, bytes)]
    if len(results) < len(inputs):
        raise CohortqError(f"{what} is the result of a call that succeeded, but Redis was full, or has lost it.")
    _pickling.values = [pickles.loads(result, what, where) for result in results]
    try:
        return pickles.loads(pickled, what, where)
    finally:
        _pickling.values = ()
