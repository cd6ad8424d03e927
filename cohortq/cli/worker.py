"""`cohortq worker`: one process of a cluster, in the foreground."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress

import click
import redis

from ..events.amounts import GPU, MILLI, Amounts, parse_amount, parse_amounts
from ..events.connection import OUTAGES, Link
from ..events.durations import parse_duration
from ..events.errors import Refused
from ..events.streams import unreachable
from ..workers.local import data_folder, open_cluster
from ..workers.notices import log_to_stderr
from ..workers.presence import led_clusters, never_led
from .options import given_url, url_option
from .rq import rq_worker
from .terminal import notice, on_stop_signals


@click.group("worker")
@url_option
def worker() -> None:
    """Run one process of a cluster, in the foreground.

    Example: cohortq worker node --label zone=a
    """
    log_to_stderr()


@worker.command("scheduler")
@url_option
def scheduler() -> None:
    """Decide what runs where. One leads, and any others stand by.

    Example: cohortq worker scheduler
    """
    from ..workers.scheduler.process import run_scheduler

    run_scheduler(_link_until_signalled())


@worker.command("projector")
@click.option("--rebuild", is_flag=True, help="Drop the views first, and build them again from the log.")
@url_option
def projector(rebuild: bool) -> None:
    """Keep the views, snapshots and archive.

    Example: cohortq worker projector --rebuild
    """
    from ..workers.projector import run_projector

    os.nice(5)  # Where cores are short, decisions go before views, which then catch up in larger, cheaper steps.
    run_projector(_link_until_signalled(), rebuild=rebuild)


@worker.command("node")
@click.option("--name", help="Default: the host's name.")
@click.option("--resources", metavar="K=V,…", multiple=True, help="In place of what is detected, as in cpu=8,gpu=2.")
@click.option("--label", "labels", metavar="K=V", multiple=True, help="For jobs' selectors and for flavors.")
@click.option("--taint", "taints", metavar="K[=V][:EFFECT]", multiple=True, help="Run only work that tolerates it.")
@click.option("--address", help="Where a gang's other ranks reach this machine. Default: the one that reaches Redis.")
@click.option("--keep-output", metavar="DURATION", help="For how long jobs' output is kept. Default: 14d.")
@click.option("--keep-output-size", metavar="SIZE", help="How much output is kept. Default: 10Gi.")
@url_option
def node(
    name: str | None,
    resources: tuple[str, ...],
    labels: tuple[str, ...],
    taints: tuple[str, ...],
    address: str | None,
    keep_output: str | None,
    keep_output_size: str | None,
) -> None:
    """Run jobs on this machine. The first Ctrl-C or SIGTERM drains it, and the second stops it.

    Example: cohortq worker node --name n1 --resources cpu=8,gpu=2
    """
    from ..workers.node import NodeSettings, run_node

    usual = NodeSettings(folder=data_folder())
    settings = NodeSettings(
        folder=usual.folder,
        name=name,
        resources=parse_resources(resources),
        labels=_pairs("--label", labels),
        taints=list(taints),
        address=address,
        keep_output_s=parse_duration(keep_output) if keep_output else usual.keep_output_s,
        keep_output_bytes=parse_amount("memory", keep_output_size) if keep_output_size else usual.keep_output_bytes,
    )
    run_node(cluster_to_join(), settings)


worker.add_command(rq_worker)


def parse_resources(written: Iterable[str]) -> Amounts:
    amounts = parse_amounts(_pairs("--resources", written))
    if amounts.get(GPU, 0) % MILLI:
        raise Refused("--resources: a node has a whole number of GPUs.")
    return amounts


def _pairs(flag: str, lists: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in filter(str.strip, ",".join(lists).split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise Refused(f"{flag}: {pair!r} must be NAME=VALUE.")
        if key in pairs:
            raise Refused(f"{flag}: {key} is given twice.")
        pairs[key] = value
    return pairs


def cluster_to_join() -> Link:
    """A worker may start long before its scheduler, so a name that looks mistyped only earns a notice."""
    link = open_cluster(given_url())
    with suppress(redis.RedisError):  # The worker has its own words for that.
        if not link.redis.exists(link.keys.log) and (led := led_clusters(link)) and link.keys.cluster not in led:
            notice(never_led(link, led))
    return link


def _link_until_signalled() -> Link:
    """For a worker that has nothing to finish: it can end at any point. It waits out only later outages."""
    on_stop_signals(lambda *_: sys.exit(0))
    link = open_cluster(given_url())
    try:
        with suppress(redis.BusyLoadingError):
            link.redis.ping()
    except OUTAGES as error:
        raise unreachable(link, error) from None
    return link
