"""The names of users, as a shared cluster's keys, accounts and senders hold them."""

import getpass
import os
import re

from .errors import Refused

ROOT = "root"

# A colon would end a user's part of a key, and a slash the USER of USER/NAME. Redis's ACL rules can't hold the rest.
_USER_NAME = re.compile(r"[^\s:/()]{1,64}")


def check_user_name(name: str) -> str:
    """Return the name, or refuse one that no account can have."""
    if not (_USER_NAME.fullmatch(name) and name.isprintable()):
        raise Refused(
            f"{name[:80]!r} can't have an account. A user's name has 1 to 64 characters, and no space, colon, slash "
            "or parenthesis."
        )
    return name


def local_user() -> str:
    """The name that this process gives for its user."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container may run under an id that has no name.
        return str(os.getuid())


def sender_id(name: str, owner: str | None) -> str:
    """A sender's id. On a shared cluster it says whose it is, so that its mail can be put among that user's keys."""
    return f"{name}@{owner}" if owner else name


def owner_of_sender(sender: str) -> str | None:
    return sender.partition("@")[2] or None
