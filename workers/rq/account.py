"""Who may use RQ's keys. They hold pickles, so on a shared cluster they are one user's, whom an admin names."""

import logging
from urllib.parse import unquote

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.transport.retry import first_contact
from ...events.transport.urls import parse_url
from ..access.accounts import with_own_keys
from ..access.history import latest_state
from ..access.submitter import portable_environment

logger = logging.getLogger(__name__)


def environment_for_jobs(link: Link) -> dict[str, str]:
    """The bridge's variables. On a shared cluster, those that hold the admin account's password are left out."""
    environment = portable_environment()
    if link.keys.owner and not link.keys.account and (password := parse_url(link.url).options.get("password")):
        for name, value in list(environment.items()):
            if value == password or any(form in unquote(value) for form in (f":{password}@", f"password={password}")):
                logger.warning("Jobs don't get %s, which holds the admin's password. Put your token in it.", name)
                del environment[name]
    return environment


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
