"""A commit writes everything or nothing, and only for the leader."""

from contextlib import closing

import pytest
import redis

from cohortq.events.codec import Position
from cohortq.events.transport.streams import log_head
from cohortq.events.transport.subscription import Subscription
from cohortq.workers.access.environments import Environments, parse_parts
from cohortq.workers.access.health import leader_of
from cohortq.workers.scheduler.commit import Commit
from cohortq.workers.scheduler.election import Deposed, Term


@pytest.fixture(params=["fake_link", "link"])
def either(request):
    return request.getfixturevalue(request.param)


def elected(link, name="a"):
    link.redis.delete(link.keys("leader"))  # The lease runs out.
    term = Term(link, name)
    assert term.claim()
    return term


def commit(term, after=Position(), count=1, consumed=None, time=1.0):  # noqa: B008
    events = [{"type": "deadline.reached", "seq": after.seq + 1 + n, "time": time} for n in range(count)]
    made = Commit(term, after, events, {None: consumed} if consumed else {})
    made.order("node-1", [{"order": "welcome"}], alive=True)
    made.mail(term.link.keys.mailbox("producer-1"), [{"type": "reply"}])
    made.store_environments({None: {"1": {"given": {"A": "b"}}}})
    return made


def contents(link):
    server = link.redis
    read = {b"stream": server.xrange, b"hash": server.hgetall, b"string": server.get}
    return {key: read[server.type(key)](key) for key in server.scan_iter()}


def assert_refused(link, made, reason):
    before = contents(link)
    with pytest.raises(Deposed, match=reason):
        made.send()
    assert contents(link) == before


def test_a_commit_writes_the_log_orders_and_mail_and_trims_what_it_consumed(either):
    server, keys = either.redis, either.keys
    _, second, third = (server.xadd(keys.inbox, {"event": "{}"}) for _ in range(3))
    made = commit(elected(either), count=2, consumed=second)
    made.send()
    assert log_head(either) == made.position and made.position.seq == 2
    assert server.xrange(keys.orders("node-1")) == [
        (b"2-0", {b"orders": b'[{"order":"welcome"}]', b"crc": b"%08x" % made.position.crc})
    ]
    assert server.ttl(keys.mailbox("producer-1")) > 0
    assert [*parse_parts(server.execute_command(*Environments(keys).reading("1"))).values()] == [{"A": "b"}]
    assert [entry_id for entry_id, _ in server.xrange(keys.inbox)] == [third]


def test_a_deposed_leader_writes_nothing(either):
    old = elected(either)
    elected(either, "b")
    assert_refused(either, commit(old), "another scheduler")
    with pytest.raises(Deposed):
        old.renew()
    old.resign()
    assert leader_of(either) == "b"


def test_a_commit_that_is_sent_twice_is_written_once(either):
    made = commit(elected(either))
    made.send()
    assert_refused(either, made, "the log")


def test_a_leader_of_another_history_of_the_same_length_writes_nothing(either):
    term = elected(either)
    commit(term, time=1.0).send()
    assert_refused(either, commit(term, after=commit(term, time=2.0).position), "the log")


def test_a_leader_that_read_a_message_which_redis_has_lost_writes_nothing(either):
    either.redis.xadd(either.keys.inbox, {"event": "{}"}, id="5-0")
    assert_refused(either, commit(elected(either), consumed=b"9-0"), "the inbox")


def test_no_standby_takes_a_lease_that_is_held_until_its_leader_resigns(either):
    leader, standby = elected(either), Term(either, "b")
    assert not standby.claim()
    leader.resign()
    assert standby.claim()


def test_a_leader_whose_lease_ran_out_goes_on_if_nobody_took_over(either):
    term = elected(either)
    either.redis.delete(either.keys("leader"))
    commit(term).send()
    term.renew()
    assert leader_of(either) == "a"


def test_a_dead_nodes_orders_expire_and_need_no_new_event(either):
    term = elected(either)
    (first := commit(term)).send()
    assert either.redis.ttl(either.keys.orders("node-1")) == -1
    second = Commit(term, first.position, [])
    second.order("node-1", [{"order": "dismissed"}], alive=False)
    second.send()
    assert either.redis.xlen(either.keys.orders("node-1")) == 2
    assert either.redis.ttl(either.keys.orders("node-1")) > 0


def test_a_pass_can_be_longer_than_luas_stack(link):
    commit(elected(link), count=20_000).send()
    assert log_head(link).seq == 20_000


def test_a_full_redis_takes_no_message_yet_still_elects_and_commits(link):
    taken = link.redis.xadd(link.keys.inbox, {"event": "{}"})
    link.redis.config_set("maxmemory", 1)
    with pytest.raises(redis.OutOfMemoryError):
        link.redis.xadd(link.keys.inbox, {"event": "{}"})
    (made := commit(elected(link), consumed=taken)).send()
    commit(elected(link, "b"), after=made.position).send()
    assert log_head(link).seq == 2


def test_a_user_who_trims_their_inbox_stops_nobody_but_an_entry_that_a_failover_lost_does(link):
    made = Commit(elected(link), Position(), [{"type": "deadline.reached", "seq": 1}], {"alice": b"9-0"})
    assert_refused(link, made, "the inbox")
    with closing(Subscription(link, link.keys.heartbeats)):  # The leader's, so this is the server that it read.
        made.send()
    assert log_head(link).seq == 1
