import copy
from contextlib import suppress

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cohortq.events.errors import Refused
from cohortq.events.files.documents import parse_documents
from cohortq.events.files.manifests import object_kind, quotas_in, to_quotas
from cohortq.events.quota_specs import plain_queue
from cohortq.services.simulation import VirtualCluster


def manifest(kind, name="a", version="v1beta2", metadata=None, **spec):
    metadata = {"name": name, **(metadata or {})}
    return {"apiVersion": f"kueue.x-k8s.io/{version}", "kind": kind, "metadata": metadata, "spec": spec}


def group(resource="cpu", flavor="plain", **quota):
    resources = [{"name": resource, "nominalQuota": 4, **quota}]
    return {"coveredResources": [resource], "flavors": [{"name": flavor, "resources": resources}]}


def queue(**spec):
    return manifest("ClusterQueue", **spec)


def spec_of(document):
    return to_quotas([document])[0]["queues"]["a"]


def test_a_manifest_has_the_defaults_of_kueue_and_the_short_form_has_ours():
    assert spec_of({"queues": {"a": None}}) == plain_queue()
    assert spec_of(queue()) == plain_queue() | {"strategy": "BestEffortFIFO", "open": False}


def test_the_two_versions_mean_the_same():
    old = queue(
        version="v1beta1", cohort="c", flavorFungibility={"whenCanBorrow": "Borrow", "whenCanPreempt": "Preempt"}
    )
    assert spec_of(old) == spec_of(queue(cohortName="c", flavorFungibility={"whenCanPreempt": "MayStopSearch"}))


def test_the_short_form_gives_what_the_manifest_does():
    short = {"cohort": "lab", "quota": {"gpu": 4}, "lend": {"gpu": 1}, "borrow": {"gpu": 0}, "weight": 0.5}
    short |= {"reclaim": True, "preempt": True, "strategy": "strictfifo", "grace": "1m", "max_time": "2h"}
    long = queue(
        metadata={"annotations": {"cohortq/grace": "60", "cohortq/max-time": "2:00:00"}},
        cohortName="lab",
        resourceGroups=[group("nvidia.com/gpu", "default", lendingLimit=1, borrowingLimit=0)],
        fairSharing={"weight": "500m"},
        preemption={"reclaimWithinCohort": "Any", "withinClusterQueue": "LowerPriority"},
        queueingStrategy="StrictFIFO",
    )
    assert spec_of({"queues": {"a": short}}) == spec_of(long) | {"open": True}


def test_what_kubectl_prints_loads_with_one_notice_for_each_needless_field():
    items = [
        queue(name=name, metadata={"uid": name}, namespaceSelector={}, admissionChecks=[], resourceGroups=[memory])
        | {"status": {"pendingWorkloads": 0}}
        for name in "ab"
        for memory in [group("memory", nominalQuota="1288490188800m")]
    ]
    items.append({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "p"}, "value": 7})
    quotas, notices = to_quotas([{"apiVersion": "v1", "kind": "List", "items": items, "metadata": {}}])
    assert quotas["queues"]["b"]["quotas"][0]["nominal"] == 1288490189
    assert quotas["priority_classes"] == {"p": 7}
    assert sorted(notice.split()[0] for notice in notices) == ["status", "uid"]


def test_a_quota_that_was_left_empty_gets_a_notice():
    [notice] = to_quotas([{"queues": {"a": {"quota": None}}}])[1]
    assert "quota is left empty" in notice


def test_a_namespace_selector_gets_a_notice_if_it_selects():
    [notice] = to_quotas([queue(namespaceSelector={"matchLabels": {"team": "a"}})])[1]
    assert notice.startswith("namespaceSelector is ignored")


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (queue(admissionChecks=["provision"]), "admissionChecks: cohortq has no"),
        (queue(admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"}), "admissionScope: cohortq has no"),
        (manifest("ResourceFlavor", topologyName="racks"), "topologyName: cohortq has no"),
        (manifest("AdmissionCheck"), "no kind 'AdmissionCheck'"),
        (queue(version="v2"), "apiVersion"),
        (queue(cohortname="lab"), "Did you mean 'cohortName'"),
        (queue(cohort="x", cohortName="y"), "disagree"),
        (queue(resourceGroups=[group(borrowingLimit=0)]), "borrowingLimit: there is no cohort"),
        (manifest("Cohort", resourceGroups=[group(lendingLimit=1)]), "lendingLimit: there is no cohort"),
        (queue(cohortName="lab", resourceGroups=[group(lendingLimit=5)]), "5 is more than the nominalQuota of 4"),
        (queue(preemption={"borrowWithinCohort": {"policy": "LowerPriority"}}), "needs a reclaimWithinCohort"),
        (queue(flavorFungibility={"preference": "BorrowingOverPreemption"}), "preference: it needs both"),
        (queue(resourceGroups=[group(), group(flavor="spot")]), "cpu is listed twice"),
        (queue(resourceGroups=[group(), group("gpu")]), "plain is listed twice"),
        (queue(resourceGroups=[group() | {"coveredResources": ["cpu", "gpu"]}]), "must be the same"),
        (queue(resourceGroups=[group(nominalQuota=-1)]), "nominalQuota: .*not an amount"),
        (queue(metadata={"annotations": {"cohortq/grace": "soon"}}), "cohortq/grace: 'soon' is not a duration"),
        (queue(metadata={"annotations": {"cohortq/min-runtime": "1m"}}), "Did you mean 'cohortq/min-run-time'"),
        ({"queues": {"a": {"cohort": "lab"}, "b": {"cohort": "Lab"}}}, "would be two cohorts"),
        ({"queues": {"a": {"borrow": {"cpu": 1}}}}, "borrow: only a queue in a cohort"),
        ({"queues": {"a": {"cohort": "lab", "lend": {"cpu": 1}}}}, "more than the queue's quota of 0"),
        ({"queues": {"a": {"default_time": "2h", "max_time": "1h"}}}, "default_time: it is longer"),
    ],
)
def test_a_mistake_is_refused_by_name(document, message):
    with pytest.raises(Refused, match=message):
        to_quotas([document])


def test_local_queues_of_one_name_in_two_namespaces_must_agree():
    def local(namespace, behind):
        return manifest("LocalQueue", metadata={"namespace": namespace}, clusterQueue=behind)

    assert to_quotas([local("x", "q"), local("y", "q")])[0]["local_queues"]["a"]["queue"] == "q"
    with pytest.raises(Refused, match="namespaces x and y differ"):
        to_quotas([local("x", "q"), local("y", "other")])


def test_a_refusal_names_the_file_line_and_field():
    documents = parse_documents("fair_sharing: true\n---\nqueues:\n  a:\n    qouta: {cpu: 1}\n", "q.yaml")
    with pytest.raises(Refused, match=r"q.yaml, line 5: queues.a.qouta: .*Did you mean 'quota'"):
        quotas_in(documents)


@pytest.mark.parametrize("written", ["ClusterQueue", "clusterqueues", "cq", "queue", "clusterqueue.kueue.x-k8s.io"])
def test_a_kind_is_read_as_kubectl_reads_it(written):
    assert object_kind(written) == "queues"


VALID = [
    manifest("ResourceFlavor", "plain", nodeLabels={"a": "b"}, nodeTaints=[{"key": "k"}], tolerations=[{"key": "k"}]),
    manifest("Cohort", "lab", parentName="all", resourceGroups=[group(borrowingLimit=1)]),
    queue(cohortName="lab", resourceGroups=[group(lendingLimit=1)], metadata={"annotations": {"cohortq/grace": "1"}}),
    {"kind": "List", "items": [manifest("LocalQueue", "mine", clusterQueue="a")]},
    {"queues": {"b": {"cohort": "lab", "quota": {"cpu": 1}, "weight": 2, "max_time": 60}}, "fair_sharing": True},
]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(1 << 63), 1 << 63) | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(deadline=None, max_examples=300)
@given(st.integers(0, len(list(places(VALID))) - 1), ANY_JSON)
def test_any_value_in_any_field_is_refused_or_can_be_logged_and_scheduled_by(number, value):
    documents = copy.deepcopy(VALID)
    holder, key = list(places(documents))[number]
    holder[key] = value
    with suppress(Refused):
        quotas, _ = to_quotas(documents)
        assert orjson.loads(orjson.dumps(quotas)) == quotas
        work = {"type": "workload.submitted", "queue": "mine", "external": True}
        assert len(VirtualCluster().publish({"type": "quotas.applied", "manifests": documents}, work)) == 2
