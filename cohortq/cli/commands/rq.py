"""`cohortq worker rq`, which takes the place of `rq worker`."""

import os
import sys
from typing import Any

import click

from ...events.errors import Refused
from ...events.quota_specs import DEFAULT_QUEUE
from ...events.values.amounts import all_in_units
from ...workers.rq.version import require_supported_rq
from ..options import url_option
from ..render.terminal import on_stop_signals


@click.command("rq")
@click.argument("queues", metavar="QUEUE...", nargs=-1)
@click.option("--queue", "routes", metavar="[RQ=]QUEUE", multiple=True, help="The cohortq queue for all, or for one.")
@click.option("--resources", metavar="K=V,…", multiple=True, help="What each job asks for. Default: cpu=1.")
@click.option("--preload", metavar="MODULE", multiple=True, help="Import this once in each slot, before any job.")
@click.option(
    "--reuse-process/--fork-each-job",
    help="Keep a job's process for the next job, which is faster, or by default fork each job as `rq worker` does.",
)
@click.option("-b", "--burst", is_flag=True, help="Exit once no job waits or runs.")
@click.option("-P", "--path", "paths", metavar="DIR", multiple=True, help="Where to import from. Default: here.")
@click.option("-S", "--serializer", metavar="NAME", help="json, pickle, or an import path.")
@click.option("-j", "--job-class", metavar="CLASS", help="The import path of RQ's job class.")
@click.option("--queue-class", metavar="CLASS", help="The import path of RQ's queue class.")
@click.option("--exception-handler", "exception_handlers", metavar="FUNCTION", multiple=True, help="An import path.")
@click.option("--results-ttl", "result_ttl_s", metavar="SECONDS", type=int, help="For jobs that set none.")
@click.option("-s", "--with-scheduler", is_flag=True, expose_value=False, help="Always on.")
@url_option
def rq_worker(
    queues: tuple[str, ...],
    routes: tuple[str, ...],
    resources: tuple[str, ...],
    burst: bool,
    paths: tuple[str, ...],
    **settings: Any,
) -> None:
    """Run the jobs of RQ queues on the cluster, in place of `rq worker`. RQ must use the cluster's Redis.

    Example: cohortq worker rq high default low --queue product
    """
    on_stop_signals(lambda *_: sys.exit(0))
    require_supported_rq()
    from ...workers.rq.application import Application
    from ...workers.rq.bridge import run_bridge
    from ...workers.rq.submissions import BridgeOptions
    from ..worker_options import cluster_to_join, parse_resources

    queues = tuple(dict.fromkeys(queues or ["default"]))
    asked = {"cpu": 1} | all_in_units(parse_resources(resources))
    options = BridgeOptions(_routes(routes, queues), os.environ.get("COHORTQ_QUEUE") or DEFAULT_QUEUE, asked)
    sys.path[:0] = map(os.path.abspath, paths or ["."])
    run_bridge(cluster_to_join(), Application(queues, **settings), options, burst=burst)


def _routes(written: tuple[str, ...], queues: tuple[str, ...]) -> dict[str | None, str]:
    routes = {name or None: queue for name, _, queue in (route.rpartition("=") for route in written)}
    if unserved := [name for name in routes if name and name not in queues]:
        raise Refused(f"--queue: {unserved[0]!r} is not among the RQ queues to serve: {', '.join(queues)}.")
    return routes
