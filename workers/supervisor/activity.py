"""Finds out whether anything runs in the local cluster, before it is stopped."""

import time

from ...events.errors import CohortqError
from ...events.transport.connection import Link, connect
from ...events.transport.retry import reporting_errors
from ..access.health import leader_of, load_of, stalls_of, unread_messages
from ..access.local.home import Home
from ..access.presence import START_UP_S, present


def why_not_idle(home: Home) -> str | None:
    """Say that jobs run, or why that can't be ruled out. Returns None only if it is certain that none does."""
    link = connect(home.address() or "", home.cluster)
    give_up_at = time.monotonic() + START_UP_S
    try:
        with reporting_errors(link):
            while True:
                doubt = _why_count_may_be_stale(link)  # First, so that the count is at least as new.
                if count := load_of(link).grants:
                    return "1 job is running." if count == 1 else f"{count:,} jobs or tasks are running."
                if not doubt or time.monotonic() >= give_up_at:
                    break
                time.sleep(0.05)
    except CohortqError as error:
        doubt = str(error)
    return doubt and f"Jobs may be running, and the cluster can't tell. {doubt}"


def _why_count_may_be_stale(link: Link) -> str | None:
    """The scheduler writes its count of running jobs with each pass, so that is exact if it has served its inbox."""
    if leader_of(link) not in present(link, "scheduler:"):
        return "No scheduler leads."
    if stalls_of(link).scheduler:
        return "The scheduler makes no progress."
    if unread := unread_messages(link):
        return f"The scheduler has yet to read {unread:,} of its messages."
    return None
