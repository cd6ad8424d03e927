"""Pickling, with errors that say what couldn't be pickled or loaded, and where."""

import io
import marshal
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import cloudpickle

from .wire import PICKLE_BYTES


class Unpicklable(pickle.PicklingError, TypeError):
    """A function, argument or result can't be pickled, or is too large."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Code keeps its file's name, for tracebacks. Plain cloudpickle drops it."""

    dispatch_table = cloudpickle.Pickler.dispatch_table.new_child(
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
    )


def dumps(value: object, what: str) -> bytes:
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
    """Pickle calls a class with the exception's `args`, which fails or garbles it where `__init__` takes others."""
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
    try:
        return pickle.loads(pickled)
    except ImportError as error:
        advice = "Install it there, or put it in a folder of sys.path that both machines share."
        kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
        raise kind(f"{what} can't be imported {where}: {error}. {advice}", name=error.name) from error
    except Exception as error:
        raise pickle.UnpicklingError(f"{what} can't be unpickled {where}: {type(error).__name__}: {error}") from error


def name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))
