"""Starting and stopping the supervisor. Callers hold `Home.starting_or_stopping`."""

import os
import signal
import subprocess
import sys

from ....events.errors import Refused
from .home import Home, locked
from .server import server_program
from .start_settings import StartSettings

_SUPERVISOR = "cohortq.workers.supervisor"
READY = "ready"  # What a detached supervisor prints once it is up. Anything else says why it isn't.
KEEP_JOBS_SIGNAL = signal.SIGUSR1  # Stops a supervisor, and leaves its node's jobs running.


def prepare(home: Home, *, transient: bool = False) -> None:
    """Wait until any supervisor that is stopping has ended, and make the folder ready for the next one."""
    await_supervisors_end(home)
    home.url_file.unlink(missing_ok=True)
    if transient:
        home.transient_mark.touch(0o600)
    else:
        home.transient_mark.unlink(missing_ok=True)


def start_detached(home: Home, settings: StartSettings, lock: int, *, transient: bool = False) -> None:
    """Start the cluster, and return once it takes work. It keeps none of the caller's files, terminal or directory.

    The supervisor shares the caller's `lock` until it is up, so a caller that is interrupted lets in no second one.
    """
    prepare(home, transient=transient)
    arguments = [home.kind, str(home.root), home.cluster, settings.to_json(), server_program(), str(lock)]
    home.log_file.touch(0o600)
    with home.log_file.open("a") as log:
        outcome = subprocess.run(
            [sys.executable, "-P", "-m", _SUPERVISOR, *arguments],
            cwd=home.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
            pass_fds=[lock],
        ).stdout
    if outcome != READY:
        raise Refused(outcome or f"The local cluster didn't start. See {home.log_file}.")


def stop_supervisor(home: Home, *, end_jobs: bool) -> None:
    """Stop the cluster, and return once it has ended. With `end_jobs`, that can take the jobs' whole grace period."""
    # The first release's supervisor writes no version, and would be killed outright by the signal that keeps jobs.
    keeps_jobs = not end_jobs and home.running_version() is not None
    supervisor = int(home.pid_file.read_text())
    os.kill(supervisor, KEEP_JOBS_SIGNAL if keeps_jobs else signal.SIGTERM)
    await_supervisors_end(home)


def await_supervisors_end(home: Home) -> None:
    with locked(home.supervisor_lock), locked(home.server_lock):
        pass
