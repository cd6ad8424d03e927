"""Pickling a function once for many calls, where that is sure to give the same bytes.

A function of a script or notebook travels by value, with the globals and cells that it uses. Pickling it takes longer
than all else that a short call needs. So its pickle is used again while all of those are the same, immutable objects.
"""

import sys
from collections.abc import Callable
from functools import lru_cache
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any, NamedTuple

import cloudpickle

from ..workers.access.calls import pickles
from ..workers.access.values.outlines import Held, Store

_IMMUTABLE = frozenset((NoneType, bool, int, float, complex, str, bytes, range, ModuleType))
_REMEMBERED = 256
_REMEMBERED_BYTES = 64 << 10

# By a function's code: the objects that its latest pickle depended on, and that pickle.
_latest: dict[CodeType, tuple[list[object], "Pickled"]] = {}


class Pickled(NamedTuple):
    name: str
    body: bytes


def pickled(function: Callable[..., Any], store: Store) -> Pickled:
    """The function's name and pickle, as it is now."""
    captured: list[object] = []
    if not (isinstance(function, FunctionType) and _capture(function, captured)):
        return _pickle(function, store)
    before, known = _latest.get(function.__code__, ((), None))
    if known and len(before) == len(captured) and all(map(is_, before, captured)):
        return known
    fresh = _pickle(function, store)
    is_small = len(fresh.body) <= _REMEMBERED_BYTES and not isinstance(fresh.body, Held)
    if is_small and not cloudpickle.list_registry_pickle_by_value():
        if len(_latest) >= _REMEMBERED:
            _latest.clear()
        _latest[function.__code__] = captured, fresh
    return fresh


def _pickle(function: Callable[..., Any], store: Store) -> Pickled:
    if not callable(function):
        raise TypeError(f"A {type(function).__name__} can't be called. Pass the function, and then its arguments.")
    name = pickles.name_of(function)
    return Pickled(name, pickles.dumps(function, f"The function {name}, or something that it refers to,", store))


def _capture(value: object, captured: list[object]) -> bool:
    """Add to `captured` all that a value's pickle depends on. Returns False if any of that can change in place."""
    if type(value) in _IMMUTABLE or _is_importable(value):
        captured.append(value)
        return True
    if type(value) is tuple:
        captured.append(value)
        return all(_capture(item, captured) for item in value)
    if not isinstance(value, FunctionType) or value.__dict__ or value.__kwdefaults__:
        return False
    if any(value.__code__ is each for each in captured):
        return False  # It is recursive, or one of several closures.
    captured += value.__code__, value.__globals__, value.__qualname__
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:
        return False
    used = map(value.__globals__.get, _names_in(value.__code__))
    return all(_capture(each, captured) for each in (value.__defaults__, *cells, *used))


def _is_importable(value: object) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType)
    if not isinstance(value, FunctionType | type) or value.__module__ == "__main__":
        return False
    return getattr(sys.modules.get(value.__module__), value.__qualname__, None) is value


@lru_cache(_REMEMBERED)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return (*code.co_names, *inner)
