import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cohortq import Refused, TaskFailed


def test_work_runs_in_its_bundle_even_if_submitted_before_the_group_is_ready(client):
    group = client.group([{"cpu": 2}, {"cpu": 2}], strategy="STRICT_SPREAD")
    calls = [client.options(group=group, bundle=n).submit(os.getenv, "COHORTQ_NODE") for n in (0, 1)]
    assert group.ready(60)
    assert {call.result(60) for call in calls} == {"n1", "n2"}


def test_a_group_that_waits_says_why_and_is_ready_once_another_is_removed(client):
    first = client.group([{"cpu": 2}, {"cpu": 2}])
    first.ready(60)
    second = client.group([{"cpu": 2}])
    assert second.id
    with pytest.raises(TimeoutError, match="cpu"):
        second.ready(0.05)
    first.remove()
    assert second.ready(60)


def test_threads_that_wait_for_different_groups_each_hear_of_their_own(client):
    first, second, third = (client.group([{"cpu": 2}, {"cpu": 2}]) for _ in range(3))
    first.ready(60)
    with ThreadPoolExecutor() as threads:
        for_second, for_third = threads.submit(second.ready, 60), threads.submit(third.ready, 60)
        third.remove()
        assert isinstance(for_third.exception(30), TaskFailed)
        assert not for_second.done()
        first.remove()
        assert for_second.result(30)


def test_removing_a_group_fails_its_work(client):
    with client.group([{"cpu": 1}]) as group:
        call = client.options(group=group).submit(time.sleep, 600)
        assert call.job
    with pytest.raises(TaskFailed, match="group"):
        call.result(60)
    with pytest.raises(TaskFailed, match="removed"):
        group.ready(60)


def test_a_refused_group_fails_its_work_with_the_reason(client):
    group = client.group([{"cpu": 1}], queue="nowhere")
    call = client.options(group=group).submit(abs, 1)
    for wait in group.ready, call.result:
        with pytest.raises(Refused, match="nowhere"):
            wait(60)


def test_groups_can_be_removed_before_their_ids_are_known(client):
    removals = [client.group([{"cpu": 1}]).remove() for _ in range(300)]
    assert [removal.result(60) for removal in removals] == [None] * 300
    assert client.group([{"cpu": 2}, {"cpu": 2}]).ready(60)


def test_another_client_finds_a_detached_group_by_name(connect):
    with connect() as first:
        first.group([{"cpu": 1}], name="ours", detached=True)
    second = connect()
    with second.get_group("ours") as group:
        assert group.ready(60)
        assert second.options(group="ours").submit(abs, -1).result(60) == 1
