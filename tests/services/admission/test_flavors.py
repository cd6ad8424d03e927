"""Where flavors, affinity and deletion meet."""

from tests.services.histories import manifest
from tests.services.stories import Story


def pools(*usable):
    """A node in each of two pools, and a queue with a flavor for each usable one."""
    story = Story()
    for pool in ("spot", "steady"):
        story.report(pool, type="node.joined", node=pool, resources={"cpu": 2}, labels={"pool": pool})
    flavors = [{"name": pool, "resources": [{"name": "cpu", "nominalQuota": 2}]} for pool in usable]
    queue = manifest("ClusterQueue", "q", {"resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}]})
    declared = [manifest("ResourceFlavor", pool, {"nodeLabels": {"pool": pool}}) for pool in usable]
    story.publish(type="quotas.applied", manifests=[*declared, queue])
    return story


def test_a_preferred_node_comes_before_the_order_of_flavors():
    story = pools("spot", "steady")
    story.submit("job", queue="q", affinity={"node": "steady", "soft": True})
    assert story.grant("job").flavors == {"cpu": "steady"}


def test_a_node_that_no_flavor_matches_is_like_a_dead_one():
    story = pools("spot")
    story.submit("hard", queue="q", affinity={"node": "steady"})
    story.submit("soft", queue="q", affinity={"node": "steady", "spill_on_failure": True})
    assert story.outcome("hard") == "failed" and story.grant("soft").placements[0].node.name == "spot"


def test_a_job_for_a_queue_that_is_being_deleted_waits():
    story = pools("spot")
    story.submit("running", queue="q")
    story.publish(type="quotas.deleted", kind="queue", name="q")
    story.submit("late", queue="q")
    assert story.job("late").shape.parking.reason == "held"


def test_a_job_may_name_a_tainted_node_that_a_borrowed_flavor_tolerates():
    story = pools("spot")
    story.publish(type="node.capacity_changed", node="spot", resources={}, taints=["spot"])
    flavor = manifest("ResourceFlavor", "spot", {"tolerations": [{"key": "spot", "operator": "Exists"}]})
    flavors = [{"name": "spot", "resources": [{"name": "cpu", "nominalQuota": 2}]}]
    spec = {"cohortName": "lab", "resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}]}
    manifests = [flavor, manifest("ClusterQueue", "q", spec)]
    story.publish(type="quotas.applied", manifests=manifests, queues={"short": {"cohort": "lab"}})
    story.submit("job", queue="short", affinity={"node": "spot"})
    assert story.grant("job").placements[0].node.name == "spot"


def test_a_missing_flavor_is_told_to_whoever_applies_it_and_whoever_submits():
    story = pools("spot")
    flavors = [{"name": "spott", "resources": [{"name": "cpu", "nominalQuota": 2}]}]
    queue = manifest("ClusterQueue", "q", {"resourceGroups": [{"coveredResources": ["cpu"], "flavors": flavors}]})
    story.publish(type="quotas.applied", manifests=[queue])
    assert story.receipt["notices"][-1].startswith("The queue q admits nothing until the flavor spott is applied. Did")
    story.submit("job", queue="q")
    assert story.receipt["notices"] == ["job stays pending. The queue q names the missing flavor spott."]
