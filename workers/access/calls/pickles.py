"""Pickling, with errors that say what couldn't be pickled or loaded, and where."""

import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from . import definitions
from .module_objects import METHOD_TYPES, by_reference, home_of, load_module_object
from .wire import PICKLE_BYTES

_CACHED_FUNCTION = type(cache(abs))
_SCALARS = frozenset({type(None), bool, int, float})  # Making our pickler costs far more than pickling one of these.


class Unpicklable(pickle.PicklingError, TypeError):
    """A function, argument or result can't be pickled, or is too large."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Cloudpickle, with the rules of `module_objects` and `definitions` for what it sends by value."""

    # Marshalled code keeps its file's name, which tracebacks need and cloudpickle drops.
    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
    )

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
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
        else:
            attributes = _values_by_reference(attributes) | ({"__qualname__": name} if name else {})
        return make, arguments, (fill, (attributes, slots), name), None, None, definitions.fill_in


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


def dumps(value: object, what: str) -> bytes:
    if type(value) in _SCALARS:
        return pickle.dumps(value)
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except Exception as error:
        raise Unpicklable(f"{what} can't be pickled: {error}") from error
    check_size(len(pickled := file.getvalue()), what)
    return pickled


def dumps_arguments(args: Sequence[object], kwargs: Mapping[str, object], callee: str) -> bytes:
    try:
        return dumps((args, kwargs), f"The arguments of {callee}")
    except Unpicklable:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            dumps(value, f"Argument {name!r} of {callee}, a {type(value).__name__},")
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


def check_size(size_bytes: int, what: str) -> None:
    if size_bytes > PICKLE_BYTES:
        raise Unpicklable(
            f"{what} would take {size_bytes:,} bytes, and the limit is {PICKLE_BYTES:,}. Pass a file's path instead."
        )


def loads(pickled: bytes, what: str, where: str) -> Any:
    """The object in a function's, arguments' or result's bytes: a pickle, or an outline (see `values.references`)."""
    try:
        return pickle.loads(pickled)
    except ImportError as error:
        advice = "Install it there, or put it in a folder of sys.path that both machines share."
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        raise kind(f"{what} can't be imported {where}: {error}. {advice}", name=error.name) from error
    except Exception as error:
        raise pickle.UnpicklingError(f"{what} can't be unpickled {where}: {type(error).__name__}: {error}") from error


class Value:
    """An object that is pickled already. Wherever it is in a call's arguments, the call gets that object."""

    def __init__(self, body: bytes) -> None:
        self.body = body  # A pickle or an outline, such as a call returned.

    def __reduce__(self) -> tuple[Any, ...]:
        return loads, (self.body, "A value", "by the call")


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))
