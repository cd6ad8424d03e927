"""Pickling, with errors that say what couldn't be pickled or loaded, and where."""

import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from ....events.errors import CohortqError
from ..values.outlines import Held, Hold, Read, SectionWriter, Store, holds_of, unpickle_outline
from ..values.references import LARGE_BYTES, OUTLINE_MARK, NotStored, ValueLost, full_size
from . import definitions
from .module_objects import METHOD_TYPES, Reference, by_reference, home_of, load_module_object

_CACHED_FUNCTION = type(cache(abs))
_SCALARS = frozenset({type(None), bool, int, float})  # Making our pickler costs far more than pickling one of these.
_MOST_PARTS = 64  # Of one value, that get sections of their own.

node_store: Store | None = None  # In a call process, where it finds large values.


class Unpicklable(pickle.PicklingError, TypeError):
    """A function, argument or result can't be pickled."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle, with the rules of `module_objects` and `definitions` for what it sends by value."""

    # Marshalled code keeps its file's name, which tracebacks need and cloudpickle drops.
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
    )

    store: Store | None = None
    holds: Sequence[Hold] = ()  # Those of the `Value`s that it has met.
    captured: Sequence[dict[str, Any]] = ()  # The globals, defaults and closure of each function that it has met.

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Value and self.can_refer_to(value):
            self.holds = [*self.holds, *holds_of(value.body)]
            return loads, (bytes(value.body), "A value that was put", "by the call")
        if kind in METHOD_TYPES:
            home = None if isinstance(value.__self__, ModuleType | type) else home_of(value)
            return (load_module_object, home) if home else NotImplemented
        if kind is _CACHED_FUNCTION and (cached_name := definitions.name_in_script(value)):
            recipe = value.__wrapped__, value.cache_parameters(), cached_name
            state = definitions.set_attributes, {"__module__": "__main__", "__qualname__": cached_name}, cached_name
            return definitions.make_cached, recipe, state, None, None, definitions.fill_in
        if kind is not FunctionType and not issubclass(kind, type):
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) == 2:  # It is sent by name.
            return reduced
        make, arguments, (attributes, slots), _, _, fill = reduced
        name = definitions.name_in_script(value)
        if kind is FunctionType:
            make, arguments = definitions.make_function, (make, arguments, name)
            slots = _with_references(slots)
            self.captured = (*self.captured, slots) if len(self.captured) < _MOST_PARTS else self.captured
        else:
            attributes = _values_by_reference(attributes) | ({"__qualname__": name} if name else {})
        return make, arguments, (fill, (attributes, slots), name), None, None, definitions.fill_in

    def can_refer_to(self, value: "Value") -> bool:
        return all(hold.store is self.store for hold in holds_of(value.body))


def _with_references(slots: dict[str, Any]) -> dict[str, Any]:
    """A function's globals, defaults and closure, with references in place of the objects of modules."""
    defaults, keyword_defaults, closure = slots["__defaults__"], slots["__kwdefaults__"], slots["__closure__"]
    return slots | {
        "__globals__": _values_by_reference(slots["__globals__"]),
        "__defaults__": defaults and tuple(map(by_reference, defaults)),
        "__kwdefaults__": keyword_defaults and _values_by_reference(keyword_defaults),
        "__closure__": closure and tuple(map(_cell_by_reference, closure)),
    }


def _values_by_reference(variables: dict[str, object]) -> dict[str, object]:
    return {name: by_reference(value) for name, value in variables.items()}


def _cell_by_reference(cell: CellType) -> CellType:
    with suppress(ValueError):  # It is empty.
        if (reference := by_reference(cell.cell_contents)) is not cell.cell_contents:
            return CellType(reference)
    return cell


class _TooLarge(Exception):
    pass


class _SmallFile(list[bytes | memoryview]):
    """Takes a pickler's output, and stops it once that is large, before anything large is copied."""

    room_bytes = LARGE_BYTES

    def write(self, piece: bytes | memoryview) -> None:
        if type(piece) is not bytes:
            piece = pickle.PickleBuffer(piece).raw()
        self.append(piece)
        if len(piece) > self.room_bytes or (len(self) > 1 and sum(map(len, self)) > self.room_bytes):
            raise _TooLarge


def dumps(
    value: object, what: str, store: Store | None = None, parts: Iterable[object] = (), inline_bytes: int | None = None
) -> bytes:
    """A pickle, or if that would be large and there is a store, an outline. It is `Held` if it needs files.

    The `parts` are objects inside the value. Each that is large gets files of its own, which other values can share.
    """
    if type(value) in _SCALARS:
        return pickle.dumps(value)
    pickler = _Pickler(file := _SmallFile())
    pickler.store = store
    if inline_bytes or not store:
        file.room_bytes = inline_bytes or sys.maxsize
    try:
        try:
            pickler.dump(value)
        except _TooLarge:
            assert store
            return _outline(value, store, [*parts, *_parts_of(value, pickler.captured)], file.room_bytes)
    except (NotStored, ValueLost):
        raise
    except Exception as error:
        raise Unpicklable(f"{what} can't be pickled: {error}") from error
    return Held.of(b"".join(file), list(pickler.holds)) if pickler.holds else b"".join(file)


def _outline(value: object, store: Store, parts: list[object], inline_bytes: int) -> Held:
    """One pickler writes the parts and then the value, so an object that occurs in several is still one object."""
    sections = SectionWriter(store, inline_bytes)
    pickler = _Pickler(sections, buffer_callback=sections.stays_in_band)
    pickler.store = store
    data = {id(part): part for part in parts if _may_be_large(part)}
    for each in *list(data.values())[:_MOST_PARTS], value:
        pickler.dump(each)
        sections.end_section()
    return Held.of(sections.outline(), [*sections.holds, *pickler.holds])


def _parts_of(value: object, captured: Iterable[dict[str, Any]]) -> list[object]:
    """What a `partial` binds, and what functions refer to."""
    parts = [*value.args, *value.keywords.values()] if isinstance(value, partial) else []
    for slots in captured:
        parts += *slots["__globals__"].values(), *(slots["__defaults__"] or ())
        parts += (slots["__kwdefaults__"] or {}).values()
        for cell in slots["__closure__"] or ():
            with suppress(ValueError):  # It is empty.
                parts.append(cell.cell_contents)
    return parts


def _may_be_large(part: object) -> bool:
    return type(part) not in _SCALARS and not isinstance(part, FunctionType | type | ModuleType | Reference | Value)


def dumps_arguments(args: Sequence[object], kwargs: Mapping[str, object], callee: str, store: Store) -> bytes:
    try:
        return dumps((args, kwargs), f"The arguments of {callee}", store, (*args, *kwargs.values()) if kwargs else args)
    except Unpicklable:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            dumps(value, f"Argument {name!r} of {callee}, a {type(value).__name__},", store)
        raise


def dumps_exception(error: BaseException) -> bytes:
    """Pickle an exception so that it loads with the same message.

    Pickle rebuilds one by calling its class with its `args`. That fails, or garbles the message, if `__init__` takes
    other arguments, and then the exception is rebuilt without `__init__`.
    """
    with suppress(Exception):
        if str(pickle.loads(pickled := dumps(error, "The exception"))) == str(error):
            return pickled
    return dumps(_WithoutInit(error), "The exception")


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _bare_exception, (type(self._error), self._error.args), vars(self._error)


def _bare_exception(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def loads(pickled: bytes, what: str, where: str, read: Read | None = None) -> Any:
    """The object in a function's, arguments' or result's bytes: a pickle, or an outline (see `values.references`)."""
    try:
        if not pickled.startswith(OUTLINE_MARK):
            return pickle.loads(pickled)
        return unpickle_outline(pickled, read or (lambda file: _store_of(pickled).read(file)))
    except (NotStored, ValueLost):
        raise
    except ImportError as error:
        advice = "Install it there, or put it in a folder of sys.path that both machines share."
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        raise kind(f"{what} can't be imported {where}: {error}. {advice}", name=error.name) from error
    except Exception as error:
        raise pickle.UnpicklingError(f"{what} can't be unpickled {where}: {type(error).__name__}: {error}") from error


def _store_of(outline: bytes) -> Store:
    if holds := holds_of(outline):
        return holds[0].store
    if not node_store:
        raise CohortqError("only a call, or the client that has a large value, can read it")
    return node_store


class Value:
    """An object that is pickled already. Wherever it is in a call's function or arguments, the call gets the object."""

    def __init__(self, body: bytes) -> None:
        self.body = body

    def result(self) -> Any:
        """A copy of the object."""
        return loads(self.body, "A value that was put", "by the client")

    def __reduce__(self) -> tuple[Any, ...]:
        """Anything but its own client gets the object, as it couldn't keep the files from being freed."""
        return reduce_to(self.result())

    def __repr__(self) -> str:
        return f"<cohortq.Value of {full_size(self.body):,} bytes>"


def reduce_to(value: object) -> tuple[Callable[[object], object], tuple[object]]:
    """What a `__reduce__` returns to have its object unpickled as this other one."""
    return _itself, (value,)


def _itself(value: object) -> object:
    return value


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))
