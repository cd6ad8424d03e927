"""Workloads that could preempt each other for ever."""

import pytest

from tests.services.stories import Story

VERSION = "kueue.x-k8s.io/v1beta1"
FLAVOR = {"apiVersion": VERSION, "kind": "ResourceFlavor", "metadata": {"name": "default"}}


def queue(name, cpus, gpus):
    resources = [{"name": "cpu", "nominalQuota": cpus}, {"name": "gpu", "nominalQuota": gpus}]
    preemption = {"reclaimWithinCohort": "Any", "borrowWithinCohort": {"policy": "LowerPriority"}}
    group = {"coveredResources": ["cpu", "gpu"], "flavors": [{"name": "default", "resources": resources}]}
    spec = {"cohort": "lab", "preemption": preemption, "resourceGroups": [group]}
    return {"apiVersion": VERSION, "kind": "ClusterQueue", "metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize("fair_sharing", [False, True])
@pytest.mark.parametrize("order", [("low", "high"), ("high", "low")])
def test_of_two_that_can_each_preempt_the_other_one_runs_and_the_log_comes_to_rest(order, fair_sharing):
    """Each needs all that there is, and so borrows what the other's queue owns."""
    story = Story(n1={"cpu": 2, "gpu": 2})
    story.publish(
        type="quotas.applied", manifests=[FLAVOR, queue("low", 2, 0), queue("high", 0, 2)], fair_sharing=fair_sharing
    )
    for name in order:
        story.submit(name, queue=name, priority=int(name == "high"), resources={"cpu": 2, "gpu": 2})
    for _ in range(2):
        for victim in story.logged("workload.preempted"):
            story.finish(victim["workload"], 143, ending="stopped")
    assert story.logged("workload.preempted") == [] and story.cluster.next_deadline() is None
    assert [grant.launched and not grant.stopped for grant in story.cluster.grants.values()] == [True]
