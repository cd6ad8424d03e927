"""Random histories in which every feature meets every other, as faults hide where two of them do."""

from cohortq.events.log import LOG_FORMAT
from cohortq.services.intake.receive import Message
from cohortq.services.passes.current import RULES
from tests.services.histories import USERS, HistoryWithCalls, HistoryWithMaintenance, RandomHistory, manifest
from tests.services.outages import HistoryWithOutages

TAINT = {"key": "spot", "effect": "NoSchedule"}
CONDITIONS = ["after", "after_any", "after_failure", "after_start"]


def _priority_class(value):
    document = manifest("WorkloadPriorityClass", "high", None) | {"value": value}
    del document["spec"]
    return document


class MixedHistory(HistoryWithOutages, HistoryWithCalls, HistoryWithMaintenance):
    """Its cluster may become shared. Stopped work exits slowly, and requests come in the middle of things."""

    def __init__(self, seed):
        self._held_back = []
        super().__init__(seed)
        choice = self.random.choice
        kinds = [self._in_group, self._gang, self._chain, self._short_array, self._external, self._call, self._call]
        self._crazes = self.random.sample(kinds, 2)
        self._node()
        self.nodes.exit_s, self.nodes.merges = lambda: choice([0, 0, 0.5, 8]), True
        self._apply([_priority_class(5), self._local_queue()])
        if self.random.random() < 0.5:
            self._apply([self._roomy_queue(name) for name in self.queues])
        if self.random.random() < 0.3:
            self._share()

    def play(self, steps):
        """Each seed has much of a few things, as an even mix seldom goes deep into any."""
        requests = [self._cancel, self._update, self._requeue, self._signal, self._change_limit, self._await_actor]
        requests += [self._report_external, self._leave, self._finish, self._submit, self._reconfigure, self._cordon]
        troubles = [self._cut, self._sweep, self._mend, self._replace_worker, self._kill, self._node, self._new_term]
        troubles += [self._plan, self._relabel, self._trouble_worker, self._fail_task, self._wait, self._reach_deadline]
        troubles += [self._lag, self._stall, self._share]
        actions = [self._submit] * 14 + [self._finish, self._mend, self._wait, self._node] * 2 + requests + troubles
        actions += self.random.sample(requests, 3) * 3 + self.random.sample(troubles, 2) * 3
        for _ in range(steps):
            self.random.choice(actions)()
            yield

    def mend_all(self):
        while self.nodes.cut_off:
            self._mend()

    def _lag(self):
        """A node's traffic is held up for a moment, in which the jobs that it was just sent are changed."""
        self._submit()
        self.virtual.rest()
        self.virtual.advance(self.virtual.now + self.random.choice([0, 0.0015, 0.0025]))
        self.nodes.cut(self._some_node().incarnation)
        for _ in range(self.random.randint(1, 3)):
            self.random.choice([self._cancel, self._requeue, self._change_limit, self._update, self._submit])()
            self.virtual.advance(self.virtual.now + self.random.choice([0, 0.002, 0.4]))
        self.random.choice([self._mend, self._mend, self._sweep, self._replace_worker])()

    def _stall(self):
        """No pass runs for a while, so that the next finds several deadlines due."""
        self.virtual.now += self.random.choice([35, 500, 2000])

    def _share(self):
        started = {"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s", "shared": True}
        self.virtual.record([started])
        self.virtual.publish(*({"type": "user.identified", "name": user, "groups": [user]} for user in USERS))
        self._apply([], admins=["@cy"])

    def _publish(self, *events):
        """Some requests wait to share a pass with the next, and some passes aren't followed up at once."""
        for event in events:
            job = self.cluster.workloads.get(event.get("workload", "").partition("[")[0])
            user = event.get("user") or (job and job.user)
            account = self.random.choice([user] * 6 + ["cy", "bob", None]) if self.cluster.shared else None
            self._held_back.append(Message("", [event], account=account if account in USERS else None))
        if self.random.random() < 0.8:
            messages, self._held_back = self._held_back, []
            self.virtual._run_pass(messages)
            if self.random.random() < 0.7:
                self.virtual.rest()

    def _roomy_queue(self, name):
        choice = self.random.choice
        spec = {"quota": {"cpu": choice([3, 6, 20])}, "cohort": "root", "preempt": True, "reclaim": True}
        spec |= choice([{}, {}, {"per_user": {"cpu": 3}}, {"max_time": "10m"}, {"strategy": "StrictFIFO"}])
        return {"queues": {name: spec | choice([{}, {}, {"users": ["ann", "@bob"], "max_priority": 1}])}}

    def _local_queue(self):
        stop = self.random.choice(["None", "None", "Hold", "HoldAndDrain"])
        return manifest("LocalQueue", "door", {"clusterQueue": self.random.choice(self.queues), "stopPolicy": stop})

    def _reconfigure(self):
        choice = self.random.choice
        if self.random.random() < 0.4:
            return super()._reconfigure()
        if self.random.random() < 0.2:
            kind, name = choice([("LocalQueue", "door"), ("WorkloadPriorityClass", "high"), ("ResourceFlavor", "fast")])
            return self._publish({"type": "quotas.deleted", "kind": kind, "name": name})
        high = _priority_class(choice([-1, 5, 9]))
        fast = manifest("ResourceFlavor", "fast", {"nodeLabels": {"zone": choice("ab")}})
        document = choice([self._local_queue(), self._roomy_queue(choice(self.queues)), high, fast])
        return self._publish({"type": "quotas.applied", "manifests": [document], "fair_sharing": choice([None, True])})

    def _submission(self):
        choice, draw = self.random.choice, self.random.random
        event = choice([RandomHistory, HistoryWithCalls, HistoryWithCalls, HistoryWithOutages])._submission(self)
        if draw() < 0.6:
            event = {name: event[name] for name in ("type", "name", "queue", "restarts", "retries")}
            event |= choice(self._crazes)()
        if "caller" not in event:
            event["user"] = "ann" if event.get("client") == "graph" else choice(["ann", *USERS])
        if group := self.cluster.workloads.get(event.get("group")):
            event["user"] = group.user if "caller" not in event else event["user"]
        if self.cluster.shared and "client" in event:
            event["client"] += f"@{event['user']}"
        client = f"c{self.count % 2}@{event['user']}"
        extras = [
            {"held": True},
            {"singleton": True, "name": "alone"},
            {"key": f"k{self.count % 5}"},
            {"begin": "in 30s"},
        ]
        extras += [{"client": client}, {"client": client, "after_futures": "a call"}, {"detached": True}]
        extras += [{"queue": "door"}, {"priority": "high"}, {"labels": {"project": choice("ab")}}, {"time": 20}]
        extras += [{"tolerations": [TAINT]}, {"array": "0-3"}, {"throttle": 1}, {"lost_after": choice([0, 40])}]
        extras += [{choice(CONDITIONS): self._some_task()}, {"after_each": self._some(), "array": "1-2"}]
        if event.get("command"):
            extras += [{"batch": True}, {"batch": True}, {"signal": "USR1@5s"}, {"stdin": True}, {"output": "/o"}]
            extras += [{"each": ["a", "b"], "command": ["echo", "{}"], "array": None}, {"env": {"A": "b"}}]
        elif "payload" in event:
            extras += [{"rq": True}, {"affinity": {"node": self._node_name(), "soft": draw() < 0.5}}]
        for extra in self.random.sample(extras, choice([0, 0, 1, 1, 2, 3])):
            event |= extra
        return event

    def _in_group(self):
        choice, group = self.random.choice, self._some("group")
        if group and self.random.random() < 0.8:
            return choice([self._call, self._short_array])() | {"group": group, "bundle": choice([None, None, 1])}
        bundles = [{"cpu": choice([1, 2])}, {"cpu": 1, "gpu": choice([0, 0, 1])}]
        return {"reserve": True, "bundles": bundles, "strategy": choice(["PACK", "SPREAD"])}

    def _gang(self):
        gang = {"replicas": self.random.randint(2, 3), "strategy": "SPREAD", "priority": self.random.randrange(2)}
        return gang | {"command": ["true"], "batch": self.random.random() < 0.5}

    def _chain(self):
        return {"payload": "virtual", "context": "virtual"} | self._graph()

    def _short_array(self):
        return {"command": ["true"], "array": self.random.choice(["0-3", "0-15"]), "client": "graph"}

    def _external(self):
        return {"external": True, "priority": self.random.randrange(2), "time": self.random.choice([None, 50])}

    def _call(self):
        return {"payload": "virtual", "context": "virtual"} | self._nested()

    def _some_task(self):
        """A job or one task of it, which may have ended."""
        ids = [*self.cluster.workloads, *list(self.cluster.ended)[-2:]] or ["1"]
        job = self.random.choice(ids)
        is_task = self.cluster.array_of(job) and self.random.random() < 0.5
        return f"{job}[{self.random.randrange(4)}]" if is_task else job

    def _about_running(self, kind, **fields):
        """Send a request about a task in some grant, or about all of its job."""
        if grants := list(self.cluster.grants.values()):
            job, index = self.random.choice(list(self.random.choice(grants).tasks))
            indexes = self.random.choice([None, [index], [index, index + 1]])
            self._publish({"type": kind, "workload": job, "indexes": indexes, "force": True, **fields})

    def _cancel(self):
        if self.random.random() < 0.5:
            self._about_running("workload.cancelled", only_unstarted=self.random.random() < 0.1)
        else:
            self._publish({"type": "workload.cancelled", "workload": self._some_task()})

    def _requeue(self):
        self._about_running("workload.requeued")

    def _signal(self):
        self._about_running("workload.signalled", signal="USR1", all_processes=self.random.random() < 0.5)

    def _update(self):
        changes = [
            {"held": True},
            {"held": False},
            {"held": False},
            {"priority": self.random.choice([0, 1, 6, "high"])},
        ]
        for job in [each for each in self.cluster.workloads.values() if each.after_futures][:1]:
            outcome = self.random.choice(["succeeded", "failed"])
            self._publish({"type": "workload.updated", "workload": job.id, "futures": outcome})
        self._publish({"type": "workload.updated", "workload": self._some_task(), **self.random.choice(changes)})

    def _change_limit(self):
        time = self.random.choice([20, 500, "+100s", "-30s"])
        self._publish({"type": "workload.updated", "workload": self._some_task(), "time": time, "force": True})

    def _await_actor(self):
        if actor := self._some("actor"):
            wait = {"client": self.random.choice(["c1", "c2"]), "caller": self._running_task()}
            self._publish({"type": "actor.awaited", "workload": actor, **wait})

    def _report_external(self):
        if grants := [each for each in self.cluster.grants.values() if each.shape.kind == "external"]:
            grant = self.random.choice(grants)
            reports = [{"type": "grant.renewed", "time": time} for time in (None, 7, 900)]
            reports += [{"type": "task.finished", "exit_code": 1, "grant": None}]
            self._publish({"workload": grant.workload, "grant": grant.id} | self.random.choice(reports))

    def _leave(self):
        if clients := list(self.cluster.clients):
            self._publish({"type": "client.left", "client": self.random.choice(clients)})

    def _start_worker(self, name, boot):
        slots = {"slots": {"tasks": self.random.choice([2, 6]), "zero_resource_tasks": 2}}
        is_new = name not in self.cluster.nodes.by_name  # A worker adopts only from one of its own user.
        whose = {"only_for": "ann"} if is_new else {}
        self._offers[name] |= self.random.choice([{}, {}, {}, slots, whose, {"taints": [TAINT]}])
        super()._start_worker(name, boot)

    def _relabel(self):
        change = {"labels": {"zone": self.random.choice("ab")}, "taints": self.random.choice([[], [], [TAINT]])}
        change = self.random.choice([change, {"taints": change["taints"]}])
        self._publish({"type": "node.capacity_changed", "node": self._node_name(), "resources": {}, **change})

    def _trouble_worker(self):
        """Something happens to a worker, which its own state machine then reports."""
        choice, gpus = self.random.choice, set(self.random.sample([0, 1], self.random.randrange(3)))
        troubles = [("interrupted",), ("drained",), ("probed", "It can't fork."), ("probed", None), ("probed", None)]
        troubles += [("gpus_checked", gpus, "It fell off the bus." if gpus else None), ("gpus_measured", gpus, set())]
        troubles += [("account_looked_up", choice(USERS), choice([None, "There is no such account."]))] * 4
        self.nodes.tell(self._some_node().incarnation, self.virtual.now, *choice(troubles))
        self.virtual.rest()

    def _fail_task(self):
        """A process ends by itself, though it may be only one rank of a gang."""
        if launches := [each for each in self.nodes.launches(self._some_node().incarnation) if each.running]:
            endings = [(0, None), (0, None), (1, None), (137, "memory"), (126, "unstartable"), (126, "node_fault")]
            self.nodes.end(self.random.choice(launches), self.virtual.now, *self.random.choice(endings))
            self.virtual.rest()
