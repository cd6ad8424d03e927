"""One seed's cluster: a storm of faults and requests, and then a calm in which all work must end.

The schedulers, the nodes and the clients' senders are the real ones, and so is the Lua. Time, threads, the network,
Redis and the jobs' processes are not.
"""

import logging
import random
import sys
from contextlib import closing, contextmanager

import pytest

from cohortq.events.transport.keys import Keys
from tests.protocol.audit import Audit, Broken, require
from tests.protocol.demand import Demand
from tests.protocol.hosts import Client, Node, Scheduler
from tests.protocol.patience import NODE_TIMEOUT_S
from tests.protocol.store import Store
from tests.protocol.virtual import STAND_INS, Process, Timeline

STORM_S = 6
CALM_LIMIT_S = 600
STEP_LIMIT = 200_000
SOON_S = 5  # In the calm, time is skipped if no process ends this soon.

_WORKERS = (
    "cohortq.workers.scheduler.",
    "cohortq.workers.node.",
    "cohortq.workers.access.presence",
    "cohortq.workers.access.health",
    "cohortq.events.transport.",
)


class World:
    def __init__(self, seed):
        self.seed = seed
        self.random = chance = random.Random(seed)
        self.timeline, self.keys = Timeline(), Keys()
        self.outside = Process(self.timeline, "outside")  # The network and the users.
        self.jobs = Process(self.timeline, "jobs")  # The guards and their processes.
        self.store = Store(self.timeline)
        self.audit = Audit(self.timeline, self.store, self.keys)
        self.lag, self.loss = chance.choice([0.02, 0.1, 0.3]), chance.choice([0, 0.002, 0.02])  # For each message.
        self.faults = []
        self.schedulers = [Scheduler(self, f"s{number}") for number in range(chance.choice([1, 1, 2, 2, 2, 3]))]
        self.clients = [Client(self, f"c{number}") for number in range(chance.randint(1, 2))]
        self.nodes = [Node(self, f"n{number}", zone="ab"[number % 2]) for number in range(chance.randint(1, 3))]
        self.demand = Demand(self)
        self._steps = 0
        self._mended_at = 0.0

    def outage_s(self, seconds=None):
        """Some are shorter than a lease and a node's timeout, some about as long, and some longer."""
        seconds = seconds or self.random.choice([0.3, 1, 2.5, 4]) * self.random.uniform(0.8, 1.2)
        self._mended_at = max(self._mended_at, self.timeline.now + seconds)
        return seconds

    def run(self):
        with _virtual_workers(self.audit.complaints, small_batches=self.seed % 2), closing(self.timeline):
            try:
                self._storm()
                self._calm()
                self.audit.at_the_end(self.clients)
            except Exception as error:
                raise Broken(
                    f"Seed {self.seed} failed at {self.timeline.now:.3f} s: {error}\n"
                    f"Faults: {'; '.join(self.faults)}\n"
                    f"To run it again and print its log: python -m tests.protocol.world {self.seed}"
                ) from error
        return self

    def _pass_time(self, seconds):
        over = []
        self.outside.call_later(seconds, over.append, True)
        while not over:
            self.timeline.step()
            self.audit.after_step()
            self._steps += 1
            require(self._steps < STEP_LIMIT, "The cluster never comes to rest.")

    def _storm(self):
        self.demand.set_up()
        for action, times in (self.demand.act, 10), (self._strike, self.random.randint(1, 8)):
            for _ in range(times):
                self.outside.call_later(self.random.uniform(0.3, STORM_S), action)
        for _ in range(self.random.choice([0, 1, 1, 2])):
            self.outside.call_later(self.random.uniform(0.3, STORM_S), self._let_time_fly)
        if self.demand.is_for_long_jobs:
            self.outside.call_later(self.random.uniform(1, 2), self._let_time_fly)
            self.outside.call_later(self.random.uniform(1, STORM_S), self._silence_a_busy_node)
        self._pass_time(STORM_S)

    def _let_time_fly(self):
        """So that jobs grow old, and a fault that is under way lasts for less or more than their patience."""
        self._skip(self.random.choice([5, 20, 100, 700, 40_000]))

    def _skip(self, seconds):
        self.faults.append(f"{self.timeline.now:.3f} skip of {seconds:.0f} s")
        self.timeline.skip(seconds, feels_it=self.jobs)

    def _strike(self):
        choice = self.random.choice
        leader = self.store.writers.get(self.keys("term").encode())
        leaders = [each for each in self.schedulers if each.process is leader]
        scheduler, node, client = choice(leaders * 3 + self.schedulers), choice(self.nodes), choice(self.clients)
        faults = [getattr(host, fault) for host in (scheduler, node, client) for fault in ("crash", "pause", "cut_off")]
        faults += [scheduler.pause_before_commit, node.crash, node.pause, node.cut_off, node.drop_connections]
        faults += [node.interrupt, node.shut_down, node.drain, node.suspend, node.suspend, node.reboot, node.fill_disk]
        faults += [self._restart_redis, self._restart_the_head, self.demand.plan_maintenance]
        faults += [self._silence_a_busy_node] * 4
        fault = choice(faults)
        self.faults.append(f"{self.timeline.now:.3f} {getattr(fault.__self__, 'name', 'all')} {fault.__name__}")
        fault()

    def _silence_a_busy_node(self):
        """For long enough to be unreachable, so that its reports come late, when its tasks may run elsewhere."""
        node, seconds = max(self.nodes, key=lambda node: len(node.guards.running)), self.random.uniform(1.5, 3)
        self.random.choice([node.cut_off, node.cut_off, node.pause, node.crash])(NODE_TIMEOUT_S + seconds)
        if self.random.random() < 0.4:
            self.outside.call_later(NODE_TIMEOUT_S + seconds - 0.1, self._let_time_fly)

    def _restart_the_head(self):
        self._restart_redis()
        for scheduler in self.schedulers:
            scheduler.crash()

    def _restart_redis(self):
        """It keeps what it acknowledged."""
        seconds = self.outage_s()
        for host in self.schedulers + self.nodes + self.clients:
            host.cut_off(seconds)

    def _calm(self):
        """At each rest, the users give way a little more, until no job is left."""
        self.loss, self.lag = 0, 0.02
        for scheduler in self.schedulers:
            scheduler.connection.before_commit = None
        cluster, publish = self.audit.cluster, self.demand.publish
        self._come_to_rest()
        self.audit.at_rest()
        while cluster.workloads:
            if begins := [each.begin_at for each in cluster.workloads.values() if each.begin_at]:
                self._skip(max(begins) - cluster.now)
                self._pass_time(2)  # The leader looks at its clock each second.
                self._come_to_rest()
                require(not any(each.begin_at for each in cluster.workloads.values()), "A time to begin never comes.")
                continue
            requests = list(self._giving_way())
            require(requests, f"The jobs {', '.join(cluster.workloads)} could run, but wait for ever.")
            publish(*requests)
            self._come_to_rest()

    def _giving_way(self):
        cluster = self.audit.cluster
        for node in cluster.nodes.by_name.values():
            if "user" in node.cordons or node.windows:
                yield {"type": "node.uncordoned", "node": node.name}
        for workload in cluster.workloads.values():
            about, parking = {"workload": workload.id}, workload.shape.parking
            if workload.on_hold:
                yield {"type": "workload.updated", "held": False, **about}
            elif workload.granted and workload.shape.kind == "external":
                yield {"type": "task.finished", "grant": next(iter(workload.grants)), **about}
            elif workload.granted or (parking and (parking.never or parking.reason == "held")):
                yield {"type": "workload.cancelled", **about}  # A group, or what can never run.

    def _come_to_rest(self):
        self._pass_time(0.1)
        while unrest := self._unrest():
            require(self.timeline.now < CALM_LIMIT_S, f"Long after the last fault, {unrest}.")
            self._skip_to_the_end_of_a_long_job()
            self._pass_time(0.1)

    def _skip_to_the_end_of_a_long_job(self):
        ends = [child.ends_at for node in self.nodes for child in node.guards.running]
        is_quiet = self.timeline.now > self._mended_at and not self.audit.cluster.nodes.silent
        if is_quiet and (left_s := min(ends, default=0) - self.timeline.true_now) > SOON_S:
            self._skip(left_s)

    def _unrest(self):
        cluster = self.audit.cluster
        if self.timeline.now < self._mended_at:
            return "a fault lasts"
        if cluster.paused:
            return "a pass is unfinished"
        if self.store.stream(self.keys.inbox).entries or any(client.busy for client in self.clients):
            return "a request has no answer"
        for node in self.nodes:
            known = node.life and cluster.nodes.by_incarnation.get(node.presence.sender)
            is_heard = known and known.silent_since is None
            if not is_heard or "node" in known.cordons or node.life.machine.phase != "serving":
                return f"{node.name} is not in service"
            if held := node.holdings():
                return f"{node.name} still holds {held}"
        for grant in cluster.grants.values():
            soon_due = (grant.deadlines or {}).keys() - {"limit"}
            if grant.shape.kind not in ("group", "external") or grant.awaiting_exit or soon_due:
                return f"grant {grant.id} has not ended"
        if cluster.clients.keys() - {client.id for client in self.clients}:
            return "a dead client has jobs"
        return None


class _Errors(logging.Handler):
    """A worker logs a bug, and goes on."""

    def __init__(self, complaints):
        super().__init__(logging.ERROR)
        self._complaints = complaints

    def emit(self, record):
        self._complaints.append(self.format(record))


@contextmanager
def _virtual_workers(complaints, small_batches):
    logger = logging.getLogger("cohortq")
    with pytest.MonkeyPatch.context() as patch:
        for module in [module for name, module in sys.modules.items() if name.startswith(_WORKERS)]:
            for name in STAND_INS.keys() & vars(module).keys():
                patch.setattr(module, name, STAND_INS[name])
        if small_batches:  # So that a small cluster meets what large ones do.
            patch.setattr("cohortq.services.cycle.wakeups.QUEUES_OFFERED_AT_ONCE", 1)
            patch.setattr("cohortq.services.passes.current.ADMISSIONS_IN_PASS", 2)
            patch.setattr("cohortq.services.passes.current.WORK_IN_STAGE", 60)
        patch.setenv("COHORTQ_NODE_TIMEOUT", str(NODE_TIMEOUT_S))
        patch.setattr(logger, "handlers", [_Errors(complaints)])
        patch.setattr(logger, "propagate", False)
        yield


def simulate(seed):
    return World(seed).run()


if __name__ == "__main__":
    world = World(int(sys.argv[1]))
    try:
        world.run()
    finally:
        print(*(line.decode() for _, (_, line) in world.audit.log), sep="\n")
