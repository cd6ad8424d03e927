"""Which of Redis's errors are waited out, and what the operator is told. The errors come from a real server."""

import threading
from contextlib import closing, suppress
from subprocess import PIPE

import pytest
import redis

from cohortq.events.errors import CohortqError, Refused, Unreachable
from cohortq.events.transport import retry
from cohortq.events.transport.connection import checked, connect
from cohortq.events.transport.retry import Retrier, explained, first_contact, passes, reporting_errors
from cohortq.events.transport.subscription import Subscription
from tests.harness import PATIENCE_S, eventually, reserved_port

SET_IN_SCRIPT = "EVAL", "return redis.call('SET', 'key', 1)", 0
WAYS_TO_WRITE = {
    "plainly": lambda link: link.call("SET", "key", 1),
    "in a script": lambda link: link.call(*SET_IN_SCRIPT),
    "in a transaction": lambda link: link.transact([("SET", "key", 1)]),
    "in a script in a transaction": lambda link: checked(link.transact([SET_IN_SCRIPT])),
    "in a pipeline": lambda link: link.redis.pipeline().set("key", 1).execute(),
    "in a script in a pipeline": lambda link: link.redis.pipeline().eval(*SET_IN_SCRIPT[1:]).execute(),
}


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_S", 0.001)


def error_of(act, link):
    with pytest.raises(redis.RedisError) as raised:
        act(link)
    return raised.value


def fail_to_save(server):
    (server.folder / "dump.rdb").mkdir()
    server.link.redis.config_set("save", "3600 1")
    server.link.redis.bgsave()
    eventually(lambda: server.link.redis.info()["rdb_last_bgsave_status"] == "err")


def start_endless_script(server):
    def run():
        with suppress(redis.RedisError):
            server.link.call("EVAL", "while true do end", 0)

    server.link.redis.config_set("busy-reply-threshold", 1)
    threading.Thread(target=run, daemon=True).start()
    eventually(lambda: isinstance(server.link.exchange([("PING",)])[0], Exception))


def lose_primary(server):
    server.link.redis.config_set("replica-serve-stale-data", "no", "replica-read-only", "no")
    server.link.redis.replicaof("127.0.0.1", reserved_port())


TROUBLES = {
    "has too few replicas": lambda server: server.link.redis.config_set("min-replicas-to-write", 1),
    "is out of memory": lambda server: server.link.redis.config_set("maxmemory", 1),
    "is a replica, which": lambda server: server.link.redis.replicaof("127.0.0.1", reserved_port()),
    "has lost its primary": lose_primary,
    "can't write to its disk": fail_to_save,
    "is busy with a script": start_endless_script,
    "is out of reach": lambda server: server.kill(),
}


@pytest.mark.parametrize("told", TROUBLES)
def test_a_passing_error_is_waited_out_and_told_once_however_it_arrives(server, caplog, told):
    TROUBLES[told](server)
    for write in WAYS_TO_WRITE.values():
        with Retrier(server.link, "Waiting."):
            write(server.link)
            pytest.fail("The write was taken.")
        with pytest.raises(Unreachable, match=told) as caught, reporting_errors(server.link):
            write(server.link)
        assert "@user_script" not in str(caught.value)
    [message] = caplog.messages
    assert told in message and message.endswith(" Waiting.")


def test_an_interrupted_read_passes(link):
    errors = []
    reader = threading.Thread(target=lambda: errors.append(error_of(lambda _: link.read({"s": "0"}, 1, 5), link)))
    reader.start()
    [blocked] = eventually(lambda: [each for each in link.redis.client_list() if "b" in each["flags"]])
    link.redis.client_unblock(blocked["id"], error=True)
    reader.join()
    assert passes(errors[0])


def test_an_error_that_does_not_pass_is_raised_unless_the_thread_has_nobody_to_raise_to(link, caplog):
    link.call("SET", "BUSY ", "text")
    with pytest.raises(CohortqError, match="WRONGTYPE"), Retrier(link):
        link.redis.pipeline().lpush("BUSY ", "LOADING ").execute()
    for _ in range(2):
        with Retrier(link, background=True):
            link.call("LPUSH", "BUSY ", 1)
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(("rule", "right"), [("-set", r"\+set|ACL LOG"), ("resetkeys", r"~cohortq:\*")])
def test_a_right_that_is_lacking_is_named(link, rule, right):
    link.call("ACL", "SETUSER", "default", rule)
    for write in WAYS_TO_WRITE.values():
        with pytest.raises(Refused, match=right), Retrier(link, also=(redis.RedisError,)):
            write(link)


def test_only_who_is_known_to_have_no_account_is_told_to_change_an_acl(caplog):
    denial = redis.exceptions.NoPermissionError("this user has no permissions to run the 'set' command")
    Retrier(connect("redis://cohortq+default+bob:x@127.0.0.1:1"), background=True).wait_out(denial)
    assert "Redis denies bob this" in caplog.text and "ACL" not in f"{caplog.text} {explained(denial)}"


def test_at_first_a_server_that_answers_is_waited_for_and_one_that_does_not_is_reported(server):
    def write():
        tries.append(server.link.redis.config_set("min-replicas-to-write", int(len(tries) < 2)))
        server.link.call("SET", "key", 1)

    tries = []
    first_contact(server.link, write)
    assert len(tries) == 3
    server.kill()
    with pytest.raises(Unreachable, match="is out of reach"):
        first_contact(server.link, write)


def test_a_subscription_outlasts_a_server_that_answers_pings_with_errors(server):
    with closing(Subscription(server.link, "news")) as news:
        fail_to_save(server)
        server.link.call("PUBLISH", "news", "hello")
        assert news.drain() == [(b"news", b"hello")]


@pytest.mark.parametrize(("rule", "right"), [("resetchannels", "&cohortq:*"), ("-info", "+info")])
def test_a_scheduler_that_lacks_a_right_says_so_once_and_starts_no_term(make_cluster, rule, right):
    cluster = make_cluster(nodes=0, schedulers=0, projector=False)
    cluster.link.call("ACL", "SETUSER", "default", rule)
    [message] = cluster.cli.refusal("worker", "scheduler").splitlines()
    assert right in message and not cluster.events()


def test_every_worker_waits_out_each_passing_error(server, make_cluster):
    cluster = make_cluster()
    bridge = cluster.cli.start("worker", "rq", stderr=PIPE)
    eventually(lambda: server.link.redis.scard("rq:workers"))
    workers = [bridge, cluster.projector, *cluster.schedulers, *cluster.nodes.values()]

    for each in server.link.redis.client_list():
        server.link.redis.client_unblock(each["id"], error=True)
    start_endless_script(server)
    assert any("is busy with a script" in line for line in bridge.stderr)
    server.link.call("SCRIPT", "KILL")
    eventually(lambda: server.link.redis.config_set("min-replicas-to-write", 1))
    submit = cluster.cli.start("submit", "true", stdout=PIPE, stderr=PIPE)
    assert "has too few replicas" in submit.stderr.readline()
    server.link.redis.config_set("min-replicas-to-write", 0)

    assert submit.wait(PATIENCE_S) == 0
    cluster.cli("wait", submit.stdout.read().strip())
    assert [worker.poll() for worker in workers] == [None] * 4
