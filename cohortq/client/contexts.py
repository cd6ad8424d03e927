"""The interpreter, directory, `sys.path` and environment that this process's calls run with."""

import os
import sys
from hashlib import blake2b
from typing import NamedTuple

from ..events.errors import Refused
from ..workers.access.calls.from_users import encode_context
from ..workers.access.calls.wire import PYTHON_VERSION, Context
from ..workers.access.submitter import current_umask, portable_environment


class PackedContext(NamedTuple):
    """A context as it is stored in Redis. Equal contexts of one client have the same name."""

    name: str
    body: bytes
    caller: tuple[str, int] | None = None  # The `present_task` when it was made.


class Contexts:
    def __init__(self, client: str) -> None:
        self.shows_prints = True
        self.names: set[str] = set()
        self._client = client
        self._umask = current_umask()
        self._latest: tuple[object, PackedContext] | None = None

    def current(self) -> PackedContext:
        """The context at this moment. A notebook can change it between one call and the next."""
        try:
            directory = os.getcwd()
        except FileNotFoundError:
            raise Refused("Calls run in the client's directory, and that has been deleted.") from None
        variables = os.environ._data  # type: ignore[attr-defined]  # Comparing `os.environ` would decode all of it.
        self._umask = current_umask(self._umask)
        if (latest := self._latest) and latest[0] == (directory, sys.path, variables, self._umask):
            return latest[1]
        seen = directory, sys.path.copy(), variables.copy(), self._umask
        context = Context(
            sys.executable,
            directory,
            list(map(str, seen[1])),
            portable_environment(),
            python_version=PYTHON_VERSION,
            argv=list(map(str, sys.argv)),
            script=_script(),
            shows_prints=self.shows_prints,
        )
        name = f"{self._client}-{blake2b(ascii(context).encode(), digest_size=8).hexdigest()}"
        self.names.add(name)
        self._latest = latest = seen, PackedContext(name, encode_context(context), present_task())
        return latest[1]


def present_task() -> tuple[str, int] | None:
    """The job and index of the task that this process runs, if it runs one."""
    job, index = os.environ.get("COHORTQ_JOB", ""), os.environ.get("COHORTQ_INDEX", "")
    return (job, int(index)) if job.isdecimal() and index.isdecimal() else None


def _script() -> tuple[str, str]:
    main = vars(sys.modules["__main__"])
    return str(main.get("__file__") or ""), main["__spec__"].name if main.get("__spec__") else ""
