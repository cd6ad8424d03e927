"""A scheduler's life: stand by, lead, and start again from the log after any doubt."""

import gc
import logging
from contextlib import suppress
from typing import NoReturn

import redis

from ...events.errors import Unreachable
from ...events.transport.connection import Link
from ...events.transport.retry import Retrier
from ...projections.fold import fold
from ..access.health import Progress
from ..access.history import HistoryCut, latest_state
from ..access.history.follower import LogFollower
from ..access.presence import Presence, worker_name
from .election import LEADER_TTL_S, Deposed, Term
from .fitness import check_fit_to_share, check_server
from .leader import Leader
from .liveness import Watch, node_timeout_s

logger = logging.getLogger(__name__)

_CLAIM_EVERY_S = LEADER_TTL_S / 8
_YOUNG_OBJECTS = 50_000  # Most objects of a pass die at its end, so collecting garbage sooner is wasted.


def run_scheduler(link: Link, shares: bool = False) -> NoReturn:
    """Run for ever, through any outage. Only an unfit server, a right that is lacking or a damaged log ends it.

    With `shares`, the cluster becomes a shared one. It then stays so under every scheduler.
    """
    timeout_s, name = node_timeout_s(), worker_name("scheduler")
    gc.set_threshold(_YOUNG_OBJECTS)
    term, progress = Term(link, name), Progress()
    retrier = Retrier(link, "Starting again from the log.", also=(Deposed, HistoryCut, Unreachable, redis.RedisError))
    with Presence(link, name) as presence:
        presence.is_stalled = progress.is_stalled
        try:
            while True:
                with retrier:
                    try:
                        term.resign()
                    except redis.RedisError:
                        progress.made()  # An outage is not this scheduler's stall, as terms that keep failing are.
                        raise
                    term = Term(link, name)
                    _serve_term(term, timeout_s, progress, shares)
        finally:
            with suppress(redis.RedisError):
                term.resign()


def _serve_term(term: Term, node_timeout_s: float, progress: Progress, shares: bool) -> NoReturn:
    check_server(term.link)
    gc.unfreeze()
    cluster, position = latest_state(term.link)
    log = LogFollower(term.link, position)
    if not term.claim():
        logger.info("%s stands by.", term.scheduler)
        progress.made()
        while not term.claim():
            fold(log.read(_CLAIM_EVERY_S).events, cluster)
    progress.expect()
    with Watch(term, node_timeout_s, progress) as watch:
        # The last leader can write no more, so the log has an end to catch up with.
        for events in log.catch_up():
            fold(events, cluster)
        if shares or cluster.shared:
            check_fit_to_share(term.link, cluster)
        logger.info("%s leads, from event %d.", term.scheduler, log.position.seq)
        Leader(term, cluster, log.position, shares).lead(watch)
