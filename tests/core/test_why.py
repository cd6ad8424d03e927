"""`why` is complete and needs every obstacle that it names."""

import random
from itertools import chain

import pytest

from cohortq.projections.fold import fold
from cohortq.services.cycle import settle
from cohortq.services.explain import dry_run, explain
from cohortq.services.passes import Pass
from cohortq.services.reactions import accept
from tests.core.histories import RandomHistory
from tests.core.stories import Story

PLENTY = 10**9


def lift(step, workload, obstacle):
    """Do what the obstacle says would wake it, as directly as the state allows."""
    cluster, name = step.cluster, workload.shape.needs["queue"]
    queue = cluster.quotas.queues.get(name)
    match obstacle["reason"]:
        case "held" if obstacle["wakes"].startswith("`cohortq release"):
            accept(step, {"type": "workload.updated", "workload": workload.id, "held": False})
        case "held":
            accept(step, {"type": "quotas.applied", "queues": {name: queue.spec | {"stop": "None"}}})
        case "dependency":
            workload.blockers = 0
            cluster.line_up(workload)
        case "quota":
            slot = {"flavor": obstacle["flavor"], "resource": obstacle["resource"]}
            others = [each for each in queue.spec["quotas"] if not slot.items() <= each.items()]
            spec = queue.spec | {"quotas": [*others, slot | {"nominal": PLENTY, "lend": 0}]}
            accept(step, {"type": "quotas.applied", "queues": {name: spec}})
        case "nodes":
            labels = {key: values[0] for key, values in obstacle["selector"].items()}
            for number in range(3):
                node = {"node": f"new{number}", "incarnation": f"new{number}", "address": "", "taints": []}
                capacity = {"cpu": PLENTY, "gpu": 64_000}
                accept(step, {"type": "node.joined", **node, "capacity": capacity, "labels": labels})
        case "order":
            for identity in obstacle["workloads"]:
                accept(step, {"type": "workload.updated", "workload": identity, "held": True})


def starts_with(history, identity, lifted, named):
    """Other waiting work is set aside, as it would take what is lifted. `why` speaks of the present."""
    cluster = fold(history.virtual.events)
    workload, step = cluster.workloads[identity], Pass(cluster, history.virtual.now)
    ahead = set(chain.from_iterable(each["workloads"] for each in named if each["reason"] == "order"))
    for other in list(cluster.workloads.values()):
        if other.id not in {identity, *ahead}:
            other.held = True
            cluster.line_up(other)
    for obstacle in lifted:
        lift(step, workload, obstacle)
    step.cause = cluster.seq
    step.agenda.wake(workload.shape, cluster.seq)
    settle(step)
    admitted = [event["workload"] for event in step.events if event["type"] == "workload.admitted"]
    return identity in admitted and not ahead.intersection(admitted[: admitted.index(identity)])


def can_be_lifted(cluster, workload, named):
    """`lift` has no way to change a pinned node, a group, a throttle, a missing queue or a flavor's match."""
    needs, queue = workload.shape.needs, cluster.quotas.queues.get(workload.shape.needs["queue"])
    plain = not {"affinity", "group"} & needs.keys() and not workload.throttle and queue and not queue.deleted
    return plain and not cluster.broken and all("resource" in each for each in named if each["reason"] == "quota")


@pytest.mark.parametrize("seed", range(60))
def test_lifting_all_that_why_names_lets_a_workload_start_and_lifting_all_but_one_does_not(seed):
    history = RandomHistory(seed, preemption=False)
    for _ in history.play(random.Random(seed).randint(10, 50)):
        pass
    cluster = history.cluster
    for workload in [each for each in cluster.workloads.values() if each.waiting_tasks][:8]:
        named = explain(cluster, workload.id)["obstacles"]
        assert named
        if can_be_lifted(cluster, workload, named):
            assert starts_with(history, workload.id, named, named), (workload.id, named)
            for kept in named:
                others = [each for each in named if each is not kept]
                assert not starts_with(history, workload.id, others, named), (workload.id, kept, named)


def test_why_gives_the_numbers_and_the_holders():
    queues = {"research": {"cohort": "lab", "quota": {"gpu": 2}}, "product": {"cohort": "lab", "quota": {"gpu": 2}}}
    story = Story(queues, big={"gpu": 8}, small={"gpu": 1})
    story.submit("ours", queue="research", resources={"gpu": 1}, user="someone")
    story.submit("theirs", queue="product", resources={"gpu": 2})
    story.submit("train", queue="research", resources={"gpu": 4})
    [obstacle] = explain(story.cluster, story.job("train").id)["obstacles"]
    assert obstacle["text"] == "It needs 4 gpu; research has 1 of 2 free and may borrow 0 more."
    assert [(holder["name"], holder["holds"]) for holder in obstacle["holders"]] == [
        ("theirs", {"gpu": 2}),
        ("ours", {"gpu": 1}),
    ]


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
    assert outcome.receipts[0]["changes"] == ["queue owner: reclaim Never → Any"]
    assert [outcome.labels[event["workload"]] for event in outcome.stopped + outcome.admitted] == [
        "borrower",
        "claimant",
    ]
