"""The `cohortq` command. A command's module is imported only when it runs, which keeps start-up short."""

import sys

import click

from ..events.errors import suggestion
from . import import_quietly
from .options import as_told, url_option
from .render.terminal import READER_GONE, Unwritable, guard_stdout, notice

# By section: the command, its module, and what it does.
COMMANDS = {
    "Run jobs": [
        ("run", "run", "Run a job and follow it"),
        ("submit", "submit", "Submit a job and print its id"),
        ("exec", "entering", "Run a command beside a running job"),
        ("logs", "logs", "Print a job's output"),
        ("wait", "control", "Wait for jobs to end"),
        ("cancel", "control", "Cancel jobs"),
        ("requeue", "control", "Stop running jobs, and have them start again"),
        ("signal", "control", "Send a signal to a running job"),
        ("hold", "control", "Keep jobs from starting"),
        ("release", "control", "Let held jobs start"),
        ("priority", "control", "Change a job's priority"),
        ("update", "control", "Change the time limit of jobs"),
        ("rerun", "rerun", "Run a job, or an array's failed tasks, again"),
        ("publish", "publish", "Append events from a JSON Lines file"),
    ],
    "Look": [
        ("list", "listings", "List jobs, and why each waits"),
        ("show", "listings", "Show one job"),
        ("nodes", "listings", "List nodes and what is free on them"),
        ("queues", "listings", "List queues, their quotas and their use"),
        ("why", "why", "Say why a job waits, or waited"),
        ("usage", "usage", "Total CPU-hours and GPU-hours by user, queue or label"),
        ("events", "events", "Print the log, or export it"),
        ("replay", "replay", "Show the past, verify it, or rerun it under other quotas"),
        ("simulate", "simulate", "Play scenarios or a trace, with no cluster"),
        ("dashboard", "dashboard", "Serve the web page and /metrics"),
    ],
    "Operate": [
        ("up", "cluster", "Start a cluster, your own or a shared one"),
        ("down", "cluster", "Stop that cluster"),
        ("whoami", "identity", "Say who the cluster takes you for"),
        ("token", "identity", "Print or revoke a URL that acts as you"),
        ("status", "status", "Show the cluster's health"),
        ("worker", "worker", "Run one worker process"),
        ("apply", "quotas", "Set quotas from files"),
        ("delete", "quotas", "Delete a quota object"),
        ("cordon", "cordon", "Place no new work on nodes, or plan their maintenance"),
        ("drain", "cordon", "Cordon a node and move its work"),
        ("uncordon", "cordon", "Put a node back in service"),
        ("slurm", "slurm", "Write sbatch, srun, squeue and the rest into a folder"),
        ("completion", "completion", "Print the script for shell completion"),
    ],
}
_MODULES = {name: module for section in COMMANDS.values() for name, module, _ in section}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            if ctx.resilient_parsing:
                return None
            raise click.UsageError(f"There is no command {cmd_name!r}.{suggestion(cmd_name, _MODULES)}", ctx)
        defined = vars(import_quietly(f"commands.{_MODULES[cmd_name]}")).values()
        return next(each for each in defined if isinstance(each, click.Command) and each.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name, summary) for name, _, summary in section])


@click.group("cohortq", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@url_option
@click.version_option(package_name="cohortq")
def cohortq() -> None:
    """Share a team's machines and GPUs fairly.

    Example: cohortq run --gpus 1 -- python train.py
    """


def dispatch() -> None:
    guard_stdout()
    try:
        sys.exit(cohortq(prog_name="cohortq", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(error.format_message())
    except click.Abort:
        sys.exit(130)
    except Exception as error:
        if isinstance(error, Unwritable) and error.unwanted:
            sys.exit(READER_GONE)
        _fail(str(as_told(error)))


def _fail(message: str) -> None:
    notice(f"cohortq: {message}")
    sys.exit(2)
