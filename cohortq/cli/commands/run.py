"""`cohortq run`: a job as if it were a command of this machine."""

import os
from typing import Any

import click

from ...events.errors import Refused
from ..foreground.jobs import run_in_foreground
from ..foreground.own_streams import has_unread_input, only_prompts, stream_fields
from ..jobspec.flags import job_options
from ..jobspec.spec import JobCommand, read_job_spec
from ..options import given_cluster, json_option, url_option
from ..render.terminal import notice

_INPUT_UNREAD = "cohortq: stdin has data, which the job doesn't get. To pass it on, give --stdin."


@click.command(cls=JobCommand)
@job_options
@click.option("--pty", is_flag=True, help="Give it a terminal, which is tied to this one. It ends if this one goes.")
@click.option("-i", "--stdin", is_flag=True, help="Pass on stdin, which is otherwise left unread.")
@url_option
@json_option
def run(command: list[str], file: str | None, pty: bool, stdin: bool, as_json: bool, **flags: Any) -> None:
    """Submit a job and follow it. Its stdout, stderr and exit code become ours, and Ctrl-C cancels it.

    An array, or a FILE of jobs, gets a progress bar and a summary. With --json, stdout has only the jobs' records.

    Example: cohortq run --gpus 1 --time 2h -- python train.py
    """
    pty = pty or (not file and os.isatty(0) and only_prompts(command))
    if pty or stdin:
        if file and not command:
            raise Refused(f"--{'pty' if pty else 'stdin'} is for one command or script, and not for a FILE of jobs.")
        if flags["each"]:  # Here, before it reads stdin.
            raise Refused("--each: a job with a terminal or stdin runs only once, as its input isn't stored.")
    submission = read_job_spec(command, file, flags)
    if pty or stdin:
        submission.jobs[0] |= stream_fields(terminal=pty)
        if pty and "TERM" in os.environ:
            submission.jobs[0]["env"] = {"TERM": os.environ["TERM"]} | (submission.jobs[0].get("env") or {})
    elif was_told := has_unread_input():
        notice(_INPUT_UNREAD)
    code = run_in_foreground(given_cluster(start=True), submission, as_json=as_json)
    if not (pty or stdin or was_told) and has_unread_input():  # Its writer may have been slow to start.
        notice(_INPUT_UNREAD)
    raise SystemExit(code)
