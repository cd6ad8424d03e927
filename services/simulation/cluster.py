"""A whole cluster in one object, driven as the live scheduler drives the core."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from heapq import heappop, heappush
from math import inf

from ...events.errors import Refused
from ...events.ids import TaskId, WorkloadId
from ...events.log import Event, Fact
from ...events.orders import NODE_PROTOCOL, NODE_SENDER, Receipt
from ...projections.state.cluster import Cluster
from ...projections.state.workloads import Workload
from ..intake.receive import Message
from ..scheduler import Outputs, run_pass
from .nodes import Run, VirtualNodes

_PRODUCER = "producer-virtual"


class VirtualCluster:
    """Each method returns once nothing more changes at the present moment. Only `advance` moves the clock.

    `run_of` is asked how each attempt will go as it starts, given the workload and the task's index. The core never
    sees the answer. By default, work runs until `finish` or its time limit ends it.
    """

    def __init__(
        self,
        *,
        now: float = 0.0,
        run_of: Callable[[Workload, int], Run] = lambda workload, index: Run(),
        keep_events: bool = False,
    ) -> None:
        self.cluster = Cluster()
        self.now = now
        self.events: list[Event] = []
        self._keep_events = keep_events
        self._run_of = run_of
        self._nodes = VirtualNodes(self._run_of_task)
        self._external_ends: list[tuple[float, int, WorkloadId, int]] = []  # A heap of time, grant, job and exit code.
        self._joins = 0

    def publish(self, *events: Mapping[str, object]) -> list[Receipt]:
        """Send producers' events, in one pass with whatever else is due now."""
        return self.send(events, _PRODUCER)

    def send(self, events: Sequence[Mapping[str, object]], sender: str, account: str | None = None) -> list[Receipt]:
        receipts = self._run_pass([Message(sender, events, account=account)]).receipts[-1]
        self.rest()
        return receipts

    def join(self, node: str, resources: Mapping[str, object], **more: object) -> None:
        """Add a node. `more` may have its `labels` and `taints`."""
        joined = {"type": "node.joined", "node": node, "resources": resources, "protocol": NODE_PROTOCOL, **more}
        [receipt] = self.send([joined], self.new_incarnation())
        if "error" in receipt:
            raise Refused(receipt["error"])

    def new_incarnation(self) -> str:
        self._joins += 1
        return f"{NODE_SENDER}{self._joins}"

    def kill(self, node: str) -> None:
        self._nodes.kill(self.cluster.nodes.by_name[node].incarnation)
        self.record([{"type": "node.lost", "node": node, "reason": "it was killed"}])

    def finish(self, job: str, exit_code: int = 0) -> None:
        """Have the running tasks of a workload exit."""
        workload = self.cluster.workloads[self.cluster.resolve(job) or WorkloadId(job)]
        for grant in (workload.grants or {}).values():
            if workload.shape.on_nodes:
                self._nodes.finish(grant.id, workload.id, exit_code, self.now)
            else:
                for task in grant.tasks:
                    heappush(self._external_ends, (self.now, grant.id, task[0], exit_code))
        self.rest()

    def advance(self, until: float = inf) -> None:
        """Play all that is due before a time, or else until nothing is left.

        What is due at that very time is left for the next call, so that it shares a pass with what arrives then.
        """
        while (due_at := self.next_due()) < until:
            self.now = max(self.now, due_at)
            self.rest()
        if until < inf:
            self.now = max(self.now, until)

    def rest(self) -> None:
        """Play all that is due now."""
        while self.next_due() <= self.now:
            self._run_pass()

    def record(self, facts: Iterable[Fact]) -> None:
        """Log facts that need no checking, in one pass. Each is taken only once the one before it is folded."""
        self._run_pass(facts=facts)
        self.rest()

    def next_due(self) -> float:
        deadline = self.cluster.next_deadline()
        external_end = self._external_ends[0][0] if self._external_ends else inf
        return min(self._nodes.next_report_at(), external_end, inf if deadline is None else deadline)

    def _run_pass(self, messages: Sequence[Message] = (), facts: Iterable[Fact] = ()) -> Outputs:
        """Run a pass on these inputs and on all that is due, and carry out its orders."""
        due = [Message(*reports) for reports in self._nodes.take_reports(self.now).items()]
        while self._external_ends and self._external_ends[0][0] <= self.now:
            _, grant, workload, exit_code = heappop(self._external_ends)
            if grant in self.cluster.grants:
                finished = {"type": "task.finished", "workload": workload, "grant": grant, "exit_code": exit_code}
                due.append(Message(_PRODUCER, [finished]))
        outputs = run_pass(self.cluster, self.now, [*due, *messages], heard_until=self.now, facts=facts)
        for incarnation, orders in outputs.orders.items():
            for order in orders:
                self._nodes.obey(incarnation, order, self.now)
        for event in outputs.events:
            if event["type"] == "task.started" and "node" not in event:
                self._run_externally(event["grant"], (event["workload"], event["indexes"][0]))
        if self._keep_events:
            self.events += outputs.events
        return outputs

    def _run_externally(self, grant: int, task: TaskId) -> None:
        seconds, exit_code = self._run_of_task(*task)
        if seconds < inf:
            heappush(self._external_ends, (self.now + seconds, grant, task[0], exit_code))

    def _run_of_task(self, workload_id: WorkloadId, index: int) -> Run:
        workload = self.cluster.workloads.get(workload_id)  # None if it was cancelled in the pass that started it.
        return self._run_of(workload, index) if workload else Run()
