"""Redis's keyspace notifications, by which RQ's bridge hears of new jobs."""

import logging
from typing import Any

from ...events.transport.connection import Link

NOTIFICATIONS = "notify-keyspace-events"

logger = logging.getLogger(__name__)


def announce_pushes(link: Link) -> None:
    """Have Redis publish each push to a list. It raises if the server doesn't let its configuration be changed."""
    settings: Any = link.redis.config_get(NOTIFICATIONS)
    flags = settings.get(NOTIFICATIONS, "")
    if "K" not in flags or not {"l", "A"} & set(flags):
        link.redis.config_set(NOTIFICATIONS, flags + "Kl")
        logger.info("Added Kl to Redis's %s, in order to hear of new jobs.", NOTIFICATIONS)
