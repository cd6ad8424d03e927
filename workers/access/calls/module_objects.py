"""Referring to the objects of imported modules by name, where pickle would copy them.

After `from random import uniform`, a script's global is a method of the module's one generator. A copy of it would give
every call the same numbers. So such a global is sent as its module and name, and a node uses its own module's object.
"""

import dis
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle

METHOD_TYPES = (MethodType, BuiltinFunctionType)
SETTINGS_ITEMS = 10_000  # Plain data with more items than this is a table, not settings.

_NOT_LIBRARIES = ("__main__", "__mp_main__", *sys.builtin_module_names)

_homes: dict[int, tuple[str, str]] = {}  # By an object's id, the first module that held it, and its name there.
_indexed_modules: set[str] = set()
_module_count = 0
_applied_settings: dict[tuple[str, str], bytes] = {}


class Reference(NamedTuple):
    """Unpickles as the result of `load(*arguments)`."""

    load: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load, self.arguments


def by_reference(value: object) -> object:
    """What to pickle in place of a function's global: a `Reference` if it belongs to a module, or else the value."""
    if isinstance(value, METHOD_TYPES):
        if isinstance(owner := by_reference(value.__self__), Reference) and not home_of(value):
            return Reference(getattr, (owner, value.__name__))
        return value  # The pickler looks up methods itself, wherever they occur.
    if _can_have_state(value) and (home := home_of(value)):
        return Reference(load_module_object, (*home, _pickled_settings(value)))
    return value


def load_module_object(module: str, name: str, settings: bytes | None = None) -> object:
    """This process's own object of that name, with what the client has set in it.

    Each version of the settings is applied once, so what calls change in the object lasts, as in a forked process.
    Pickles in Redis refer to this function by its name.
    """
    own = getattr(import_module(module), name)
    if settings and _applied_settings.get((module, name)) != settings:
        _applied_settings[module, name] = settings
        if settings != _pickled_settings(own):
            _overwrite(own, pickle.loads(settings))
    return own


def home_of(value: object) -> tuple[str, str] | None:
    """The module whose import makes this object, and the object's name in it."""
    if len(sys.modules) != _module_count:
        _index_new_modules()
    if not (home := _homes.get(id(value))):
        return None
    module, name = home
    if _namespace(module).get(name) is not value:
        return None
    if any(f"{module}.".startswith(f"{copied}.") for copied in cloudpickle.list_registry_pickle_by_value()):
        return None
    return home if _is_made_on_import(module, name) else None


def _index_new_modules() -> None:
    global _module_count
    modules = list(sys.modules)
    for module in modules:
        if module not in _indexed_modules and module not in _NOT_LIBRARIES:
            for name, value in _namespace(module).copy().items():
                earlier = _homes.get(id(value))
                if not earlier or _namespace(earlier[0]).get(earlier[1]) is not value:  # Python uses ids again.
                    _homes[id(value)] = module, name
            _indexed_modules.add(module)
    _module_count = len(modules)


def _namespace(module: str) -> dict[str, Any]:
    with suppress(AttributeError):
        namespace: dict[str, Any] = object.__getattribute__(sys.modules.get(module), "__dict__")  # Stays lazy if it is.
        return namespace
    return {}


def _is_made_on_import(module: str, name: str) -> bool:
    """False for what was put into the module later, such as in place of `model = None`. A node wouldn't have that."""
    loader = _namespace(module).get("__loader__")
    return isinstance(loader, ExtensionFileLoader) or name in _names_assigned_by(module)


@cache
def _names_assigned_by(module: str) -> frozenset[str]:
    """The names to which the module's top-level code assigns something other than a constant."""
    try:
        code: CodeType = _namespace(module)["__loader__"].get_code(module)
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    except Exception:  # It has no code that can be read.
        return frozenset()
    return frozenset(
        step.argval
        for before, step in pairwise(steps)
        if step.opname in ("STORE_NAME", "STORE_GLOBAL") and before.opname != "LOAD_CONST"
    )


def _can_have_state(value: object) -> bool:
    if isinstance(value, FunctionType):  # Pickle can name any function but a lambda or a closure.
        return "<" in value.__code__.co_qualname and value.__globals__.get("__name__") != "__main__"
    return not (isinstance(value, type | ModuleType) or _is_immutable(value) or type(value).__module__ == "__main__")


def _is_immutable(value: object) -> bool:
    """Whether it hashes by its value, as numbers, strings, paths and dates do."""
    hashing: object = type(value).__hash__
    return hashing is not None and hashing is not object.__hash__


def _pickled_settings(value: object) -> bytes | None:
    """Its pickle, if it is plain data: a script's `config["rate"] = 2` must reach its calls."""
    parts = [value]
    for part in parts:
        if (inside := _contents(part)) is None or len(parts) + len(inside) > SETTINGS_ITEMS:
            return None
        parts += inside
    with suppress(Exception):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return None


def _contents(part: Any) -> list[object] | None:
    """What a piece of plain data holds. None for anything else, and for what only the script defines."""
    kind: Any = type(part)
    if "__main__" in (kind.__module__, isinstance(part, type | FunctionType) and part.__module__):
        return None
    if isinstance(part, dict | list | set | tuple):
        return None if len(part) > SETTINGS_ITEMS else list(part.values() if isinstance(part, dict) else part)
    if isinstance(part, type | FunctionType) or part is None or _is_immutable(part):
        return []
    if kind is SimpleNamespace or (kind.__reduce__ is object.__reduce__ and hasattr(part, "__dict__")):
        return list(vars(part).values())
    return None


def _overwrite(own: Any, settings: Any) -> None:
    """Change the object in place, as the module's own functions refer to it too."""
    if isinstance(own, list):
        own[:] = settings
    elif isinstance(own, dict | set):
        own.clear()
        own.update(settings)
    if hasattr(own, "__dict__"):
        vars(own).update(vars(settings))
