"""`dashboard`: the web page and `/metrics`."""

import os
from functools import partial
from secrets import token_urlsafe
from urllib.parse import quote

import click

from ...events.errors import Refused
from ..options import given_cluster, given_url, url_option
from ..render.terminal import notice, say

USUAL_PORT = 8470
SHORTEST_TOKEN = 16


@click.command("dashboard")
@click.argument("file", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=USUAL_PORT, show_default=True, help="0 takes any.")
@url_option
def dashboard(file: str | None, port: int) -> None:
    """Serve a read-only web page and /metrics, for the cluster or for an export, and print the address.

    Example: cohortq dashboard --port 9000
    """
    from ...workers.access.history import Export
    from ...workers.access.locate import open_cluster
    from ...workers.dashboard.monitor import Monitor
    from ...workers.dashboard.server import HOST, listen, make_app, serve
    from ...workers.dashboard.source import ExportSource, LiveSource

    token = os.environ.get("COHORTQ_DASHBOARD_TOKEN") or token_urlsafe(24)
    if len(token) < SHORTEST_TOKEN:
        raise Refused(f"COHORTQ_DASHBOARD_TOKEN has {len(token)} characters, and needs {SHORTEST_TOKEN} or more.")
    with listen(port) as listener:
        source = ExportSource(Export(file)) if file else LiveSource(given_cluster())
        app = make_app(Monitor(source, find=partial(open_cluster, given_url())), token)
        say(f"http://{HOST}:{listener.getsockname()[1]}/?token={quote(token, safe='')}")
        notice("Ctrl-C stops the dashboard.")
        serve(app, listener)
