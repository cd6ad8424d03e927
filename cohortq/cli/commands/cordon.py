"""Taking nodes out of service, now or for a window, and putting them back."""

import time

import click

from ...events.errors import Refused
from ...events.moments import parse_time_ahead
from ...events.values.durations import parse_duration_with_unit
from ...workers.access.views import Views
from ..options import blaming, given_cluster, json_option, url_option
from ..render.terminal import notice, say_json
from ..requests import RawEvent, demand

_nodes_argument = click.argument("nodes", metavar="NODE...", nargs=-1, required=True)
_reason_option = click.option("--reason", default="", help="Why, for whoever looks at `cohortq nodes`.")


@click.command()
@_nodes_argument
@click.option("--from", "starts", metavar="WHEN", help="Start a window then: 18:00, 'tomorrow 9am', 'in 2h', now.")
@click.option("--for", "lasts", metavar="DURATION", help="End the window after this long. Default: at `uncordon`.")
@_reason_option
@url_option
@json_option
def cordon(nodes: tuple[str, ...], starts: str | None, lasts: str | None, reason: str, as_json: bool) -> None:
    """Place no new work on nodes. What runs there goes on.

    With --from or --for, plan a maintenance window instead. Until it begins, only work that ends in time starts there.
    At its start the nodes are drained, and at its end they are back.

    Example: cohortq cordon n1 n2 --from 18:00 --for 2h --reason "new driver"
    """
    window: RawEvent = {}
    if starts is not None:
        with blaming("from"):
            starts_at = parse_time_ahead(starts, time.time())  # Here, as a time of day is in the user's zone.
        window["from"] = "now" if starts.strip().lower() == "now" else starts_at
    if lasts is not None:
        with blaming("for"):
            window["for"] = parse_duration_with_unit(lasts)
            if not window["for"]:
                raise Refused(f"a window can't last {lasts}. Leave --for out to have it last until `uncordon`.")
    _change(nodes, {"type": "node.cordoned", "reason": reason, **window}, as_json)
    for node in () if window else nodes:
        notice(f"{node} takes no new work.")


@click.command()
@_nodes_argument
@_reason_option
@url_option
@json_option
def drain(nodes: tuple[str, ...], reason: str, as_json: bool) -> None:
    """Cordon nodes, and stop what runs there so that it starts again elsewhere. That spends no retry.

    Example: cohortq drain n1
    """
    _change(nodes, {"type": "node.cordoned", "reason": reason, "drain": True}, as_json)
    for node in nodes:
        notice(f"{node} takes no new work, and its jobs are being moved.")


@click.command()
@_nodes_argument
@url_option
@json_option
def uncordon(nodes: tuple[str, ...], as_json: bool) -> None:
    """Put nodes back in service. On one that is in service already, cancel its planned maintenance windows.

    Example: cohortq uncordon n1
    """
    _change(nodes, {"type": "node.uncordoned"}, as_json)


def _change(nodes: tuple[str, ...], request: RawEvent, as_json: bool) -> None:
    """Send the request for each node. With `as_json`, print the node's record, or for several nodes a list."""
    link, names = given_cluster(), list(dict.fromkeys(nodes))
    demand(link, [request | {"node": name} for name in names])
    if as_json:
        views = Views(link)
        views.catch_up()
        records = list(map(views.node, names))
        say_json(records if len(nodes) > 1 else records[0])
