"""`why` is complete and needs every obstacle that it names."""

import os
import random
from itertools import chain
from typing import get_args

import pytest

from cohortq.events import log
from cohortq.events.quota_specs import plain_queue
from cohortq.projections.fold import fold
from cohortq.projections.fold.deadlines import clear_deadlines
from cohortq.projections.fold.dependencies import _meet
from cohortq.projections.state.waits import unmet_dependencies
from cohortq.projections.views.projection import Projection
from cohortq.services.cycle.cycle import schedule
from cohortq.services.dry_run import dry_run
from cohortq.services.explain.explain import explain, summary
from cohortq.services.lifecycle.endings import stop
from cohortq.services.lifecycle.reactions import record_fact
from cohortq.services.passes.current import Pass
from cohortq.services.replay.invariants import violations
from tests.services.histories import history_of, manifest
from tests.services.stories import Story

SEEDS = range(int(os.environ.get("COHORTQ_SEEDS", 60)))
PLENTY = 10**9
ROOMY = {"cpu": PLENTY, "gpu": 64_000}


def to_lift(cluster, workload_id):
    return [each for each in explain(cluster, workload_id)["obstacles"] if "from_last_try" not in each]


class Trial:
    """A copy of a history's state, in which obstacles are lifted as they say, as directly as the state allows.

    Waiting work that no obstacle names is set aside, as it would take what is lifted. `why` speaks of the present.
    """

    def __init__(self, history, identity, named):
        self.cluster = fold(history.virtual.events)
        self.pass_ = Pass(self.cluster, self.cluster.now)  # As of when `explain` speaks.
        self.workload = self.cluster.workloads[identity]
        self.ahead = set(chain.from_iterable(each["workloads"] for each in named if each["reason"] == "order"))
        for other in self.cluster.workloads.values():
            if other.id not in {identity, *self.ahead}:
                other.on_hold = True
                self.cluster.waiting.line_up(other)

    def starts_with(self, lifted):
        for obstacle in lifted:
            self.lift(self.workload, obstacle)
        self.try_again(self.workload)
        for event in self.pass_.events:
            if event["type"] in ("workload.admitted", "bundle.placed", "workload.preempted", "workload.ended"):
                if event["workload"] in self.ahead:
                    return False  # That lifts an obstacle which was to stay.
                if event["type"] == "workload.admitted" and event["workload"] == self.workload.id:
                    return True
        return False

    def try_again(self, workload):
        self.pass_.last_fact = self.cluster.seq
        self.pass_.agenda.wake(workload.shape, self.cluster.seq)
        schedule(self.pass_)

    def accept(self, kind, /, **fields):
        record_fact(self.pass_, {"type": kind, **fields})

    def lift(self, workload, obstacle):
        cluster, name = self.cluster, workload.shape.requirements["queue"]
        queue = cluster.quotas.queues.get(name)
        labels = {key: values[0] for key, values in obstacle.get("selector", {}).items()}
        match obstacle:
            case {"reason": "held", "wakes": "a change of the queue"}:
                spec = queue.spec | {"stop": "None"} if queue else plain_queue()
                self.accept("quotas.applied", queues={name: spec})
            case {"reason": "held", "wakes": "the end of one of its tasks"}:
                grant = workload.own_grant()
                for identity, indexes in grant.indexes_by_workload().items():
                    self.accept("task.finished", grant=grant.id, workload=identity, indexes=indexes, exit_code=0)
            case {"reason": "held"}:
                self.accept("workload.updated", workload=workload.id, held=False)
            case {"reason": "dependency"}:
                for dependency in list(unmet_dependencies(workload)):
                    _meet(cluster, dependency, None)
            case {"reason": "begin"}:
                clear_deadlines(cluster, workload)
                cluster.waiting.line_up(workload)
            case {"reason": "quota", "per_user": True}:
                queue.spec = queue.spec | {"per_user": {}}
                queue.tree.shielded_tasks.clear()
            case {"reason": "quota", "flavor": flavor, "resource": resource}:
                slot = {"flavor": flavor, "resource": resource}
                lent = queue.quota.get((flavor, resource), 0) - queue.kept.get((flavor, resource), 0)
                others = [each for each in queue.spec["quotas"] if not slot.items() <= each.items()]
                spec = queue.spec | {"quotas": [*others, slot | {"nominal": PLENTY, "lend": lent}]}
                deleted = queue.deleted
                self.accept("quotas.applied", queues={name: spec})
                if deleted:
                    self.accept("quotas.deleted", kind="queues", name=name)
            case {"reason": "nodes", "node": node}:
                self.make_room(node, labels)
            case {"reason": "nodes"}:
                for number in range(3):
                    self.make_room(f"new{number}", labels)
            case {"reason": "order", "workloads": ahead}:
                for identity in ahead:
                    self.accept("workload.updated", workload=identity, held=True)
                    for grant in cluster.workloads[identity].grants or ():
                        cluster.incomplete_groups.pop(grant, None)
                self.ahead.clear()
            case {"reason": "group", "wakes": "that node's return to service"}:
                for node in [each for each in cluster.nodes.by_name.values() if each.windows]:
                    self.accept("node.maintenance_cancelled", node=node.name)
            case {"reason": "group", "holders": holders}:
                for holder in holders:
                    stop(
                        self.pass_.because_of(cluster.seq), cluster.workloads[holder["workload"]].own_grant(), "drained"
                    )
            case {"reason": "group", "workloads": [group]}:
                self.commit(cluster.workloads[group], labels)
            case _:
                pytest.fail(f"There is no way to lift {obstacle}")

    def make_room(self, name, labels):
        if (node := self.cluster.nodes.by_name.get(name)) and node.alive:
            node.only_for = node.slots = None  # The end of work there would free its slots with its room.
            self.accept("node.accounts_missing", node=name, users=[])
            self.accept("node.capacity_changed", node=name, capacity=ROOMY, labels=node.labels | labels)
        else:
            joined = {"node": name, "incarnation": f"new-{name}", "address": "", "taints": []}
            self.accept("node.joined", **joined, capacity=ROOMY, labels=labels)
        self.accept("node.uncordoned", node=name, by="user")
        self.accept("node.maintenance_cancelled", node=name)

    def commit(self, group, labels):
        """The group's own obstacles are lifted, and its nodes get the labels that its work needs."""
        for obstacle in to_lift(self.cluster, group.id):
            self.lift(group, obstacle)
        self.try_again(group)
        grant = group.own_grant()
        for leaving in list(self.cluster.exiting.values()):
            self.pass_.because_of(self.cluster.seq).decide(
                {"type": "grant.ended", "grant": leaving.id, "workload": leaving.workload}
            )
        self.try_again(group)
        if bundles := grant.bundles_in("placed"):
            self.accept("bundle.prepared", grant=grant.id, workload=group.id, bundles=bundles)
        for node in {place.node.name: place.node for place in grant.placements}.values():
            self.accept("node.capacity_changed", node=node.name, capacity={}, labels=node.labels | labels)


@pytest.mark.parametrize("seed", SEEDS)
def test_lifting_all_that_why_names_lets_a_workload_start_and_lifting_all_but_one_does_not(seed):
    history = history_of(seed)
    for _ in history.play(random.Random(seed).randint(10, 60)):
        pass
    for workload in [each for each in history.cluster.workloads.values() if each.waiting_tasks]:
        named = to_lift(history.cluster, workload.id)
        assert list(violations(history.cluster)) == []
        assert Trial(history, workload.id, named).starts_with(named), (workload.id, named)
        for kept in () if "caller" in workload.shape.requirements else named:  # A loan can get it past some.
            others = [each for each in named if each is not kept]
            assert not Trial(history, workload.id, named).starts_with(others), (workload.id, kept, named)


@pytest.mark.parametrize("seed", SEEDS)
def test_why_gives_the_reason_that_the_scheduler_logged_and_that_list_shows(seed):
    history, views, logged, seen = history_of(seed), Projection(), {}, 0
    for number, _ in enumerate(history.play(60)):
        for event in history.virtual.events[seen:]:
            if event["type"] == "workload.parked":
                logged[views.cluster.workloads[event["workload"]].shape.key] = event["reason"]
            views.apply(event)
        seen = len(history.virtual.events)
        for record in views.workloads(summary) if number % 5 == 4 else ():
            if "waits" in record:
                answer, workload = explain(history.cluster, record["id"]), history.cluster.workloads[record["id"]]
                assert answer["reason"] == record["waits"]["reason"] == answer["obstacles"][0]["reason"]
                assert not workload.turn or answer["reason"] == logged[workload.shape.key]


def test_why_names_the_strict_head_for_which_quota_is_kept():
    def queue(name, cpu, strategy):
        groups = [
            {
                "coveredResources": ["cpu"],
                "flavors": [{"name": "plain", "resources": [{"name": "cpu", "nominalQuota": cpu}]}],
            }
        ]
        return manifest(
            "ClusterQueue", name, {"cohortName": "lab", "queueingStrategy": strategy, "resourceGroups": groups}
        )

    story = Story(n1={"cpu": 8})
    queues = [queue("owner", 4, "StrictFIFO"), queue("guest", 0, "BestEffortFIFO")]
    story.publish(type="quotas.applied", manifests=[manifest("ResourceFlavor", "plain", {}), *queues])
    story.submit("borrower", queue="guest", resources={"cpu": 2})
    story.submit("wide", queue="owner", resources={"cpu": 4})
    story.submit("small", queue="guest", resources={"cpu": 1})
    assert explain(story.cluster, story.job("small").id)["text"] == "The quota that it needs is kept for wide."


def test_why_gives_the_numbers_and_the_holders():
    queues = {"research": {"cohort": "lab", "quota": {"gpu": 2}}, "product": {"cohort": "lab", "quota": {"gpu": 2}}}
    story = Story(queues, big={"gpu": 8}, small={"gpu": 1})
    story.submit("ours", queue="research", resources={"gpu": 1}, user="someone")
    story.submit("theirs", queue="product", resources={"gpu": 2})
    story.submit("train", queue="research", resources={"gpu": 4})
    [obstacle] = explain(story.cluster, story.job("train").id)["obstacles"]
    assert obstacle["text"].startswith("It needs 4 gpu; research has 1 of 2 free and may borrow 0 more.")
    assert [(holder["name"], holder["holds"]) for holder in obstacle["holders"]] == [
        ("theirs", {"gpu": 2}),
        ("ours", {"gpu": 1}),
    ]


def reasons(story, name):
    return [obstacle["reason"] for obstacle in explain(story.cluster, story.job(name).id)["obstacles"]]


def test_what_a_job_could_take_by_preempting_is_no_obstacle():
    story = Story({"lab": {"quota": {"cpu": 1}, "preempt": True}}, n1={"cpu": 1})
    story.submit("low", queue="lab")
    story.submit("high", queue="lab", priority=5)
    story.finish("low", 143, ending="stopped")
    story.submit("higher", queue="lab", priority=9, after=["low"])
    assert reasons(story, "higher") == ["dependency"]
    assert reasons(story, "low") == ["quota", "nodes"]


def test_a_throttled_array_does_not_lack_what_its_own_tasks_hold():
    story = Story({"lab": {"quota": {"cpu": 2}}}, n1={"cpu": 2})
    story.submit("sweep", queue="lab", array="0-9%2")
    assert explain(story.cluster, story.job("sweep").id)["text"] == "It runs at most 2 tasks at once."


def test_a_reservation_is_named_while_another_obstacle_still_stands():
    story = Story(n1={"cpu": 4})
    story.submit("running", resources={"cpu": 2}, time=600)
    story.submit("wide", resources={"cpu": 4})
    story.submit("long", time=6000)
    assert "could delay wide" in explain(story.cluster, story.job("long").id)["text"]
    story.publish(type="workload.updated", workload="long", held=True)
    assert reasons(story, "long") == ["held", "order"]


def test_a_job_that_is_pinned_is_woken_by_its_node_alone():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("running", affinity={"node": "n1"})
    story.submit("waiting", affinity={"node": "n1"})
    [obstacle] = explain(story.cluster, story.job("waiting").id)["obstacles"]
    assert obstacle["wakes"] == "room that frees on n1"


def test_why_warns_that_a_job_will_fail_for_its_affinity():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1})
    story.submit("first", affinity={"node": "n2"})
    story.submit("next", affinity={"node": "n1"}, after=["first"])
    story.kill("n1")
    assert "Its node n1 is dead. It will fail" in explain(story.cluster, story.job("next").id)["text"]


def test_work_waits_for_a_lost_bundle_if_the_others_are_too_small():
    story = Story(small={"cpu": 1}, large={"cpu": 2})
    story.submit("group", reserve=True, bundles=[{"cpu": 1}, {"cpu": 2}])
    story.prepare("group", "small")
    story.prepare("group", "large")
    story.kill("large")
    story.submit("work", group="group", resources={"cpu": 2})
    [obstacle] = explain(story.cluster, story.job("work").id)["obstacles"]
    assert obstacle["wakes"] == "the group's commit"


@pytest.mark.parametrize("seed", range(10))
def test_asking_why_changes_no_later_decision(seed):
    asked, left_alone = history_of(seed), history_of(seed)
    for _ in zip(asked.play(50), left_alone.play(50), strict=True):
        for identity in asked.cluster.workloads:
            explain(asked.cluster, identity)
    assert asked.virtual.events == left_alone.virtual.events


def test_why_counts_the_nodes_that_each_constraint_rules_out():
    story = Story(small={"cpu": 1}, busy={"cpu": 4}, cordoned={"cpu": 4}, dead={"cpu": 4})
    story.submit("running", resources={"cpu": 3})
    story.publish(type="node.cordoned", node="cordoned")
    story.kill("dead")
    story.submit("waiting", resources={"cpu": 2})
    [obstacle] = explain(story.cluster, story.job("waiting").id)["obstacles"]
    assert obstacle["ruled_out"] == {"too small": 1, "busy": 1, "cordoned": 1, "dead": 1}


def test_a_dry_run_lists_what_would_be_admitted_and_preempted():
    queues = {"owner": {"cohort": "lab", "quota": {"cpu": 1}}, "guest": {"cohort": "lab"}}
    story = Story(queues, n1={"cpu": 4})
    story.submit("borrower", queue="guest")
    story.submit("claimant", queue="owner")
    change = {"type": "quotas.applied", "queues": {"owner": queues["owner"] | {"reclaim": True}}}
    outcome = dry_run(story.cluster, [change])
    assert outcome["receipts"][0]["changes"] == ["queue owner: reclaim Never → Any"]
    assert [outcome["labels"][event["workload"]] for event in outcome["stopped"] + outcome["admitted"]] == [
        "borrower",
        "claimant",
    ]


def text_of(story, name):
    return explain(story.cluster, story.job(name).id)["text"]


def test_a_borrower_is_told_when_the_owners_own_use_keeps_it_out():
    queues = {
        name: {"cohort": "lab", "quota": {"gpu": gpus}} for name, gpus in [("owner", 4), ("ours", 1), ("guest", 0)]
    }
    story = Story(queues, n1={"gpu": 8})
    story.submit("theirs", queue="owner", resources={"gpu": 2})
    story.submit("borrowed", queue="guest", resources={"gpu": 2})
    story.submit("second", queue="ours", resources={"gpu": 3})
    story.submit("wide", queue="ours", resources={"gpu": 4})
    assert "the owners' own use keeps it out: owner uses 2 of its 4." in text_of(story, "wide")
    assert "own use" not in text_of(story, "second")


def test_the_nodes_that_can_not_take_a_job_are_named_in_a_sentence():
    story = Story(n1={"cpu": 1}, n2={"cpu": 1}, n3={"cpu": 1})
    story.publish(type="node.cordoned", node="n1")
    story.submit("picky", selector={"disk": "ssd"})
    story.submit("pinned", affinity={"node": "n1"})
    assert text_of(story, "picky") == "No node can take it: n1 is cordoned; n2 and n3 lack the label disk=ssd."
    [obstacle] = explain(story.cluster, story.job("pinned").id)["obstacles"]
    assert obstacle["ruled_out_text"] == "it may run only on its own node, and n1 is cordoned"


@pytest.mark.parametrize("reason", get_args(log.StopReason))
def test_it_has_words_for_every_stop(reason):
    story = Story(n1={"cpu": 1})
    story.submit("job")
    story.grant("job").stopped = reason
    assert explain(story.cluster, story.job("job").id)["text"].endswith(", and is exiting.")
