"""`sbatch`: submitting a script."""

import os
import shutil

from ...events.errors import Refused
from ...projections.views.records import WorkloadRecord
from ...slurm.command_line import SlurmOptions
from ...slurm.directives import read_directives
from ...slurm.job_options import SBATCH_OPTIONS, options_of_environment, overridden
from ...workers.access.views import Views
from ..jobspec.scripts import read_script
from ..options import given_cluster
from ..render.terminal import notice, say
from .submitting import check_words, job_spec, tell_of_needless, tell_start
from .usage import read_arguments


def sbatch(words: list[str]) -> int:
    check_words(words)
    typed, command = read_arguments("sbatch [OPTION…] [SCRIPT [ARG…]]", SBATCH_OPTIONS, words, options_first=True)
    script, command = _script(typed, command)
    name = os.path.basename(command[0])
    directives = read_directives("" if "wrap" in typed else script, name)
    options = overridden(overridden(directives.options, options_of_environment(os.environ)), typed)
    if directives.foreign and not directives.options and "ignore-pbs" not in options:
        raise Refused(f"{directives.foreign} lines are not supported. Write #SBATCH lines, or give --ignore-pbs.")
    for text in directives.notices:
        notice(f"sbatch: {text}")
    tell_of_needless("sbatch", SBATCH_OPTIONS, options)
    output = "slurm-%A_%a.out" if "array" in options else "slurm-%j.out"
    options = {"job-name": name, "output": output} | options
    spec = job_spec(options, {"script": script, "command": command})
    if "test-only" in options:
        return tell_start("sbatch", spec)
    link = given_cluster(start=True)
    [job], _ = spec.send(link)
    cluster = link.keys.cluster if "clusters" in options else None
    if "parsable" in options:
        say(f"{job};{cluster}" if cluster else job)
    elif "quiet" not in options:
        say(f"Submitted batch job {job}" + (f" on cluster {cluster}" if cluster else ""))
    return _exit_code(Views(link), job) if "wait" in options else 0


def _script(options: SlurmOptions, command: list[str]) -> tuple[str, list[str]]:
    """The script's text, and its name with its arguments."""
    if "wrap" in options:
        if command:
            raise Refused("Script arguments not permitted with --wrap option")
        return f"#!/bin/sh\n{options['wrap']}\n", ["wrap"]
    if not command:
        return read_script("-"), ["sbatch"]
    name, *arguments = command
    path = name if os.path.exists(name) else shutil.which(name, os.R_OK) or name
    return read_script(path), [os.path.abspath(path), *arguments]


def _exit_code(views: Views, job: str) -> int:
    """Wait for the job to end. Of an array, the highest exit code counts."""
    record: WorkloadRecord = views.wait(job) or views.workload(job)
    if record["state"] == "succeeded":
        return 0
    codes = [run.get("exit_code") or 0 for run in record["ended_runs"] if "ending" not in run]
    return max([1, *codes]) if "tasks" in record or codes else 1
