"""What the users of a simulated cluster ask for: the core's random histories, sent through clients and sped up."""

from copy import copy
from itertools import count

from tests.services.histories import COHORTS, RandomHistory, manifest

LONG_S = 30, 300, 86_400, 259_200


class Demand(RandomHistory):
    def __init__(self, world):
        self.random, self.cluster, self.virtual, self.count = world.random, world.audit.cluster, self, 0
        self.users = copy(self.random)
        self.queues = [f"q{number}" for number in range(self.random.randint(1, 3))]
        self.preemption = True
        self._world, self._keys = world, count()
        # Each seed has much of one thing, as an even mix seldom goes deep into any.
        crazes = [self._submit_to_group, self._submit_array, self._submit_urgent, self._submit_gang]
        self._craze = self.random.choice([*crazes, self._submit_long, self._submit_long])
        self.is_for_long_jobs = self._craze == self._submit_long

    def set_up(self):
        flavors = [
            manifest("ResourceFlavor", "plain", {}),
            manifest("ResourceFlavor", "fast", {"nodeLabels": {"zone": "a"}}),
        ]
        documents = [*flavors, *map(self._cohort, COHORTS), *map(self._queue, self.queues)]
        self._apply(documents, fair_sharing=self.random.random() < 0.4)
        self._apply([{"queues": {"long": {"quota": {"cpu": 8, "gpu": 6}, "grace": 0.5}}}])
        for _ in range(4 if self.is_for_long_jobs else self.random.randint(0, 1)):
            self._submit_long()

    def act(self):
        actions = [self._submit] * 7 + [self._craze] * 6 + [self._cancel] * 2
        self.random.choice([*actions, self._update, self._cordon, self._reconfigure, self._change_limit])()

    def publish(self, *events):
        client = self.random.choice(self._world.clients)
        client.requests.put([event | {"key": f"k{next(self._keys)}"} for event in events])

    def _submit_small(self, **fields):
        choice = self.random.choice
        event = {"type": "workload.submitted", "queue": choice(self.queues), "restarts": choice([0, 1, 3, 3])}
        self.publish(event | {"command": ["sleep", choice(["0.5", "3"])]} | fields)

    def _submit_long(self):
        choice = self.random.choice
        fields = {"command": ["sleep", str(choice(LONG_S))], "lost_after": choice([None, None, None, 2, 5, 3600])}
        fields |= choice([{}, *[{"resources": {"cpu": 1, "gpu": 1}}] * 2, {"replicas": 2, "strategy": "SPREAD"}])
        self._submit_small(**fields | choice([{}, {"queue": "long"}, {"queue": "long"}]))

    def plan_maintenance(self):
        window = {"from": f"in {self.random.choice([1, 3, 100])}s", "for": self.random.choice([1, 3, 3600])}
        self.publish({"type": "node.cordoned", "node": self._node_name(), **window})

    def _change_limit(self):
        if job := self._some():
            self.publish({"type": "workload.updated", "workload": job, "time": self.random.choice(["3s", "1h"])})

    def _submit_to_group(self):
        if group := self._some("group"):
            self._submit_small(group=group, array="0-2")
        else:
            lost_after = self.random.choice([None, None, 5])
            self._submit_small(reserve=True, command=None, replicas=2, strategy="SPREAD", lost_after=lost_after)

    def _submit_array(self):
        self._submit_small(array="0-11", retries=self.random.randint(0, 1), command=["sleep", "0.01"])

    def _submit_urgent(self):
        self._submit_small(priority=int(self._world.timeline.now), resources={"cpu": 2})

    def _submit_gang(self):
        self._submit_small(replicas=2, strategy="SPREAD", retries=self.random.randint(0, 1))

    def _apply(self, documents, **more):
        self.publish({"type": "quotas.applied", "manifests": documents, **more})

    def _queue(self, name):
        document = super()._queue(name)
        if spec := document.get("queues", {}).get(name):
            spec |= {"grace": self.random.choice([0.5, 2]), "min_run_time": self.random.choice([0, 0, 1])}
        return document

    def _node_name(self):
        return self.random.choice(self._world.nodes).name

    def _bundle(self):
        return {"cpu": self.random.choice([0, 1, 1, 1, 1, 2, 3]), "gpu": self.random.choice([0, 0, 0, 0, 0.5, 1])}

    def _submission(self):
        event, choice = super()._submission(), self.random.choice
        if event.get("array") == "0-30":
            event["array"] = "0-11"
        if "command" in event:
            event["command"] = ["sleep", "0.01" if "array" in event else choice(["0.01", "0.5", "2", "4"])]
        return event | {"time": choice([None, None, 1.5, 400]), "attached": self.random.random() < 0.2}
