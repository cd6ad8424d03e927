"""A real scheduler, and nodes and clients that are only their messages and heartbeats."""

import signal

import orjson
import pytest

from cohortq.events.orders import NODE_PROTOCOL
from cohortq.events.transport.streams import Sender
from cohortq.workers.access.presence import Presence
from tests.harness import eventually


@pytest.fixture
def scheduled(make_cluster):
    return make_cluster(nodes=0, projector=False, env={"COHORTQ_NODE_TIMEOUT": "3"})


def join(link, name):
    sender = Sender(link, "node-")
    sender.ask([{"type": "node.joined", "node": name, "resources": {"cpu": 1}, "protocol": NODE_PROTOCOL}])
    return sender.id


def orders(link, incarnation):
    entries = link.redis.xrange(link.keys.orders(incarnation))
    return [order["order"] for _, fields in entries for order in orjson.loads(fields[b"orders"])]


def test_a_silent_node_is_lost_and_can_return_while_one_that_beats_outlives_a_paused_leader(scheduled):
    link = scheduled.link
    with Presence(link, "beating", join(link, "beating")):
        silent = join(link, "silent")
        scheduled.schedulers[0].send_signal(signal.SIGSTOP)
        eventually(lambda: not link.redis.exists(link.keys("leader")))
        scheduled.schedulers[0].send_signal(signal.SIGCONT)
        scheduled.await_event("node.lost", node="silent")
        assert not scheduled.events("node.lost", node="beating")
    assert link.redis.ttl(link.keys.orders(silent)) > 0
    with Presence(link, "silent", silent):
        scheduled.await_event("node.reachable", node="silent")
    assert orders(link, silent) == ["welcome", "welcome"]
    assert link.redis.ttl(link.keys.orders(silent)) == -1


def test_a_heartbeat_from_an_incarnation_that_the_log_does_not_know_is_dismissed(scheduled):
    with Presence(scheduled.link, "ghost", "node-ghost"):
        assert eventually(lambda: orders(scheduled.link, "node-ghost"))[0] == "dismissed"
    assert [event["type"] for event in scheduled.events()] == ["term.started"]


def test_a_client_has_left_only_when_it_is_absent(scheduled):
    link = scheduled.link
    with Presence(link, "client-busy"):
        for client in ("client-busy", "client-killed"):
            group = scheduled.submit(reserve=True, bundles=[{"cpu": 1}], client=client)
        assert scheduled.outcome(group)
        assert [event["client"] for event in scheduled.events("client.left")] == ["client-killed"]


def test_a_deadline_is_logged_when_it_comes(scheduled):
    assert scheduled.outcome(scheduled.submit(external=True, time=0.3)) == "failed"
    [submitted], [reached] = scheduled.events("workload.submitted"), scheduled.events("deadline.reached")
    assert reached["time"] >= submitted["time"] + 0.3
