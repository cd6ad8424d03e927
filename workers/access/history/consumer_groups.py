"""The consumer groups that other programs keep on the log in Redis: how far behind each is, and what it has lost."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from ....events.transport.connection import Link, checked
from ....events.transport.streams import log_head
from .catalog import Catalog, ConsumerLoss


class ConsumerGroup(NamedTuple):
    name: bytes
    delivered_seq: int
    needed_seq: int  # Of the events in Redis, the first that it has yet to be given or to acknowledge.
    pending: int  # How many it was given, and hasn't acknowledged.


class ConsumerReport(NamedTuple):
    """How a group is doing, for `status` and `/metrics`."""

    name: str
    lag_events: int  # From the first that it still needs to the log's end.
    holds_back_events: int  # How many are archived, and stay in Redis only until it has handled them.
    loss: ConsumerLoss | None

    def problems(self) -> Iterator[str]:
        if self.holds_back_events:
            yield (
                f"The consumer group {self.name!r} lags by {self.lag_events:,} events, which keeps the log from being "
                "trimmed. Have it read and acknowledge them, or remove it with XGROUP DESTROY."
            )
        if loss := self.loss:
            yield (
                f"The consumer group {self.name!r} lost {loss.events:,} events, as it lagged too far or Redis was "
                f"nearly full. `cohortq events --json --since {loss.first_seq} --until {loss.last_seq}` has them."
            )


def first_seq_in_redis(link: Link) -> int:
    """That of the oldest event in Redis, or 0 if there is none."""
    oldest = link.call("XRANGE", link.keys.log, "-", "+", "COUNT", 1)
    return _seq_of(oldest[0][0]) if oldest else 0


def consumer_groups(link: Link, first_seq: int) -> list[ConsumerGroup]:
    """The groups of a log that Redis holds from `first_seq` on."""
    listed = link.call("XINFO", "GROUPS", link.keys.log) if first_seq else ()
    groups: list[dict[bytes, Any]] = [dict(zip(words[::2], words[1::2], strict=True)) for words in listed]
    if not groups:
        return []
    # An entry that is acknowledged between the two reads counts as handled, and one that is delivered then as needed.
    replies = link.exchange([("XPENDING", link.keys.log, each[b"name"], f"{first_seq}-0", "+", 1) for each in groups])
    found = []
    for group, oldest_pending in zip(groups, replies, strict=True):
        if not _is_destroyed(oldest_pending):
            delivered_seq = _seq_of(group[b"last-delivered-id"])
            needed_seq = min([max(first_seq, delivered_seq + 1), *(_seq_of(each[0]) for each in oldest_pending)])
            found.append(ConsumerGroup(group[b"name"], delivered_seq, needed_seq, group[b"pending"]))
    return found


def losses_by_trimming(link: Link, groups: list[ConsumerGroup], keep_from_seq: int) -> dict[bytes, ConsumerLoss]:
    """For each group that would lose events if all before this one left Redis, its recent losses with those added."""
    if not (losers := [group for group in groups if group.needed_seq < keep_from_seq]):
        return {}
    earlier, losses = Catalog(link).consumer_losses(now := time.time()), {}
    for group in losers:
        span = f"{group.needed_seq}-0", f"{keep_from_seq - 1}-0"
        [pending] = link.exchange([("XPENDING", link.keys.log, group.name, *span, group.pending)])
        undelivered = max(0, keep_from_seq - max(group.needed_seq, group.delivered_seq + 1))
        if not _is_destroyed(pending) and (events := len(pending) + undelivered):
            before = earlier.get(group.name, ConsumerLoss(0, group.needed_seq, 0, 0))
            losses[group.name] = ConsumerLoss(before.events + events, before.first_seq, keep_from_seq - 1, now)
    return losses


def consumer_reports(link: Link) -> list[ConsumerReport]:
    if not (groups := consumer_groups(link, first_seq_in_redis(link))):
        return []
    catalog, head_seq = Catalog(link), log_head(link).seq
    archived_seq, losses = catalog.marks().archived.seq, catalog.consumer_losses(time.time())
    return [
        ConsumerReport(
            group.name.decode(errors="backslashreplace"),
            max(0, head_seq + 1 - group.needed_seq),
            max(0, archived_seq - group.needed_seq),
            losses.get(group.name),
        )
        for group in groups
    ]


def _is_destroyed(reply: object) -> bool:
    """Whether a reply says that its group has just been removed. Any other error is raised."""
    if isinstance(reply, Exception) and str(reply).startswith("NOGROUP"):
        return True
    checked([reply])
    return False


def _seq_of(entry_id: bytes) -> int:
    return int(entry_id.partition(b"-")[0])
