"""The names of a cluster's Redis keys and channels."""

import re

from ..errors import Refused


class Keys:
    def __init__(self, cluster: str = "default", database: int = 0) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", cluster):
            raise Refused(f"{cluster!r} is no cluster name. Use up to 63 letters, digits, dots, dashes or underscores.")
        self.cluster = cluster
        self.prefix = f"cohortq:{{{cluster}}}:"
        self.inbox = self.prefix + "inbox"
        self.log = self.prefix + "log"
        # Pub/Sub ignores the database, so the name of a channel has to hold it.
        self._channel_prefix = self.prefix + (f"db{database}:" if database else "")
        self.heartbeats = self.channel("heartbeats")  # Each message is a node's or client's sender id.

    def __call__(self, *parts: str | int) -> str:
        """The name of a key that only one module uses."""
        return self.prefix + ":".join(map(str, parts))

    def channel(self, *parts: str) -> str:
        return self._channel_prefix + ":".join(parts)

    def orders(self, incarnation: str) -> str:
        """A stream for one life of a node. An entry's `orders` is a list, and its `crc` the log's checksum then."""
        return self("orders", incarnation)

    def mailbox(self, sender: str) -> str:
        """A stream to one producer. An entry's `mail` lists replies, and events about its workloads."""
        return self("mailbox", sender)

    def sent(self, sender: str) -> str:
        """How many messages a sender has put in the inbox."""
        return self("sent", sender)

    def presence(self, name: str) -> str:
        """A channel that a process subscribes to for as long as it lives."""
        return self.channel("presence", name)
