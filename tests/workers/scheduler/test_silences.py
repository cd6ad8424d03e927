"""How long a leader takes a sender to have been silent, on a clock that the test sets."""

from types import SimpleNamespace

import pytest

from cohortq.projections.state.cluster import Cluster
from cohortq.workers.access.health import Progress
from cohortq.workers.scheduler import liveness
from cohortq.workers.scheduler.election import Term
from cohortq.workers.scheduler.liveness import Silences


def listen(silences, seconds, hearing=()):
    for now in seconds:
        silences.hear(hearing, now)
        silent = silences.longer_than(10, ["quiet", "beating"])
    return silent


def test_a_sender_is_silent_only_after_the_whole_timeout():
    silences = Silences()
    assert listen(silences, range(100, 111), ["beating"]) == []
    assert listen(silences, [111], ["beating"]) == ["quiet"]


def test_time_that_the_leader_spent_paused_or_cut_off_is_nobodys_silence():
    silences = Silences()
    listen(silences, range(100, 109))
    assert listen(silences, range(3700, 3711)) == []
    assert listen(silences, [3711]) == ["quiet", "beating"]


@pytest.mark.parametrize(("swept_at", "gone"), [(111, ["quiet"]), (115, [])])
def test_a_leader_that_wakes_before_its_listener_judges_nobody(fake_link, monkeypatch, swept_at, gone):
    watch, cluster = liveness.Watch(Term(fake_link, "a"), 10, Progress()), Cluster()
    cluster.clients["quiet"] = {}
    listen(watch._silences, range(100, 112))
    monkeypatch.setattr(liveness, "time", SimpleNamespace(monotonic=lambda: swept_at))
    assert watch.sweep(cluster, swept_at) == ([{"type": "client.left", "client": each} for each in gone], [])
