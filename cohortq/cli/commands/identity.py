"""`cohortq whoami` and `token`: who the cluster takes you for, and how to be that user elsewhere."""

import time
from contextlib import closing, suppress
from pathlib import Path

import click
import redis

from ...events.errors import Refused, Unreachable
from ...events.transport.connection import Link
from ...events.transport.retry import RETRY_S, reporting_errors
from ...events.transport.streams import REPLY_TIMEOUT_S, Sender
from ...events.transport.urls import parse_url, with_credentials
from ...workers.access.accounts import account_of, is_admin, is_shared
from ...workers.access.identity.enrolment import account_url, identify, local_groups
from ...workers.access.local.shared_folder import SharedFolder
from ..options import given_cluster, json_option, url_option
from ..render.terminal import notice, say, say_json
from ..requests import demand


@click.command("whoami")
@url_option
@json_option
def whoami(as_json: bool) -> None:
    """Say which user the cluster takes you for, and whether you are one of its admins.

    Example: cohortq whoami --json
    """
    link = given_cluster()
    with reporting_errors(link):
        shared, admin, account = is_shared(link), is_admin(link, link.keys.account), account_of(link, link.user)
    groups, cluster = account.groups if account else [], link.keys.cluster
    if as_json:
        say_json({"user": link.user, "admin": admin, "groups": groups, "cluster": cluster, "shared": shared})
    elif shared:
        in_groups = f" Groups: {', '.join(groups)}." if groups else ""
        say(f"{link.user}, {'an admin' if admin else 'a user'} of the shared cluster {cluster!r}.{in_groups}")
    else:
        say(f"{link.user}, on the personal cluster {cluster!r}. Everyone who can connect to it is an admin.")


@click.command("token")
@click.option("--user", metavar="NAME", help="Another user than yourself. Only for admins.")
@click.option("--revoke", is_flag=True, help="End all earlier tokens, and close their connections.")
@url_option
def token(user: str | None, revoke: bool) -> None:
    """Print a URL that acts as you on a shared cluster, for a laptop or a producer.

    Example: cohortq token --user ci
    """
    link = given_cluster()
    user = link.user if user is None else user
    with reporting_errors(link):
        if not is_shared(link):
            raise Refused(
                "This is a personal cluster, which has one URL for everyone and no tokens. `cohortq up --listen "
                "HOST:PORT` prints that URL. `sudo cohortq up --shared` starts a cluster with an account for each user."
            )
        if user != link.keys.account and not is_admin(link, link.keys.account):
            raise Refused(f"Only an admin may name another user, and {link.user} is not one.")
        if revoke:
            _revoke(link, user)
            notice(
                f"All earlier tokens of {user} are revoked. `cohortq token` on a machine of the cluster has a new one."
            )
        else:
            say(_for_other_machines(link.url if user == link.keys.account else _url_of_other(link, user)))


def _url_of_other(link: Link, user: str) -> str:
    if not account_of(link, user):
        # A laptop's groups mean nothing to the cluster, whose own machines log the true ones within a minute.
        groups = local_groups(user) if link.renew else []
        identify(link, user, groups or [])
        if groups is None:
            notice(f"This machine has no Unix user {user}. Their jobs will fail on each node that lacks one.")
    return account_url(link, user)


def _for_other_machines(url: str) -> str:
    """The same URL, but at the network address of the server if it names the socket of one that has such an address."""
    options = parse_url(url).options
    if "unix_socket_path" not in options:
        return url
    if address := SharedFolder(Path(options["unix_socket_path"]).parent).address():
        return with_credentials(address, options["username"], options["password"])
    notice("This URL works only on this machine. For others, root adds `--listen HOST:PORT` to `cohortq up --shared`.")
    return url


def _revoke(link: Link, user: str) -> None:
    request = {"type": "token.revoked", "name": user}
    if user != link.keys.account or link.renew:
        demand(link, [request])
        return
    # We came by the token that ends, so we can't read the reply. Being refused is the sign that it worked.
    link.call(*Sender(link).prepare([request], reply=False, even_if_full=True))
    give_up_at = time.monotonic() + REPLY_TIMEOUT_S
    while not _is_refused(link):
        if time.monotonic() >= give_up_at:
            raise Unreachable(
                f"The token still works after {REPLY_TIMEOUT_S:g} s. The request stays in the inbox, and takes effect "
                "when a scheduler leads. See `cohortq status`."
            )
        time.sleep(RETRY_S)


def _is_refused(link: Link) -> bool:
    with suppress(redis.ConnectionError), closing(link.another().redis) as fresh:
        try:
            fresh.ping()
        except redis.AuthenticationError:
            return True
    return False
