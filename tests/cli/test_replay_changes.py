"""`cohortq replay --changes`."""

import json

import pytest
from click.testing import CliRunner

from cohortq.cli.commands.replay import replay
from cohortq.events.errors import Refused
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views import book_changes
from tests.logs import passes, read_back
from tests.projections.stage import Stage
from tests.services.histories import history_of
from tests.services.outages import HistoryWithOutages


@pytest.fixture
def log(tmp_path):
    stage = Stage()
    stage.join("n1", {"cpu": 4, "memory": "8Gi"})
    stage.tell("quotas.applied", queues={"q": {"quota": {"cpu": 2}, "strategy": "StrictFIFO"}})
    stage.submit("first", queue="q", resources={"cpu": 2, "memory": "2Gi"})
    stage.submit("second", queue="q")
    stage.wait(60)
    stage.finish("first")
    return str(stage.export(tmp_path / "log.jsonl"))


def told(*args):
    return CliRunner().invoke(replay, args, catch_exceptions=False).stdout


def test_each_pass_is_printed_as_its_facts_its_decisions_and_its_changes(log):
    text = told(log, "--changes")
    assert "queue q: state none → active, nominal cpu none → 2, strategy Backfill → StrictFIFO\n" in text
    [admission] = [part for part in text.split("\n\n") if part.startswith("Pass 3,")]
    assert [line.split()[0] for line in admission.splitlines()] == [
        *("Pass", "Facts:", "3", "Decisions:", "4", "Changes:", "queue", "node")
    ]
    assert "node n1: free cpu 4 → 2, free memory 8Gi → 6Gi" in admission


def test_moments_choose_whole_passes_and_filters_choose_events(log):
    def shown(*args):
        return [json.loads(line) for line in told(log, "--changes", "--json", *args).splitlines()]

    [admission] = shown("--from", "4", "--until", "3")
    assert [event["seq"] for event in admission["facts"] + admission["decisions"]] == [3, 4]
    [start] = shown("--job", "second", "--type", "workload.admitted", "--from", "@1800000030")
    assert (start["facts"], len(start["decisions"])) == ([], 1)
    used = {"kind": "queue", "name": "q", "field": "used", "resource": "cpu", "flavor": "default"}
    assert used | {"before": 2, "after": 1} in start["changes"]


@pytest.mark.parametrize("args", ["--from 2", "--queue q", "--changes --verify", "--changes --from 999"])
def test_flags_that_would_be_ignored_are_refused(log, args):
    with pytest.raises(Refused):
        told(log, *args.split())


@pytest.mark.parametrize("make_history", [history_of, HistoryWithOutages])
@pytest.mark.parametrize("seed", range(3))
def test_no_change_is_missed_for_looking_only_at_what_a_pass_touches(make_history, seed, monkeypatch):
    def all_changes():
        cluster = Cluster()
        return [book_changes.fold_noting_changes(cluster, each, [True] * len(each)) for each in passes(events)]

    list((history := make_history(seed)).play(40))
    events = read_back(history.virtual.events)
    found = all_changes()
    subjects = {("node", event["node"]) for event in events if "node" in event}
    subjects |= {("queue", name) for name in ("default", *history.queues)}
    monkeypatch.setattr(book_changes, "_touched_by", lambda *_: [book_changes._Subject(*each) for each in subjects])
    assert found == all_changes()
