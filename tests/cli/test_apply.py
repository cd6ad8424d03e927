"""`apply` and `delete` on a live cluster."""

import pytest

from tests.services.stories import Story

QUOTAS = """\
queues:
  research: {cohort: lab, quota: {cpu: 1}}
  product: {cohort: lab, quota: {cpu: 1}}
"""


@pytest.fixture
def cluster(make_cluster, tmp_path):
    (tmp_path / "quotas.yaml").write_text(QUOTAS)
    return make_cluster(nodes=0, projector=False)


def test_apply_and_delete_show_what_changes(cluster):
    cli = cluster.cli
    assert cli("apply", "quotas.yaml").stdout == "queue research: created\nqueue product: created\n"
    assert cli.json("apply", "quotas.yaml") == {"changes": []}
    changed = cli("apply", "-", input=QUOTAS.replace("cpu: 1", "cpu: 3", 1) + "jobs: [{command: [x]}]")
    assert changed.stdout == "queue research: cpu quota 1 → 3\n"
    assert "cohortq submit FILE" in changed.stderr and not cluster.events("workload.submitted")
    assert cli("delete", "ClusterQueue", "product").stdout == "queue product: deleted\n"
    assert "Did you mean 'research'" in cli.refusal("delete", "queue", "reserch")


def test_a_dry_run_lists_what_would_be_admitted_and_preempted_and_logs_nothing(cluster):
    cluster.cli("apply", "quotas.yaml")
    cluster.submit(name="borrower", queue="research", external=True, resources={"cpu": 2})
    cluster.submit(name="owner", queue="product", external=True)
    before = cluster.events()
    reclaiming = "queues: {product: {cohort: lab, quota: {cpu: 1}, reclaim: true}}"
    lines = cluster.cli("apply", "-", "--dry-run", input=reclaiming).stdout.splitlines()
    assert lines[1:] == ["would be admitted: owner", "would be preempted: borrower"]
    assert cluster.events() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("queues:\n  ops:\n    quota: {cpu: lots}\n", "bad.yaml, line 3: queues.ops.quota"),
        ("", "bad.yaml is empty"),
        ("admins: [@wheel]", "text that starts with @ or % needs quotes"),
    ],
)
def test_a_mistake_in_one_file_applies_none_and_starts_no_cluster(cli, text, message):
    (cli.folder / "quotas.yaml").write_text(QUOTAS)
    (cli.folder / "bad.yaml").write_text(text)
    assert message in cli.refusal("apply", "quotas.yaml", "bad.yaml")
    assert not cli.home.exists()


def test_users_and_groups_that_this_machine_lacks_get_a_notice(make_cluster, make_server):
    cluster = make_cluster(nodes=0, projector=False, shared=True, url=make_server(requirepass="secret").link.url)
    rights = 'admins: [root, "@nosuch"]\nrq_user: nosuch\nqueues: {ops: {users: ["@tty", tty]}}'
    assert cluster.cli("apply", "-", input=rights).stderr.splitlines() == [
        "admins: this machine has no Unix group nosuch.",
        'The users of ops: this machine has no Unix user tty. For the group, write "@tty".',
        "rq_user: this machine has no Unix user nosuch.",
    ]


def test_a_limit_for_each_user_on_a_resource_that_no_node_has_gets_a_notice():
    story = Story(n1={"cpu": 1, "licence": 2})
    story.publish(type="quotas.applied", queues={"ops": {"per_user": {"jobs": 4, "licence": 1, "gpu": 2}}})
    assert story.receipt["notices"] == [
        "The per_user limit of ops on jobs holds only for work that asks for that resource, and no node has it."
    ]
