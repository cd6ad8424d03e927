"""A number with no unit is refused wherever a person may have meant another one, and is seconds or bytes elsewhere."""

import pytest

from cohortq.events.errors import Refused
from cohortq.events.files.documents import parse_documents
from cohortq.events.files.manifests import quotas_in, to_quotas
from cohortq.services.simulation import VirtualCluster
from cohortq.services.simulation.play import play
from cohortq.services.simulation.scenarios import Scenario
from cohortq.workers.access.history.retention import Retention

MANIFEST = "{apiVersion: kueue.x-k8s.io/v1beta2, kind: ClusterQueue, metadata: {name: a, annotations: {%s}}}"


@pytest.mark.parametrize("flag", ["--resources=memory=64", "--keep-output=14", "--keep-output-size=10"])
def test_a_nodes_flags_need_units(flag, cli):
    assert "has no unit" in cli.refusal("worker", "node", flag)


@pytest.mark.parametrize("name", ["COHORTQ_ARCHIVE_TIME", "COHORTQ_ARCHIVE_SIZE"])
def test_the_archives_limits_need_units(name, monkeypatch):
    monkeypatch.setenv(name, "90")
    with pytest.raises(Refused, match=f"{name}: 90 has no unit"):
        Retention.from_environment()


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("queues: {a: {default_time: 90}}", "default_time_s"),
        ("queues: {a: {max_time: '90'}}", "max_time_s"),
        (MANIFEST % "cohortq/default-time: '90'", "default_time_s"),
        (MANIFEST % "cohortq/max-time: 90", "max_time_s"),
    ],
)
def test_a_queues_time_limit_needs_a_unit_in_a_file_and_is_seconds_in_an_event(text, field):
    [document] = parse_documents(text, "a.yaml")
    with pytest.raises(Refused, match=r"line 1: .*time: 90 has no unit"):
        quotas_in([document])
    assert to_quotas([document.value])[0]["queues"]["a"][field] == 90


def test_a_memory_quota_that_no_process_fits_in_gets_a_notice():
    _, notices = quotas_in(parse_documents("queues: {a: {quota: {memory: 64}}}", "a.yaml"))
    assert notices == ["a owns only 64 bytes of memory. For gigabytes, write 64G."]


@pytest.mark.parametrize(
    ("work", "starts_a_process"),
    [
        ({"command": ["x"]}, True),
        ({"payload": "p", "context": "c"}, True),
        ({"payload": "p", "context": "c", "actor": True}, True),
        ({"external": True}, False),
        ({"reserve": True}, False),
    ],
)
def test_only_work_that_starts_a_process_needs_a_mebibyte(work, starts_a_process):
    def refused(**asked):
        [receipt] = VirtualCluster().publish({"type": "workload.submitted", **work, **asked})
        return "error" in receipt

    assert refused(resources={"memory": (1 << 20) - 1}) == refused(bundles=[{"memory": 1}]) == starts_a_process
    assert not refused(resources={"memory": 1 << 20}) and not refused(resources={"memory": 0})


def test_a_scenario_counts_in_bytes_and_seconds():
    steps = [
        {"node": {"name": "n1", "resources": {"memory": 8}}},
        {"submit": {"name": "a", "resources": {"memory": 8}, "time": 90}, "expect": {"running": ["a"]}},
        {"wait": 90, "expect": {"failed": ["a"]}},
    ]
    assert not any(played.differences for played in play(Scenario(steps=steps)))
