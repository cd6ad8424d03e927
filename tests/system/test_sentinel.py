"""A primary dies and its replica takes over, while jobs run and commands begin."""

import subprocess
from dataclasses import dataclass

import pytest
import redis

from cohortq import Client
from cohortq.events.transport.connection import Link, connect
from cohortq.events.transport.streams import Sender
from cohortq.events.transport.urls import with_credentials
from tests.harness import (
    PATIENCE_S,
    Cli,
    Server,
    admin_rules_of_manual,
    eventually,
    reserved_port,
    running_sentinel,
    waiting_for,
)

# The tests say when to fail over. Given a short time, a sentinel also takes live servers for down: on a busy machine,
# and after each failover, as it then takes up to a second to connect to the new primary.
NEVER_MS, SOON_MS = 600_000, 100


@dataclass
class Replicated:
    """Two servers, and a sentinel that watches them under the name `main`."""

    primary: Server
    replica: Server
    sentinel: Link
    url: str

    def kill_primary(self):
        """Kill it once the replica has all that it wrote."""
        written = self.primary.link.redis.info()["master_repl_offset"]
        eventually(lambda: self.replica.link.redis.info()["slave_repl_offset"] >= written)
        self.primary.kill()

    def await_primary_taken_for_down(self):
        def is_down_for_good():  # Its silence is counted afresh, once, from the first ping after its death.
            state = self.sentinel.redis.sentinel_master("main")
            return state["is_sdown"] and state["last-ping-sent"] > SOON_MS

        self._take_for_down_after(SOON_MS)
        eventually(is_down_for_good)

    def promote_replica(self):
        def is_promoted():
            if self.sentinel.redis.sentinel_master("main")["port"] == self.replica.options["port"]:
                return True
            self.sentinel.call("SENTINEL", "FAILOVER", "main")  # It is refused while one is under way.
            return False

        self._take_for_down_after(NEVER_MS)
        eventually(is_promoted)

    def _take_for_down_after(self, silence_ms):
        self.sentinel.call("SENTINEL", "SET", "main", "down-after-milliseconds", silence_ms)


@pytest.fixture
def replicated(make_server, tmp_path):
    secured = {"requirepass": "secret", "masterauth": "secret", "repl_diskless_sync_delay": 0}
    primary, replica = (make_server(port=reserved_port(), **secured) for _ in range(2))
    replica.link.redis.replicaof("127.0.0.1", primary.options["port"])
    eventually(lambda: replica.link.redis.info()["master_link_status"] == "up")
    port = reserved_port()
    settings = (
        f"bind 127.0.0.1\nport {port}\nrequirepass secret\n"
        f"sentinel monitor main 127.0.0.1 {primary.options['port']} 2\n"  # Alone, it has no quorum to act by itself.
        f"sentinel auth-pass main secret\nsentinel down-after-milliseconds main {NEVER_MS}\n"
    )
    with running_sentinel(tmp_path, settings):
        sentinel = connect(f"redis://:secret@127.0.0.1:{port}")
        eventually(lambda: [each for each in sentinel.redis.sentinel_slaves("main") if each["flags"] == "slave"])
        yield Replicated(primary, replica, sentinel, f"redis+sentinel://:secret@127.0.0.1:{port}/main")


def test_every_worker_and_client_rides_out_a_failover(replicated, make_cluster, tmp_path, request):
    cluster = make_cluster(url=replicated.url)
    running = cluster.submit(*waiting_for(tmp_path / "go"))
    client = Client(replicated.url)
    request.addfinalizer(client._session.close)
    call, actor = client.submit(subprocess.call, waiting_for(tmp_path / "go")), client.actor(list, "ab")
    assert actor.pop().result(PATIENCE_S) == "b"
    for job in running, call.job:
        cluster.await_event("task.started", workload=job)
    dependent = client.submit(str, call)
    cluster.await_event("workload.submitted", workload=dependent.job)
    replicated.kill_primary()
    (tmp_path / "go").touch()
    replicated.promote_replica()

    assert cluster.outcome(running) == "succeeded"
    assert cluster.cli("run", "--", "echo", "hi").stdout == "hi\n"
    assert [future.result(PATIENCE_S) for future in (call, dependent, actor.pop())] == [0, "0", "a"]
    assert "secret" not in client.submit(subprocess.getoutput, "env").result(PATIENCE_S)
    assert cluster.cli.json("show", running)["attempts"] == 1
    cluster.cli("replay", "--verify")


def test_commands_and_workers_that_begin_during_a_failover_wait_for_its_end(replicated, make_cluster):
    def begin(*args):
        process = cluster.cli.start(*args, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        told = process.stderr.readline()
        assert told.endswith("Waiting for it.\n")
        return process, told

    cluster = make_cluster(nodes=0, url=replicated.url)
    replicated.kill_primary()
    _, told = begin("worker", "node", "--name", "late", "--resources", "cpu=1")
    assert "Connection refused" in told  # The sentinel still names the dead server.
    replicated.await_primary_taken_for_down()
    run, told = begin("run", "--", "echo", "hi")
    assert "No sentinel names a working primary" in told
    assert "out of reach" in cluster.cli.refusal("status")
    replicated.promote_replica()

    assert (run.communicate(timeout=PATIENCE_S)[0], run.returncode) == ("hi\n", 0)


def test_a_name_that_no_sentinel_knows_is_not_waited_for(replicated, tmp_path):
    [told] = Cli(tmp_path, replicated.url.replace("/main", "/mian")).refusal("list").splitlines()
    assert "No sentinel names a working primary for 'mian'" in told


def test_tokens_and_revocations_survive_a_failover(replicated, make_cluster):
    servers_rules, sentinels_rules = admin_rules_of_manual()
    for server in replicated.primary, replicated.replica:
        server.link.call("ACL", "SETUSER", "cohortq", *servers_rules)
    replicated.sentinel.call("ACL", "SETUSER", "cohortq", *sentinels_rules)
    admins_url = with_credentials(replicated.url, "cohortq", "PASSWORD")
    cluster = make_cluster(nodes=0, url=admins_url, projector=False, shared=True)
    alice, revoked = connect(cluster.token("alice")), cluster.token("bob")
    cluster.publish({"type": "token.revoked", "name": "bob"})
    eventually(lambda: alice.redis.ping())
    replicated.kill_primary()
    replicated.promote_replica()

    eventually(lambda: len(cluster.events("term.started")) > 1)
    [receipt] = Sender(alice).ask([{"type": "workload.submitted", "external": True}])["receipts"]
    assert cluster.await_event("workload.submitted", workload=receipt["workload"])["owner"] == "alice"
    with pytest.raises(redis.ConnectionError, match="revoked"):
        connect(revoked).redis.ping()
