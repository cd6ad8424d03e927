"""A cluster with no nodes behind it: a test plays each node's part, so it can be slow, refuse or die."""

from cohortq.events.log import LOG_FORMAT
from cohortq.events.orders import NODE_PROTOCOL, NODE_SENDER
from cohortq.projections.state.cluster import Cluster
from cohortq.services.intake.receive import Message
from cohortq.services.passes.current import RULES
from cohortq.services.replay.invariants import violations
from cohortq.services.scheduler import run_pass


class Story:
    """Each method is one pass. `events`, `orders` and `receipt` are those of the last."""

    def __init__(self, queues=None, **nodes):
        self.cluster, self.now = Cluster(), 0.0
        self._checked, self._account = True, None
        if queues:
            self.publish(type="quotas.applied", queues=queues)
        for name, resources in nodes.items():
            self.report(name, type="node.joined", node=name, resources=resources)

    def _pass(self, *messages, facts=()):
        outputs = run_pass(self.cluster, self.now, messages, facts=facts)
        self.events = outputs.events
        self.orders = {sender.removeprefix(NODE_SENDER): orders for sender, orders in outputs.orders.items()}
        assert not self._checked or list(violations(self.cluster)) == []
        if self.cluster.paused:
            self.fact(type="deadline.reached")
            self.events = outputs.events + self.events
        return outputs

    def unchecked(self):
        """For counting work, to which the check of the invariants would add."""
        self._checked = False
        return self

    def share(self, **users):
        """Make the cluster a shared one, with these users, each with a list of groups."""
        self.fact(type="term.started", format=LOG_FORMAT, rules=RULES, scheduler="s1", shared=True)
        self.send([{"type": "user.identified", "name": name, "groups": groups} for name, groups in users.items()])
        return self

    def by(self, account):
        """Send the next message through this user's inbox."""
        self._account = account
        return self

    def send(self, events, sender=""):
        message, self._account = Message(sender, events, account=self._account), None
        [self.receipts] = self._pass(message).receipts
        self.receipt = self.receipts[-1]

    def publish(self, **event):
        self.send([event])

    def report(self, name, /, **event):
        if event["type"] == "node.joined":
            event = {"protocol": NODE_PROTOCOL} | event
        self.send([event], NODE_SENDER + name)

    def fact(self, **fact):
        self._pass(facts=[fact])

    def submit(self, name, **fields):
        command = {} if fields.get("reserve") or fields.get("external") else {"command": ["true"]}
        self.publish(type="workload.submitted", name=name, **command, **fields)

    def job(self, name):
        return self.cluster.workloads[self.cluster.resolve(name)]

    def grant(self, name):
        return next(iter(self.job(name).grants.values()))

    def finish(self, name, exit_code=0, **fields):
        """The first task of the job's first grant ends."""
        grant, job = self.grant(name), self.job(name)
        index = grant.indexes_by_workload()[job.id][0]
        event = {"type": "task.finished", "workload": job.id, "exit_code": exit_code, **fields}
        if grant.placements:
            self.report(grant.placements[fields.get("rank", 0)].node.name, grant=grant.id, indexes=[index], **event)
        else:
            self.publish(grant=grant.id, **event)

    def prepare(self, name, node, vote="prepared", **fields):
        grant = self.grant(name)
        bundles = [number for number, place in enumerate(grant.placements) if place and place.node.name == node]
        self.report(node, type=f"bundle.{vote}", grant=grant.id, bundles=bundles, **fields)

    def kill(self, node):
        self.fact(type="node.lost", node=node, reason="it was silent")

    def reach_deadline(self):
        self.now = self.cluster.next_deadline()
        self.fact(type="deadline.reached")

    def logged(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def outcome(self, name):
        return self.cluster.ended[self.cluster.resolve(name)].outcome

    def free(self, resource="cpu"):
        return {name: node.free[resource] / 1000 for name, node in self.cluster.nodes.by_name.items() if node.alive}
