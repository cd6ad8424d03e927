"""Who may use RQ's keys. They hold pickles, so on a shared cluster they are one user's, whom an admin names."""

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.transport.retry import first_contact
from ..access.accounts import with_own_keys
from ..access.history import latest_state


def link_for_rq(link: Link) -> Link:
    """The link with which the caller can serve RQ's queues, or a refusal if those are not the caller's."""
    link = with_own_keys(link)
    if link.keys.owner is None:
        return link
    rq_user = first_contact(link, lambda: latest_state(link)).cluster.quotas.rq_user
    if not rq_user:
        raise Refused(f"Nobody owns RQ's keys yet. An admin can add `rq_user: {link.user}` to the quota file.")
    if rq_user != link.user:
        raise Refused(f"RQ's keys belong to {rq_user}, the `rq_user` of the quota file. Run this as that user.")
    return link
