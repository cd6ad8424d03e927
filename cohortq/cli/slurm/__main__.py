"""Runs one of Slurm's programs: `python -m cohortq.cli.slurm PROGRAM ARG…`."""

import signal
import sys
from importlib import import_module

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
        notice(f"{program}: error: {as_told(error)}")
        return 255 if isinstance(error, BadOption) and program in ("sbatch", "srun") else 1


sys.exit(_run(sys.argv[1], sys.argv[2:]))
