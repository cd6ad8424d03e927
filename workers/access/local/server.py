"""The embedded server: a real Valkey or Redis, found on PATH or installed once into the user's cache."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ....events.errors import Refused
from .home import locked

OLDEST_MAJOR_VERSION = 7

DURABLE = {
    "appendonly": "yes",
    "appendfsync": "always",
    "aof-use-rdb-preamble": "no",  # Keeps the files readable across Redis and Valkey versions.
    "save": "",
    "maxmemory-policy": "noeviction",
    "tcp-keepalive": "15",  # So that the presence of a machine that lost power ends soon.
}


def server_program() -> str:
    for name in ("valkey-server", "redis-server"):
        if (program := shutil.which(name)) and _major_version(program) >= OLDEST_MAJOR_VERSION:
            return os.path.abspath(program)
    return _cached_valkey()


def _major_version(program: str) -> int:
    printed = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return int(match[1]) if (match := re.search(r"v=(\d+)\.", printed)) else 0


def _cached_valkey() -> str:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cohortq").expanduser().absolute()
    prefix, complete = cache / "valkey", cache / "valkey.complete"
    program = prefix / "bin" / "valkey-server"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache / "valkey.lock"):
            if not (complete.exists() and program.exists()):
                _install(prefix)
                complete.touch(0o600)
    except OSError as error:
        raise Refused(f"The embedded server can't be kept in {cache}: {error.strerror}. Set XDG_CACHE_HOME.") from None
    return str(program)


def _install(prefix: Path) -> None:
    """Install the server from another process, as the installer is large and needs an event loop to itself."""
    print(f"No Redis 7 or newer is on PATH. Installing conda-forge's valkey-server in {prefix}.", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    command = [sys.executable, "-P", "-m", f"{__package__}.install", str(prefix)]
    installer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if installer.returncode:
        cause = " ".join(installer.stderr.split())
        raise Refused(f"valkey-server could not be installed ({cause}). Put it on PATH, or set COHORTQ_URL.")


def configuration(options: Mapping[str, object]) -> str:
    """The text of a server's configuration file. Each value is one argument, whatever its characters."""
    return "".join(f'{name} "{_escaped(str(value))}"\n' for name, value in options.items())


def _escaped(value: str) -> str:
    return re.sub(rb"[^\w ./:-]", lambda match: rb"\x%02x" % match[0][0], os.fsencode(value)).decode()
