"""Seeded inputs that are legal, and as hard on the scheduler as they can be made.

`test_bounds.py` plays them small and counts the work of each pass. `python -m benchmarks hard` plays them at full size,
and times each pass. To add one, write a function with `@hard`. Its docstring is its row in the benchmark's table.
"""

import random

import orjson

from cohortq.events import limits
from cohortq.events.orders import CLIENT_SENDER, NODE_PROTOCOL, NODE_SENDER
from cohortq.projections.state.cluster import Cluster
from cohortq.services.intake.receive import Message
from cohortq.services.scheduler import run_pass
from tests.services.histories import manifest

HARD_INPUTS = {}
STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]
ARGUMENT = "x" * 120_000


def hard(play):
    HARD_INPUTS[play.__name__] = play
    return play


class Trial:
    """A cluster that is fed as the leader feeds it. `measure` runs each pass, and returns its outputs and its cost."""

    def __init__(self, measure, size=1.0, seed=0):
        self.cluster, self.now, self.random = Cluster(), 0.0, random.Random(seed)
        self._measure, self._size = measure, size
        self.costs, self.commit_bytes, self.log = [], [], None
        self.largest_message_bytes = 0

    def count(self, full):
        return max(2, round(full * self._size))

    def send(self, events, sender="", most_passes=None):
        """Send events in the fullest messages that are legal. With `most_passes`, don't wait for all that follows."""
        while events:
            run = events[next(limits.into_messages(events, self.count(limits.EVENTS_IN_MESSAGE)))]
            assert self._size < 1 or limits.weight_of(run) <= limits.MESSAGE_WEIGHT
            body = orjson.dumps(run)
            self.largest_message_bytes = max(self.largest_message_bytes, len(body))
            [receipts] = self._pass([Message(sender, orjson.loads(body))]).receipts
            self.receipts = [receipt for receipt in receipts if not receipt.get("unread")]
            events = events[len(self.receipts) :]
        self.rest(most_passes)

    def accept(self, events, **options):
        self.send(events, **options)
        assert not [receipt for receipt in self.receipts if "error" in receipt], self.receipts[-1]

    def rest(self, most_passes=None):
        passes = 0
        while (due := self.cluster.next_deadline()) is not None and due <= self.now and passes != most_passes:
            self._pass()
            passes += 1

    def _pass(self, messages=(), facts=()):
        self.now += 0.001
        outputs, cost = self._measure(
            lambda: run_pass(self.cluster, self.now, messages, heard_until=self.now, facts=facts, bounded_intake=True)
        )
        self.costs.append(cost)
        self.commit_bytes.append(len(orjson.dumps([outputs.events, outputs.orders, outputs.mail])))
        if self.log is not None:
            self.log += outputs.events
        return outputs

    def join(self, count, resources, **more):
        """`resources` may be a function that draws each node's."""
        first = len(self.cluster.nodes.by_name)
        for name in (f"n{number}" for number in range(first, first + count)):
            joined = {
                "type": "node.joined",
                "node": name,
                "resources": resources() if callable(resources) else resources,
            }
            self.accept([joined | more | {"protocol": NODE_PROTOCOL}], sender=NODE_SENDER + name)

    def lose(self, nodes):
        self._pass(facts=[{"type": "node.lost", "node": node, "reason": "it was silent"} for node in nodes])
        self.rest()

    def apply(self, **quotas):
        self.accept([{"type": "quotas.applied", **quotas}])

    def job(self, name):
        return self.cluster.workloads[self.cluster.resolve(name)]

    def prepare_all(self):
        """Have each node prepare all that it was asked to, in one message."""
        votes = {}
        for grant in self.cluster.grants.values():
            for number in grant.bundles_in("placed") if grant.shape.two_phase else ():
                votes.setdefault(grant.placements[number].node.name, {}).setdefault(grant.id, []).append(number)
        for node, by_grant in votes.items():
            prepared = [{"type": "bundle.prepared", "grant": each, "bundles": by_grant[each]} for each in by_grant]
            self.accept(prepared, sender=NODE_SENDER + node)

    def finish(self, grants, most_passes=None, **more):
        """Have the tasks of these grants end, in one message for each node."""
        reports = {}
        for grant in grants:
            for workload, indexes in grant.indexes_by_workload().items():
                report = {"type": "task.finished", "grant": grant.id, "workload": workload, "indexes": indexes}
                reports.setdefault(grant.placements[0].node.name, []).append(report | {"exit_code": 0} | more)
        for node, its_reports in reports.items():
            self.accept(its_reports, sender=NODE_SENDER + node, most_passes=most_passes)

    def grants(self, name):
        return list(self.job(name).grants.values())


def job(**fields):
    return {
        "type": "workload.submitted",
        **({} if fields.keys() & {"reserve", "external"} else {"command": ["true"]}),
        **fields,
    }


def cancel(name, **fields):
    return {"type": "workload.cancelled", "workload": name, **fields}


@hard
def large_programs(trial):
    """An array of 500 tasks with nine arguments of 120 KB, also held for work that exits"""
    tasks, command = trial.count(500), ["true", *[ARGUMENT] * 9]
    trial.join(1, {"cpu": 1})
    trial.accept([job(name="old"), job(name="array", command=command, resources={"cpu": 0.001}, array=f"1-{tasks}")])
    old = trial.grants("old")
    trial.accept([cancel("old")])
    trial.finish(old)
    assert sum(grant.launched for grant in trial.grants("array")) == tasks


@hard
def large_leases(trial):
    """Leases of short tasks that have lines or programs of 120 KB"""
    trial.join(1, {"cpu": 8})
    lines = [ARGUMENT] * trial.count(400)
    trial.accept([job(name="lines", command=["echo", "{}"], each=["short"] * 8 + lines)])
    trial.accept([job(command=["echo", ARGUMENT])] * len(lines))
    while trial.cluster.grants:
        trial.finish(list(trial.cluster.grants.values()), seconds=0.0001)


@hard
def long_leases(trial):
    """480 slots take leases of an array of ten million short tasks"""
    trial.join(1, {"cpu": trial.count(480)})
    trial.accept([job(name="array", array=f"1-{limits.ARRAY_TASKS}")])
    for _ in range(2):
        trial.finish(trial.grants("array"), seconds=0.0001)
    trial.accept([cancel("array")])


@hard
def large_gangs(trial):
    """50 gangs of 25 ranks with programs of 1 MB, all prepared at once"""
    trial.join(1, {"cpu": 10_000})
    trial.accept([job(command=["true", *[ARGUMENT] * 9], replicas=trial.count(25))] * max(8, trial.count(50)))
    trial.prepare_all()
    assert all(grant.launched for grant in trial.cluster.grants.values())


@hard
def endless_arrays(trial):
    """Arrays of ten million tasks that ask for nothing, for 0.001 CPU, or are external"""
    slots, array = trial.count(1000), f"1-{limits.ARRAY_TASKS}"
    trial.join(4, {"cpu": 64}, slots={"tasks": slots, "zero_resource_tasks": slots})
    trial.accept([job(name="nothing", array=array, resources={"cpu": 0}), job(array=array, resources={"cpu": 0.001})])
    trial.accept([job(name="external", external=True, array=array)])
    assert len(trial.cluster.grants) == 8 * slots + limits.EXTERNAL_TASKS_AT_ONCE
    indexes = trial.random.sample(range(1, limits.EXTERNAL_TASKS_AT_ONCE), trial.count(2000))
    trial.accept([{"type": "task.finished", "workload": "external", "index": index} for index in indexes])
    trial.accept([cancel("external"), cancel("nothing")])


@hard
def two_sizes_of_bundle(trial):
    """A group of 1,000 x 0.2 and 1,000 x 0.1 CPU, on three nodes of 128"""
    trial.join(3, {"cpu": trial.count(1280) / 10})
    trial.accept([job(name="group", reserve=True, bundles=[{"cpu": 0.2}, {"cpu": 0.1}] * trial.count(1000))])
    assert trial.job("group").granted


@hard
def tight_groups(trial):
    """Groups of up to 10,000 bundles of up to 256 sizes that barely fit, or barely don't"""
    draw = trial.random
    trial.join(trial.count(200), lambda: {"cpu": draw.randint(90, 110), "memory": f"{draw.randint(90, 110)}G"})
    for bundles, kinds in (limits.BUNDLES, limits.KINDS_OF_BUNDLE), (limits.BUNDLES, 3), (600, 64), (400, 2):
        for strategy in STRATEGIES:
            mean = 100 * len(trial.cluster.nodes.by_name) / trial.count(bundles) * draw.uniform(0.9, 1)
            sizes = [mean * draw.uniform(0.5, 1.5) for _ in range(trial.count(kinds))]
            sizes = [{"cpu": round(size, 2), "memory": f"{2 * mean - size:.2f}G"} for size in sizes]
            trial.accept(
                [
                    job(
                        name="group",
                        reserve=True,
                        strategy=strategy,
                        bundles=draw.choices(sizes, k=trial.count(bundles)),
                    )
                ]
            )
            trial.accept([cancel("group")])


@hard
def fractions_of_gpus(trial):
    """Groups of fractions of GPUs, on nodes whose devices are unevenly used"""
    draw, nodes = trial.random, trial.count(100)
    trial.join(nodes, {"cpu": 64, "gpu": 8})
    trial.accept([job(resources={"gpu": draw.randint(501, 700) / 1000}) for _ in range(8 * nodes)])
    for bundles in 9, 10, 8 * nodes, 8 * nodes + 1:
        for strategy in STRATEGIES:
            sizes = [{"gpu": draw.randint(251, 299) / 1000} for _ in range(trial.count(40))]
            trial.accept([job(name="group", reserve=True, strategy=strategy, bundles=draw.choices(sizes, k=bundles))])
            trial.accept([cancel("group")])


@hard
def widest_nodes(trial):
    """10,000 bundles on nodes of 1,024 GPUs, and with 64 kinds of resource"""
    resources = dict.fromkeys((f"r{number}" for number in range(limits.RESOURCES_IN_BUNDLE - 1)), 1)
    trial.join(4, dict.fromkeys(resources, trial.count(3000)) | {"gpu": trial.count(limits.GPUS_IN_BUNDLE)})
    for asked in {"gpu": 0.3}, resources:
        for strategy in "PACK", "SPREAD":
            trial.accept(
                [
                    job(
                        name="group",
                        reserve=True,
                        strategy=strategy,
                        replicas=trial.count(limits.BUNDLES),
                        resources=asked,
                    )
                ]
            )
            trial.accept([cancel("group")])


@hard
def passing_a_group(trial):
    """Small jobs pass a waiting group of 100 x 2 and 300 x 1 CPU under Backfill"""
    trial.join(3, {"cpu": 192})
    trial.accept([job(resources={"cpu": 100}, time=3600)] * 2)
    trial.accept([job(reserve=True, bundles=[{"cpu": 2}] * 100 + [{"cpu": 1}] * 300)])
    for time in 60, None, 7200:
        trial.accept([job(name="small", time=time)])
        assert trial.job("small").granted


@hard
def too_few_victims(trial):
    """5,000 shapes that may preempt have too few victims, and small jobs end"""
    trial.apply(queues={"team": {"quota": {"cpu": 64}, "preempt": True}})
    trial.join(1, {"cpu": 64, "memory": "1Ti"})
    trial.accept([job(queue="team", priority=9, resources={"cpu": 32}), job(name="small", queue="team", array="1-20")])
    large = job(queue="team", priority=5, resources={"cpu": 48})
    trial.accept([large | {"time": 60 + number} for number in range(trial.count(5000))])
    for grant in trial.grants("small")[:3]:
        trial.finish([grant])


@hard
def useless_victims(trial):
    """3,000 shapes have victims enough, but on nodes that lack the other resource"""
    trial.apply(queues={"team": {"preempt": True}})
    trial.join(1, {"cpu": 64, "disk": 1})
    trial.join(1, {"cpu": 64, "disk": 64})
    trial.accept(
        [job(queue="team", priority=9, resources={"cpu": 32, "disk": 2}), job(name="small", queue="team", array="1-96")]
    )
    large = job(queue="team", priority=5, resources={"cpu": 48, "disk": 2})
    trial.accept([large | {"time": 60 + number} for number in range(trial.count(3000))], most_passes=5)
    trial.finish(trial.grants("small")[:1], most_passes=5)


def _reclaim(trial, borrowers, fair_sharing):
    queues, reclaimers = trial.count(500), trial.count(200)
    trial.apply(
        queues={f"q{number}": {"cohort": "lab", "quota": {"cpu": 1}, "reclaim": True} for number in range(queues)},
        fair_sharing=fair_sharing,
    )
    trial.join(1, {"cpu": queues})
    trial.accept([job(queue=f"q{queues - 1 - number % borrowers}") for number in range(queues)])
    trial.accept([job(queue=f"q{number}") for number in range(reclaimers)])
    assert len(trial.cluster.exiting) == reclaimers


@hard
def reclaiming_from_one(trial):
    """With fair sharing, 200 of 500 queues each reclaim a CPU from one borrower"""
    _reclaim(trial, 1, fair_sharing=True)


@hard
def reclaiming_from_many(trial):
    """With fair sharing, 200 of 500 queues each reclaim a CPU from 300 borrowers"""
    _reclaim(trial, trial.count(300), fair_sharing=True)


@hard
def reclaiming_by_priority(trial):
    """The same with no fair sharing"""
    _reclaim(trial, trial.count(300), fair_sharing=False)


@hard
def many_victims(trial):
    """A gang of 5,000 ranks preempts as many jobs, and another is reserved a start after them"""
    nodes = trial.count(100)
    trial.apply(queues={"team": {"preempt": True}})
    trial.join(nodes, {"cpu": 64})
    trial.accept([job(queue="team", array=f"1-{64 * nodes - 1}", time=3600)])
    trial.accept([job(queue="team", replicas=50 * nodes), job(queue="team", time=7200)])
    trial.accept([job(name="urgent", queue="team", replicas=50 * nodes, priority=1)])
    assert trial.job("urgent").granted


@hard
def tight_group_behind_running_work(trial):
    """A group that is hard to pack is reserved a start after 2,000 jobs, and then preempts them"""
    nodes = trial.count(200)
    trial.apply(queues={"team": {"preempt": True}})
    trial.join(nodes, {"cpu": 10})
    trial.accept([job(queue="team", time=trial.random.randint(60, 3600)) for _ in range(10 * nodes - 1)])
    bundles = [{"cpu": 3.4 + number % 50 / 100} for number in range(nodes)]
    trial.accept([job(name="group", queue="team", reserve=True, bundles=bundles), job(queue="team")])
    trial.accept([{"type": "workload.updated", "workload": "group", "priority": 1}])
    assert trial.job("group").granted


@hard
def many_constraints(trial):
    """Jobs and gangs with 256 tolerations and selectors, on 1,000 nodes with as many taints and labels"""
    keys = [f"key{number}" for number in range(limits.CONSTRAINTS)]
    trial.join(trial.count(1000), {"cpu": 1}, labels=dict.fromkeys(keys, "a"), taints=keys)
    constraints = {"selector": {key: list("bcdefgha") for key in keys}, "tolerations": keys[::-1]}
    trial.accept([job(replicas=trial.count(600), **constraints)] * 2 + [job(**constraints)])
    trial.accept([job(time=60 + number, tolerations=keys[:-1]) for number in range(10)])


@hard
def many_priorities(trial):
    """5,000 jobs of different priorities run, and as many wait that may preempt too few of them"""
    count = trial.count(5000)
    trial.apply(queues={"team": {"preempt": True}})
    trial.join(1, {"cpu": count})
    trial.accept([job(queue="team", priority=number) for number in range(count)])
    trial.accept(
        [job(queue="team", priority=number, resources={"cpu": count}) for number in range(count)], most_passes=5
    )
    trial.finish(list(trial.cluster.grants.values())[:1], most_passes=5)


@hard
def deep_cohorts(trial):
    """200 queues below 63 levels of cohorts compete and reclaim, with fair sharing"""
    depth, queues = max(3, trial.count(limits.COHORT_DEPTH - 1)), trial.count(200)
    cohorts = [
        manifest("Cohort", f"c{level}", {"parentName": f"c{level - 1}"} if level else {}) for level in range(depth)
    ]
    specs = {
        f"q{number}": {"cohort": f"c{depth - 1 - number % 3}", "quota": {"cpu": 2}, "reclaim": True}
        for number in range(queues)
    }
    trial.apply(manifests=cohorts, queues=specs, fair_sharing=True)
    trial.accept([job(external=True, queue="q0", array=f"1-{2 * queues}")])
    trial.accept([job(external=True, queue=name) for name in specs], most_passes=8)


@hard
def many_flavors(trial):
    """Shapes that fit none of 16 x 16 x 16 x 16 choices of flavors, and may preempt"""
    flavors, groups = max(3, trial.count(16)), range(4)

    def group(number):
        quota = [{"name": f"r{number}", "nominalQuota": 4}]
        return {
            "coveredResources": [f"r{number}"],
            "flavors": [{"name": f"f{number}-{each}", "resources": quota} for each in range(flavors)],
        }

    spec = {"resourceGroups": [*map(group, groups)], "preemption": {"withinClusterQueue": "LowerPriority"}}
    names = [f"f{number}-{each}" for number in groups for each in range(flavors)]
    trial.apply(
        manifests=[*(manifest("ResourceFlavor", name, {}) for name in names), manifest("ClusterQueue", "q", spec)]
    )
    asked = {f"r{number}": 1 for number in groups}
    trial.join(trial.count(50), dict.fromkeys(asked, 2))
    trial.accept([job(queue="q", resources=asked, array="1-100")])
    wide = job(queue="q", priority=1, resources=dict.fromkeys(asked, 3))
    trial.accept([wide | {"time": 60 + number} for number in range(trial.count(300))], most_passes=8)


@hard
def full_messages(trial):
    """Full messages of plain jobs, of jobs with environments, of gangs and of long lists"""
    trial.accept([job(name=f"job-{number}") for number in range(trial.count(limits.EVENTS_IN_MESSAGE))])
    trial.accept([job(env={f"NAME_{number}": "value" for number in range(100)})] * trial.count(2300))
    trial.accept([job(replicas=trial.count(limits.BUNDLES), time=60 + number) for number in range(26)])
    long_names = {f"{number}{'x' * 250}": 1 for number in range(limits.RESOURCES_IN_BUNDLE)}
    trial.accept([job(replicas=trial.count(500), resources=long_names)])
    trial.accept([job(bundles=[{"cpu": 1, "memory": "1G"}] * trial.count(limits.BUNDLES))] * 6)
    trial.accept([job(command=["echo", "{}"], each=[str(number) for number in range(trial.count(1_000_000))])])
    trial.accept([job(after=[f"job-{number}" for number in range(trial.count(limits.DEPENDENCIES))])] * 21)
    trial.accept([job(tolerations=[f"key{number}" for number in range(limits.CONSTRAINTS)])] * trial.count(3000))


@hard
def largest_quota_change(trial):
    """4,000 queues in one change, and then a message of changes beside 10,000 shapes"""
    queues = {f"q{number}": {"cohort": f"c{number % 50}", "quota": {"cpu": 1}} for number in range(trial.count(4000))}
    trial.apply(queues=queues)
    trial.accept([job(queue="q0", time=60 + number) for number in range(trial.count(10_000))])
    changes = [{"q0": {"cohort": "c0", "quota": {"cpu": 2 + number}}} for number in range(8)]
    trial.accept([{"type": "quotas.applied", "queues": change} for change in changes])


@hard
def refusals(trial):
    """A full message of names that are nearly those of 500 queues"""
    stem = "".join(trial.random.choices("abcdefgh", k=40))
    trial.apply(queues={f"{stem}{number}": {} for number in range(trial.count(500))})
    trial.send([job(queue=f"{stem}x{number}") for number in range(trial.count(limits.EVENTS_IN_MESSAGE))])


@hard
def many_shapes_and_nodes(trial):
    """20,000 shapes wait for 1,000 unlike nodes, which then change in one message"""
    draw, nodes = trial.random, trial.count(1000)
    trial.join(nodes, lambda: {"cpu": 2, "memory": f"{draw.randint(2000, 9000)}M"})
    shapes = (
        {"cpu": draw.choice([2, 2, 2, 100]), "memory": f"{draw.randint(10**6, 10**9)}B"}
        for _ in range(trial.count(20_000))
    )
    trial.accept([job(resources=resources) for resources in shapes], most_passes=10)
    changes = [
        {"type": "node.capacity_changed", "node": f"n{number}", "resources": {"cpu": 3}} for number in range(nodes)
    ]
    trial.accept(changes * 10, most_passes=10)


@hard
def arrays_that_follow_each_other(trial):
    """2,000 arrays of a million tasks fail task by task, in a fan and a chain of `after_each`"""
    count, array = trial.count(1000), "0-999999"
    trial.accept([job(name="first", array=array), job(name="link", array=array, after_each="first")])
    trial.accept([job(array=array, after_each="first"), job(name="link", array=array, after_each="link")] * count)
    trial.accept([cancel("first[7]")])
    trial.accept([cancel("first")])
    assert not trial.cluster.workloads


@hard
def failing_dependants(trial):
    """100,000 jobs fail at once, in a fan and a chain of `after`"""
    count = trial.count(50_000)
    trial.accept([job(name="first"), job(name="link", after="first")])
    trial.accept([job(after="first")] * count + [job(name="link", after="link")] * count)
    trial.accept([cancel("first")])
    assert not trial.cluster.workloads


@hard
def many_members(trial):
    """A group of 2,000 bundles and 50,000 members is removed, and a client of 50,000 calls leaves"""
    trial.join(4, {"cpu": 1000})
    trial.accept([job(name="group", reserve=True, replicas=trial.count(2000))])
    trial.prepare_all()
    trial.accept([job(group="group")] * trial.count(50_000))
    client = CLIENT_SENDER + "1"
    trial.accept([job(client=client, command=None, payload="p", context="c")] * trial.count(50_000), sender=client)
    trial.accept([cancel("group"), {"type": "client.left", "client": client}], sender=client)
    assert not trial.cluster.workloads


@hard
def sparse_arrays(trial):
    """An array of 50,000 ranges, and cancellations of 200,000 scattered indexes"""
    trial.join(1, {"cpu": trial.count(1000)})
    ranges = trial.count(50_000)
    trial.accept([job(name="array", array=",".join(f"{20 * number}-{20 * number + 9}" for number in range(ranges)))])
    trial.accept([cancel("array", indexes=trial.random.sample(range(20 * ranges), trial.count(200_000)))])
    trial.accept([cancel("array", indexes=[trial.random.randrange(20 * ranges)]) for _ in range(trial.count(300))])
    trial.finish(trial.grants("array"), exit_code=1)


@hard
def failing_affinity(trial):
    """An array of ten million tasks, and 20,000 jobs, fail because their node is busy"""
    trial.join(1, {"cpu": 1})
    affinity = {"node": "n0", "fail_on_busy": True}
    trial.accept([job(name="array", array=f"1-{trial.count(limits.ARRAY_TASKS)}", affinity=affinity)])
    trial.accept([job(affinity=affinity)] * trial.count(20_000))
    assert len(trial.cluster.workloads) == trial.job("array").unfinished == 1


@hard
def many_deadlines(trial):
    """The time limits of 30,000 external jobs pass while no scheduler leads"""
    trial.accept([job(external=True, time=600)] * trial.count(30_000))
    trial.now += 3600
    trial.rest()
    assert not trial.cluster.workloads


@hard
def many_held_grants(trial):
    """10,000 grants are held for as many that exit, and then their nodes are lost"""
    nodes = trial.count(100)
    trial.join(nodes, {"cpu": 100})
    trial.accept([job(name=name, array=f"1-{100 * nodes}") for name in ("old", "new")])
    old = trial.grants("old")
    trial.accept([cancel("old")])
    trial.finish(old[:300])
    trial.lose(list(trial.cluster.nodes.by_name))


@hard
def many_broken_groups(trial):
    """2,000 groups each lose a bundle, and find no room for it"""
    groups = trial.count(2000)
    trial.join(2, {"cpu": groups})
    trial.accept([job(reserve=True, replicas=2, strategy="STRICT_SPREAD")] * groups)
    trial.prepare_all()
    trial.lose(["n0"])
    trial.join(1, {"cpu": 1})
    trial.accept([job(resources={"cpu": 0})] * 20)
