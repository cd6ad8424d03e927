"""Batch jobs: those that Slurm's options describe, in a script's `#SBATCH` lines or on a command line."""

import os
import re
import shutil

from ...events.errors import Refused
from ...projections.views.records import NodeRecord
from ...slurm.command_line import SlurmOptions
from ...slurm.directives import read_directives
from ...slurm.environment import exported
from ...slurm.job_options import SBATCH_OPTIONS
from ...slurm.submission import batch_job
from ...workers.access.views import Views
from ..options import given_cluster
from ..render.terminal import notice
from ..requests import RawEvent
from .flags import JobFlags


def options_of_script(script: str, path: str) -> SlurmOptions:
    """The options in a script's `#SBATCH` lines, for `submit` and `run`. Their notices are printed."""
    options, notices, _ = read_directives(script, path)
    if about_sbatch := options.keys() & {"test-only", "wait", "help", "version"}:
        raise Refused(f"{path}: only sbatch takes --{min(about_sbatch)}. Here, use `submit --dry-run`, or `run`.")
    for text in [*notices, *(f"{path}: {each}" for each in SBATCH_OPTIONS.notices(options))]:
        notice(text)
    if options and re.search(r"^\s*srun\s", script, re.MULTILINE) and not shutil.which("srun"):
        notice(f"{path} calls srun, which is not on PATH. `cohortq slurm DIR` writes it.")
    return {"job-name": os.path.basename(path)} | options if options else {}


def batch_request(options: SlurmOptions, program: RawEvent, flags: JobFlags) -> RawEvent:
    """The event that submits a batch job. `program` has the fields that say what it runs. Flags win over options."""
    job = batch_job(options, flags.fields, _nodes)
    for text in job.notices:
        notice(text)
    added = {name: flags.fields[name] for name in flags.fields.keys() & {"env", "labels"}}
    inherited = None if flags.inherited is None else exported(options.get("export", ""), flags.inherited)
    return JobFlags(added, inherited).request(program | job.fields)


def _nodes() -> list[NodeRecord]:
    views = Views(given_cluster(start=True))
    views.catch_up()
    return views.nodes()
