"""Seeded random histories: cohort trees, nodes and all kinds of work, played on the real core."""

import random

from cohortq.events.log import LOG_FORMAT
from cohortq.services.cycle.cycle import schedule
from cohortq.services.passes.current import RULES, Pass
from cohortq.services.simulation import VirtualCluster
from cohortq.services.simulation.nodes import Run

STRATEGIES = ["StrictFIFO", "BestEffortFIFO", "BalancedFIFO", "Backfill"]
USERS = ["ann", "bob", "cy"]
COHORTS = ["root", "left", "right"]


def manifest(kind, name, spec):
    return {"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": kind, "metadata": {"name": name}, "spec": spec}


def use_small_batches(monkeypatch, seed):
    """Have most seeds pause their passes early, so that small histories meet what large clusters do."""
    if seed % 2:
        monkeypatch.setattr("cohortq.services.cycle.wakeups.QUEUES_OFFERED_AT_ONCE", 1)
        monkeypatch.setattr("cohortq.services.passes.current.ADMISSIONS_IN_PASS", 2)
    if seed % 4 > 1:
        monkeypatch.setattr("cohortq.services.passes.current.WORK_IN_STAGE", 1 + seed % 60)
        monkeypatch.setattr("cohortq.services.passes.agenda.FEW_SHAPES", 0)
        monkeypatch.setattr("cohortq.services.cycle.turns.FEW_PREEMPTORS", 0)


class RandomHistory:
    def __init__(self, seed, preemption=True):
        self.preemption = preemption
        self.random = random.Random(seed)
        self.users = random.Random(f"users {seed}")
        self.virtual = VirtualCluster(keep_events=True, run_of=self._run_of)
        self.cluster = self.virtual.cluster
        self.queues = [f"q{number}" for number in range(self.random.randint(1, 4))]
        self.seed, self.count = seed, 0
        flavors = [
            manifest("ResourceFlavor", "plain", {}),
            manifest("ResourceFlavor", "fast", {"nodeLabels": {"zone": "a"}}),
        ]
        documents = [*flavors, *map(self._cohort, COHORTS), *map(self._queue, self.queues)]
        self._apply(documents, fair_sharing=self.random.random() < 0.4)
        for _ in range(self.random.randint(1, 3)):
            self._node()

    def play(self, steps):
        """Yields after each step."""
        actions = [self._submit] * 10 + [self._finish] * 4 + [self._wait] * 2
        actions += [self._cancel, self._update, self._node, self._kill, self._cordon, self._reconfigure]
        for _ in range(steps):
            self.random.choice(actions)()
            yield

    def _run_of(self, workload, index):
        chance = random.Random(f"{self.seed} {workload.id} {index}")
        if workload.shape.kind == "actor" or chance.random() < 0.5:
            return Run()
        return Run(chance.choice([0.01, 0.01, 5, 100]), chance.choice([0, 0, 0, 1]))

    def _apply(self, documents, **more):
        [receipt] = self.virtual.publish({"type": "quotas.applied", "manifests": documents, **more})
        assert "error" not in receipt, receipt

    def _publish(self, *events):
        self.virtual.publish(*events)

    def _groups(self, limited):
        def resource(name, most):
            entry = {"name": name, "nominalQuota": self.random.randint(0, most)}
            if limited and self.random.random() < 0.25:
                entry["borrowingLimit"] = self.random.randint(0, most)
            if limited and self.random.random() < 0.25:
                entry["lendingLimit"] = self.random.randint(0, entry["nominalQuota"])
            return entry

        names = self.random.choice([["plain"], ["plain"], ["fast", "plain"]])
        flavors = [{"name": name, "resources": [resource("cpu", 6), resource("gpu", 2)]} for name in names]
        return [{"coveredResources": ["cpu", "gpu"], "flavors": flavors}]

    def _cohort(self, name):
        spec = {} if name == "root" or self.random.random() < 0.2 else {"parentName": "root"}
        if self.random.random() < 0.4:
            spec["resourceGroups"] = self._groups(limited="parentName" in spec)
        return manifest("Cohort", name, spec)

    def _queue(self, name):
        choice, cohort = self.random.choice, self.random.choice(COHORTS)
        if self.random.random() < 0.5:
            spec = {"cohort": cohort, "strategy": choice(STRATEGIES), "quota": {"cpu": self.random.randint(0, 8)}}
            spec |= {"reclaim": choice([self.preemption, False]), "preempt": choice([self.preemption, False])}
            if self.users.random() < 0.3:
                spec["per_user"] = {"cpu": self.users.randint(2, 5)}
            return {"queues": {name: spec | {"min_run_time": choice([0, 0, 30])}}}
        preemption = {
            "withinClusterQueue": choice(["Never", "LowerPriority", "LowerOrNewerEqualPriority"]),
            "reclaimWithinCohort": choice(["Never", "LowerPriority", "Any"]),
        }
        if preemption["reclaimWithinCohort"] != "Never" and self.random.random() < 0.4:
            preemption["borrowWithinCohort"] = {"policy": "LowerPriority"}
        spec = {
            "cohortName": cohort,
            "queueingStrategy": choice(STRATEGIES[:2]),
            "resourceGroups": self._groups(limited=True),
            "preemption": preemption if self.preemption else {},
            "stopPolicy": choice(["None"] * 10 + ["Hold", "HoldAndDrain"]),
            "fairSharing": {"weight": choice([0, 1, 1, 2])},
        }
        return manifest("ClusterQueue", name, spec)

    def _reconfigure(self):
        queue, draw = self.random.choice(self.queues), self.random.random()
        if draw < 0.15:
            self.virtual.publish({"type": "quotas.deleted", "kind": "ClusterQueue", "name": queue})
        else:
            self._apply([self._queue(queue) if draw < 0.8 else self._cohort(self.random.choice(COHORTS))])

    def _node_name(self):
        return f"n{self.random.randint(1, 4)}"

    def _node(self):
        name, resources = self._node_name(), {"cpu": self.random.randint(2, 8), "gpu": self.random.randint(0, 2)}
        if (known := self.cluster.nodes.by_name.get(name)) and known.alive:
            self.virtual.publish({"type": "node.capacity_changed", "node": name, "resources": resources})
        else:
            self.virtual.join(name, resources, labels={"zone": self.random.choice("ab")})

    def _kill(self):
        if (node := self.cluster.nodes.by_name.get(self._node_name())) and node.alive:
            self.virtual.kill(node.name)

    def _cordon(self):
        event = self.random.choice(
            [{"type": "node.uncordoned"}, {"type": "node.cordoned", "drain": self.random.random() < 0.5}]
        )
        self._publish({**event, "node": self._node_name()})

    def _bundle(self):
        return {"cpu": self.random.choice([0, 1, 1, 1, 2, 3, 5]), "gpu": self.random.choice([0, 0, 0, 0.5, 1])}

    def _some(self, kind=None):
        ids = [each.id for each in self.cluster.workloads.values() if kind in (None, each.shape.kind)]
        return self.random.choice(ids) if ids else None

    def _submission(self):
        choice, draw = self.random.choice, self.random.random
        self.count += 1
        event = {"type": "workload.submitted", "name": f"w{self.count}", "queue": choice(self.queues)}
        event |= {"priority": choice([0, 0, 1, 5]), "restarts": choice([0, 1, 3]), "retries": choice([0, 0, 1])}
        event |= {"time": choice([None, None, 50, 400]), "after": self._some() if draw() < 0.1 else None}
        event["user"] = self.users.choice([None, "ada", "ada", "bo", "cy"])
        kind = choice(["job"] * 4 + ["array", "external", "external", "gang", "group", "member", "member"])
        if kind in ("gang", "group"):
            event["bundles"] = [self._bundle() for _ in range(self.random.randint(2, 3))]
            event["strategy"] = choice(["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"])
        else:
            event["resources"] = self._bundle()
        if kind == "member" and (group := self._some("group")):
            event |= {"group": group, "bundle": choice([None, 0, 1]), "resources": {"cpu": choice([0, 1, 1])}}
        elif kind == "array":
            event["array"] = choice(["0-5", "0-30", "0-9%2"])
        elif kind == "job" and draw() < 0.3:
            flag = choice(["soft", "spill_on_busy", "spill_on_failure", "fail_on_busy"])
            event["affinity"] = {"node": self._node_name(), flag: choice([True, False])}
        elif draw() < 0.15:
            event["selector"] = {"zone": choice("ab")}
        if event["after"] and "group" not in event:
            event[choice(["after", "after_any", "after_failure", "after_start"])] = event.pop("after")
        elif kind == "array" and (arrays := [each.id for each in self.cluster.workloads.values() if each.array]):
            event |= choice([{}, {"after_each": arrays[-1]}, {"after_by_index": {"1": f"{arrays[0]}[2]"}}])
        elif draw() < 0.05:
            event["begin"] = "in 5m"
        return event | {"group": {"reserve": True}, "external": {"external": True}}.get(kind, {"command": ["true"]})

    def _submit(self):
        self._publish(*(self._submission() for _ in range(self.random.choice([1, 1, 1, 3]))))

    def _finish(self):
        running = [each.id for each in self.cluster.workloads.values() if each.granted and each.shape.kind != "group"]
        if running:
            self.virtual.finish(self.random.choice(running), self.random.choice([0, 0, 0, 1]))

    def _cancel(self):
        if job := self._some():
            indexes = self.random.choice([None, None, [0], [1, 2, 7]])
            kind = self.random.choice(["workload.cancelled"] * 4 + ["workload.requeued"])
            self._publish({"type": kind, "workload": job, "indexes": indexes})

    def _update(self):
        if job := self._some():
            change = self.random.choice([{"held": True}, {"held": False}, {"priority": self.random.randint(0, 6)}])
            self._publish({"type": "workload.updated", "workload": job, **change})

    def _wait(self):
        seconds = self.random.choice([0.05, 1, 60, 700])
        self.virtual.advance(self.virtual.now + seconds * self.users.choice([1, 1, 1, 130]))
        self.virtual.rest()


class HistoryWithMaintenance(RandomHistory):
    """It also plans maintenance windows, and changes time limits."""

    def play(self, steps):
        for _ in super().play(steps):
            if self.random.random() < 0.2:
                self.random.choice([self._plan, self._change_limit, self._wait])()
            yield

    def _plan(self):
        starts = self.virtual.now + self.random.choice([0, 30, 60, 420, 900, 86_500])
        window = {"from": starts, "for": self.random.choice([10, 100, 100, 800, None])}
        self.virtual.publish({"type": "node.cordoned", "node": self._node_name(), **window})

    def _renew(self):
        for grant in [each for each in self.cluster.grants.values() if each.shape.kind == "external"][:1]:
            self._publish({"type": "grant.renewed", "workload": grant.workload, "grant": grant.id, "time": 7})

    def _change_limit(self):
        self._renew()
        if job := self._some():
            time = self.random.choice([20, 500, "+100s", "-30s"])
            self.virtual.publish({"type": "workload.updated", "workload": job, "time": time})


class SharedHistory(RandomHistory):
    """Several users of a shared cluster send the requests, and some lack the right to."""

    def __init__(self, seed):
        super().__init__(seed)
        self.virtual.record(
            [{"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s", "shared": True}]
        )
        for user in USERS:
            self._identify(user)
        self._apply([], admins=["@staff"])

    def play(self, steps):
        for _ in super().play(steps):
            if self.random.random() < 0.1:
                self._identify(self.random.choice(USERS))
            if self.random.random() < 0.1 and (nodes := list(self.cluster.nodes.by_incarnation.values())):
                users = self.random.sample(USERS, self.random.randrange(3))
                self.virtual.record(
                    [{"type": "node.accounts_missing", "node": self.random.choice(nodes).name, "users": users}]
                )
            yield

    def _identify(self, user):
        self.virtual.publish(
            {"type": "user.identified", "name": user, "groups": self.random.choice([[], ["ml"], ["staff"]])}
        )

    def _queue(self, name):
        document = super()._queue(name)
        if "queues" in document and self.random.random() < 0.4:
            document["queues"][name] |= {"users": ["ann", "@ml"], "max_priority": 1}
        return document

    def _node(self):
        if (name := self._node_name()) in self.cluster.nodes.by_name:
            return super()._node()
        whose = {"only_for": "ann"} if len(self.cluster.nodes.by_name) == 1 else {}
        return self.virtual.join(name, {"cpu": 8, "gpu": 2}, slots={"tasks": 6, "zero_resource_tasks": 4}, **whose)

    def _submission(self):
        more = {"name": f"w{self.count % 7}", "key": self.random.choice([None, f"k{self.count % 9}"])}
        return super()._submission() | more

    def _publish(self, *events):
        user, logged = self.random.choice(USERS), len(self.virtual.events)
        owners = {each.id: each.user for each in self.cluster.workloads.values()}
        self.virtual.send([event | {"user": "root"} for event in events], "", user)
        for fact in (event for event in self.virtual.events[logged:] if "sender" in event):
            assert fact["sender"] == fact.get("owner", user) == user
            if fact["type"] != "event.rejected" and not self.cluster.is_admin(user):
                assert fact["type"].startswith("workload.")
                assert owners.get(fact.get("group", fact["workload"]), user) == user


def _is_of_graph(workload):
    return (workload.client or "").startswith("graph")


class HistoryWithCalls(RandomHistory):
    """It also submits calls that need earlier ones, and has running jobs submit calls and wait for actors."""

    def _run_of(self, workload, index):
        chance = random.Random(f"{self.seed} {workload.id} {index} {workload.attempts_of(index).attempts}")
        if _is_of_graph(workload):
            return Run(chance.choice([0.001] * 20 + [0.2, 30]), int(chance.random() < 0.1))
        return Run() if workload.shape.kind == "call" else super()._run_of(workload, index)

    def _submission(self):
        event, draw = super()._submission(), self.random.random()
        if draw < 0.3:
            return event
        call = {name: event[name] for name in ("type", "name", "queue", "restarts", "retries", "user")}
        call |= {"payload": "virtual", "context": "virtual"}
        return call | (self._graph() if draw < 0.5 else self._nested())

    def _graph(self):
        earlier = [each.id for each in self.cluster.workloads.values() if _is_of_graph(each)]
        needs = {str(index): [f"[{index - 1}]"] for index in range(1, 12) if self.random.random() < 0.8}
        needs["11"] = [f"[{self.random.randrange(11)}]", *(f"{job}[11]" for job in earlier[-1:])]
        needs["0"] = [f"{job}[{self.random.randrange(12)}]" for job in earlier[-1:]]
        return {"array": "0-11", "after_by_index": needs, "client": "graph", "queue": self.queues[0], "user": "ada"}

    def _nested(self):
        choice = self.random.choice
        event = {"resources": {"cpu": choice([0, 0.5, 1, 1, 1, 2, 3]), "gpu": choice([0] * 5 + [1])}}
        event |= {"array": choice([None, "0-2"]), "priority": choice([None, None, 5]), "group": self._some("group")}
        if self.random.random() < 0.7:
            del event["group"]
        if self.random.random() < 0.2:
            event |= {"actor": True, "array": None, "resources": {"cpu": choice([0, 0, 1])}}
        if (task := self._running_task()) and self.random.random() < 0.8:
            caller = self.cluster.workloads[task[0]]
            event |= {"caller": list(task), "user": caller.user}
            event["queue"] = choice([caller.shape.requirements["queue"]] * 3 + [choice(self.queues)])
        return event

    def _running_task(self):
        grants = (each for each in self.cluster.grants.values() if each.launched and not each.stopped)
        tasks = [task for grant in grants if (task := next(iter(grant.tasks)))[0] in self.cluster.workloads]
        return self.random.choice(tasks) if tasks else None

    def _update(self):
        super()._update()
        for actor in [each for each in self.cluster.workloads.values() if each.shape.kind == "actor"]:
            client = self.random.choice(["c1", "c2"])
            self._publish(
                {"type": "actor.awaited", "workload": actor.id, "client": client, "caller": self._running_task()}
            )


def history_of(seed):
    """Of the histories, a quarter has calls, a fifth is of a shared cluster, and some others have maintenance."""
    if seed % 8 in (1, 2):
        return HistoryWithCalls(seed)
    if seed % 5 == 4:
        return SharedHistory(seed)
    return RandomHistory(seed) if seed % 3 else HistoryWithMaintenance(seed)


def check_that_no_wake_up_was_missed(history):
    cluster, pass_ = history.cluster, Pass(history.cluster, history.virtual.now)
    pass_.last_fact = cluster.seq
    for shape in cluster.shapes.values():
        pass_.agenda.wake(shape, cluster.seq)
    for node in cluster.nodes.by_name.values() if cluster.incomplete_groups else ():
        pass_.triggers.room_freed[node] = cluster.seq
    schedule(pass_)
    assert [event for event in pass_.events if event["type"] in ("workload.admitted", "bundle.placed")] == []
