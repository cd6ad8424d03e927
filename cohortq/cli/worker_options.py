"""What the commands that start workers have in common."""

from collections.abc import Iterable
from contextlib import suppress

import redis

from ..events.errors import Refused
from ..events.transport.connection import Link
from ..events.values.amounts import GPU, MILLI, Amounts, parse_amounts
from ..workers.access.locate import led_clusters, never_led, open_cluster
from .options import given_url
from .render.terminal import notice


def parse_resources(written: Iterable[str]) -> Amounts:
    amounts = parse_amounts(parse_pairs("--resources", written))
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
    """A worker may start long before its scheduler, so a name that looks mistyped only earns a notice."""
    link = open_cluster(given_url())
    with suppress(redis.RedisError):  # The worker has its own words for that.
        if not link.redis.exists(link.keys.log) and (led := led_clusters(link)) and link.keys.cluster not in led:
            notice(never_led(link, led))
    return link
