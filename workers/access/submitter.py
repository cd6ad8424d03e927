"""What work takes along from the process that submits it: its environment, umask, niceness and resource limits."""

import os
import resource
from functools import lru_cache
from typing import TYPE_CHECKING

from ...events import limits
from ...events.errors import Refused

if TYPE_CHECKING:
    from ..guard.messages import ProcessLimits

# The umask, niceness and limits travel in this variable, so whatever stores or copies an environment keeps them too.
# The node takes it out again. It reads `umask=077 nice=0 nofile=1024:4096 stack=8388608:unlimited …`.
LIMITS_VARIABLE = "COHORTQ_LIMITS"

_RLIMIT_NAMES = "as core cpu data fsize memlock msgqueue nofile nproc rss rtprio rttime sigpending stack"
_RLIMITS: dict[str, int] = {  # Not every system has them all.
    name: getattr(resource, constant)
    for name in _RLIMIT_NAMES.split()
    if hasattr(resource, constant := f"RLIMIT_{name.upper()}")
}
_UNLIMITED = "unlimited"

# The node sets these anew, for the job's own cluster and queue. The submitter's may hold a password or a token.
_OF_A_CLUSTER = ("COHORTQ_URL", "COHORTQ_URL_FILE", "COHORTQ_SHARED", "COHORTQ_CLUSTER", "COHORTQ_QUEUE")
_LOCAL = ("HOSTNAME", "DISPLAY", "TMPDIR", "XDG_RUNTIME_DIR", *_OF_A_CLUSTER)
# When the submitter is itself a job, these describe that job and not the new one.
_OF_A_JOB = ("COHORTQ_JOB", "COHORTQ_RANK", "COHORTQ_ALLOCATION", "COHORTQ_KEEPER", "COHORTQ_STEPS", "OMP_NUM_THREADS")


def portable_environment() -> dict[str, str]:
    """This process's variables, and its limits.

    Left out are the variables that make sense only on this machine, that JSON can't hold, or that lead to the cluster.
    """
    in_job = "COHORTQ_JOB" in os.environ
    left_behind = _LOCAL + _OF_A_JOB if in_job else _LOCAL
    prefixes_left_behind = ("SSH_", "SLURM_", "SLURMD_") if in_job else "SSH_"
    return {
        name: value
        for name, value in os.environ.items()
        if name not in left_behind
        and not name.startswith(prefixes_left_behind)
        and 0 < len(name) <= limits.NAME_LENGTH
        and is_utf8(name + value)
    } | limits_environment()


def limits_environment() -> dict[str, str]:
    """An environment with nothing but this process's umask, niceness and resource limits."""
    words = [f"umask={current_umask():03o}", f"nice={os.nice(0)}"]
    for name, kind in _RLIMITS.items():
        soft, hard = (
            _UNLIMITED if each == resource.RLIM_INFINITY or each < 0 else each for each in resource.getrlimit(kind)
        )
        words.append(f"{name}={soft}:{hard}")
    return {LIMITS_VARIABLE: " ".join(words)}


def current_umask(likely: int = 0o077) -> int:
    """It can be read only by setting it. If it is the `likely` one, other threads never see it change."""
    if (umask := os.umask(likely)) != likely:
        os.umask(umask)
    return umask


@lru_cache(maxsize=64)
def parse_limits(written: str) -> "ProcessLimits":
    """Read the value of `LIMITS_VARIABLE`. A limit that this system doesn't have is passed over."""
    parsed: ProcessLimits = {}
    for word in written.split():
        name, _, value = word.partition("=")
        try:
            if name == "umask":
                parsed["umask"] = _within(int(value, 8), 0, 0o777)
            elif name == "nice":
                parsed["nice"] = _within(int(value), -20, 20)
            elif name in _RLIMITS:
                soft, hard = map(_parse_rlimit, value.split(":"))
                parsed.setdefault("rlimits", {})[_RLIMITS[name]] = soft, hard
            elif name not in _RLIMIT_NAMES.split():
                raise ValueError(name)
        except ValueError:
            example = "umask=077 nice=5 nofile=1024:4096"
            raise Refused(f"{LIMITS_VARIABLE} has {word[:80]!r}. Write it as in {example!r}.") from None
    return parsed


def _parse_rlimit(written: str) -> int:
    return resource.RLIM_INFINITY if written == _UNLIMITED else _within(int(written), 0, (1 << 63) - 1)


def _within(number: int, least: int, most: int) -> int:
    if not least <= number <= most:
        raise ValueError(number)
    return number


def is_utf8(text: str) -> bool:
    """False for an argument, variable or path that had other bytes, which Python reads as lone surrogates."""
    return text.encode(errors="replace").decode() == text
