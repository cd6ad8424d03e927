"""`cohortq slurm`: writing the scripts that stand in for Slurm's programs."""

import shlex
import sys
from pathlib import Path

import click

from ...events.errors import Refused
from ...slurm import PROGRAMS
from ..render.terminal import notice

_HEADER = "#!/bin/sh\n# Written by `cohortq slurm`.\n"


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def slurm(folder: Path) -> None:
    """Write sbatch, srun, squeue, sacct, scancel, sinfo and scontrol into DIR, to put on PATH.

    They work on the cluster that cohortq's other commands reach.

    Example: cohortq slurm ~/.local/slurm
    """
    try:
        for path in (folder / program for program in PROGRAMS):
            if path.is_symlink() or (path.exists() and not path.read_bytes().startswith(_HEADER.encode())):
                raise Refused(f"{path} is there already, and cohortq didn't write it. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        for program in PROGRAMS:
            command = shlex.join([sys.executable, "-P", "-m", "cohortq.cli.slurm", program])
            (folder / program).write_text(f'{_HEADER}exec {command} "$@"\n')
            (folder / program).chmod(0o755)
    except OSError as error:
        raise Refused(f"{error.filename} can't be written: {error.strerror}.") from None
    notice(f'To use them: export PATH={shlex.quote(str(folder.absolute()))}:"$PATH"')
