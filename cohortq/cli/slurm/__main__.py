"""Runs one of Slurm's programs: `python -m cohortq.cli.slurm PROGRAM ARG…`."""

import os
import signal
import sys
from importlib import import_module

from ...events.errors import CohortqError, Unreachable
from ...slurm import INVALID_JOB
from ...slurm.command_line import BadOption
from ..options import as_told
from ..render.terminal import READER_GONE, Unwritable, guard_stdout, notice


def _run(program: str, words: list[str]) -> int:
    guard_stdout()
    try:
        exit_code: int = getattr(import_module(f".{program}", __package__), program)(words)
        return exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if isinstance(error, Unwritable) and error.unwanted:
            return READER_GONE
        notice(_complaint(program, as_told(error)))
        return 255 if isinstance(error, BadOption) and program in ("sbatch", "srun") else 1


def _complaint(program: str, error: CohortqError) -> str:
    """By Slurm's own words, tools tell a job that is gone from a cluster that they should ask again."""
    unreachable = isinstance(error, Unreachable)
    of_lookup = str(error) == INVALID_JOB or (unreachable and program == "squeue")
    start = "slurm_load_jobs error" if of_lookup else f"{program}: error"
    return f"{start}: Unable to contact slurm controller. {error}" if unreachable else f"{start}: {error}"


_exit_code = _run(sys.argv[1], sys.argv[2:])
if sys.argv[1] == "sbatch" and _exit_code == 0:
    os._exit(0)  # A job starts sooner than Python shuts down, and MyQueue loses one that starts before sbatch returns.
sys.exit(_exit_code)
