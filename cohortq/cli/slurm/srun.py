"""`srun`: in a job it starts a step, and outside one it runs a new job."""

import os

from ...events.errors import Refused
from ...slurm.job_options import SRUN_OPTIONS
from ..render.terminal import notice
from .usage import read_arguments


def srun(words: list[str]) -> int:
    options, command = read_arguments("srun [OPTION…] COMMAND [ARG…]", SRUN_OPTIONS, words, options_first=True)
    if not command:
        raise Refused("No command given to execute.")
    if options.get("cpu-bind") in ("q", "quiet", "no", "none"):
        del options["cpu-bind"]
    for text in [] if "quiet" in options else SRUN_OPTIONS.notices(options):
        notice(f"srun: {text}")
    own_ids = [os.environ[name] for name in ("COHORTQ_JOB", "SLURM_JOB_ID") if name in os.environ]
    # Each is imported only if it is needed, as a step on its own node needs no Redis.
    if "COHORTQ_JOB" in os.environ and options.get("jobid", own_ids[0]) in own_ids:
        from .step import run_step

        return run_step(options, command)
    from .outside import run_beside, run_new_job

    return run_beside(options, command) if "jobid" in options else run_new_job(options, command)
