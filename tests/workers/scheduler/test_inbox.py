"""How the inbox is cut into bursts."""

from collections import Counter
from math import inf

import pytest

from cohortq.workers.scheduler import inbox
from cohortq.workers.scheduler.inbox import TERMS_TO_FAIL, Inboxes


def fill(link, *sizes):
    return [link.redis.xadd(link.keys.inbox, {"event": '"' + "x" * size + '"'}) for size in sizes]


def test_a_read_and_its_burst_are_bounded_in_bytes_and_a_larger_entry_comes_alone(link, monkeypatch):
    monkeypatch.setattr(inbox, "BYTES_IN_READ", 1000)
    fill(link, 400, 400, 400, 5000, 10, 10)
    reader, bursts = Inboxes(link), []
    while burst := reader.take(block_s=0.001):
        bursts.append([len(entry.message.events[0]) for entry in burst])
        link.redis.xdel(link.keys.inbox, *(message.id for message in burst))
    assert bursts == [[400, 400], [400], [5000], [10, 10]]


def test_an_entry_that_terms_keep_beginning_with_is_tried_alone_and_then_rejected_even_if_redis_is_full(link):
    first, _ = fill(link, 1, 1)
    link.redis.config_set("maxmemory", 1)
    bursts = [Inboxes(link).take(block_s=0) for _ in range(TERMS_TO_FAIL + 1)]
    assert list(map(len, bursts)) == [2] + [1] * TERMS_TO_FAIL
    assert [bool(burst[0].message.fault) for burst in bursts] == [False] * TERMS_TO_FAIL + [True]

    link.redis.xdel(link.keys.inbox, first)
    assert Inboxes(link).take(block_s=0)[0].message.fault is None


def test_a_flood_in_one_inbox_leaves_each_other_a_turn_in_the_next_burst(link, monkeypatch):
    monkeypatch.setattr(inbox, "_WEIGHT_OF_BURST", 1000)  # Twenty of these entries.
    for account, count in (None, 100), ("flooder", 300):
        for _ in range(count):
            link.redis.xadd(link.keys.inbox_of(account), {"event": "1"})
    reader = Inboxes(link)
    reader.take(0, ["flooder", "alice"])
    link.redis.xadd(link.keys.inbox_of("alice"), {"event": "1"})
    accounts = Counter(entry.message.account for entry in reader.take(0, ["flooder", "alice"]))
    assert accounts["alice"] == 1 and accounts["flooder"] > 0 and accounts[None] >= 10
    assert reader.backlogged == ["flooder"]


def test_a_users_backlog_holds_up_no_deadline(link, monkeypatch):
    monkeypatch.setattr(inbox, "_WEIGHT_OF_BURST", 1)
    for _ in range(2):
        link.redis.xadd(link.keys.inbox_of("alice"), {"event": "1"})
    reader = Inboxes(link)
    assert len(reader.take(0, ["alice"])) == 1 and reader.taken_until == inf


def test_an_entry_that_fails_every_term_is_found_in_any_inbox_while_others_keep_coming(link):
    guilty, rejected = link.redis.xadd(link.keys.inbox_of("bob"), {"event": "1"}), []
    for _ in range(2 * TERMS_TO_FAIL):
        fill(link, 1, 1)
        term = Inboxes(link)
        while burst := term.take(0, ["bob"]):
            if any(entry.message.account and not entry.message.fault for entry in burst):
                break
            for entry in burst:
                link.redis.xdel(link.keys.inbox_of(entry.message.account), entry.id)
                rejected += [entry.id] if entry.message.fault else []
    assert rejected == [guilty]


def test_among_many_inboxes_those_with_entries_are_read(link):
    users = [f"user{number}" for number in range(50)]
    reader = Inboxes(link)
    assert reader.take(0.001, users) == [] and reader.taken_until == inf
    for account in "user7", None, "user49":
        link.redis.xadd(link.keys.inbox_of(account), {"event": "1"})
    assert [entry.message.account for entry in reader.take(0.001, users)] == [None, "user7", "user49"]


@pytest.mark.parametrize(
    ("fields", "reply_number", "fault"),
    [
        ("sender=s reply=1 number=7", 7, None),
        ("sender=s reply=True", 0, None),
        ("sender=s reply=false number=x", None, None),
        ("sender=s reply=please number=7", 7, "has the reply 'please', which must be 1 or 0"),
        ("sender=s reply=1 number=a7", 0, "has the number 'a7', which must be 1 to 18 digits"),
        ("reply=1", None, "asks for a reply, and so needs a sender of 1 to 253 characters"),
    ],
)
def test_an_entry_that_asks_for_a_reply_gets_one_or_is_rejected_with_the_reason(fields, reply_number, fault):
    entry = inbox.parse(b"1-0", dict(pair.split(b"=") for pair in f"event=1 {fields}".encode().split()))
    assert (entry.reply_number, entry.message.fault) == (reply_number, fault and f"Inbox entry 1-0 {fault}.")
