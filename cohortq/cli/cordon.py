"""Taking a node out of service, and back."""

import click

from ..workers.local import open_cluster
from . import given_url, url_option
from .asking import Request, demand
from .terminal import notice

_reason_option = click.option("--reason", default="", help="Why, for whoever looks at `cohortq nodes`.")


@click.command()
@click.argument("node")
@_reason_option
@url_option
def cordon(node: str, reason: str) -> None:
    """Place no new work on NODE. What runs there goes on.

    Example: cohortq cordon n1 --reason "new driver tonight"
    """
    _change({"type": "node.cordoned", "node": node, "reason": reason})
    notice(f"{node} takes no new work.")


@click.command()
@click.argument("node")
@_reason_option
@url_option
def drain(node: str, reason: str) -> None:
    """Cordon NODE, and stop what runs there so that it starts again elsewhere. That spends no retry.

    Example: cohortq drain n1
    """
    _change({"type": "node.cordoned", "node": node, "reason": reason, "drain": True})
    notice(f"{node} takes no new work, and its jobs are being moved.")


@click.command()
@click.argument("node")
@url_option
def uncordon(node: str) -> None:
    """Put NODE back in service.

    Example: cohortq uncordon n1
    """
    _change({"type": "node.uncordoned", "node": node})
    notice(f"{node} is no longer cordoned by a user.")


def _change(request: Request) -> None:
    demand(open_cluster(given_url()), [request])
