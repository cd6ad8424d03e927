"""What work takes along from the process that submits it."""

import getpass
import os

from ...events import limits
from ...events.transport.urls import redacted

_LOCAL = ("HOSTNAME", "DISPLAY", "TMPDIR", "XDG_RUNTIME_DIR")
# When the submitter is itself a job, these describe that job and not the new one.
_OF_A_JOB = ("COHORTQ_JOB", "COHORTQ_RANK", "OMP_NUM_THREADS")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return str(os.getuid())


def portable_environment() -> dict[str, str]:
    """This process's variables, less those that only hold here, that JSON can't hold, or that open the cluster."""
    left_behind = _LOCAL + _OF_A_JOB if "COHORTQ_JOB" in os.environ else _LOCAL
    return {
        name: value
        for name, value in os.environ.items()
        if name not in left_behind
        and not name.startswith("SSH_")
        and not (name == "COHORTQ_URL" and value != redacted(value))
        and 0 < len(name) <= limits.NAME_LENGTH
        and is_utf8(name + value)
    }


def is_utf8(text: str) -> bool:
    """False for an argument, variable or path that had other bytes, which Python reads as lone surrogates."""
    return text.encode(errors="replace").decode() == text
