"""Taking a node out of service, and back."""

import click

from ...workers.access.views import Views
from ..options import given_cluster, json_option, url_option
from ..render.terminal import notice, say_json
from ..requests import RawEvent, demand

_reason_option = click.option("--reason", default="", help="Why, for whoever looks at `cohortq nodes`.")


@click.command()
@click.argument("node")
@_reason_option
@url_option
@json_option
def cordon(node: str, reason: str, as_json: bool) -> None:
    """Place no new work on NODE. What runs there goes on.

    Example: cohortq cordon n1 --reason "new driver tonight"
    """
    _change({"type": "node.cordoned", "node": node, "reason": reason}, as_json)
    notice(f"{node} takes no new work.")


@click.command()
@click.argument("node")
@_reason_option
@url_option
@json_option
def drain(node: str, reason: str, as_json: bool) -> None:
    """Cordon NODE, and stop what runs there so that it starts again elsewhere. That spends no retry.

    Example: cohortq drain n1
    """
    _change({"type": "node.cordoned", "node": node, "reason": reason, "drain": True}, as_json)
    notice(f"{node} takes no new work, and its jobs are being moved.")


@click.command()
@click.argument("node")
@url_option
@json_option
def uncordon(node: str, as_json: bool) -> None:
    """Put NODE back in service.

    Example: cohortq uncordon n1
    """
    _change({"type": "node.uncordoned", "node": node}, as_json)
    notice(f"{node} is uncordoned.")


def _change(request: RawEvent, as_json: bool) -> None:
    link = given_cluster()
    demand(link, [request])
    if as_json:
        views = Views(link)
        views.catch_up()
        say_json(views.node(request["node"]))
