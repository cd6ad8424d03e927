"""Who may do what on a shared cluster."""

import pytest

from cohortq.events.requests import REQUESTS, Cancel
from cohortq.services.dry_run import dry_run
from cohortq.services.explain.explain import explain
from cohortq.services.intake import permissions
from tests.logs import job
from tests.services.histories import manifest
from tests.services.stories import Story


@pytest.fixture
def lab():
    story = Story(n1={"cpu": 8}).share(ann=["ml"], bob=[], eve=["staff"])
    story.publish(type="quotas.applied", admins=["@staff"])
    return story


def refusal(story):
    return story.receipt.get("error", "")


def priority_class(name, value, **more):
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": value,
    } | more


def test_every_request_is_in_the_table_of_rights_and_one_that_is_not_is_refused(lab, monkeypatch):
    assert permissions.RIGHTS.keys() == set(REQUESTS.values()), "Say in `permissions.RIGHTS` who may make it."
    lab.submit("train")
    monkeypatch.delitem(permissions.RIGHTS, Cancel)
    lab.publish(type="workload.cancelled", workload="train")
    assert "Nobody has the right" in refusal(lab)


@pytest.mark.parametrize(
    "change",
    [
        {"type": "workload.cancelled", "force": True},
        {"type": "workload.requeued", "force": True},
        {"type": "workload.updated", "held": True},
        {"type": "workload.updated", "priority": 3},
        {"type": "workload.updated", "time": "2h", "force": True},
        {"type": "task.finished"},
    ],
)
@pytest.mark.parametrize("allowed", ["ann", "eve", "root"])
def test_only_its_owner_or_an_admin_changes_a_job(lab, change, allowed):
    lab.by("ann").submit("train", external=True, time="1h")
    for written in "ann/train", lab.job("train").id:
        lab.by("bob").publish(workload=written, user="ann", **change)
        assert "belongs to ann. Only its owner or an admin can" in refusal(lab)
        assert [(event["type"], event["sender"]) for event in lab.events] == [("event.rejected", "bob")]
    lab.by(allowed).publish(workload="ann/train", **change)
    assert (lab.events[0]["type"], lab.events[0]["sender"]) == (change["type"], allowed)


def test_a_single_task_is_its_owner_s_too(lab):
    lab.by("ann").submit("sweep", array="0-3")
    for request in {"type": "workload.cancelled"}, {"type": "workload.signalled", "signal": "USR1"}:
        lab.by("bob").publish(workload="ann/sweep[2]", force=True, **request)
        assert "Only its owner or an admin" in refusal(lab)


def test_an_admin_must_mean_it_when_cancelling_another_s_job_unless_the_request_names_no_user(lab):
    lab.by("ann").submit("train")
    lab.by("eve").publish(type="workload.cancelled", workload="ann/train")
    assert "--force" in refusal(lab)
    lab.publish(type="workload.cancelled", workload="ann/train")
    assert (lab.outcome("train"), lab.events[0]["sender"]) == ("cancelled", "root")


@pytest.mark.parametrize(
    "request_",
    [
        {"type": "quotas.applied", "admins": ["bob", "eve"]},
        {"type": "quotas.deleted", "kind": "queue", "name": "a"},
        {"type": "node.cordoned", "node": "n1"},
        {"type": "node.uncordoned", "node": "n1"},
        {"type": "node.capacity_changed", "node": "n1", "resources": {"cpu": 1}},
        {"type": "user.identified", "name": "bob", "groups": ["staff"]},
    ],
)
def test_only_an_admin_changes_quotas_nodes_and_accounts(lab, request_):
    lab.publish(type="quotas.applied", queues={"a": {}})
    lab.by("bob").publish(user="root", **request_)
    assert refusal(lab).startswith("Only an admin can") and refusal(lab).endswith("Ask @staff or root.")
    lab.by("eve").publish(**request_)
    assert (lab.events[0]["type"], lab.events[0]["sender"]) == (request_["type"], "eve")


def test_an_admin_is_one_while_listed_and_root_always(lab):
    lab.publish(type="user.identified", name="eve", groups=[])
    assert not lab.cluster.is_admin("eve")
    lab.publish(type="quotas.applied", admins=["bob"])
    lab.by("bob").publish(type="quotas.applied", admins=[])
    assert lab.receipt["changes"] == ["admins: bob → none"]
    assert [name for name in lab.cluster.users if lab.cluster.is_admin(name)] == ["root"]


def test_work_belongs_to_the_inbox_that_it_came_through_and_only_the_admin_account_can_name_another(lab):
    for account, claimed, owner in (
        ("bob", "ann", "bob"),
        ("eve", "root", "eve"),
        (None, "ann", "ann"),
        (None, None, "root"),
    ):
        lab.by(account).submit("train", user=claimed)
        submitted, [start] = lab.events[0], lab.orders["n1"]
        assert {submitted["user"], submitted["owner"], submitted["sender"], start["owner"]} == {owner}
    lab.submit("train", user="ann:mailbox")
    assert "can't have an account" in refusal(lab)


def test_a_user_can_not_pass_as_a_node(lab):
    lab.by("bob").send([{"type": "node.left"}], sender="node-n1")
    assert refusal(lab) and lab.cluster.nodes.by_name["n1"].alive


def test_groups_clients_and_tokens_have_owners(lab):
    lab.by("ann").submit("pool", reserve=True, client="client-1@ann")
    requests = [
        job("guest", group="ann/pool"),
        {"type": "client.left", "client": "client-1@ann"},
        {"type": "token.revoked", "name": "ann"},
    ]
    lab.by("bob").send([*requests, job("news", client="client-1@ann")])
    assert all("nly its owner" in receipt["error"] for receipt in lab.receipts)
    lab.by("eve").send([requests[0], requests[2]])
    assert not any("error" in receipt for receipt in lab.receipts)
    lab.by("ann").send(requests)
    assert not any("error" in receipt for receipt in lab.receipts) and lab.outcome("pool") == "cancelled"


def test_a_queue_takes_work_only_from_its_users_by_whichever_way_it_comes(lab):
    door = manifest("LocalQueue", "door", {"clusterQueue": "gpus"})
    lab.publish(type="quotas.applied", queues={"gpus": {"users": ["@ml", "bob"]}}, manifests=[door])
    lab.by("bob").submit("pool", queue="gpus", reserve=True)
    lab.publish(type="quotas.applied", queues={"gpus": {"users": ["@ml"]}})
    assert lab.receipt["changes"] == ["queue gpus: users [@ml, bob] → [@ml]"]
    for way in {"queue": "gpus"}, {"queue": "door"}, {"group": "pool"}:
        lab.by("bob").submit("train", **way)
        assert "bob may not submit to" in refusal(lab) and "@ml" in refusal(lab)
    for user in "ann", "eve":
        lab.by(user).submit("train", queue="door")
        assert not refusal(lab)


def test_a_manifest_sets_a_queue_s_users_in_annotations(lab):
    queue = manifest("ClusterQueue", "gpus", {})
    queue["metadata"]["annotations"] = {"cohortq/users": "ann, @staff", "cohortq/max-priority": "5"}
    lab.publish(type="quotas.applied", manifests=[queue])
    spec = lab.cluster.quotas.queues["gpus"].spec
    assert (spec["users"], spec["max_priority"]) == (["ann", "@staff"], 5)


def test_only_an_admin_gives_more_than_max_priority(lab):
    classes = [priority_class("urgent", 100), priority_class("usual", 50, globalDefault=True)]
    lab.publish(type="quotas.applied", queues={"default": {"max_priority": 10}}, manifests=classes)
    lab.by("ann").submit("train", held=True)
    assert lab.job("train").shape.priority == 10
    for priority in 11, "urgent":
        lab.by("ann").send(
            [job("next", priority=priority), {"type": "workload.updated", "workload": "train", "priority": priority}]
        )
        assert all("above 10, the max_priority of default" in receipt["error"] for receipt in lab.receipts)
    lab.by("eve").publish(type="workload.updated", workload="ann/train", priority="urgent")
    lab.by("ann").publish(type="workload.updated", workload="train", priority=20)
    assert lab.job("train").shape.priority == 20


def test_only_an_admin_raises_a_limit_past_max_time(lab):
    def update(user, time):
        lab.by(user).publish(type="workload.updated", workload="ann/train", time=time, force=True)
        return refusal(lab)

    lab.publish(type="quotas.applied", queues={"default": {"max_time": "4h"}})
    lab.by("ann").submit("train", time="5h")
    assert "Only an admin can give more" in refusal(lab)
    lab.by("ann").submit("train")
    assert "Only an admin can give more" in update("ann", "+1h")
    assert (update("eve", "8h"), update("ann", "6h")) == ("", "")
    assert "max_time" in update("ann", "7h")


def test_on_a_personal_cluster_everyone_is_an_admin_but_max_time_holds_until_forced():
    story = Story(n1={"cpu": 1})
    story.publish(type="quotas.applied", queues={"default": {"users": ["ann"], "max_priority": 0, "max_time": "1h"}})
    assert story.receipt["notices"][0].endswith("these do nothing: users, max_priority.")
    story.submit("train", user="bob", priority=9, time="2h")
    assert "above the 1h" in refusal(story) and story.events[0]["sender"] == "bob"
    story.submit("train", user="bob", priority=9)
    assert "owner" not in story.events[0] and "owner" not in story.orders["n1"][0]
    story.publish(type="workload.updated", workload="train", user="bob", time="2h")
    assert "--force" in refusal(story)
    story.publish(type="workload.updated", workload="train", user="bob", time="2h", force=True)
    assert not refusal(story)
    story.publish(type="user.identified", name="bob")
    assert "personal" in refusal(story)


def test_a_dry_run_gives_the_verdict_that_its_caller_would_get(lab):
    lab.publish(type="quotas.applied", queues={"default": {"users": ["ann"]}})
    assert "may not submit" in dry_run(lab.cluster, [job("train", user="ann")], account="bob")["receipts"][0]["error"]


@pytest.mark.parametrize("field", ["env", "inherited_env"])
@pytest.mark.parametrize(
    "variables",
    [
        {"KEY=hunter2": "x"},
        {"KEY=hunter2": None},
        {"KEY": "hunter2\0"},
        {"KEY": ["hunter2"]},
        ["KEY=hunter2"],
        "hunter2",
    ],
)
def test_a_rejection_quotes_no_value_of_an_environment(lab, field, variables):
    lab.by("ann").submit("train", **{field: variables})
    assert refusal(lab).startswith(field) and "hunter2" not in str(lab.events)


def test_only_an_admin_lifts_an_admin_s_hold(lab):
    lab.by("ann").submit("train", held=True)
    lab.by("eve").publish(type="workload.updated", workload="ann/train", held=True)
    for change in {"held": True}, {"held": True, "owner_may_release": True}, {"priority": -1}:
        lab.by("ann").publish(type="workload.updated", workload="train", **change)
        lab.by("ann").publish(type="workload.updated", workload="train", held=False)
        assert refusal(lab) == "train is held by an admin, and only an admin can release it. Ask @staff or root."
    assert "An admin holds it" in str(explain(lab.cluster, lab.job("train").id))
    lab.by("root").publish(type="workload.updated", workload="ann/train", held=False)
    assert lab.job("train").grants


@pytest.mark.parametrize("holder, more", [("ann", {}), ("eve", {"owner_may_release": True})])
def test_an_owner_lifts_their_own_hold_and_one_that_an_admin_left_to_them(lab, holder, more):
    lab.by("ann").submit("train", begin="in 1h")
    for held in True, False:
        lab.by("eve").publish(type="workload.updated", workload="ann/train", held=held)
    lab.by(holder).publish(type="workload.updated", workload="ann/train", held=True, **more)
    lab.by("ann").publish(type="workload.updated", workload="train", held=False)
    assert not refusal(lab) and not lab.job("train").on_hold
