"""Unpickling the functions and classes of a script, so that they behave as they do in the script's own process.

They travel by value, and cloudpickle gives each pickle copies of its own. In a call, they must instead share one set
of globals and be found in `__main__`, which is where `pickle` and `multiprocessing` look for them.

Pickles in Redis refer to the functions of this module by name, so renaming one breaks waiting calls.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from types import FunctionType
from typing import Any, ClassVar

# What a script defines when it is imported anew, as by a spawned process, has this other name for its module.
sys.modules.setdefault("__mp_main__", sys.modules["__main__"])


class Definitions:
    """Collects what the pickles that are loaded inside `with` bring from the script."""

    latest_with_classes: ClassVar["Definitions | None"] = None

    def __init__(self, callee: "Definitions | None" = None, *, shares_globals: bool = False) -> None:
        """For arguments, `callee` has what their function or actor brought, which they use and don't replace."""
        self.callee = callee
        self.by_name: dict[str, Any] = {}
        self.globals: dict[str, Any] = callee.globals if callee and shares_globals else {}
        self.global_names: set[str] = set()
        self.has_classes = False

    def __enter__(self) -> None:
        _loading.set(self)

    def __exit__(self, *_: object) -> None:
        _loading.set(None)

    @property
    def is_intact(self) -> bool:
        """False once other pickles may have replaced the methods of its classes. A process has each class only once."""
        return not self.has_classes or Definitions.latest_with_classes is self

    def inherited(self, name: str | None) -> Any:
        return self.callee.by_name.get(name) if self.callee and name else None


_loading: ContextVar[Definitions | None] = ContextVar("loading", default=None)


def name_in_script(definition: Any) -> str | None:
    """The name under which `pickle` would look for it in `__main__`, if it is there."""
    name: str = definition.__qualname__
    found: object = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return name if found is definition else None


def make_function(make: Callable[..., FunctionType], arguments: tuple[Any, ...], name: str | None) -> FunctionType:
    """Wraps cloudpickle's making of an empty function."""
    code, module_variables, *rest = arguments
    if loading := _loading.get():
        if isinstance(known := loading.inherited(name), FunctionType) and known.__code__ == code:
            return known
        if module_variables.get("__name__") == "__main__":
            loading.globals.update(module_variables)
            module_variables = loading.globals
    return make(code, module_variables, *rest)


def make_cached(function: FunctionType, parameters: dict[str, Any], name: str) -> object:
    """Make a script's function that has `functools.cache` on it, with an empty cache."""
    loading = _loading.get()
    return (loading and loading.inherited(name)) or lru_cache(**parameters)(function)


def set_attributes(definition: object, attributes: dict[str, object]) -> None:
    vars(definition).update(attributes)


def fill_in(definition: object, packed: tuple[Callable[..., object], Any, str | None]) -> None:
    """Wraps cloudpickle's filling in of a function or a class."""
    fill, state, name = packed
    if not (loading := _loading.get()):
        if not name_in_script(definition):  # A class that comes back in a result must keep the script's own methods.
            fill(definition, state)
        return
    if loading.inherited(name) is definition:
        return
    if isinstance(definition, type):
        Definitions.latest_with_classes, loading.has_classes = loading.callee or loading, True
    elif isinstance(definition, FunctionType) and definition.__globals__ is loading.globals:
        brought: dict[str, Any] = state[1]["__globals__"]
        if loading.callee and loading.globals is loading.callee.globals:
            for kept in brought.keys() & loading.callee.global_names:
                del brought[kept]
        loading.global_names.update(brought)
    fill(definition, state)
    if name:
        loading.by_name[name] = definition
