"""Deciding again: the log's facts go through today's core, whose events must equal the log's."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice, zip_longest
from operator import itemgetter
from typing import NamedTuple, cast

import orjson

from ...events.ids import GrantId
from ...events.log import Event, Fact
from ...projections.fold import apply
from ...projections.state.cluster import Cluster
from ..passes.current import RULES
from ..scheduler import run_pass
from .invariants import overdrafts, violations

EVENTS_AROUND = 4
_STAMPS = ("seq", "time", "pass", "crc")


class Difference(NamedTuple):
    seq: int
    what: str
    logged: Event | None = None
    decided: Event | None = None


@dataclass(slots=True)
class Stretch:
    """Terms in a row that had the same rules."""

    rules: int
    first_seq: int
    last_seq: int
    decided_again: bool  # Terms of other rules than today's are only folded, and checked against the invariants.


@dataclass(slots=True)
class Verification:
    stretches: list[Stretch] = field(default_factory=list)
    difference: Difference | None = None  # The first.
    around: list[Event] = field(default_factory=list)  # What the log has there.


def verify(cluster: Cluster, events: Iterable[Event]) -> Verification:
    """Check the events that follow the state `cluster`, and fold them into it."""
    verification, rules = Verification(), cluster.rules or RULES
    before: deque[Event] = deque(maxlen=EVENTS_AROUND)
    checked_seq = cluster.seq
    passes = (list(logged) for _, logged in groupby(events, itemgetter("pass")))
    for logged in passes:
        first, last_seq = logged[0], logged[-1]["seq"]
        rules = first.get("rules", 0) if first["type"] == "term.started" else rules
        if not verification.stretches or verification.stretches[-1].rules != rules:
            verification.stretches.append(Stretch(rules, first["seq"], last_seq, rules == RULES))
        verification.stretches[-1].last_seq = last_seq
        try:
            if rules == RULES:
                difference = _decide_again(cluster, logged)
            else:
                difference = _fold_within_limits(cluster, logged)
                if not difference and last_seq - checked_seq >= _size(cluster):
                    difference, checked_seq = _broken_invariant(cluster), last_seq
        except Exception as error:  # A log that was tampered with can hold anything.
            seq = min(max(cluster.seq, first["seq"]), last_seq)
            difference = Difference(seq, f"Event {seq} can't follow those before it: {error!r}.")
        if difference:
            nearby = [*before, *logged, *islice(chain.from_iterable(passes), EVENTS_AROUND)]
            verification.around = [event for event in nearby if abs(event["seq"] - difference.seq) <= EVENTS_AROUND]
            verification.difference = difference
            return verification
        before.extend(logged[-EVENTS_AROUND:])
    verification.difference, verification.around = _broken_invariant(cluster), list(before)
    return verification


def unstamped(fact: Event) -> Fact:
    """A logged fact as it was before the log gave it a number and a time."""
    return cast(Fact, {name: value for name, value in fact.items() if name not in _STAMPS})


def _decide_again(cluster: Cluster, logged: list[Event]) -> Difference | None:
    first_seq, compared = logged[0]["seq"], (slice(None), slice(None))

    def facts() -> Iterator[Fact]:
        """The pass's facts, up to where the reactions differ, as the later ones may make no sense then."""
        nonlocal compared
        for event in (each for each in logged if "cause" not in each):
            if cluster.seq + 1 != event["seq"]:
                compared = slice(event["seq"] - first_seq), slice(cluster.seq + 1 - first_seq)
                return
            yield unstamped(event)

    decided = run_pass(cluster, logged[0]["time"], facts=facts()).events
    return _first_difference(logged[compared[0]], decided[compared[1]])


def _first_difference(logged: list[Event], decided: list[Event]) -> Difference | None:
    for seq, (was, now) in enumerate(zip_longest(logged, orjson.loads(orjson.dumps(decided))), logged[0]["seq"]):
        if was is None:
            return Difference(seq, f"The log lacks a decision at event {seq}: {now['type']}.", None, now)
        if now is None:
            return Difference(seq, f"Event {seq} ({was['type']}) doesn't follow from the facts before it.", was)
        if was != now | {"crc": was.get("crc")}:
            names = sorted(name for name in (was | now).keys() - {"crc"} if was.get(name) != now.get(name))
            how = f"is {was['type']}, not {now['type']}" if "type" in names else f"differs in {', '.join(names)}"
            return Difference(seq, f"Event {seq} {how}.", was, now)
    return None


def _fold_within_limits(cluster: Cluster, logged: list[Event]) -> Difference | None:
    for event in logged:
        apply(cluster, event)
        if event["type"] == "workload.admitted" and (
            overdraft := next(overdrafts(cluster, GrantId(event["seq"])), None)
        ):
            return Difference(event["seq"], f"At event {event['seq']}, an invariant is broken: {overdraft}", event)
    return None


def _size(cluster: Cluster) -> int:
    """What a check of the invariants costs, in events. Spacing them by this keeps a large log's check linear."""
    return (len(cluster.workloads) + len(cluster.grants) + len(cluster.nodes.by_name)) // 10


def _broken_invariant(cluster: Cluster) -> Difference | None:
    violation = next(violations(cluster), None)
    return (
        Difference(cluster.seq, f"By event {cluster.seq}, an invariant is broken: {violation}") if violation else None
    )
