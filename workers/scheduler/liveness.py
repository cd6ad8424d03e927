"""Renewing the leader's lease, and finding the nodes whose heartbeats have stopped and the clients that are gone."""

import threading
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Self

from ...events.errors import Refused
from ...events.log import DEFAULT_NODE_TIMEOUT_S, Fact
from ...events.orders import NODE_SENDER
from ...events.transport.connection import SOCKET_TIMEOUT_S, Link
from ...events.transport.subscription import Subscription
from ...events.values.durations import parse_duration
from ...projections.state.cluster import Cluster
from ...services.lifecycle.silence import facts_of_silence
from ..access.health import Progress
from ..access.presence import HEARTBEAT_S, asking_for_clients, clients_present
from ..access.settings import setting
from .election import LEADER_TTL_S, Term

CLIENT_TIMEOUT_S = 4.0
_ROUND_S = LEADER_TTL_S / 4


def node_timeout_s() -> float:
    timeout_s = setting("COHORTQ_NODE_TIMEOUT", parse_duration, DEFAULT_NODE_TIMEOUT_S)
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
        """Record all the senders that were heard since the last call."""
        self.forget_after_gap(now)
        self._now = now
        self.note_present(senders)

    def forget_after_gap(self, now: float) -> None:
        """After a gap in listening, all start afresh: whoever was silent before it may have come back."""
        if now - self._now > LEADER_TTL_S:
            self._heard_at.clear()

    def note_present(self, senders: Iterable[str]) -> None:
        """Count these as heard just now. A client is judged by its presence, which holds while its code hogs Python."""
        self._heard_at.update(dict.fromkeys(senders, self._now))

    def longer_than(self, timeout_s: float, senders: Iterable[str]) -> list[str]:
        return [each for each in senders if self._now - self._heard_at.setdefault(each, self._now) > timeout_s]

    def forget_all_but(self, *known: Iterable[str]) -> dict[str, float]:
        """Forget the senders that are in none of these collections, and return for how long each has been silent."""
        return {sender: self._now - self._heard_at.pop(sender) for sender in set(self._heard_at).difference(*known)}

    def sweep(self, cluster: Cluster, now: float) -> tuple[list[Fact], list[str]]:
        """The facts about nodes that fell silent or came back, and the incarnations that beat but can't come back."""
        nodes, timeout_s = cluster.nodes, cluster.node_timeout_s
        reachable = [each for each in nodes.by_incarnation if each not in nodes.silent]
        others = self.forget_all_but(reachable, cluster.clients)
        heard = [each for each, silent_s in others.items() if silent_s <= timeout_s and each.startswith(NODE_SENDER)]
        facts = facts_of_silence(cluster, now, self.longer_than(timeout_s, reachable), heard)
        return facts, sorted(each for each in heard if each not in nodes.silent)


class Watch:
    """While entered, a thread renews the lease and listens, however long a pass takes."""

    def __init__(self, term: Term, node_timeout_s: float, progress: Progress) -> None:
        self._term, self._progress = term, progress
        self._link: Link = term.link
        self.node_timeout_s = node_timeout_s
        self._silences = Silences()
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._leaving = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._listen, name="cohortq-watch", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()

    def sweep(self, cluster: Cluster, now: float) -> tuple[list[Fact], list[str]]:
        """The facts about who has gone or come back, and the incarnations to dismiss.

        The leader sweeps between passes, so each sweep also shows that it isn't stalled.
        """
        if self._failure:
            raise self._failure
        self._progress.made()
        self._progress.expect()
        clients = list(cluster.clients)
        reply = self._link.call(*asking_for_clients(self._link.keys, clients)) if clients else []
        with self._lock:
            self._silences.forget_after_gap(time.monotonic())  # After a pause, this thread may wake first.
            self._silences.note_present(clients_present(clients, reply))
            facts, dismissed = self._silences.sweep(cluster, now)
            gone = self._silences.longer_than(CLIENT_TIMEOUT_S, clients)
        facts += [{"type": "client.left", "client": each} for each in gone]
        return facts, dismissed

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
