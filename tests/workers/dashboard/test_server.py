"""Who may read the dashboard, and what `/metrics` says."""

from contextlib import closing
from http.client import HTTPConnection
from unittest.mock import ANY, patch

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cohortq.events.errors import DamagedLog
from cohortq.events.moments import When
from cohortq.projections.views.projection import Projection, StoredViews
from cohortq.projections.views.records import UNFINISHED
from cohortq.services.explain.explain import summary
from cohortq.workers.access.history import Export
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.dashboard import source as sources
from cohortq.workers.dashboard.answers import ANSWERS
from cohortq.workers.dashboard.source import ExportSource
from tests.harness import PATIENCE_S
from tests.logs import portrait
from tests.projections.stage import Stage
from tests.workers.dashboard.lab import Dashboard


def get(dashboard, path, method="GET", **headers):
    with closing(HTTPConnection("127.0.0.1", dashboard.port, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, headers={"Authorization": f"Bearer {dashboard.token}", **headers})
        response = connection.getresponse()
        return response.status, response.read().decode()


def metrics(dashboard):
    families = text_string_to_metric_families(get(dashboard, "/metrics")[1])
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@pytest.mark.parametrize("path", ["/", "/metrics", "/api/jobs", "/api/health", "/api/about"])
def test_it_needs_the_token_and_a_right_host_and_only_reads(exported, path):
    assert get(exported, path)[0] == 200
    assert get(exported, f"{path}?token={exported.token}", Authorization="")[0] == 200
    assert get(exported, path, Authorization="")[0] == 401
    assert get(exported, f"{path}?token=%C3%A9")[0] == 401
    assert get(exported, path, Host="other.example")[0] == 400
    assert get(exported, path, "POST")[0] == 405


def test_no_answer_is_given_without_the_token(exported):
    assert {get(exported, f"/api/{name}?job=big-model", Authorization="")[0] for name in ANSWERS} == {401}


def test_it_listens_on_loopback_only(exported):
    sockets = psutil.Process(exported.process.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_wrong_moment_or_job_gets_a_message(exported):
    status, text = get(exported, "/api/jobs?at=teatime")
    assert status == 400 and "not a moment" in text
    assert get(exported, "/api/jobs?at=20270102")[1].endswith("For the date, write 2027-01-02.")
    assert "KEY=VALUE" in get(exported, "/api/jobs?label=atlas")[1]
    assert "must be a number" in get(exported, "/api/timeline?from=nan")[1]
    assert "not an array" in get(exported, "/api/job?job=big-model&task=1")[1]
    assert get(exported, "/api/job?job=nope") == (400, "There is no job named 'nope'.")


def test_a_busy_port_a_missing_file_and_a_short_token_are_refused(exported, cli):
    assert f"Port {exported.port}" in cli.refusal("dashboard", "--port", exported.port)
    assert "nope.jsonl" in cli.refusal("dashboard", "nope.jsonl", "--port", 0)
    assert "16 or more" in cli.refusal("dashboard", env={"COHORTQ_DASHBOARD_TOKEN": "short"})


def test_metrics_count_work_quota_waits_preemptions_and_lag(make_cluster):
    cluster, stage = make_cluster(nodes=0, schedulers=0), Stage()
    stage.join("n1", {"cpu": 4})
    stage.tell("quotas.applied", queues={name: {"cohort": "c", "quota": {"cpu": 2}, "reclaim": True} for name in "ab"})
    stage.submit(queue="a", resources={"cpu": 4})
    stage.tell("node.cordoned", node="n1")
    stage.submit("owner", queue="b")
    stage.wait(30)
    stage.tell("node.uncordoned", node="n1")
    stage.write_to(cluster.link)
    cluster.cli("list")
    dashboard = Dashboard(cluster.cli)
    expected = {
        ("cohortq_pending_jobs", "a"): 1,
        ("cohortq_running_jobs", "b"): 1,
        ("cohortq_quota_used", "default", "b", "cpu"): 1,
        ("cohortq_preemptions_total", "a"): 1,
        ("cohortq_requeues_total", "a"): 1,
        ("cohortq_wait_seconds_bucket", "10.0", "b"): 0,
        ("cohortq_wait_seconds_bucket", "60.0", "b"): 1,
        ("cohortq_wait_seconds_sum", "b"): 30,
        ("cohortq_scheduler_lag_messages",): 0,
        ("cohortq_projector_lag_events",): 0,
    }
    assert expected.items() <= metrics(dashboard).items()

    cluster.projector.kill()
    cluster.projector.wait()
    projected = stage.written.seq
    stage.submit(queue="a")
    stage.write_to(cluster.link)
    assert metrics(dashboard)["cohortq_projector_lag_events",] == stage.written.seq - projected > 0


def test_a_moment_looks_the_same_from_whichever_side_the_slider_comes(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LEAD_IN_EVENTS", 100)
    source = ExportSource(Export(lab.export(tmp_path / "lab.jsonl")))
    source.reading.join()

    def look(seq):
        with source.views(source.moment(str(seq))) as views:
            return views.at, views.ids(UNFINISHED), views.queues(), views.nodes()

    first = look(200)
    assert look(300) != first and look(200) == first
    assert look(150) != first and look(200) == first


def test_an_export_is_read_once_and_then_has_snapshots_for_the_slider(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(Retention, "events_between_snapshots", lambda *_: 50)
    path = lab.export(tmp_path / "lab.jsonl")
    export = Export(path)
    with patch.object(export, "batches", wraps=export.batches) as batches:
        ExportSource(export).reading.join()
    assert batches.call_count == 1
    assert export.snapshot_before(When(seq=200)).position.seq > 100
    assert portrait(export.state_at(When(seq=200)).cluster) == portrait(Export(path).state_at(When(seq=200)).cluster)


def test_an_export_that_no_scheduler_wrote_gets_a_message(tmp_path):
    stage = Stage()
    stage.submit()
    del stage.events[-1]["pass"]
    with pytest.raises(DamagedLog, match="no scheduler wrote"):
        source = ExportSource(Export(stage.export(tmp_path / "log.jsonl")))
        source.reading.join()
        source.latest()


def test_a_dead_nodes_time_and_reason_outlast_the_projector(lab):
    before = lab.projection()
    stored = StoredViews(before.workloads(summary), before.names, before.nodes())
    assert Projection(before.cluster, stored).nodes()[-1]["death"] == {"time": ANY, "reason": "it was killed"}
