"""`cohortq exec`: a command beside a running job."""

import os

import click

from ...events.errors import Refused
from ..foreground.entering import enter_job
from ..options import advice_on_unknown_flags, given_cluster, url_option


class _ExecCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with advice_on_unknown_flags(ctx, args):
            return super().parse_args(ctx, args)


@click.command("exec", cls=_ExecCommand)
@click.argument("job")
@click.argument("command", nargs=-1, metavar="-- CMD...")
@click.option("--rank", type=click.IntRange(min=0), default=0, metavar="N", help="Beside this rank. Default: 0.")
@click.option("--pty/--no-pty", "-t/-T", default=None, help="Give it a terminal. Default: if stdin and stdout are one.")
@click.option("--stdin/--no-stdin", "-i/-n", default=True, help="Pass on stdin, as by default, or leave it unread.")
@url_option
def exec_command(job: str, command: tuple[str, ...], rank: int, pty: bool | None, stdin: bool) -> None:
    """Run a command beside a running JOB or task: on its node, with its GPUs, environment, directory and user.

    It counts toward the job's limits and ends with the job. Its exit code becomes ours.

    Example: cohortq exec train -- nvidia-smi
    """
    if not command:
        raise Refused(f"There is nothing to run. Give a command after --, as in: cohortq exec {job} -- bash")
    terminal = stdin and os.isatty(0) and os.isatty(1) if pty is None else pty
    raise SystemExit(enter_job(given_cluster(), job, command, rank=rank, terminal=terminal, reads_stdin=stdin))
