"""What the commands that start workers have in common."""

from collections.abc import Iterable
from contextlib import suppress

import redis

from ..events.errors import Refused
from ..events.transport.connection import Link
from ..events.values.amounts import GPU, MILLI, Amounts, parse_amount_with_unit, parse_amounts, resource_name
from ..workers.access.locate import led_clusters, never_led, open_cluster
from .options import blaming, given_url
from .render.terminal import notice


def parse_resources(written: Iterable[str]) -> Amounts:
    pairs = parse_pairs("--resources", written)
    with blaming("resources"):
        for name, amount in pairs.items():
            parse_amount_with_unit(resource_name(name), amount)
        amounts = parse_amounts(pairs)
    if amounts.get(GPU, 0) % MILLI:
        raise Refused("--resources: a node has a whole number of GPUs.")
    return amounts


def parse_pairs(flag: str, lists: Iterable[str]) -> dict[str, str]:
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
    """Connect to the cluster that a worker is to join."""
    link = open_cluster(given_url())
    notice_if_never_led(link)
    return link


def notice_if_never_led(link: Link) -> None:
    """Print a notice if no scheduler ever led a cluster of that name. That is no error, as one may start later."""
    with suppress(redis.RedisError):  # The worker has its own words for that.
        if not link.redis.exists(link.keys.log) and (led := led_clusters(link)) and link.keys.cluster not in led:
            notice(never_led(link, led))
