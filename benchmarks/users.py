"""What sharing a cluster among many users costs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from secrets import token_hex
from statistics import median

from cohortq import Client
from cohortq.events.transport.connection import connect
from cohortq.events.transport.streams import Sender
from tests.harness import LiveCluster

from .figures import Effort, Row, Target, seconds
from .rig import SLOTS, live_cluster, require_accepted
from .throughput import PRODUCERS

USERS = 200
BLOCKS = 3  # In each run.


class _Users:
    """The same work, on a personal or a shared cluster."""

    def __init__(self, cluster: LiveCluster, stack: ExitStack, shared: bool) -> None:
        url_of = cluster.token if shared else lambda _: cluster.url
        self._senders = {f"user{n}": Sender(connect(url_of(f"user{n}"))) for n in range(USERS)}
        self._client = stack.enter_context(Client(url_of(cluster.link.user)))
        self._producers = stack.enter_context(ThreadPoolExecutor(PRODUCERS))
        self._cluster = cluster

    def calls(self, count: int) -> float:
        return count / seconds(lambda: list(self._client.map(abs, range(count))))

    def round_trips(self, count: int) -> float:
        return 1 / median(seconds(lambda: self._client.submit(abs, 1).result()) for _ in range(count))

    def fill_node(self) -> None:
        self._cluster.submit("sleep", "3600", resources={"cpu": SLOTS}, user=self._cluster.link.user)

    def submissions(self, count: int, in_message: int) -> float:
        def produce(producer: int) -> None:
            users = list(self._senders)[producer::PRODUCERS]
            for turn in range(max(1, count // in_message // PRODUCERS)):
                user = users[turn % len(users)]
                jobs = [{"type": "workload.submitted", "user": user, "command": ["train", token_hex(8)]}] * in_message
                require_accepted(self._senders[user].ask(jobs)["receipts"])

        return count / seconds(lambda: list(self._producers.map(produce, range(PRODUCERS))))


def users(effort: Effort) -> Iterator[Row]:
    """A shared cluster of 200 users against a personal one. Both are up, and are timed in turn."""
    with ExitStack() as stack:
        shared, personal = (
            _Users(stack.enter_context(live_cluster(shared=each)), stack, each) for each in (True, False)
        )

        def row(work: str, rate: Callable[[_Users], float]) -> Row:
            _, *blocks = ((rate(shared), rate(personal)) for _ in range(1 + BLOCKS * effort.runs))
            ours, theirs = zip(*blocks, strict=True)
            return Row(work, "a second", ours, "personal", theirs, Target("at least", 0.9, "ratio"))

        yield row("One user's calls, pipelined", lambda each: each.calls(effort.count(10_000)))
        yield row("One user's calls, one at a time", lambda each: each.round_trips(effort.count(200)))
        shared.fill_node()
        personal.fill_node()
        yield row("All users' submissions, 1 a message", lambda each: each.submissions(effort.count(1600), 1))
        yield row("All users' submissions, 100 a message", lambda each: each.submissions(effort.count(8000), 100))
