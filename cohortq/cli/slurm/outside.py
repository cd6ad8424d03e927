"""`srun` outside a job, where it is `cohortq run`, or with --jobid `cohortq exec`."""

import os
import sys

from ...events.errors import Refused
from ...events.values.hostlists import format_hostlist
from ...slurm import INVALID_JOB
from ...slurm.allocation import ALLOCATION_VARIABLE, count_of, parse_allocation
from ...slurm.command_line import SlurmOptions
from ...slurm.jobs import parse_job_ids
from ...slurm.steps import step_variables
from ..foreground.entering import enter_job
from ..foreground.jobs import run_in_foreground
from ..foreground.own_streams import stream_fields
from ..options import given_cluster
from .lookup import chosen_jobs, known_jobs, open_views
from .submitting import check_words, job_spec, tell_start

_OF_THE_STEP = ("output", "error", "open-mode", "input", "label", "unbuffered", "kill-on-bad-exit", "wait", "pty")


def run_new_job(options: SlurmOptions, command: list[str]) -> int:
    """Run a job that has our streams. Unless it is one plain task, its command is another `srun`."""
    check_words([*command, *options.values()])
    of_job = {name: value for name, value in options.items() if name not in _OF_THE_STEP}
    if "signal" in of_job:  # The job's main process is the task, or an srun that passes the signal on.
        of_job["signal"] = "B:" + of_job["signal"].upper().removeprefix("B:")
    spec = job_spec({"job-name": os.path.basename(command[0])} | of_job, {"command": command})
    request = spec.jobs[0]
    if "test-only" in options:
        return tell_start("srun", spec)
    tasks = [share.tasks for share in parse_allocation(request["env"][ALLOCATION_VARIABLE])]
    of_step = {name: options[name] for name in _OF_THE_STEP if name in options and name != "pty"}
    if "pty" not in options and (sum(tasks) > 1 or of_step):
        words = [f"--{name}={value}" if value else f"--{name}" for name, value in of_step.items()]
        request["command"] = [sys.executable, "-P", "-m", __package__, "srun", *words, "--", *command]
    elif of_step.keys() & {"output", "error", "input", "label"}:
        raise Refused("--pty can't be given with --output, --error, --input or --label.")
    else:
        request["env"] = step_variables(0, tasks) | request["env"]
    request |= stream_fields(terminal="pty" in options)
    return run_in_foreground(given_cluster(start=True), spec)


def run_beside(options: SlurmOptions, command: list[str]) -> int:
    """Run one task in another job, on its first node or on that of --nodelist."""
    if unsupported := options.keys() - {"jobid", "pty", "overlap", "nodelist", "ntasks", "nodes", "quiet"}:
        raise Refused(f"--{min(unsupported)} is not supported with --jobid outside that job.")
    if max(count_of(options, "ntasks"), count_of(options, "nodes")) > 1:
        raise Refused("With --jobid outside that job, only one task is supported.")
    views = open_views(options)
    found = known_jobs(views, parse_job_ids(options["jobid"]))
    jobs = [job for each, record in found for job in chosen_jobs(each, record, {}, ["RUNNING"])]
    if len(jobs) != 1:
        raise Refused(f"{INVALID_JOB}: {options['jobid'][:80]} must be one job or task that runs.")
    nodes = jobs[0].nodes
    if (node := options.get("nodelist", nodes[0])) not in nodes:
        raise Refused(f"--nodelist: name one of the job's nodes, {format_hostlist(nodes)}.")
    return enter_job(views.link, jobs[0].id, command, rank=nodes.index(node), terminal="pty" in options)
