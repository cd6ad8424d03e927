"""A PriorityClass with `globalDefault` is the priority of jobs that name none."""

from cohortq.events.codec import Position
from cohortq.projections import snapshot
from cohortq.services.simulation import VirtualCluster


def apply(virtual, name, value, **more):
    manifest = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": name}}
    [receipt] = virtual.publish({"type": "quotas.applied", "manifests": [manifest | {"value": value, **more}]})
    return receipt["changes"]


def priority_of_a_new_job(virtual, **fields):
    [receipt] = virtual.publish({"type": "workload.submitted", "external": True, **fields})
    return virtual.cluster.workloads[receipt["workload"]].shape.priority


def test_only_a_job_that_names_no_priority_gets_the_default_also_after_a_restart():
    virtual = VirtualCluster()
    apply(virtual, "usual", 5, globalDefault=True)
    virtual.cluster = snapshot.load(snapshot.dump(virtual.cluster, Position(virtual.cluster.seq))).cluster
    assert (priority_of_a_new_job(virtual), priority_of_a_new_job(virtual, priority=0)) == (5, 0)


def test_the_lowest_default_holds_until_it_is_replaced_or_deleted():
    virtual = VirtualCluster()
    apply(virtual, "low", 1, globalDefault=True)
    apply(virtual, "high", 9, globalDefault=True)
    assert priority_of_a_new_job(virtual) == 1
    assert apply(virtual, "low", 1) == ["priority class low: no longer a default for jobs that name none"]
    assert priority_of_a_new_job(virtual) == 9
    virtual.publish({"type": "quotas.deleted", "kind": "PriorityClass", "name": "high"})
    assert priority_of_a_new_job(virtual) == 0
