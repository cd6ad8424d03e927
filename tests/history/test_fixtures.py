"""What earlier versions wrote must still open. Mend the code when these fail, and never the fixtures."""

import json
from pathlib import Path

import pytest

from cohortq.events.log import FORMAT
from cohortq.projections import snapshot
from cohortq.projections.cluster import Cluster
from cohortq.projections.fold import fold
from cohortq.services.replay import verify
from cohortq.workers.history import Export, LiveHistory
from tests.history.logs import append, portrait

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def folder(request):
    return FIXTURES / f"format-{request.param}"


@pytest.fixture
def events(folder):
    return list(Export(folder / "log.jsonl").events())


def test_an_old_log_verifies(events):
    assert verify(Cluster(), events).difference is None


def test_an_old_snapshot_holds_the_state_that_its_log_folds_to(folder, events):
    state, position = snapshot.load((folder / "latest.snapshot").read_bytes())
    assert portrait(state) == portrait(fold(events[: position.seq]))


def test_an_old_archive_reads_on_into_redis(folder, events, fake_link, monkeypatch):
    monkeypatch.setenv("COHORTQ_ARCHIVE", str(folder / "archive"))
    stored, server, keys = json.loads((folder / "redis.json").read_text()), fake_link.redis, fake_link.keys
    server.hset(keys("history"), "snapshot", (folder / "latest.snapshot").read_bytes(), stored["marks"])
    for listing in ("snapshots", "segments"):
        server.zadd(keys("history", listing), stored[listing])
    append(fake_link, events[int(stored["marks"]["archived_seq"]) - 1 :])

    assert list(LiveHistory(fake_link).events()) == events
    assert portrait(LiveHistory(fake_link).state_at().cluster) == portrait(fold(events))
