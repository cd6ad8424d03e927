"""Random histories in which nodes also fall silent, come back and get new workers, and schedulers take over."""

from cohortq.events.log import LOG_FORMAT
from cohortq.events.orders import NODE_PROTOCOL
from cohortq.services.lifecycle.silence import facts_of_silence
from cohortq.services.node.machine import Machine
from cohortq.services.node.report_queue import ReportQueue
from cohortq.services.passes.current import RULES
from cohortq.services.simulation.nodes import Run, VirtualNodes, _DirectOutbox
from tests.services.histories import RandomHistory


def _merged(reports):
    queue = ReportQueue()
    for report in reports:
        if report["type"] == "task.finished":
            report["used"] = {"cpu_s": report["seconds"], "peak_memory_bytes": 1 << 20}
        (queue.merge if "indexes" in report else queue.add)(report)
    return queue.take()


class UnreliableNodes(VirtualNodes):
    """Virtual nodes that can be cut off. Their jobs go on meanwhile, while their orders and reports pile up."""

    def __init__(self, run_of):
        super().__init__(run_of)
        self.cut_off = {}  # The orders and the reports that are held up, by incarnation.
        self.exit_s = lambda: 0  # How long the next process takes to exit when it is stopped.
        self.merges = False  # Whether the reports that were held up are merged, as a real node's are.
        self._stopping = set()

    def cut(self, incarnation):
        self.cut_off.setdefault(incarnation, ([], []))

    def mend(self, incarnation, now):
        orders, reports = self.cut_off.pop(incarnation)
        for report in _merged(reports) if self.merges else reports:
            self.report(incarnation, report)
        if machine := self._machines.get(incarnation):
            machine.ordered(*orders)
            self._carry_out(machine, now)

    def obey(self, incarnation, order, now):
        if incarnation in self.cut_off:
            self.cut_off[incarnation][0].append(order)
        else:
            super().obey(incarnation, order, now)

    def take_reports(self, now):
        reports = super().take_reports(now)
        for incarnation in [each for each in reports if each in self.cut_off]:
            self.cut_off[incarnation][1].extend(reports.pop(incarnation))
        return reports

    def hand_over(self, old, new, survives):
        """Have a new worker adopt those of an old one's commands that survive. Returns what it found."""
        machine = self._machines[new] = Machine(outbox=_DirectOutbox(new, self._reports))
        commands = [launch for launch in self.launches(old) if launch.order["kind"] == "command"]
        slots = [self._slot_of(launch) for launch in commands if launch.has_slot]
        self.kill(old)
        self.cut_off.pop(old, None)
        for slot in (slot for slot in slots if slot.launch.running and survives()):
            slot.launch, task = machine.adopt(slot.launch.record(slot.launch.running))
            slot.machine, slot.due, slot.lease = machine, None, None
            slot.time_limit = slot.time_limit and slot.time_limit._replace(launch=slot.launch, task=task)
            slot.unbegun.clear()
            self._slots.setdefault(slot.launch.order["grant"], {})[slot.launch] = slot
            self._plan(slot)
        return machine._found

    def tell(self, incarnation, now, method, *arguments):
        """Call a method of a node's state machine, as its driver would."""
        if machine := self._machines.get(incarnation):
            getattr(machine, method)(*arguments)
            self._carry_out(machine, now)

    def end(self, launch, now, exit_code, ending):
        self._exit(slot := self._slot_of(launch), now, exit_code, ending)
        self._carry_out(slot.machine, now)

    def _limit_time(self, slot, limit, now):
        if slot not in self._stopping:
            super()._limit_time(slot, limit, now)

    def _exit(self, slot, now, exit_code, ending=None):
        if slot in self._stopping:
            self._stopping.remove(slot)
            ending = "stopped"
        elif ending == "stopped" and (exit_s := self.exit_s()):
            self._stopping.add(slot)
            slot.run, slot.time_limit = Run(now - slot.began_at + exit_s, exit_code), None
            return self._plan(slot)
        return super()._exit(slot, now, exit_code, ending)

    def launches(self, incarnation):
        return list(self._machines[incarnation].launches()) if incarnation in self._machines else []


class HistoryWithOutages(RandomHistory):
    def __init__(self, seed):
        self.nodes, self._offers = None, {}
        super().__init__(seed)

    def play(self, steps):
        outages = [self._cut] * 3 + [self._sweep] * 3 + [self._mend] * 2 + [self._replace_worker] * 2
        outages += [self._new_term, self._reach_deadline, self._plan_maintenance, self._change_limit]
        for _ in super().play(steps):
            yield
            if self.random.random() < 0.6:
                self.random.choice(outages)()
                yield

    def _node(self):
        if self.nodes is None:
            self.nodes = self.virtual._nodes = UnreliableNodes(self.virtual._run_of_task)
        known = self.cluster.nodes.by_name.get(name := self._node_name())
        if known and known.alive:
            self.virtual.publish({"type": "node.capacity_changed", "node": name, "resources": self._resources()})
        else:
            self._offers[name] = {"resources": self._resources(), "labels": {"zone": self.random.choice("ab")}}
            self._start_worker(name, boot=f"boot-{self.cluster.seq}")

    def _resources(self):
        return {"cpu": self.random.randint(2, 8), "gpu": self.random.randint(0, 2)}

    def _start_worker(self, name, boot):
        known, incarnation = self.cluster.nodes.by_name.get(name), self.virtual.new_incarnation()
        survival = self.random.choice([1, 1, 0.5]) if known and known.boot == boot else 0
        self.nodes.cut(incarnation)  # What it says of the jobs that it adopts must follow its join.
        found = self.nodes.hand_over(known and known.incarnation, incarnation, lambda: self.random.random() < survival)
        join = {"type": "node.joined", "node": name, "protocol": NODE_PROTOCOL, "boot": boot, "found": found}
        [receipt] = self.virtual.send([join | self._offers[name]], incarnation)
        assert "error" not in receipt, receipt
        self.nodes.mend(incarnation, self.virtual.now)
        self.virtual.rest()

    def _some_node(self):
        return self.random.choice(list(self.cluster.nodes.by_name.values()))

    def _replace_worker(self):
        node = self._some_node()
        if self.random.random() < 0.2:
            self._offers[node.name]["resources"] = self._resources()
        self._start_worker(node.name, node.boot if self.random.random() < 0.8 else f"boot-{self.cluster.seq}")

    def _cut(self):
        if (node := self._some_node()).alive:
            self.nodes.cut(node.incarnation)
            if self.random.random() < 0.6:
                self._sweep()

    def _sweep(self, heard=()):
        nodes = self.cluster.nodes
        reachable = nodes.by_incarnation.keys() - nodes.silent.keys() - {*heard}
        unheard = [each for each in self.nodes.cut_off if each in reachable]
        self.virtual.record(facts_of_silence(self.cluster, self.virtual.now, unheard, heard))

    def _mend(self):
        """The scheduler may get the node's reports before its heartbeat, or after it."""
        if self.nodes.cut_off:
            incarnation = self.random.choice(list(self.nodes.cut_off))
            if self.random.random() < 0.5:
                self._sweep(heard=[incarnation])
            self.nodes.mend(incarnation, self.virtual.now)
            self.virtual.rest()
            self._sweep(heard=[incarnation])

    def _kill(self):
        if (node := self._some_node()).alive and node.incarnation not in self.nodes.cut_off:
            self.virtual.kill(node.name)

    def _new_term(self):
        started = {"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "next"}
        self.virtual.record([started | {"node_timeout_s": self.random.choice([10, 10, 30])}])

    def _reach_deadline(self):
        self.virtual.advance(self.cluster.next_deadline() or self.virtual.now)
        self.virtual.rest()

    def _plan_maintenance(self):
        window = {"from": f"in {self.random.choice([5, 100, 1000])}s", "for": self.random.choice([30, 800])}
        self.virtual.publish({"type": "node.cordoned", "node": self._node_name(), **window})

    def _change_limit(self):
        if job := self._some():
            change = self.random.choice(["20s", "10m", "+1m"])
            self.virtual.publish({"type": "workload.updated", "workload": job, "time": change})

    def _submission(self):
        event, choice = super()._submission(), self.random.choice
        if not event.keys() & {"external", "group"}:
            event["lost_after"] = choice([None, None, None, 40, 2000])
        if "command" in event and "bundles" not in event and "array" not in event and self.random.random() < 0.2:
            del event["command"]
            event |= {
                "payload": "p",
                "context": "c",
                "function": "f",
                "client": "client-1",
                "actor": choice([0, 1]) > 0,
            }
        return event
