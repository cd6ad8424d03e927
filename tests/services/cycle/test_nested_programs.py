"""Seeded programs whose jobs wait for their own calls and for actors, on clusters that those jobs can fill."""

import os
import random

import pytest

from cohortq.projections.state.cluster import Cluster
from cohortq.services.explain.explain import explain
from cohortq.services.replay.invariants import overdrafts, violations
from cohortq.services.replay.verify import verify
from cohortq.services.replay.whatif import Overrides, what_if
from cohortq.services.simulation import VirtualCluster
from tests.logs import read_back
from tests.services.histories import STRATEGIES, check_that_no_wake_up_was_missed, use_small_batches

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 40)))
CALL = {"payload": "virtual", "context": "virtual"}
KINDS = [CALL, CALL | {"rq": True}, {"command": ["driver"]}]


class Programs:
    """Each job, and each call of an actor's method, is a generator that yields what it waits for."""

    def __init__(self, seed):
        self.random, self.virtual = random.Random(seed), VirtualCluster(keep_events=True)
        self.cluster, self.waits, self.computing = self.virtual.cluster, {}, {}
        choice, self.queues = self.random.choice, ["a", "b"][: self.random.randint(1, 2)]
        nodes, self.size = choice([1, 1, 2]), choice([1, 2, 2, 3])
        limit = choice([{}, {"quota": {"cpu": self.size}}, {"per_user": {"cpu": self.size}}])
        queues = {name: limit | {"strategy": choice(STRATEGIES)} for name in self.queues}
        self.publish(type="quotas.applied", queues=queues)
        for number in range(nodes):
            self.virtual.join(f"n{number}", {"cpu": self.size}, slots={"tasks": 16, "zero_resource_tasks": 2})
        self.group, self.group_cpus = None, choice([0, 0, 1, self.size])
        if self.group_cpus:
            bundles = [{"cpu": self.group_cpus}] * (1 if limit else nodes)
            self.group = self.submit("a", reserve=True, bundles=bundles)
        self.actors = [self.submit("a", actor=True, group=choice([None, self.group]), **CALL) for _ in range(2)]
        roots = [self._job(None, choice(self.queues), 0, choice(KINDS)) for _ in range(self.random.randint(2, 5))]
        self.waits |= dict.fromkeys(roots, bool)

    def publish(self, **event):
        [receipt] = self.virtual.publish({"user": "ann", **event})
        assert "error" not in receipt, receipt
        return receipt.get("workload")

    def submit(self, queue, **fields):
        return self.publish(type="workload.submitted", queue=queue, **fields)

    def _is_running(self, job):
        return bool(self.cluster.workloads[job].running_grant(0))

    def _job(self, caller, queue, depth, kind=CALL):
        choice = self.random.choice
        # The group stays to the end, so what its own work doesn't wait for might never find room.
        group = choice([None, self.group]) if caller else self.group
        cpus = choice([0, 1, 1, 1, self.group_cpus if group else self.size])
        job = self.submit(queue, resources={"cpu": cpus}, group=group, caller=caller and [caller, 0], **kind)
        yield lambda _: self._is_running(job)
        if depth < 3 and self.random.random() < 0.9 - depth / 4:
            parts = [self._part(job, queue, depth + 1) for _ in range(choice([1, 1, 2]))]
            yield from self._all(parts)
        else:
            self.computing[job] = cpus
            yield bool
            del self.computing[job]
        self.virtual.finish(job)

    def _part(self, job, queue, depth):
        if self.random.random() < 0.6:
            yield from self._job(job, self.random.choice([queue, queue, *self.queues]), depth)
            return
        actor, client = self.random.choice(self.actors), f"client-{self.cluster.seq}"
        method = self._job(actor, "a", depth)
        self.waits[method] = lambda _: self._is_running(actor)
        self.publish(type="actor.awaited", workload=actor, client=client, caller=[job, 0])
        yield lambda _: method not in self.waits
        self.publish(type="actor.awaited", workload=actor, client=client)

    def _all(self, parts):
        self.waits |= dict.fromkeys(parts, bool)
        yield lambda _: self.waits.keys().isdisjoint(parts)

    def play(self):
        """Yields after each step."""
        while self.waits:
            ready = [each for each, can_go_on in self.waits.items() if can_go_on(each)]
            assert ready, "\n".join(f"{job}: {explain(self.cluster, job)['text']}" for job in self.cluster.workloads)
            self.virtual.advance(self.virtual.now + 1)
            if wait := next(step := self.random.choice(ready), None):
                self.waits[step] = wait
            else:
                del self.waits[step]
            yield


@pytest.fixture
def programs(seed, monkeypatch):
    use_small_batches(monkeypatch, seed)
    return Programs(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_program_ends_within_the_limits_and_misses_no_wake_up(programs):
    cluster, checked = programs.cluster, 0
    for _ in programs.play():
        assert list(violations(cluster)) == []
        assert [each for grant in cluster.grants if grant > checked for each in overdrafts(cluster, grant)] == []
        check_that_no_wake_up_was_missed(programs)
        checked = cluster.seq
        if not programs.group:  # Its own work starts though its idle CPUs were lent.
            charged = sum(grant.request.get("cpu", 0) for grant in cluster.grants.values())
            placed = sum(grant.placement.bundle.get("cpu", 0) for grant in cluster.grants.values())
            assert sum(programs.computing.values()) * 1000 <= min(charged, placed)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_their_logs_are_verified_and_with_nothing_changed_rerun_as_they_happened(programs):
    for _ in programs.play():
        pass
    events = read_back(programs.virtual.events)
    assert verify(Cluster(), events).difference is None
    comparison = what_if(Cluster(), events, Overrides())
    assert comparison["same_order"] and comparison["what_if"] == comparison["happened"]
    assert sum(queue["utilisation"].get("cpu", 0) for queue in comparison["happened"]["queues"].values()) < 1.001
    assert any("waited for calls" in note for note in comparison["notes"]) == any("caller" in each for each in events)
