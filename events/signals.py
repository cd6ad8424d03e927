"""Signals for jobs, as people write them."""

import signal

from .errors import Refused
from .values.durations import parse_duration
from .workload_specs import WarningSignal

DEFAULT_BEFORE_S = 60.0  # As in Slurm.
TO_SRUN = "srun:"
_NAMES = ("HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "TERM", "CONT", "URG", "XCPU", "WINCH")


def parse_signal(written: object) -> WarningSignal:
    """Read `USR1@5m`, or as Slurm has it, `B:SIGUSR1@300` or `10@300`, in which the number alone is seconds.

    With `srun:` before it, it is meant for the tasks that the job starts with `srun`.
    """
    name, at, before = str(written).strip().partition("@")
    to_srun = name.lower().startswith(TO_SRUN)
    name = _plain_name(name.strip().upper().removeprefix("B:").removeprefix("SRUN:"))
    if name not in _NAMES:
        raise Refused(f"{str(written)[:80]!r} is no warning. Write such as USR1@5m, with one of {', '.join(_NAMES)}.")
    warning: WarningSignal = {"name": name, "before_s": parse_duration(before) if at else DEFAULT_BEFORE_S}
    return {**warning, "to_srun": True} if to_srun else warning


def parse_signal_name(written: str) -> str:
    """Read any signal's name or number, such as `usr1`, `SIGUSR1` or `10`, as a name such as `USR1`.

    `srun:` before it is kept, and means what it does in `parse_signal`.
    """
    receiver = TO_SRUN * written.lower().startswith(TO_SRUN)
    if f"SIG{(name := _plain_name(written[len(receiver) :].strip().upper()))}" not in signal.Signals.__members__:
        raise Refused(f"{written[:80]!r} is not a signal. Write a name such as USR1, or a number.")
    return receiver + name


def _plain_name(written: str) -> str:
    return next((each.name for each in signal.Signals if written == str(each.value)), written).removeprefix("SIG")


def addressed_name(warning: WarningSignal) -> str:
    """The signal's name, with `srun:` before it if it is meant for that."""
    return TO_SRUN * ("to_srun" in warning) + warning["name"]


def format_signal(warning: WarningSignal) -> str:
    return f"{addressed_name(warning)}@{warning['before_s']:.15g}s"


def exit_code_if_unhandled(warning: WarningSignal) -> int:
    """The exit code of a process that the warning kills, as it does one that has no handler for it."""
    return 128 + signal.Signals[f"SIG{warning['name']}"]
