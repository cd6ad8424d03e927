"""Renewing the leader's lease, and finding the nodes and clients whose heartbeats have stopped."""

import threading
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Self

from ...events.errors import Refused
from ...events.log import Fact
from ...events.orders import NODE_SENDER
from ...events.transport.connection import SOCKET_TIMEOUT_S, Link
from ...events.transport.subscription import Subscription
from ...events.values.durations import format_duration, parse_duration
from ...projections.state.cluster import Cluster
from ..access.health import Progress
from ..access.presence import HEARTBEAT_S, is_present
from ..access.settings import setting
from .election import LEADER_TTL_S, Term

NODE_TIMEOUT_S = 10.0
CLIENT_TIMEOUT_S = 4.0
_ROUND_S = LEADER_TTL_S / 4


def node_timeout_s() -> float:
    timeout_s = setting("COHORTQ_NODE_TIMEOUT", parse_duration, NODE_TIMEOUT_S)
    if timeout_s < 2 * HEARTBEAT_S:
        raise Refused(f"COHORTQ_NODE_TIMEOUT must be at least {2 * HEARTBEAT_S:g} s, which is two heartbeats.")
    return timeout_s


class Silences:
    """For how long each sender has not been heard. Only time spent listening counts.

    So a new leader, one that was paused and one whose Redis was away all give everyone a full timeout to be heard.
    """

    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}
        self._now = 0.0

    def hear(self, senders: Iterable[str], now: float) -> None:
        """Record all the senders that were heard since the last call. After a gap in listening, all start afresh."""
        if now - self._now > LEADER_TTL_S:
            self._heard_at.clear()
        self._now = now
        self._heard_at.update(dict.fromkeys(senders, now))

    def longer_than(self, timeout_s: float, senders: Iterable[str]) -> list[str]:
        return [each for each in senders if self._now - self._heard_at.setdefault(each, self._now) > timeout_s]

    def forget_all_but(self, *known: Iterable[str]) -> set[str]:
        """Forget the senders that are in none of these collections, and return them."""
        strangers = set(self._heard_at).difference(*known)
        for sender in strangers:
            del self._heard_at[sender]
        return strangers


class Watch:
    """While entered, a thread renews the lease and listens, however long a pass takes."""

    def __init__(self, term: Term, node_timeout_s: float, progress: Progress) -> None:
        self._term, self._progress = term, progress
        self._link: Link = term.link
        self._node_timeout_s = node_timeout_s
        self._silences = Silences()
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._leaving = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._listen, name="cohortq-watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()

    def sweep(self, cluster: Cluster) -> tuple[list[Fact], list[str]]:
        """The facts about who has gone, and the incarnations that still beat though the state has them dead.

        The leader sweeps between passes, so each sweep also shows that it isn't stalled.
        """
        if self._failure:
            raise self._failure
        self._progress.made()
        self._progress.expect()
        nodes = cluster.nodes.by_incarnation
        with self._lock:
            strangers = self._silences.forget_all_but(nodes, cluster.clients)
            silent_nodes = self._silences.longer_than(self._node_timeout_s, nodes)
            silent_clients = self._silences.longer_than(CLIENT_TIMEOUT_S, cluster.clients)
        reason = f"it was silent for {format_duration(self._node_timeout_s)}"
        facts: list[Fact] = [{"type": "node.lost", "node": nodes[each].name, "reason": reason} for each in silent_nodes]
        # A client whose own code hogs the interpreter sends no heartbeat, but stays present.
        facts += [
            {"type": "client.left", "client": each} for each in silent_clients if not is_present(self._link, each)
        ]
        return facts, [each for each in strangers if each.startswith(NODE_SENDER)]

    def _listen(self) -> None:
        try:
            with closing(Subscription(self._link, self._link.keys.heartbeats, silence_s=SOCKET_TIMEOUT_S)) as beats:
                while not self._leaving.wait(_ROUND_S):
                    self._term.renew()
                    asked_at = time.monotonic()
                    # With all that was published so far, a backlog never looks like silence.
                    senders = [beat.data.decode(errors="replace") for beat in beats.drain()]
                    with self._lock:
                        self._silences.hear(senders, asked_at)
        except Exception as error:
            self._failure = error
