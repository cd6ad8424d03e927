"""Large values, a full Redis, and connections that are slow or silent. None of them stops other work."""

import marshal
import os
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from cohortq import Client, Refused, TaskFailed
from cohortq.workers.access.calls.storage import payload_key
from cohortq.workers.access.values.references import LARGE_BYTES
from cohortq.workers.scheduler.inbox import TERMS_TO_FAIL
from tests.harness import PATIENCE_S, eventually, waiting_for
from tests.workers.node.relay import Relay

MB = 1 << 20
LEAST_LIMITS = {"proto_max_bulk_len": "1mb", "client_query_buffer_limit": "1mb"}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def client_of(url, stack):
    client = Client(url)
    stack.callback(client.shutdown, wait=False, cancel_futures=True)
    return client


def test_values_above_the_servers_limits_pass_between_machines(make_server, make_cluster, stack, tmp_path):
    server = make_server(**LEAST_LIMITS)
    cluster, value = make_cluster(url=server.url, env={"COHORTQ_VALUES": str(tmp_path)}), os.urandom(5 * MB)
    client = client_of(server.url, stack)

    assert client.submit(bytes, value).result(PATIENCE_S) == value
    edges = [value[: LARGE_BYTES + extra] for extra in range(-160, 40, 20)]
    assert list(client.map(bytes, edges, timeout=PATIENCE_S)) == edges
    assert list(map(len, client.map(bytes, [100_000] * 24, timeout=PATIENCE_S))) == [100_000] * 24
    with pytest.raises(KeyError) as raised:
        client.submit({}.__getitem__, value).result(PATIENCE_S)
    assert raised.value.args == (value,)

    actor = client.actor(list, [value])
    calls = [actor.append(each) for each in (b"a", value[::-1], b"b", *edges)]
    assert actor.copy().result(PATIENCE_S) == [value, b"a", value[::-1], b"b", *edges]
    assert all(call.done() for call in calls)

    with pytest.raises(Refused, match="proto-max-bulk-len"):
        client.publish({"type": "workload.submitted", "command": ["x" * 100_000] * 20})
    with pytest.raises(Refused, match="proto-max-bulk-len"):
        cluster.submit(*["x" * 100_000] * 20)
    assert client.submit(abs, -1).result(PATIENCE_S) == 1
    assert len(cluster.events("term.started")) == 1


def test_small_calls_go_on_while_a_large_value_is_on_its_way(server, make_cluster, stack, tmp_path):
    relay, cluster = (
        stack.enter_context(Relay(server.socket)),
        make_cluster(nodes=0, env={"COHORTQ_VALUES": str(tmp_path)}),
    )
    cluster.start_node("n1", "cpu=2", "--url", relay.url)
    near, far = client_of(server.url, stack), client_of(relay.url, stack)
    transfers = [
        (far, len, bytes(MB), MB),  # From a client.
        (near, len, bytes(MB), MB),  # To a node.
        (near, bytes, MB, bytes(MB)),  # From a node.
    ]
    for client, function, argument, result in transfers:
        relay.held.clear()
        relay.flowing.clear()
        large = stack.enter_context(ThreadPoolExecutor()).submit(client.submit(function, argument).result, PATIENCE_S)
        assert relay.held.wait(PATIENCE_S)
        assert client.submit(abs, -1).result(PATIENCE_S) == 1 and not large.done()
        relay.flowing.set()
        assert large.result(PATIENCE_S) == result


def test_large_arguments_are_sent_before_their_sender_ends(cluster, stack, tmp_path):
    def send_and_return(handle):
        handle.append(bytes(20 * MB))
        handle.append(b"last")

    client = client_of(cluster.url, stack)
    actor = client.actor(list)
    client.submit(send_and_return, actor).result(PATIENCE_S)
    assert (actor.pop().result(PATIENCE_S), len(actor.pop().result(PATIENCE_S))) == (b"last", 20 * MB)

    with Client(cluster.url) as leaving:
        call = leaving.options(detached=True, name="left").submit((tmp_path / "out").write_bytes, bytes(20 * MB))
    assert cluster.outcome(call.job) == "succeeded" and (tmp_path / "out").stat().st_size == 20 * MB


def test_a_long_payload_that_is_one_string_as_the_last_release_wrote_it_still_loads(make_cluster, stack):
    cluster, value = make_cluster(nodes=0), os.urandom(MB)
    call = client_of(cluster.url, stack).submit(zlib.crc32, b"")
    payload = cluster.await_event("workload.submitted", workload=call.job)["program"]["payload"]
    as_released = marshal.dumps([(pickle.dumps(zlib.crc32), pickle.dumps(((value,), {})))])
    cluster.link.redis.set(payload_key(cluster.link.keys, payload), as_released)
    cluster.start_node("n1")
    assert call.result(PATIENCE_S) == zlib.crc32(value)


def test_large_values_take_no_room_in_redis(server, cluster, stack):
    client = client_of(cluster.url, stack)
    server.link.redis.config_set("maxmemory", server.link.redis.info()["used_memory"] + 4 * MB)
    actor = client.options(detached=True, name="kept").actor(bytearray, bytes(8 * MB))
    actor.extend(client.submit(bytes, bytes(8 * MB)).result(PATIENCE_S))
    assert len(actor.copy().result(PATIENCE_S)) == 16 * MB


def test_a_full_redis_takes_reports_and_the_requests_that_add_no_work(make_cluster, stack, tmp_path):
    def once_told(size, path=tmp_path / "go"):
        import time

        while not path.exists():
            time.sleep(0.05)
        return bytes(size)

    cluster = make_cluster(resources="cpu=4")
    client = client_of(cluster.url, stack)
    finishing = cluster.submit(*waiting_for(tmp_path / "go"))
    small, bulky = client.submit(once_told, 10), client.options(name="bulky").submit(once_told, 100_000)
    actor = client.actor(list)
    client.group([{"cpu": 1}])
    assert actor.copy().result(PATIENCE_S) == []
    first, second = (cluster.submit("true", held=True) for _ in range(2))
    for job in finishing, small.job, bulky.job:
        cluster.await_event("task.started", workload=job)
    cluster.cli("show", second)  # So that the views hold it.
    cluster.link.redis.config_set("maxmemory", 1)

    (tmp_path / "go").touch()
    assert cluster.outcome(finishing) == "succeeded" and small.result(PATIENCE_S) == bytes(10)
    with pytest.raises(TaskFailed, match="out of memory"):
        bulky.result(PATIENCE_S)
    with pytest.raises(Refused, match="out of memory"):
        client.submit(abs, -1).result(PATIENCE_S)
    assert "events behind" in (listed := cluster.cli("list")).stderr and first in listed.stdout
    cluster.cli("hold", first)
    cluster.cli("cancel", first)
    client.publish({"type": "workload.cancelled", "workload": second, "force": True})
    assert cluster.outcome(first) == cluster.outcome(second) == "cancelled"
    client.kill(actor)
    cluster.cli("drain", "n1")
    client.shutdown()
    cluster.await_event("client.left")


def test_an_entry_whose_commit_keeps_failing_is_rejected_and_those_around_it_are_served(make_server, make_cluster):
    server = make_server(**LEAST_LIMITS)
    cluster = make_cluster(url=server.url, nodes=0, schedulers=0, projector=False)
    server.link.redis.config_set("proto-max-bulk-len", "8mb", "client-query-buffer-limit", "8mb")
    for name, words in ("before", 1), ("poison", 20), ("after", 1):
        command = ",".join(['"' + "x" * 100_000 + '"'] * words)
        event = f'{{"type":"workload.submitted","name":"{name}","command":[{command}]}}'
        server.link.redis.xadd(server.link.keys.inbox, {"event": event})
    server.link.redis.config_set("proto-max-bulk-len", "1mb", "client-query-buffer-limit", "1mb")

    cluster.start_scheduler()

    cluster.await_event("workload.submitted", name="after")
    assert [event["name"] for event in cluster.events("workload.submitted")] == ["before", "after"]
    [rejection] = cluster.events("event.rejected")
    assert f"failed {TERMS_TO_FAIL} times" in rejection["reason"]


def test_a_node_replaces_connections_that_go_silent_and_is_never_declared_dead(server, make_cluster, stack, tmp_path):
    relay, cluster = stack.enter_context(Relay(server.socket)), make_cluster(nodes=0, projector=False)
    cluster.start_node("n1", "cpu=2", "--url", relay.url)
    running = cluster.submit(*waiting_for(tmp_path / "go"))
    cluster.await_event("task.started", workload=running)
    beats = stack.enter_context(server.link.redis.pubsub(ignore_subscribe_messages=True))

    relay.silence()
    beats.subscribe(server.link.keys.heartbeats)
    (tmp_path / "go").touch()

    assert cluster.outcome(running) == cluster.outcome(cluster.submit("true")) == "succeeded"
    eventually(beats.get_message)
    assert not cluster.events("node.lost") and len(cluster.events("node.joined")) == 1
