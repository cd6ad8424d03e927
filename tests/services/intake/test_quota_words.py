from tests.services.stories import Story


def test_changes_are_told_in_the_words_and_units_that_people_write():
    story = Story({"lab": {"default_time": "1d", "max_time": "2d", "grace": 10}})
    story.publish(type="quotas.applied", queues={"lab": {"max_time": "48h30m", "grace": "5m", "preempt": True}})
    [change] = story.receipt["changes"]
    assert change.removeprefix("queue lab: ").split("; ") == [
        "preemption within the queue Never → LowerPriority",
        "default time 1d → none",
        "max time 2d → 2d 30m",
        "grace 10s → 5m",
    ]

    flavor = {"apiVersion": "kueue.x-k8s.io/v1beta1", "kind": "ResourceFlavor", "metadata": {"name": "spot"}}
    story.publish(type="quotas.applied", manifests=[flavor])
    spec = {"nodeLabels": {"pool": "spot"}, "nodeTaints": [{"key": "spot", "value": "yes", "effect": "NoSchedule"}]}
    story.publish(type="quotas.applied", manifests=[flavor | {"spec": spec}])
    assert story.receipt["changes"] == ["flavor spot: node labels none → pool=spot; taints none → spot=yes:NoSchedule"]
