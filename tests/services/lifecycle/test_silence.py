"""Nodes that fall silent, come back, or get a new worker."""

import pytest

from cohortq.events.codec import Position
from cohortq.events.orders import NODE_PROTOCOL, NODE_SENDER
from cohortq.projections import snapshot
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.projection import Projection
from cohortq.services.explain.explain import explain, summary
from cohortq.services.lifecycle.protocol import cordons_of_other_versions
from cohortq.services.lifecycle.silence import facts_of_silence
from cohortq.services.replay.verify import verify
from cohortq.services.replay.whatif import Overrides, what_if
from tests.logs import portrait, read_back
from tests.services.stories import Story


class Lab(Story):
    """Every pass is also checked to survive a snapshot, and is kept in `log`."""

    def __init__(self, queues=None, **nodes):
        self.log, self.workers = [], {}
        super().__init__(queues)
        for name, resources in nodes.items():
            self.join(name, resources)

    def _pass(self, *messages, facts=()):
        outputs = super()._pass(*messages, facts=facts)
        self.log += outputs.events
        copy = snapshot.load(snapshot.dump(self.cluster, Position(self.cluster.seq, 0))).cluster
        assert portrait(copy) == portrait(self.cluster)
        return outputs

    def report(self, name, /, **event):
        super().report(self.workers[name], **event)

    def join(self, name, resources, boot="first", found=()):
        self.workers[name] = f"{name}-{len(self.log)}"
        self.report(name, type="node.joined", node=name, resources=resources, boot=boot, found=list(found))

    def orders_to(self, node):
        return self.orders.get(self.workers[node], [])

    def task(self, name, **rank):
        return {"grant": self.grant(name).id, "workload": self.job(name).id, "index": 0, **rank}

    def start(self, name, **fields):
        self.submit(name, **fields)
        self.tell(self.task(name), "task.started", self.grant(name).placements[0].node.name)
        return self.task(name)

    def start_gang(self, name, **fields):
        self.submit(name, replicas=2, strategy="STRICT_SPREAD", **fields)
        for node in ("n1", "n2"):
            self.prepare(name, node)
        ranks = {placement.node.name: rank for rank, placement in enumerate(self.grant(name).placements)}
        for node, rank in ranks.items():
            self.tell(self.task(name), "task.started", node, rank=rank)
        return ranks

    def tell(self, task, what, node="n1", **fields):
        self.report(node, type=what, grant=task["grant"], workload=task["workload"], indexes=[task["index"]], **fields)

    def sweep(self, unheard=(), heard=()):
        unheard, heard = ([NODE_SENDER + self.workers[name] for name in names] for names in (unheard, heard))
        self._pass(facts=facts_of_silence(self.cluster, self.now, unheard, heard))

    def fall_silent(self, node="n1", at=0):
        self.now = at + 10
        self.sweep(unheard=[node])

    def state(self, node="n1"):
        return self.cluster.nodes.by_name[node].state

    def record(self, name):
        views = Projection()
        for event in self.log:
            views.apply(event)
            views.workloads(summary)
        return next(record for record in views.workloads(summary) if record["name"] == name)


@pytest.fixture
def lab():
    lab = Lab(n1={"cpu": 2, "gpu": 1})
    yield lab
    assert verify(Cluster(), read_back(lab.log)).difference is None


@pytest.mark.parametrize(
    ("ran_s", "fields", "patience_s"),
    [
        (30, {}, 30),
        (259_200, {}, 600),
        (1, {"restarts": 0}, 600),
        (1, {"lost_after": "2h"}, 7200),
        (900, {"lost_after": "15s", "restarts": 0}, 15),
    ],
)
def test_a_task_is_lost_only_when_its_patience_ends(lab, ran_s, fields, patience_s):
    lab.submit("job", **fields)
    least_s, most_s = lab.orders_to("n1")[0]["patience_s"]
    assert min(max(ran_s, least_s), most_s) == patience_s  # So its guard gives up when the scheduler does.
    lab.fall_silent(at=ran_s)
    assert [event["until"] for event in lab.logged("grant.awaited")] == [ran_s + patience_s]
    lab.sweep()
    assert lab.state() == "unreachable"

    lab.reach_deadline()
    assert (lab.now, lab.logged("task.finished")[0]["ending"]) == (ran_s + patience_s, "lost")
    lab.sweep()
    assert lab.state() == "dead"


def test_short_work_and_groups_are_lost_at_the_node_timeout(lab):
    lab.submit("group", reserve=True, bundles=[{"cpu": 1}])
    lab.prepare("group", "n1")
    lab.now = 1000
    lab.start("short")
    lab.fall_silent(at=1005)
    assert not lab.logged("grant.awaited")
    assert lab.logged("bundle.returned")
    assert lab.job("short").attempts_of(0).restarts == 1


def test_an_unreachable_node_gets_no_work_and_keeps_what_it_has(lab):
    long = lab.start("long")
    lab.fall_silent(at=100)
    lab.submit("next")
    assert not lab.job("next").granted
    assert "n1 is unreachable" in explain(lab.cluster, long["workload"])["text"]
    assert "n1 is unreachable" in lab.record("long")["waits"]["text"]

    lab.sweep(heard=["n1"])
    assert lab.orders_to("n1")[0] == {"order": "welcome", "keep": [long["grant"]]}
    assert lab.job("next").granted
    assert lab.cluster.next_deadline() is None
    assert "waits" not in lab.record("long")


def test_why_and_update_say_that_a_node_is_unreachable(lab):
    lab.start("long", time="1h")
    lab.fall_silent(at=100)
    lab.submit("pinned", affinity={"node": "n1"})
    assert "n1, which is unreachable" in explain(lab.cluster, lab.job("pinned").id)["text"]
    lab.publish(type="workload.updated", workload="long", time="2h")
    assert lab.receipt["notices"][-1] == "The old limit holds on n1 while unreachable."


def test_the_outcome_of_a_lost_task_counts_if_it_has_not_started_again(lab):
    task = lab.start("short", resources={"gpu": 1}, time="1h")
    lab.fall_silent(at=1)
    lab.sweep()
    assert (lab.state(), lab.record("short")["state"]) == ("dead", "pending")

    lab.tell(task, "task.finished", exit_code=0)
    assert lab.outcome("short") == "succeeded"
    assert [(run["attempt"], run["exit_code"]) for run in lab.record("short")["ended_runs"]] == [(1, 0)]


def test_a_snapshot_keeps_all_dead_nodes_that_were_spared_for_their_maintenance(monkeypatch):
    monkeypatch.setattr("cohortq.projections.state.node_index.DEAD_NODES_KEPT", 1)
    lab = Lab(n1={"cpu": 1}, n2={"cpu": 1})
    for name in "n1", "n2":
        lab.publish(type="node.cordoned", node=name, **{"for": 60})
        lab.kill(name)
    lab.reach_deadline()
    assert [*lab.cluster.nodes.by_name] == ["n1", "n2"]


def test_a_reinstated_task_has_spent_nothing_and_keeps_its_gpu_and_its_clock(lab):
    task = lab.start("short", resources={"gpu": 1}, time="1h", restarts=1)
    lab.submit("rival", resources={"gpu": 1}, priority=9)
    lab.fall_silent(at=1)
    lab.sweep(heard=["n1"])
    assert (lab.grant("short").id, lab.grant("short").ends_at) == (task["grant"], 3600)
    assert not lab.job("short").attempt_counts
    assert not lab.job("rival").granted


def test_a_reinstated_task_still_lends_to_the_actors_that_it_waits_for():
    lab = Lab({"default": {"quota": {"cpu": 1}}}, n1={"cpu": 1}, n2={"cpu": 1})
    python = {"type": "workload.submitted", "payload": "p", "context": "c"}
    task = lab.start("asker", affinity={"node": "n1"})
    for name in "server", "gone":
        lab.publish(**python, name=name, actor=True, affinity={"node": "n2"}, held=name == "gone")
        lab.publish(type="actor.awaited", workload=name, client="c", caller=[task["workload"], 0])
    lab.fall_silent(at=1)
    lab.publish(type="workload.cancelled", workload="gone")
    lab.sweep(heard=["n1"])
    lab.publish(**python, name="helper", caller=[lab.job("server").id, 0])
    assert task["grant"] in lab.grant("helper").borrowed
    assert verify(Cluster(), read_back(lab.log)).difference is None


def test_what_if_counts_the_time_that_a_task_ran_after_it_was_reinstated(lab):
    task = lab.start("short")
    lab.fall_silent(at=1)
    lab.sweep(heard=["n1"])
    lab.now = 100
    lab.tell(task, "task.finished", exit_code=0)
    happened = what_if(Cluster(), read_back(lab.log), Overrides())["happened"]
    assert (happened["makespan_s"], happened["queues"]["default"]["utilisation"]) == (100, {"cpu": 0.5})


def test_a_task_that_started_elsewhere_is_not_kept_and_its_late_report_is_dropped(lab):
    task = lab.start("short")
    lab.join("n2", {"cpu": 1})
    lab.fall_silent(at=1)
    lab.tell(task, "task.finished", exit_code=0)
    assert lab.orders_to("n1") == [{"order": "welcome", "keep": []}]
    assert lab.grant("short").placements[0].node.name == "n2"


def test_a_task_whose_quota_was_taken_meanwhile_is_not_reinstated():
    lab = Lab({"lab": {"quota": {"cpu": 1}}}, n1={"cpu": 1})
    lab.join("n2", {"cpu": 1})
    lab.start("pinned", queue="lab", affinity={"node": "n1"})
    lab.submit("other", queue="lab")
    lab.fall_silent(at=1)
    lab.sweep(heard=["n1"])
    assert (lab.job("pinned").granted, lab.job("other").granted) == (0, 1)


def test_work_that_is_cancelled_or_drained_is_not_waited_for(lab):
    lab.start("cancelled")
    lab.start("drained")
    lab.fall_silent(at=500)
    lab.publish(type="workload.cancelled", workload="cancelled")
    lab.publish(type="node.cordoned", node="n1", drain=True)
    lab.reach_deadline()
    assert (lab.now, lab.cluster.grants, lab.job("drained").attempts_of(0).restarts) == (510, {}, 0)


def test_a_lease_with_only_cancelled_tasks_left_is_not_waited_for():
    lab = Lab(n1={"cpu": 1})
    lab.submit("sweep", array="0-999")
    lab.finish("sweep", seconds=0.001)
    lease = lab.grant("sweep")
    _, *later = lease.indexes_by_workload()[lease.workload]
    lab.publish(type="workload.cancelled", workload="sweep", indexes=later)
    lab.finish("sweep")
    assert set(lease.tasks.values()) == {"void"}

    lab.fall_silent(at=1)
    assert not lab.cluster.grants


@pytest.mark.parametrize("ran", [False, True])
def test_pinned_work_outlasts_a_short_stall_and_fails_after_a_long_one(lab, ran):
    if ran:
        lab.start("pinned", affinity={"node": "n1"})
    lab.submit("next", affinity={"node": "n1"}, held=True)
    lab.fall_silent(at=1)
    lab.publish(type="workload.updated", workload="next", held=False)
    lab.now = 30
    lab.sweep()
    assert (lab.state(), lab.cluster.ended) == ("unreachable", {})
    lab.now = 31
    lab.sweep()
    assert (lab.state(), lab.cluster.workloads, lab.outcome("next")) == ("dead", {}, "failed")


def test_a_new_term_gives_a_silent_node_time_to_be_heard(lab):
    lab.start("long")
    lab.fall_silent(at=30)
    lab.now = 5000
    lab.fact(type="term.started", format=2, rules=2, scheduler="next", node_timeout_s=20)
    assert lab.cluster.next_deadline() == 5020


def test_a_gang_awaits_each_of_its_silent_nodes(lab):
    lab.join("n2", {"cpu": 1})
    lab.start_gang("gang")
    lab.fall_silent("n1", at=100)
    lab.fall_silent("n2", at=150)
    assert lab.cluster.next_deadline() == 200
    lab.sweep(heard=["n1"])
    assert lab.cluster.next_deadline() == 300
    lab.reach_deadline()
    assert lab.orders_to("n1") == [{"order": "stop", "grant": lab.grant("gang").id}]


def test_the_time_that_a_new_term_gives_a_gang_holds_when_only_one_of_its_nodes_is_heard(lab):
    lab.join("n2", {"cpu": 1})
    lab.start_gang("gang")
    lab.fall_silent("n1", at=100)
    lab.fall_silent("n2", at=100)
    lab.now = 5000
    lab.fact(type="term.started", format=2, rules=2, scheduler="next", node_timeout_s=10)
    lab.sweep(heard=["n1"])
    assert (lab.grant("gang").ranks, lab.cluster.next_deadline()) == ({0, 1}, 5010)


def test_a_lost_rank_is_not_kept_while_the_rest_of_its_gang_exits(lab):
    lab.join("n2", {"cpu": 1})
    lab.start_gang("gang")
    lab.fall_silent("n1", at=1)
    lab.sweep(heard=["n1"])
    assert lab.grant("gang").stopped
    assert lab.orders_to("n1") == [{"order": "welcome", "keep": []}]


def start_group(lab):
    lab.join("n2", {"cpu": 1})
    lab.submit("group", reserve=True, replicas=2, strategy="STRICT_SPREAD", lost_after=100)
    for node in ("n1", "n2"):
        lab.prepare("group", node)
    return lab.grant("group")


def test_each_node_of_a_group_has_the_whole_patience(lab):
    group = start_group(lab)
    lab.fall_silent("n1", at=0)
    lab.fall_silent("n2", at=50)
    lab.reach_deadline()
    assert [placement.node.name for placement in group.placements if placement] == ["n2"]
    assert (lab.now, group.awaited_until) == (100, 150)


def test_a_group_no_longer_awaits_a_node_on_which_it_has_lost_its_bundle(lab):
    group = start_group(lab)
    lab.fall_silent("n1", at=0)
    lab.join("n1", {"cpu": 2}, boot="second")
    assert group.awaited_until is None


def test_a_new_worker_keeps_what_it_found_and_what_never_began_costs_nothing(lab):
    lab.join("n1", {"cpu": 4, "gpu": 1})
    found = lab.start("found", resources={"gpu": 1}, restarts=0)
    lab.start("vanished")
    lab.submit("unbegun", restarts=0)
    lab.submit("wants the gpu", resources={"gpu": 1})
    lab.fall_silent(at=60)

    lab.join("n1", {"cpu": 4, "gpu": 1}, found=[found])
    assert (lab.state(), lab.task("found")) == ("ready", found)
    assert lab.job("vanished").attempts_of(0).restarts == 1
    assert (lab.job("unbegun").granted, lab.job("unbegun").attempts_of(0).attempts) == (1, 0)
    assert not lab.job("wants the gpu").granted
    lab.tell(found, "task.finished", exit_code=7)
    assert lab.logged("workload.ended")[0]["exit_code"] == 7


def test_a_new_worker_adopts_a_rank_and_is_told_again_what_to_stop(lab):
    lab.join("n2", {"cpu": 1})
    ranks = lab.start_gang("gang")
    drained = lab.start("drained")
    rank = lab.task("gang", rank=ranks["n1"])
    lab.join("n1", {"cpu": 2}, found=[rank, drained])
    assert lab.grant("gang").ranks == {0, 1}

    lab.publish(type="node.cordoned", node="n1", drain=True)
    lab.join("n1", {"cpu": 2}, found=[rank, drained])
    assert {"order": "stop", "grant": drained["grant"], "warn": True} in lab.orders_to("n1")
    assert lab.state() == "cordoned"


def test_after_a_reboot_nothing_is_taken_for_never_begun(lab):
    lab.submit("once", restarts=0)
    lab.join("n1", {"cpu": 2}, boot="second")
    assert lab.outcome("once") == "failed"


def test_workers_of_another_protocol_are_refused_or_cordoned_with_what_to_upgrade(lab):
    lab.send([{"type": "node.joined", "node": "old", "resources": {}}], NODE_SENDER + "old")
    assert "Upgrade the worker's" in lab.receipt["error"]
    lab.send([{"type": "node.joined", "protocol": NODE_PROTOCOL + 1, "novelty": 1}], NODE_SENDER + "new")
    assert "Upgrade the scheduler's" in lab.receipt["error"]

    lab.fact(type="node.joined", node="old", incarnation="node-old", address="", capacity={}, labels={}, taints=[])
    assert [fact["node"] for fact in cordons_of_other_versions(lab.cluster)] == ["old"]


@pytest.mark.parametrize(
    ("written", "warning"),
    [("USR1@5m", ("USR1", 300)), ("b:sigusr2@90", ("USR2", 90)), ("15@1:00:00", ("TERM", 3600)), ("int", ("INT", 60))],
)
def test_a_warning_signal_travels_with_its_command(lab, written, warning):
    lab.submit("job", signal=written)
    assert tuple(lab.orders_to("n1")[0]["tasks"][0]["program"]["signal"].values()) == warning


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"signal": "KILL@1m"}, "no warning"),
        ({"signal": "USR1@"}, "not a duration"),
        ({"signal": "USR1@2h", "time": "1h"}, "2h before a time limit of 1h"),
        ({"signal": "USR1@1m", "external": True}, "only a command"),
        ({"lost_after": "1m", "external": True}, "no node"),
    ],
)
def test_what_makes_no_sense_is_refused(lab, fields, refusal):
    lab.submit("job", **fields)
    assert refusal in lab.receipt["error"]
