"""What Redis holds of a shared cluster's accounts. The leader writes it, in the commit that logs each change."""

from typing import Any, NamedTuple

import orjson

from ...events.transport.connection import Link
from ...events.transport.keys import Keys
from ...events.transport.retry import first_contact
from ...events.transport.streams import REPLY_TIMEOUT_S


class Account(NamedTuple):
    """What everyone may know of a user."""

    groups: list[str]
    admin: bool


def accounts_key(keys: Keys) -> str:
    """A hash of each user's `Account`, as JSON. Only a shared cluster has it."""
    return keys("accounts")


def passwords_key(keys: Keys) -> str:
    """A hash of each user's password. Only admins can read it."""
    return keys("passwords")


def is_shared(link: Link) -> bool:
    return bool(link.keys.account or link.call("EXISTS", accounts_key(link.keys)))


def account_of(link: Link, user: str) -> Account | None:
    stored = link.call("HGET", accounts_key(link.keys), user)
    return Account(*orjson.loads(stored)) if stored else None


def accounts(link: Link) -> dict[str, Account]:
    stored: Any = link.redis.hgetall(accounts_key(link.keys))
    return {user.decode(): Account(*orjson.loads(account)) for user, account in stored.items()}


def is_admin(link: Link, account: str | None) -> bool:
    """Whether this user has an admin's rights. None stands for the admin account, which has."""
    return account is None or bool((found := account_of(link, account)) and found.admin)


def password_of(link: Link, user: str) -> str | None:
    stored = link.call("HGET", passwords_key(link.keys), user)
    return stored.decode() if stored else None


def with_own_keys(link: Link) -> Link:
    """The link with which to submit Python work. A shared cluster's nodes look for that among its owner's keys, even
    if it was sent through the admin account.
    """
    if link.keys.owner or not first_contact(link, lambda: is_shared(link), REPLY_TIMEOUT_S):
        return link
    return link.of(link.user)
