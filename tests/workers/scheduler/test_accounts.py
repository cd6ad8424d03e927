"""What users of a shared cluster can and can't do with their own tokens and a plain Redis client."""

import json
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import redis
from redis.exceptions import NoPermissionError

from cohortq.events import limits
from cohortq.events.errors import Refused
from cohortq.events.transport.connection import connect
from cohortq.events.transport.retry import reporting_errors
from cohortq.events.transport.sign_in import AccountAway
from cohortq.events.transport.streams import Sender
from cohortq.projections.state.cluster import Cluster
from cohortq.workers.access.accounts import password_of
from cohortq.workers.access.health import unread_messages
from cohortq.workers.access.history.consumer_groups import consumer_reports
from cohortq.workers.access.presence import Presence
from cohortq.workers.access.rpc import RpcClient, RpcResponse, RpcServer
from cohortq.workers.access.views import Views
from cohortq.workers.scheduler.accounts import Accounts
from cohortq.workers.scheduler.fitness import check_server
from tests.harness import LiveCluster, Server, eventually

PREFIX = "cohortq:{default}:"
EXTERNAL = {"type": "workload.submitted", "external": True}


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory(prefix="cohortq-") as folder:
        server = Server(Path(folder), requirepass="secret")
        yield server
        server.kill()


@pytest.fixture(scope="module")
def shared(server):
    with closing(LiveCluster(server.folder, server.link.url)) as cluster:
        cluster.start(nodes=0, shared=True)
        cluster.publish({"type": "quotas.applied", "manifests": [{"admins": ["@wheel"], "rq_user": "web"}]})
        yield cluster


def plain(url):
    return redis.Redis.from_url(url)


@pytest.mark.parametrize(
    "command",
    [
        "XADD log * event {}",
        "XTRIM log MAXLEN 0",
        "XGROUP CREATE log mine 0",
        "XADD orders:node-1 * orders []",
        "XRANGE orders:node-1 - +",
        "XADD inbox * event {}",
        "XADD inbox:bob * event {}",
        "XRANGE inbox:bob - +",
        "SET inbox:alice text",
        "DEL inbox:alice",
        "HSET views:workloads 1 {}",
        "SET term mine",
        "HSET accounts alice [[],true]",
        "HGET passwords bob",
        "GET user:bob:python:payload:1",
        "SET user:bob:python:payload:1 mine",
        "XRANGE user:bob:mailbox:client-1 - +",
        "GET user:alice2:python:payload:1",
        "GET python:payload:1",
        "PUBLISH heartbeats node-1",
        "PUBLISH questions:node {}",
        "PUBLISH user:bob:questions:node {}",
        "SUBSCRIBE user:bob:answers:1",
        "SUBSCRIBE presence:projector",
        "PSUBSCRIBE *",
        "KEYS *",
    ],
)
def test_an_account_is_denied_what_is_not_its_own_also_inside_a_script(shared, command):
    alice, (name, key, *rest) = plain(shared.token("alice")), command.split()
    words = (name, key, PREFIX + rest[0], *rest[1:]) if name == "XGROUP" else (name, PREFIX + key, *rest)
    with pytest.raises(NoPermissionError):
        alice.execute_command(*words)
    with pytest.raises(redis.ResponseError, match=r"ACL|permission|can't access|can't run|can't publish|not allowed"):
        alice.eval("return redis.call(unpack(ARGV))", 0, *words)


def test_an_account_cannot_look_at_the_server_or_at_rq(shared):
    alice = plain(shared.token("alice"))
    for command in "CONFIG GET *", "ACL LIST", "MONITOR", "SCAN 0", "FLUSHALL", "CLIENT LIST", "LPUSH rq:queue:a 1":
        with pytest.raises(NoPermissionError):
            alice.execute_command(*command.split())
    assert plain(shared.token("web")).lpush("rq:queue:a", 1)


def test_a_name_that_looks_like_a_pattern_grants_only_its_own_keys(shared):
    starry = plain(shared.token("a*"))
    assert starry.set(PREFIX + "user:a*:mine", 1)
    with pytest.raises(NoPermissionError):
        starry.get(PREFIX + "user:alice:mine")


def test_an_admin_may_read_others_keys_and_have_a_consumer_group_but_not_write_the_log(shared):
    carol = plain(shared.token("carol", ["wheel"]))
    assert carol.get(PREFIX + "user:bob:anything") is None
    carol.xgroup_create(PREFIX + "log", "mine", "0")
    assert carol.xreadgroup("mine", "a", {PREFIX + "log": ">"}, count=1)
    assert [group.name for group in consumer_reports(connect(shared.token("alice")))] == ["mine"]  # For `status`.
    with pytest.raises(NoPermissionError):
        carol.xadd(PREFIX + "log", {"event": "{}"})
    shared.token("carol", [])
    with pytest.raises(NoPermissionError):
        carol.get(PREFIX + "user:bob:anything")


def test_the_inbox_says_who_sent_an_event(shared):
    bob = plain(shared.token("bob"))
    join = {"type": "node.joined", "node": "fake", "resources": {"cpu": 1}}
    bob.xadd(PREFIX + "inbox:bob", {"event": json.dumps(join), "sender": "node-1"})
    bob.xadd(PREFIX + "inbox:bob", {"event": json.dumps(EXTERNAL | {"name": "raw"})})
    submitted = shared.await_event("workload.submitted", name="raw")
    assert submitted["user"] == submitted["owner"] == "bob"
    assert not shared.events("node.joined")
    assert Views(connect(shared.token("alice"))).workload(submitted["workload"])["user"] == "bob"


def test_a_user_who_spoils_their_own_keys_and_inbox_harms_nobody(shared):
    terms, link = len(shared.events("term.started")), connect(shared.token("mallory"))
    link.redis.set(link.keys.mailbox("producer-1"), "no stream")
    fields = {"event": json.dumps(EXTERNAL | {"name": "spoilt"}), "sender": "producer-1", "number": 1, "reply": 1}
    link.redis.xadd(link.keys.inbox, fields, id=f"{2**64 - 1}-{2**64 - 1}")
    shared.await_event("workload.submitted", name="spoilt")
    for _ in range(300):  # Each takes the one before from under the scheduler.
        link.redis.xadd(link.keys.inbox, {"event": "[]"}, maxlen=1, approximate=False)
    assert "workload" in Sender(link).ask([EXTERNAL])["receipts"][0]
    assert len(shared.events("term.started")) == terms


def test_a_reply_never_reaches_a_mailbox_that_its_sender_only_claims(shared):
    bob, mailbox = connect(shared.token("bob")), shared.link.keys.of("alice").mailbox("client-1@alice")
    bob.redis.xadd(bob.keys.inbox, {"event": "[]", "sender": "client-1@alice", "number": 1, "reply": 1})
    eventually(lambda: bob.redis.exists(bob.keys.mailbox("client-1@alice")))
    assert not shared.link.redis.exists(mailbox)


def test_whoever_answers_a_question_is_told_who_asks_and_answers_only_on_the_askers_channels(shared):
    bob = connect(shared.token("bob"))
    with RpcServer(shared.link, "node [1]", lambda question: RpcResponse({"asker": question["asker"]})):
        heartbeats = shared.link.redis.pubsub(ignore_subscribe_messages=True)
        heartbeats.subscribe(bob.keys.heartbeats)
        misdirected = json.dumps({"reply": bob.keys.heartbeats, "number": 1})
        bob.redis.publish(bob.keys.own_channel("questions", "node [1]"), misdirected)
        for link, asker in (bob, "bob"), (shared.link, None):
            with closing(RpcClient(link)) as client:
                assert client.ask("node [1]", {"asker": "root"}).fields["asker"] == asker
        with closing(heartbeats):
            assert [heartbeats.get_message(timeout=0) for _ in range(2)] == [None, None]


def test_a_client_stays_while_it_is_present_on_its_own_channel(shared):
    alice = connect(shared.token("alice"))
    stays, goes = Sender(alice, "client-"), Sender(alice, "client-")
    with Presence(alice, stays.id):
        for sender in stays, goes:
            sender.ask([EXTERNAL | {"client": sender.id}])
        shared.await_event("client.left", client=goes.id)
        assert not shared.events("client.left", client=stays.id)


def test_revoking_ends_a_token_and_its_connections_and_a_link_that_can_renew_goes_on(shared):
    url = shared.token("dave")
    listener, renewing = plain(url).pubsub(), connect(url, renew=lambda: shared.token("dave"))
    listener.subscribe(PREFIX + "user:dave:mine")
    listener.get_message(timeout=10)
    assert "error" not in Sender(renewing).ask([{"type": "token.revoked", "name": "dave"}])["receipts"][0]
    with pytest.raises(redis.ConnectionError):
        listener.get_message(timeout=10)
    with pytest.raises(redis.AuthenticationError, match="revoked"):
        connect(url).redis.ping()
    assert shared.token("dave") != url
    assert password_of(shared.link, "dave") not in json.dumps(shared.events())


def test_tokens_work_again_after_a_restart_and_links_that_were_open_wait_for_that(server, shared):
    alice = connect(shared.token("alice"))
    assert alice.redis.ping()
    shared.schedulers[0].kill()
    server.restart()
    with pytest.raises(AccountAway):
        alice.call("PING")
    shared.start_scheduler()  # With no flag, as a shared cluster stays so.
    assert "workload" in eventually(lambda: alice.redis.ping() and Sender(alice).ask([EXTERNAL]))["receipts"][0]


def test_an_inbox_that_is_over_the_limit_takes_no_more_until_it_has_been_read(make_server, monkeypatch):
    monkeypatch.setattr(limits, "INBOX_BYTES", 1 << 20)
    link, cluster = make_server(requirepass="secret").link, Cluster()
    cluster.shared, cluster.users["bob"] = True, []
    accounts = Accounts(link)
    link.exchange(accounts.follow(cluster, [{"type": "term.started"}]))
    bob = connect(f"{link.url.partition('?')[0]}?username=cohortq%2Bdefault%2Bbob&password={password_of(link, 'bob')}")
    bob.redis.xadd(bob.keys.inbox, {"event": " " * (2 << 20)})
    accounts.sweep(["bob"])
    with pytest.raises(Refused, match="that the scheduler hasn't read"), reporting_errors(bob):
        bob.redis.xadd(bob.keys.inbox, {"event": "[]"})
    assert unread_messages(bob) == 1
    link.redis.delete(bob.keys.inbox)
    accounts.sweep([])
    assert bob.redis.xadd(bob.keys.inbox, {"event": "[]"})


def test_a_cluster_is_not_shared_on_an_open_server_or_with_unproven_work(make_server, make_cluster):
    cluster = make_cluster(nodes=0, url=make_server().url, projector=False)
    job = cluster.submit(external=True)
    cluster.schedulers[0].terminate()
    assert "unfinished jobs" in cluster.cli.refusal("worker", "scheduler", "--shared")
    cluster.start_scheduler()
    cluster.publish({"type": "workload.cancelled", "workload": job})
    cluster.schedulers[-1].terminate()
    assert "lets anyone in" in cluster.cli.refusal("worker", "scheduler", "--shared")


def test_a_server_that_would_drop_transactions_at_its_restart_is_refused_and_the_advice_keeps_them(make_server):
    server = make_server(requirepass="secret")
    server.link.call("ACL", "SETUSER", "admin", "on", ">secret", "~*", "&*", "+@all")
    link = server.link = connect(f"{server.url}?username=admin&password=secret")
    link.call("ACL", "SETUSER", "default", "reset")
    with pytest.raises(Refused, match="could lose every job at its next restart") as refusal:
        check_server(link)
    *_, rules = str(refusal.value).split("`")[-2].split(maxsplit=2)
    link.call("ACL", "SETUSER", "default", *rules.split())
    check_server(link)
    link.redis.pipeline().set("first", 1).set("second", 2).execute()
    (users := server.folder / "users.acl").write_bytes(b"\n".join(link.call("ACL", "LIST")) + b"\n")
    server.options["aclfile"] = users
    server.restart()
    assert link.redis.mget("first", "second") == [b"1", b"2"]
