"""How the inbox is cut into bursts."""

from cohortq.workers.scheduler import inbox
from cohortq.workers.scheduler.inbox import TERMS_TO_FAIL, Inbox


def fill(link, *sizes):
    return [link.redis.xadd(link.keys.inbox, {"event": '"' + "x" * size + '"'}) for size in sizes]


def test_a_read_and_its_burst_are_bounded_in_bytes_and_a_larger_entry_comes_alone(link, monkeypatch):
    monkeypatch.setattr(inbox, "BYTES_IN_READ", 1000)
    fill(link, 400, 400, 400, 5000, 10, 10)
    reader, bursts = Inbox(link), []
    while burst := reader.take(block_s=0.001):
        bursts.append([len(entry.message.events[0]) for entry in burst])
        link.redis.xdel(link.keys.inbox, *(message.id for message in burst))
    assert bursts == [[400, 400], [400], [5000], [10, 10]]


def test_an_entry_that_terms_keep_beginning_with_is_tried_alone_and_then_rejected_even_if_redis_is_full(link):
    first, _ = fill(link, 1, 1)
    link.redis.config_set("maxmemory", 1)
    bursts = [Inbox(link).take(block_s=0) for _ in range(TERMS_TO_FAIL + 1)]
    assert list(map(len, bursts)) == [2] + [1] * TERMS_TO_FAIL
    assert [bool(burst[0].message.fault) for burst in bursts] == [False] * TERMS_TO_FAIL + [True]

    link.redis.xdel(link.keys.inbox, first)
    assert Inbox(link).take(block_s=0)[0].message.fault is None
