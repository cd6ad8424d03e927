"""A scheduler's life: stand by, lead, and start again from the log after any doubt."""

import gc
import logging
import time
from contextlib import suppress
from typing import NoReturn

import redis

from ...events.codec import Position, position_of
from ...events.errors import Refused, Unreachable
from ...events.transport.connection import Link
from ...projections.fold import fold
from ...projections.state.cluster import Cluster
from ..access.health import durability_of
from ..access.history import HistoryCut, LiveHistory, latest_state
from ..access.presence import Presence, worker_name
from .election import LEADER_TTL_S, Deposed, Term
from .leader import Leader
from .liveness import Watch, node_timeout_s

logger = logging.getLogger(__name__)

_CLAIM_EVERY_S = LEADER_TTL_S / 8
_RETRY_S = 0.2
_YOUNG_OBJECTS = 50_000  # A pass makes many that die with it, and collecting sooner only finds them alive.


def run_scheduler(link: Link) -> NoReturn:
    """Any outage is waited out. Only an unfit server or a damaged log ends it."""
    timeout_s, name = node_timeout_s(), worker_name("scheduler")
    gc.set_threshold(_YOUNG_OBJECTS)
    term, last_trouble = Term(link, name), ""
    with Presence(link, name):
        try:
            while True:
                try:
                    term.resign()
                    term = Term(link, name)
                    _serve_term(term, timeout_s)
                except (Deposed, HistoryCut, Unreachable, redis.RedisError) as error:
                    if last_trouble != (last_trouble := str(error).rstrip(".")):
                        logger.warning("Starting again from the log: %s.", last_trouble)
                    time.sleep(_RETRY_S)
        finally:
            with suppress(redis.RedisError):
                term.resign()


def _serve_term(term: Term, node_timeout_s: float) -> NoReturn:
    if reason := durability_of(term.link).unfit():
        raise Refused(reason)
    gc.unfreeze()
    history = LiveHistory(term.link)
    cluster, position = latest_state(term.link)
    if not term.claim():
        logger.info("%s stands by.", term.scheduler)
        while not term.claim():
            position = _follow(history, cluster, position, _CLAIM_EVERY_S)
    with Watch(term, node_timeout_s) as watch:
        # The last leader can write no more, so the log has an end to catch up with.
        while position != (position := _follow(history, cluster, position, block_s=0)):
            pass
        logger.info("%s leads, from event %d.", term.scheduler, position.seq)
        Leader(term, cluster, position).lead(watch)


def _follow(history: LiveHistory, cluster: Cluster, position: Position, block_s: float) -> Position:
    events = history.read(position, block_s)
    fold(events, cluster)
    return position_of(events[-1]) if events else position
