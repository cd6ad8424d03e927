"""The names of a cluster's Redis keys and channels."""

import re
from functools import lru_cache

from ..errors import Refused
from ..users import check_user_name


class Keys:
    """Some names are the whole cluster's. The others are an *owner's*, and on a shared cluster lie under a prefix that
    only that user's account may use. With no owner they are the admin account's, as all are on a personal cluster.
    """

    def __init__(
        self, cluster: str = "default", database: int = 0, account: str | None = None, owner: str | None = None
    ) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", cluster):
            raise Refused(f"{cluster!r} is no cluster name. Use up to 63 letters, digits, dots, dashes or underscores.")
        self.cluster, self.database = cluster, database
        self.account = account  # The user as whom we sign in, or None for the admin account.
        self.owner = owner or account
        self.prefix = f"cohortq:{{{cluster}}}:"
        self.inbox = self.inbox_of(account)
        self.log = self.prefix + "log"
        # Pub/Sub ignores the database, so the name of a channel has to hold it.
        self._channel_prefix = self.prefix + (f"db{database}:" if database else "")
        self.heartbeats = self.channel("heartbeats")  # Each message is a node's incarnation.
        self._own = ("user", self.owner) if self.owner else ()

    def of(self, owner: str | None) -> "Keys":
        """The same names, but with this user's as the owner's. With None, they stay as they are."""
        if owner is None or owner == self.owner:
            return self
        return _keys(self.cluster, self.database, self.account, owner)

    def __call__(self, *parts: str | int) -> str:
        """The name of one of the cluster's keys that only one module uses."""
        return self.prefix + ":".join(map(str, parts))

    def own(self, *parts: str | int) -> str:
        """The name of one of the owner's keys. A user can put anything there, of any type."""
        return self(*self._own, *parts)

    def channel(self, *parts: str) -> str:
        return self._channel_prefix + ":".join(parts)

    def own_channel(self, *parts: str) -> str:
        return self.channel(*self._own, *parts)

    def owner_of_channel(self, channel: str) -> str | None:
        kind, _, rest = channel.removeprefix(self._channel_prefix).partition(":")
        return rest.partition(":")[0] if kind == "user" else None

    def inbox_of(self, account: str | None) -> str:
        """The stream to which an account appends. It is what proves who sent an event."""
        return f"{self.prefix}inbox:{account}" if account else self.prefix + "inbox"

    def orders(self, incarnation: str) -> str:
        """A stream for one life of a node. An entry's `orders` is a list, and its `crc` the log's checksum then."""
        return self("orders", incarnation)

    def mailbox(self, sender: str) -> str:
        """A stream to one producer. An entry's `mail` lists replies, and events about its workloads."""
        return self.own("mailbox", sender)

    def sent(self, sender: str) -> str:
        """How many messages a sender has put in the inbox."""
        return self.own("sent", sender)

    def presence(self, name: str) -> str:
        """A channel that a worker subscribes to for as long as it lives."""
        return self.channel("presence", name)

    def own_presence(self, name: str) -> str:
        """As `presence`, for a process of the owner's, such as a client."""
        return self.own_channel("presence", name)

    def login(self, user: str) -> str:
        """The name under which Redis knows a user's account."""
        return f"cohortq+{self.cluster}+{user}"


_keys = lru_cache(4096)(Keys)


def keys_for(login: str, cluster: str, database: int) -> Keys:
    """The keys of whoever signs in under this name. An account's name says which cluster it is for."""
    if account := re.fullmatch(r"cohortq\+([^+]+)\+(.+)", login):
        return Keys(account[1], database, check_user_name(account[2]))
    return Keys(cluster, database)


def glob_escaped(name: str) -> str:
    """A pattern, as Redis reads it, that matches only this name."""
    return re.sub(r"[][*?\\]", r"\\\g<0>", name)
