"""A detached supervisor.

Its arguments are the cluster's kind (`local` or `shared`), its COHORTQ_HOME, its name, its settings as JSON, the server
program and the start lock.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from ...events.errors import CohortqError
from ..access.local.home import Home
from ..access.local.launch import READY
from ..access.local.start_settings import StartSettings
from ..access.settings import log_to_stderr
from .process import Supervisor


def _main(kind: str, root: str, cluster: str, settings: str, server_program: str, start_lock: str) -> None:
    if os.fork():  # So that whoever started it has no child to reap.
        os._exit(0)
    log_to_stderr()
    try:
        home = Home(Path(root), cluster, shared=kind == "shared")
        with Supervisor(home, StartSettings.from_json(settings), server_program) as supervisor:
            os.close(int(start_lock))
            _answer(READY)
            supervisor.supervise()
    except CohortqError as error:
        _answer(str(error))


def _answer(outcome: str) -> None:
    """Tell the command that started us how the start went, and close stdout, which it reads to the end."""
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), outcome.encode())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


if __name__ == "__main__":
    _main(*sys.argv[1:])
