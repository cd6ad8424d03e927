"""Making a call process's `__main__` stand in for the client's script."""

import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any

from ..access.calls import pickles
from ..access.calls.definitions import Definitions
from ..access.calls.inputs import loads_with_inputs
from ..access.values.references import full_size

KEPT_FUNCTIONS_BYTES = 1 << 20  # The latest function is kept whatever its size.

_MAIN_GUARD = re.compile(r"""^if\b.*__name__.*["']__main__["']""", re.MULTILINE)


class Script:
    """Loads functions and arguments, and puts what they bring from the script into `__main__`."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._main = vars(sys.modules["__main__"])
        self._shown: list[str] = []
        self._functions: dict[bytes, tuple[FunctionType | None, Definitions]] = {}
        self._functions_bytes = 0

    def load_function(self, pickled: bytes) -> tuple[Any, Definitions]:
        """Load a call's function. The script's globals last between its calls, as in a worker of a process pool."""
        if (kept := self._functions.get(pickled)) and kept[1].is_intact:
            if kept[0]:
                return kept
            with Definitions(kept[1], shares_globals=True):  # Each call gets its own copy of a partial or a method.
                return pickles.loads(pickled, "The function", self._where), kept[1]
        function, definitions = self.load_anew(pickled)
        if definitions.globals:
            if self._functions_bytes + full_size(pickled) > KEPT_FUNCTIONS_BYTES:
                self._functions, self._functions_bytes = {}, 0
            has_only_globals = type(function) is FunctionType and not function.__closure__
            self._functions[pickled] = function if has_only_globals else None, definitions
            self._functions_bytes += full_size(pickled)
        return function, definitions

    def load_anew(self, pickled: bytes) -> tuple[Any, Definitions]:
        definitions = Definitions()
        with definitions:
            return pickles.loads(pickled, "The function", self._where), definitions

    def load_arguments(self, pickled: bytes, name: str, callee: Definitions, *, shares_globals: bool) -> Any:
        """An actor's globals are its own state, so functions that are passed to its methods don't share them."""
        definitions = Definitions(callee, shares_globals=shares_globals)
        with definitions:
            arguments = loads_with_inputs(pickled, f"An argument of {name}", self._where)
        if self._shown or callee.by_name or definitions.by_name:
            self._show(callee.by_name | definitions.by_name)
        return arguments

    def _show(self, by_name: dict[str, Any]) -> None:
        self._main.update(by_name)
        for name in self._shown:
            if name not in by_name:
                self._main.pop(name, None)
        self._shown = list(by_name)


def stand_in_for(argv: Sequence[str], path: str, module: str) -> None:
    """Take the client's arguments, and let its script be imported where a definition is needed that wasn't sent.

    `multiprocessing` imports it in each process that it spawns. As there, this is safe only for a script that keeps its
    work under `if __name__ == "__main__"`, so no other is offered.
    """
    sys.argv[:] = argv or sys.argv
    source = ""
    with suppress(OSError), open(path, errors="replace") as file:
        source = file.read()
    if not _MAIN_GUARD.search(source):
        return

    def find(name: str) -> object:
        definition = rf"^(?:(?:async )?def|class) {re.escape(name)}\b|^{re.escape(name)} ="
        if name.startswith("__") or not re.search(definition, source, re.MULTILINE):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return _import_script(path, module)[name]

    spec = ModuleSpec(module, None) if module else None
    vars(sys.modules["__main__"]).update(__file__=path, __spec__=spec, __getattr__=find)


@cache
def _import_script(path: str, module: str) -> dict[str, Any]:
    import runpy

    if module:
        return runpy.run_module(module, run_name="__mp_main__", alter_sys=True)
    return runpy.run_path(path, run_name="__mp_main__")
