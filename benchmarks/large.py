"""A large, full cluster with simulated nodes, on the bare core or through a real Redis."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count, islice
from typing import Any, NamedTuple, Protocol, Self

import orjson
import psutil

from cohortq.events.orders import NODE_PROTOCOL, NODE_SENDER, Order
from cohortq.events.transport.streams import Sender
from cohortq.projections.state.cluster import Cluster
from cohortq.services.intake.receive import Message
from cohortq.services.scheduler import run_pass
from cohortq.services.simulation.nodes import Run, VirtualNodes
from cohortq.workers.access.presence import HEARTBEAT_S
from tests.harness import PATIENCE_S, LiveCluster

from .rig import require_accepted, scheduler_cpu_s

NODE_CPUS = 64
JOB_CPUS = (4, 8, 16)  # Too many for a real node of two slots, if the cluster has one.
QUEUES_IN_COHORT = 10
EVENTS_IN_MESSAGE = 1000
PRODUCER = "producer"

Messages = Mapping[str, Sequence[dict[str, Any]]]  # By node name, or from PRODUCER.


class Size(NamedTuple):
    waiting: int = 1_000_000
    nodes: int = 5_000
    queues: int = 1_000  # Each has a shape of its own.
    groups: int = 10_000

    def times(self, share: float) -> Self:
        return type(self)(*(max(1, round(full * share)) for full in self))


class Scheduler(Protocol):
    def send(self, messages: Messages) -> None:
        """Return once they are served."""

    def take_orders(self) -> list[tuple[str, Order]]:
        """What nodes were ordered since the last call, with their names."""

    def cpu_s(self) -> float: ...
    def memory_bytes(self) -> int: ...


class BareScheduler:
    """The core in this process, for a profiler to look at."""

    def __init__(self) -> None:
        self.cluster = Cluster()
        self._orders: list[tuple[str, Order]] = []
        self._cpu_s = 0.0

    def send(self, messages: Messages) -> None:
        began, now = time.process_time(), self.cluster.now + 0.001
        inbox = [Message(name if name == PRODUCER else NODE_SENDER + name, events) for name, events in messages.items()]
        outputs = run_pass(self.cluster, now, inbox, heard_until=now)
        self._cpu_s += time.process_time() - began
        for receipts in outputs.receipts:
            require_accepted(receipts)
        for incarnation, orders in outputs.orders.items():
            self._orders += [(incarnation.removeprefix(NODE_SENDER), order) for order in orders]

    def take_orders(self) -> list[tuple[str, Order]]:
        orders, self._orders = self._orders, []
        return orders

    def cpu_s(self) -> float:
        return self._cpu_s

    def memory_bytes(self) -> int:
        return psutil.Process().memory_info().rss


class LiveScheduler:
    """A scheduler process. Each node has its own incarnation, message numbers, stream of orders and heartbeats."""

    def __init__(self, cluster: LiveCluster) -> None:
        self._cluster, self._link = cluster, cluster.link
        self._producer = Sender(self._link)
        self._nodes: dict[str, Sender] = {}
        self._names: dict[str, str] = {}  # By stream of orders.
        self._cursors: dict[str, bytes] = {}

    def send(self, messages: Messages) -> None:
        *others, (last, last_events) = messages.items()
        with self._link.redis.pipeline(transaction=True) as pipeline:  # One fsync for all.
            for name, events in others:
                pipeline.execute_command(*self._sender(name).prepare(events, reply=False))
            pipeline.execute()
        require_accepted(self._sender(last).ask(last_events, PATIENCE_S)["receipts"])

    def _sender(self, name: str) -> Sender:
        if name == PRODUCER:
            return self._producer
        if name not in self._nodes:
            self._nodes[name] = Sender(self._link, NODE_SENDER)
            stream = self._link.keys.orders(self._nodes[name].id)
            self._names[stream], self._cursors[stream] = name, b"0"
        return self._nodes[name]

    def take_orders(self) -> list[tuple[str, Order]]:
        orders = []
        for stream, entries in self._link.read(self._cursors, count=10_000).items():
            self._cursors[stream] = entries[-1][0]
            orders += [(self._names[stream], each) for _, fields in entries for each in orjson.loads(fields[b"orders"])]
        return orders

    def cpu_s(self) -> float:
        return scheduler_cpu_s(self._cluster)

    def memory_bytes(self) -> int:
        return psutil.Process(self._cluster.schedulers[0].pid).memory_info().rss

    def beat_until(self, stop: threading.Event) -> None:
        while not stop.wait(HEARTBEAT_S):
            with self._link.redis.pipeline(transaction=False) as pipeline:
                for node in list(self._nodes.values()):
                    pipeline.publish(self._link.keys.heartbeats, node.id)
                pipeline.execute()


@contextmanager
def live_scheduler(cluster: LiveCluster) -> Iterator[LiveScheduler]:
    scheduler, stop = LiveScheduler(cluster), threading.Event()
    heart = threading.Thread(target=scheduler.beat_until, args=[stop])
    heart.start()
    try:
        yield scheduler
    finally:
        stop.set()
        heart.join()


class LargeCluster:
    """The quotas add up to the nodes' CPUs, so some work waits for quota and some for room. Jobs run until told."""

    def __init__(self, scheduler: Scheduler, size: Size) -> None:
        self.scheduler, self.size = scheduler, size
        self.longest_wait_s = 0.0  # For the answer to any message.
        self.most_cpu_s = 0.0  # The scheduler's, during any such wait.
        self._nodes = VirtualNodes(lambda workload, index: Run())
        self._running: deque[tuple[int, str]] = deque()  # Grants and their workloads.
        self._jobs = map(self._job, count())
        self._resizes = count()
        self._now_s = 0.0  # On the nodes, where a job must take long enough not to be leased.

    def start(self) -> None:
        """Declare the queues, join the nodes, place the groups, and take all room that is left."""
        size = self.size
        quota = {"cpu": size.nodes * NODE_CPUS // size.queues}
        queues = {f"q{at}": {"cohort": f"c{at // QUEUES_IN_COHORT}", "quota": quota} for at in range(size.queues)}
        self._send({PRODUCER: [{"type": "quotas.applied", "queues": queues}]})
        for name in (f"sim{at}" for at in range(size.nodes)):
            resources = {"cpu": NODE_CPUS, "memory": "512Gi"}
            self._nodes.report(
                name, {"type": "node.joined", "node": name, "resources": resources, "protocol": NODE_PROTOCOL}
            )
        self._rest()
        group = {"type": "workload.submitted", "reserve": True, "bundles": [{"cpu": JOB_CPUS[0]}] * 2}
        self._publish((group | {"queue": f"q{at % size.queues}"} for at in count()), size.groups)
        self._publish(self._jobs, size.nodes * NODE_CPUS // JOB_CPUS[1])

    def add_waiting(self) -> None:
        self._publish(self._jobs, self.size.waiting)

    def submit_one(self) -> None:
        self._send({PRODUCER: [next(self._jobs)]})

    def complete_one(self) -> None:
        """The oldest running job exits, and waiting work takes its place."""
        self._now_s += 60
        self._nodes.finish(*self._running.popleft(), exit_code=0, now=self._now_s)
        self._send(self._nodes.take_reports(now=self._now_s))
        if not (self._running and len(self._running) % 20):  # Reading every node's orders is slow for us.
            self._rest()

    def resize_one(self) -> None:
        """A node gains a few CPUs, or loses them again."""
        turn, shrinks = divmod(next(self._resizes), 2)
        node, cpus = f"sim{turn % self.size.nodes}", NODE_CPUS + (0 if shrinks else JOB_CPUS[0])
        self._send({PRODUCER: [{"type": "node.capacity_changed", "node": node, "resources": {"cpu": cpus}}]})

    def _job(self, number: int) -> dict[str, Any]:
        queue = number % self.size.queues
        resources = {"cpu": JOB_CPUS[queue % len(JOB_CPUS)], "memory": f"{1024 + queue}Mi"}
        command = ["python", "train.py", "--seed", str(number)]
        return {"type": "workload.submitted", "queue": f"q{queue}", "command": command, "resources": resources}

    def _publish(self, events: Iterator[dict[str, Any]], total: int) -> None:
        for first in range(0, total, EVENTS_IN_MESSAGE):
            self._send({PRODUCER: list(islice(events, min(EVENTS_IN_MESSAGE, total - first)))})
            self._rest()

    def _rest(self) -> None:
        """Have the nodes report and obey, until neither side has more to say."""
        while True:
            reports = iter(self._nodes.take_reports(now=self._now_s).items())
            while some := dict(islice(reports, 100)):
                self._send(some)
            if not (orders := self.scheduler.take_orders()):
                return
            for name, order in orders:
                if order["order"] == "dismissed":
                    raise RuntimeError(f"The scheduler declared {name} dead, as its heartbeats came too late.")
                if order["order"] == "start":
                    self._running.append((order["grant"], order["tasks"][0]["workload"]))
                self._nodes.obey(name, order, now=self._now_s)

    def _send(self, messages: Messages) -> None:
        began_cpu_s, began = self.scheduler.cpu_s(), time.perf_counter()
        self.scheduler.send(messages)
        self.longest_wait_s = max(self.longest_wait_s, time.perf_counter() - began)
        self.most_cpu_s = max(self.most_cpu_s, self.scheduler.cpu_s() - began_cpu_s)
