"""`cohortq worker`: one process of a cluster, in the foreground."""

import os
import sys

import click

from ...events.transport.connection import Link
from ...events.transport.retry import first_contact
from ...events.values.amounts import parse_size
from ...events.values.durations import parse_duration_with_unit
from ...workers.access.local.home import data_folder
from ...workers.access.locate import open_for_worker
from ...workers.access.settings import log_to_stderr
from ..options import blaming, given_url, url_option
from ..render.terminal import on_stop_signals
from ..worker_options import notice_if_never_led, parse_pairs, parse_resources
from .rq import rq_worker


@click.group("worker")
@url_option
def worker() -> None:
    """Run one process of a cluster, in the foreground.

    Example: cohortq worker node --label zone=a
    """
    log_to_stderr()


@worker.command("scheduler")
@click.option(
    "--shared", is_flag=True, help="Give each Unix user an account, and run work as its owner. It's for good."
)
@url_option
def scheduler(shared: bool) -> None:
    """Decide what runs where. One leads, and any others stand by.

    Example: cohortq worker scheduler
    """
    from ...workers.scheduler.process import run_scheduler

    run_scheduler(_link_until_signalled(), shares=shared)


@worker.command("projector")
@click.option("--rebuild", is_flag=True, help="Drop the views first, and build them again from the log.")
@url_option
def projector(rebuild: bool) -> None:
    """Keep the views, snapshots and archive.

    Example: cohortq worker projector --rebuild
    """
    from ...workers.projector.process import run_projector

    os.nice(5)  # With few cores, the scheduler goes first. The views then catch up in larger, cheaper steps.
    run_projector(_link_until_signalled(), rebuild=rebuild)


@worker.command("node")
@click.option("--name", help="Default: the host's name.")
@click.option("--resources", metavar="K=V,…", multiple=True, help="In place of what is detected, as in cpu=8,gpu=2.")
@click.option("--label", "labels", metavar="K=V", multiple=True, help="For jobs' selectors and for flavors.")
@click.option("--taint", "taints", metavar="K[=V][:EFFECT]", multiple=True, help="Run only work that tolerates it.")
@click.option("--address", help="Where a gang's other ranks reach this machine. Default: the one that reaches Redis.")
@click.option("--keep-output", metavar="DURATION", help="For how long jobs' output is kept. Default: 14d.")
@click.option("--keep-output-size", metavar="SIZE", help="How much output is kept. Default: 10Gi.")
@click.option("--max-output", metavar="SIZE", help="The cap on a task's stdout, and on its stderr. Default: 256Mi.")
@url_option
def node(
    name: str | None,
    resources: tuple[str, ...],
    labels: tuple[str, ...],
    taints: tuple[str, ...],
    address: str | None,
    keep_output: str | None,
    keep_output_size: str | None,
    max_output: str | None,
) -> None:
    """Run jobs on this machine.

    The first Ctrl-C or SIGTERM lets its jobs finish, and the second stops them. SIGUSR2 moves them to other nodes.
    SIGUSR1 exits at once, and leaves commands running for the next worker of the same name.

    Example: cohortq worker node --name n1 --resources cpu=8,gpu=2
    """
    from ...workers.node import NodeSettings, run_node

    usual = NodeSettings(folder=data_folder())
    with blaming("keep-output"):
        keep_s = usual.keep_output_s if keep_output is None else parse_duration_with_unit(keep_output)
    with blaming("keep-output-size"):
        keep_bytes = usual.keep_output_bytes if keep_output_size is None else parse_size(keep_output_size)
    with blaming("max-output"):
        max_bytes = usual.max_output_bytes if max_output is None else parse_size(max_output)
    settings = NodeSettings(
        folder=usual.folder,
        name=name,
        resources=parse_resources(resources),
        labels=parse_pairs("--label", labels),
        taints=list(taints),
        address=address,
        keep_output_s=keep_s,
        keep_output_bytes=keep_bytes,
        max_output_bytes=max_bytes,
    )
    link = open_for_worker(given_url())
    run_node(link, settings, on_contact=lambda: notice_if_never_led(link))


worker.add_command(rq_worker)


def _link_until_signalled() -> Link:
    """For a worker that has nothing to finish: it can end at any point. It waits out only later outages."""
    on_stop_signals(lambda *_: sys.exit(0))
    link = open_for_worker(given_url())
    first_contact(link, link.redis.ping)
    return link
