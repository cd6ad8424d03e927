"""Giving Unix users their accounts, and keeping the groups that the log has for them true. It takes an admin's link."""

import grp
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from ....events.errors import Refused, Unreachable
from ....events.transport.connection import Link
from ....events.transport.streams import Sender
from ....events.transport.urls import parse_url, with_credentials
from ..accounts import account_of, accounts, password_of
from ..health import leader_of
from ..local.shared_folder import closed_to_others
from ..presence import is_present
from ..unix_users import look_up_account

_NEW_USER_PATIENCE_S = 10.0
_KNOWN_USER_PATIENCE_S = 2.0


def local_groups(user: str) -> list[str] | None:
    """The names of a user's groups on this machine, or None if it has no such user."""
    try:
        gids = look_up_account(user).groups
    except (KeyError, ValueError):
        return None
    names = set()
    for gid in gids:
        with suppress(KeyError):  # A group with no name can't be named in a quota file either.
            names.add(grp.getgrgid(gid).gr_name)
    return sorted(names)


def identify(link: Link, user: str, groups: list[str], patience_s: float = _NEW_USER_PATIENCE_S) -> None:
    """Log a user's groups, which makes their account if they have none."""
    request = {"type": "user.identified", "name": user, "groups": groups}
    [receipt] = Sender(link).ask([request], patience_s)["receipts"]
    if "error" in receipt:
        raise Refused(receipt["error"].removeprefix("name: "))


def account_url(link: Link, user: str) -> str:
    """The URL of a user's account, at the address that `link` uses.

    It has the link's TLS client certificate only if every user of this machine could read that and its key anyway.
    """
    if not (password := password_of(link, user)):
        raise Unreachable(f"Redis has no password for {user} yet. A scheduler makes it: see `cohortq status`.")
    url, options = with_credentials(link.url, link.keys.login(user), password), parse_url(link.url).options
    files: dict[str, str] = {name: options[name] for name in ("ssl_certfile", "ssl_keyfile") if name in options}
    if not files or "ssl_password" in options or any(closed_to_others(Path(file)) for file in files.values()):
        return url
    return url + ("&" if "?" in url else "?") + urlencode(files, safe="/")


class Enrolment:
    """Keeps the log in step with this machine's users and groups."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._refreshed: dict[str, list[str] | None] = {}  # The local groups that `refresh` found last.

    def url_of(self, user: str) -> str:
        """A user's URL. Their groups are logged first if they have changed, unless no scheduler is there to do it."""
        account, groups = account_of(self._link, user), local_groups(user) or []
        if not account:
            if not self._is_led():
                raise Unreachable(f"{user} is new to the shared cluster, and no scheduler leads to make the account.")
            identify(self._link, user, groups)
        elif sorted(account.groups) != groups and self._is_led():
            with suppress(Unreachable):
                identify(self._link, user, groups, _KNOWN_USER_PATIENCE_S)
        return account_url(self._link, user)

    def refresh(self) -> None:
        """Log the groups that have changed, for the sake of users who come only by token.

        It acts only on what has changed here since it last looked, or two machines that disagree would never stop.
        """
        if not self._is_led():
            return
        for user, account in accounts(self._link).items():
            if (groups := local_groups(user)) != self._refreshed.get(user):
                if (groups or []) != sorted(account.groups):
                    with suppress(Refused):  # Their own next command tells them why.
                        identify(self._link, user, groups or [])
                self._refreshed[user] = groups

    def _is_led(self) -> bool:
        return bool((leader := leader_of(self._link)) and is_present(self._link, leader))
