"""Keeping Redis's accounts as the log says, for one term of a shared cluster's leader.

Redis neither stores nor replicates accounts, so each term makes them again: on the primary, and with Sentinel also on
each sentinel and replica. Passwords are not in the log, but each is written in the commit that logs its cause.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from secrets import token_hex
from typing import Any

import orjson
import redis

from ...events import limits
from ...events.log import Event
from ...events.transport.connection import Command, Link, checked, link_to_neighbour
from ...events.transport.keys import Keys
from ...events.transport.retry import explained, is_denial
from ...events.transport.urls import parse_url
from ...projections.state.cluster import Cluster
from ..access.accounts import Account, accounts_key, passwords_key
from ..access.keyspace import announce_pushes
from .rights import Rights, sentinel_rules, server_rules

logger = logging.getLogger(__name__)

_CHANGING_ACCOUNTS = frozenset({"term.started", "user.identified", "token.revoked", "quotas.applied"})
_OTHER_SERVERS_S = 0.25  # For how long a pass waits for sentinels and replicas, of which some may be down.
_REFRESH_S = 10.0  # How often every server's accounts are checked, as a sentinel or a replica can restart unseen.
_SAMPLED_BLOCKS = 100  # Redis estimates a stream's size from this many of its blocks.

_Rules = Callable[[Keys, str, Rights], list[str]]


class _Server:
    """The accounts of one server or sentinel."""

    def __init__(self, link: Link, rules: _Rules) -> None:
        self._link, self._rules = link, rules
        self._given: dict[str, Rights] = {}

    def match(self, wanted: Mapping[str, Rights]) -> None:
        """Make its accounts these, whatever it has. Deleting one closes its connections, so a new password does too."""
        keys = self._link.keys
        listed = [line.decode(errors="replace").split() for line in self._link.call("ACL", "LIST")]
        found = {
            words[1].removeprefix(keys.login("")): words for words in listed if words[1].startswith(keys.login(""))
        }
        valid = {user for user in found.keys() & wanted if wanted[user].password_rule in found[user]}
        commands: list[Command] = [("ACL", "DELUSER", keys.login(user)) for user in found.keys() - valid]
        for user, rights in wanted.items():
            if user not in valid or self._given.get(user) != rights:
                commands.append(("ACL", "SETUSER", keys.login(user), *self._rules(keys, user, rights)))
        if commands:
            checked(self._link.exchange(commands))
        self._given = dict(wanted)

    def replicas_of(self, service: str) -> Iterator[tuple[str, int]]:
        """Where the replicas are that this sentinel knows to be up."""
        for words in self._link.call("SENTINEL", "REPLICAS", service):
            replica = dict(zip(words[::2], words[1::2], strict=True))
            if b"down" not in replica[b"flags"]:
                yield replica[b"ip"].decode(), int(replica[b"port"])


class Accounts:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._primary = _Server(link, server_rules)
        stored: Any = link.redis.hgetall(passwords_key(link.keys))
        self._passwords = {user.decode(): password.decode() for user, password in stored.items()}
        self._published: dict[str, Account] = {}
        self._rights: dict[str, Rights] = {}
        self._barred: set[str] = set()  # The users who may not add to their inboxes for now.
        self._refreshed_at = 0.0
        self._address = parse_url(link.url)
        self._other_servers: dict[tuple[str, int], _Server] = {}
        self._thread = ThreadPoolExecutor(1, "cohortq-accounts")
        self._latest_round: Future[None] | None = None

    def follow(self, cluster: Cluster, events: Collection[Event]) -> list[Command]:
        """Change the accounts as a pass has decided, and return what its commit must write of that.

        The accounts change first, so that a new one works, and a revoked one doesn't, by the time of the reply.
        If the commit then fails, the next term puts them back.
        """
        if _CHANGING_ACCOUNTS.isdisjoint([event["type"] for event in events]):
            return []
        revoked = {event["name"] for event in events if event["type"] == "token.revoked"}
        writes = [*self._new_passwords(cluster.users, revoked), *self._changed_accounts(cluster)]
        rq_user = cluster.quotas.rq_user
        if rq_user and not (rq_user in self._rights and self._rights[rq_user].owns_rq):
            with suppress(redis.ResponseError):  # The bridge's account may not ask for this. Without it, it polls.
                announce_pushes(self._link)
        self._rights = {
            user: Rights(self._passwords[user], account.admin, user == rq_user)
            for user, account in self._published.items()
        }
        self._refresh()
        if self._latest_round:
            wait([self._latest_round], _OTHER_SERVERS_S)
        return writes

    def _new_passwords(self, users: Iterable[str], revoked: Collection[str]) -> Iterator[Command]:
        for user in users:
            if user in revoked or user not in self._passwords:
                self._passwords[user] = token_hex(24)
                yield "HSET", passwords_key(self._link.keys), user, self._passwords[user]

    def _changed_accounts(self, cluster: Cluster) -> Iterator[Command]:
        for user, groups in cluster.users.items():
            if (account := Account(list(groups), cluster.is_admin(user))) != self._published.get(user):
                self._published[user] = account
                yield "HSET", accounts_key(self._link.keys), user, orjson.dumps(tuple(account))

    def sweep(self, backlogged: Iterable[str]) -> None:
        """Call this each second, with the users whose inboxes the leader can't keep up with.

        Redis has no limit of memory for an account. So a user loses the right to append while their inbox is too large.
        """
        users, inbox_of = [*self._barred.union(backlogged)], self._link.keys.inbox_of
        asking = [("MEMORY", "USAGE", inbox_of(user), "SAMPLES", _SAMPLED_BLOCKS) for user in users]
        sizes = checked(self._link.exchange(asking)) if users else []
        barred = {user for user, size in zip(users, sizes, strict=True) if (size or 0) > limits.INBOX_BYTES}
        for user in sorted(barred - self._barred):
            logger.warning("The inbox of %s is over its limit, and takes no more until some has been read.", user)
        if barred != self._barred or time.monotonic() > self._refreshed_at + _REFRESH_S:
            self._barred = barred
            self._refresh()

    def _refresh(self) -> None:
        self._refreshed_at = time.monotonic()
        wanted = {user: rights._replace(may_append=user not in self._barred) for user, rights in self._rights.items()}
        self._primary.match(wanted)
        if self._address.service:
            if self._latest_round:
                self._latest_round.cancel()
            self._latest_round = self._thread.submit(self._match_other_servers, wanted)

    def _match_other_servers(self, wanted: Mapping[str, Rights]) -> None:
        """Sentinels tell users where the primary is. Replicas must not honour a revoked token, and may take over."""
        replicas: dict[tuple[str, int], None] = {}
        for place in self._address.sentinels:
            if self._match(place, sentinel_rules, wanted):
                with suppress(redis.RedisError):
                    replicas |= dict.fromkeys(self._other_servers[place].replicas_of(self._address.service))
        for place in replicas:
            self._match(place, server_rules, wanted)

    def _match(self, place: tuple[str, int], rules: _Rules, wanted: Mapping[str, Rights]) -> bool:
        if place not in self._other_servers:
            self._other_servers[place] = _Server(link_to_neighbour(self._link, *place), rules)
        try:
            self._other_servers[place].match(wanted)
        except redis.RedisError as error:
            if is_denial(error):
                logger.warning("Users' accounts can't be made on %s:%d. %s", *place, explained(error))
            return False
        return True
