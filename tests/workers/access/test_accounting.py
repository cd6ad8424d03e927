"""Totals over a history, wherever it is kept."""

from math import inf

import pytest

from cohortq.events.codec import position_of
from cohortq.projections.fold import fold
from cohortq.projections.state.cluster import Cluster
from cohortq.projections.views.accounting import row_names_by
from cohortq.workers.access.history import Export, LiveHistory
from cohortq.workers.access.history.accounting import tally_usage
from cohortq.workers.access.history.retention import Retention
from cohortq.workers.projector.archiver import Archiver
from tests.harness import ROOT
from tests.logs import append, export, passes, random_log

BY_PROJECT = row_names_by("label:project")


def test_totals_are_the_same_from_an_export_as_from_the_archive_and_its_snapshots(fake_link, tmp_path, monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(tmp_path / "archive"))
    events, state = random_log(3, steps=100), Cluster()
    archiver = Archiver(fake_link, Retention(redis_events=40, archive_s=1e10))
    for logged in passes(events):
        append(fake_link, logged)
        archiver.keep(fold(logged, state), position_of(logged[-1]))
    live, exported = LiveHistory(fake_link), Export(export(tmp_path / "log.jsonl", events))
    assert len(live.catalog.snapshots()) > 3
    for since in (event["time"] for event in events[:: len(events) // 12]):
        edges = [since, since + 30]
        assert tally_usage(live, BY_PROJECT, edges, None) == tally_usage(exported, BY_PROJECT, edges, None)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/format-1/states/mixed-*/*.jsonl.gz")), ids=lambda path: path.parent.name
)
def test_in_a_log_of_the_first_release_the_hours_of_periods_add_up_to_those_of_the_whole(path):
    times = [event["time"] for event in Export(path).events()]
    [whole] = tally_usage(Export(path), row_names_by("queue"), [-inf, inf], None)
    parts = tally_usage(Export(path), row_names_by("queue"), [-inf, *times[::50], inf], None)
    hours = sum(row["cpu_hours"] for row in whole)
    assert hours and sum(row["cpu_hours"] for rows in parts for row in rows) == pytest.approx(hours, 1e-4)
