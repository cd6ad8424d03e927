"""What a scheduler refuses to lead on: a server that could lose its jobs, or that can't keep users apart."""

from contextlib import closing, suppress

import redis

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.transport.subscription import Subscription
from ...events.transport.urls import parse_url
from ...projections.state.cluster import Cluster
from ..access.health import durability_of

_DEFAULT_USER_OFF = "user default off ~* &* +@all"


def check_server(link: Link) -> None:
    durability = durability_of(link)
    if reason := durability.unfit():
        raise Refused(reason)
    if not (durability.appendonly and link.url and parse_url(link.url).options.get("username", "default") != "default"):
        return
    # Redis replays the transactions of its append-only file with the rights of `default`, and drops those that fail.
    with suppress(redis.ResponseError):  # Only a shared cluster's scheduler must have the right to look.
        if not {b"~*", b"+@all"}.issubset(_rules_of_default_user(link)):
            raise Refused(
                "This Redis could lose every job at its next restart, as it loads its append-only file with the rights "
                f"of its user `default`, who lacks some. Give it the line `{_DEFAULT_USER_OFF}`, which lets nobody in."
            )


def check_fit_to_share(link: Link, cluster: Cluster) -> None:
    """Refuse work whose owners nobody has proven, and a server on which accounts can't do their job."""
    if not cluster.shared and (count := len(cluster.workloads)):
        raise Refused(
            f"The cluster can't become shared while it has unfinished jobs, of which there are {count:,}: nobody has "
            "proven whose they are. Let them end or cancel them, under a scheduler without --shared."
        )
    if {b"on", b"nopass"}.issubset(_rules_of_default_user(link)):
        raise Refused(
            "A shared cluster needs a Redis that asks for a password, and this one lets anyone in. "
            f"Set its requirepass, or give it the line `{_DEFAULT_USER_OFF}`."
        )
    with closing(Subscription(link, link.keys.channel("probe"), pattern=link.keys.channel("probe", "*"))) as probe:
        if not probe.has_pattern:
            raise Refused("A shared cluster's workers subscribe to patterns of channels. Add &* to this user's ACL.")


def _rules_of_default_user(link: Link) -> list[bytes]:
    return next(words for words in map(bytes.split, link.call("ACL", "LIST")) if words[1] == b"default")
