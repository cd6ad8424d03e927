"""Starting and stopping the supervisor. Callers hold `Home.starting_or_stopping`."""

import os
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Self

import orjson

from ....events.errors import Refused
from .home import Home, locked, write_private
from .server import server_program

_SUPERVISOR = "cohortq.workers.supervisor"
READY = "ready"  # What a detached supervisor prints once it is up. Anything else says why it isn't.


@dataclass(frozen=True)
class Settings:
    node: bool = True
    resources: str | None = None
    host: str | None = None  # Where it listens for other machines.
    port: int = 0
    address: str | None = None  # The address at which other machines reach this one.

    @classmethod
    def stored_in(cls, home: Home) -> Self:
        return cls(**orjson.loads(home.settings_file.read_bytes()))

    def node_flags(self) -> list[str]:
        given = {"resources": self.resources, "address": self.address}
        return [f"--{flag}={value}" for flag, value in given.items() if value]


def prepare(home: Home, settings: Settings, *, transient: bool = False) -> None:
    """Wait out a supervisor that is stopping, and leave in the folder all that the next one needs."""
    _await_end(home)
    home.url_file.unlink(missing_ok=True)
    write_private(home.settings_file, orjson.dumps(asdict(settings)).decode())
    if transient:
        home.transient_mark.touch(0o600)
    else:
        home.transient_mark.unlink(missing_ok=True)


def start_detached(home: Home, settings: Settings, lock: int, *, transient: bool = False) -> None:
    """Return once the cluster takes work. It keeps none of the caller's files, terminal or directory.

    The supervisor shares the caller's `lock` until it is up, so a caller that is interrupted lets in no second one.
    """
    prepare(home, settings, transient=transient)
    command = [sys.executable, "-P", "-m", _SUPERVISOR, str(home.root), home.cluster, server_program(), str(lock)]
    home.log_file.touch(0o600)
    with home.log_file.open("a") as log:
        outcome = subprocess.run(
            command,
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


def stop_supervisor(home: Home) -> None:
    os.kill(int(home.pid_file.read_text()), signal.SIGTERM)
    _await_end(home)


def _await_end(home: Home) -> None:
    with locked(home.supervisor_lock), locked(home.server_lock):
        pass
