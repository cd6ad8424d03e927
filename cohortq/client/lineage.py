"""Computing a large result again after it was lost with its node.

The future of a large result has its call's *recipe*, which refers to the recipes of its large inputs and not to their
files. So intermediate results are freed as soon as their futures are, and are computed again too if they are needed.
"""

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, Protocol

from ..workers.access.values.outlines import holds_of
from ..workers.access.values.references import ValueLost, full_size

# The most bytes of functions and arguments that are kept along one chain of recipes. A result that would need more
# keeps its inputs' files instead, so that an endless loop doesn't keep all that it was ever passed.
CHAIN_BYTES = 1 << 30
_RECIPE_BYTES = 1024  # What one takes beside its call.

# One chain can have the recipes of several clients, so all share a lock. Take it before any outbox's, and never after.
_restarting = threading.RLock()
os.register_at_fork(before=_restarting.acquire, after_in_parent=_restarting.release, after_in_child=_restarting.release)


class CallRun(Protocol):
    """The future of a call."""

    pickled_result: bytes | None
    recipe: "Recipe | None"
    successor: Any

    def latest(self) -> "CallRun": ...


# Submits a call once more, with other inputs, which are futures or pickled results. Its future gets the recipe.
Resubmit = Callable[[list[Any], "Recipe"], Any]


class Recipe:
    def __init__(
        self, run: CallRun, call: tuple[bytes, bytes], inputs: list[CallRun], submit: Resubmit, restarts: int
    ) -> None:
        self._run, self._submit, self._restarts_left = weakref.ref(run), submit, restarts
        self._files = {hold.file for hold in holds_of(*call)}
        self._inputs = [each.recipe or each.pickled_result for each in inputs]
        self._chain_bytes = _RECIPE_BYTES + sum(map(len, call))
        self._chain_bytes += sum(full_size(each) for each in self._inputs if isinstance(each, bytes))
        earlier = [each for each in self._inputs if isinstance(each, Recipe)]
        longest = max(earlier, key=lambda recipe: recipe._chain_bytes, default=None)
        self._chain_bytes += sum(file.size_bytes for file in self._files - (longest._files if longest else set()))
        if longest and self._chain_bytes + longest._chain_bytes > CHAIN_BYTES:
            self._inputs = [each.pickled_result for each in inputs]
        elif longest:
            self._chain_bytes += longest._chain_bytes

    def run_again(self, loss: ValueLost) -> Any:
        """A future of the result that isn't known to be lost. Hold no outbox's lock.

        It submits what is missing, from the earliest input on. Raises `loss` if some of that may not run again.
        """
        with _restarting:
            return self._run_missing(loss)

    def _run_missing(self, loss: ValueLost) -> Any:
        runs: dict[Recipe, Any] = {}
        due = [self]  # A loop works them off, as a long chain would fill the stack.
        while due:
            recipe = due[-1]
            if (run := recipe._run()) and not is_lost((run := run.latest()).pickled_result):
                runs[due.pop()] = run
            elif not recipe._restarts_left or any(map(is_lost, recipe._inputs)):
                raise loss
            elif missing := [each for each in recipe._inputs if isinstance(each, Recipe) and each not in runs]:
                due += missing
            else:
                inputs = [runs[each] if isinstance(each, Recipe) else each for each in recipe._inputs]
                runs[due.pop()] = recipe._restart(inputs, run)
        return runs[self]

    def _restart(self, inputs: list[Any], last: CallRun | None) -> Any:
        self._restarts_left -= 1
        run = self._submit(inputs, self)
        if last:
            last.successor = run
        else:
            self._run = weakref.ref(run)
        return run


def is_lost(result: object) -> bool:
    return any(hold.is_lost for hold in holds_of(result))


def available(run: CallRun, loss: ValueLost) -> Any:
    """The future, or if its result is lost, one that computes that again. Raises `loss` if nothing can."""
    if not is_lost((run := run.latest()).pickled_result):
        return run
    if not run.recipe:
        raise loss
    return run.recipe.run_again(loss)


def awaited_result(run: Any) -> bytes:
    """Wait for a call, and return its pickled result without fetching that."""
    wait([run])
    result: bytes = run.pickled_result or run.result()  # The second raises.
    return result
