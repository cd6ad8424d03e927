"""Logs to test with, made by the real core on the virtual cluster."""

import random
from collections import Counter, deque
from itertools import groupby
from operator import itemgetter

import orjson

from cohortq.events.codec import Position, decode, encode
from cohortq.events.log import LOG_FORMAT
from cohortq.projections.state.keyed_heap import KeyedHeap
from cohortq.projections.state.quotas import Cohort
from cohortq.projections.state.workloads import Queue
from cohortq.services.passes.current import RULES
from cohortq.services.simulation import Run, VirtualCluster

BEGAN_AT = 1_800_000_000.0
STRATEGIES = ("StrictFIFO", "BestEffortFIFO", "BalancedFIFO", "Backfill")
# The attributes that only serve to cache what the rest of the state implies, and the dicts whose order means nothing.
CACHES = {"options", "by_priority", "could_hold", "_changed", "_filed", "_alike", "_with_free", "books_version"}
CACHES |= {"meter", "unblocked", "unfinished_named"}
CACHES |= {"expected_ends", "turn_order", "cached_kind", "held_back", "reordered"}
CACHES |= {"_resized", "_counted", "_total", "_rough_total"}
_ONLY_LOOKED_UP = {"alike", "by_incarnation", "silent", "used", "preferring", "dependants", "keys"}
_ONLY_LOOKED_UP |= {"missing_accounts"}


def new_cluster(**options):
    virtual = VirtualCluster(now=BEGAN_AT, keep_events=True, **options)
    virtual.record([{"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s1"}])
    return virtual


def job(name, **fields):
    return {"type": "workload.submitted", "name": name, "command": ["true"], **fields}


def random_log(seed, steps=60, shared=False):
    """A bit of everything: borrowing, preemption, arrays, leases, gangs, groups, retries, and nodes that die."""
    chance = random.Random(seed)
    pick = chance.choice
    virtual = new_cluster(run_of=lambda workload, index: Run(pick((0.015625, 2.0, 7.5, 40.0)), pick((0, 0, 0, 1))))
    names, groups, arrays = [], [], []
    if shared:
        virtual.record(
            [{"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s2", "shared": True}]
        )
        virtual.publish({"type": "user.identified", "name": "ann", "groups": ["ml"], "key": "ann"}, {"type": "wrong"})
        virtual.publish({"type": "quotas.applied", "admins": ["@ml"], "rq_user": "ann"})

    def apply_quotas():
        queues = {
            name: {"cohort": "lab", "quota": {"cpu": pick((2, 6)), "gpu": 1}, "strategy": pick(STRATEGIES)}
            | {"reclaim": pick((True, False)), "preempt": pick((True, False))}
            for name in "ab"
        }
        virtual.publish({"type": "quotas.applied", "queues": queues})

    def join():
        if (name := pick(("n1", "n2", "n3"))) not in living():
            virtual.join(name, {"cpu": 4, "gpu": 2}, **({"only_for": "root"} if shared else {}))

    def living():
        return [node.name for node in virtual.cluster.nodes.by_incarnation.values()]

    def submit():
        name, resources = f"j{len(names)}", pick(({"cpu": 1}, {"cpu": 3}, {"cpu": 1, "gpu": 0.5}, {"gpu": 2}))
        more = [{}, {}, {"array": "0-19"}, {"array": "0-8:2%2"}, {"replicas": 2}, {"retries": 1}, {"time": 10}]
        more += [{"key": name}, {"command": None, "reserve": True, "replicas": 2}, {"command": None, "external": True}]
        more += [{pick(("after", "after_any", "after_failure", "after_start")): [pick(names)]}] if names else []
        more += [{"after_each": pick(arrays), "array": "0-8:2"}, {"after": f"{pick(arrays)}[4]"}] if arrays else []
        more += [{"begin": "in 30s"}]
        more += [{"group": pick(groups)}] if groups else []
        event = job(name, queue=pick("ab"), priority=pick((0, 0, 5)), resources=resources) | pick(more)
        if len(names) % 3:
            event["labels"] = {"project": f"p{len(names) % 3}"}
        if "error" not in virtual.publish(event)[0]:
            names.append(name)
            groups.extend([name] * ("reserve" in event))
            arrays.extend([name] * ("array" in event))

    def change():
        changes = [{"type": "workload.cancelled"}, {"type": "workload.updated", "priority": 9}]
        changes += [{"type": "workload.updated", "held": held} for held in (True, False)]
        changes += [{"type": "workload.requeued"}]
        virtual.publish(pick(changes) | {"workload": pick(names or ["nobody"])})

    def trouble():
        if living():
            node = pick(living())
            events = [{"type": "node.cordoned", "drain": True}, {"type": "node.uncordoned"}, None]
            virtual.publish(event | {"node": node}) if (event := pick(events)) else virtual.kill(node)

    def nest():
        """A call that runs on the CPU of its caller."""
        virtual.publish({"type": "quotas.applied", "queues": {"nest": {"quota": {"cpu": 1}}}})
        call = job("outer", queue="nest", command=None, payload="p", context="c")
        [outer] = virtual.publish(call)
        virtual.publish(call | {"name": "inner", "caller": [outer["workload"], 0]})
        [server] = virtual.publish(call | {"name": "server", "actor": True, "resources": {}})
        awaited = {"type": "actor.awaited", "workload": server["workload"], "client": "c"}
        virtual.publish(awaited | {"caller": [outer["workload"], 0]})

    apply_quotas()
    join()
    if shared:
        nest()
    for _ in range(steps):
        pick([submit] * 8 + [change, change, join, join, trouble, apply_quotas])()
        virtual.advance(virtual.now + pick((0.25, 1.25, 5.25)))
    virtual.rest()
    return read_back(virtual.events)


def sealed(events):
    """The lines of a log, with right checksums whatever the events hold."""
    return encode([{name: value for name, value in event.items() if name != "crc"} for event in events], Position())[0]


def read_back(events):
    return list(decode(sealed(events), Position()))


def passes(events):
    return [list(group) for _, group in groupby(events, itemgetter("pass"))]


def append(link, events):
    """Commit events that were read back, as a scheduler would."""
    with link.redis.pipeline() as commit:
        for event in events:
            commit.xadd(link.keys.log, {"event": orjson.dumps(event)}, f"{event['seq']}-0")
        commit.execute()


def export(path, events):
    path.write_bytes(b"".join(line + b"\n" for line in sealed(events)))
    return path


def attributes_of(record):
    return [name for kind in type(record).__mro__ for name in getattr(kind, "__slots__", ())] or list(vars(record))


def portrait(root, visit=lambda record: None):
    """All that a state leads to, as plain data that is equal for states that must lead to the same decisions.

    It finds attributes by itself, so it can't miss one. `visit` is called with each object that has attributes.
    """
    numbers, found = {}, []

    def mention(value):
        if isinstance(value, str | bytes | int | float | range | frozenset | set | None):
            return type(value), value
        if isinstance(value, Counter):
            return +value
        if isinstance(value, dict):
            return [mention(item) for item in value.items() if item[0] != "crc"] or mention(None)
        if isinstance(value, list | tuple | deque):
            return type(value), list(map(mention, value))
        if id(value) not in numbers:
            numbers[id(value)] = len(found)
            found.append(value)
        return numbers[id(value)]

    def contents(record):
        visit(record)
        if isinstance(record, KeyedHeap):
            return mention(list(record.in_order()))
        values = {name: getattr(record, name) for name in attributes_of(record) if name not in CACHES}
        if isinstance(record, Queue):  # These are sorted when they are woken.
            values["at_user_limit"] = {user: len(shapes) for user, shapes in sorted(record.at_user_limit.items())}
        if isinstance(record, Cohort):  # Only a queue's zeros show anywhere.
            values["used"] = Counter(record.used)
        for name in values.keys() & _ONLY_LOOKED_UP:
            values[name] = values[name] and type(values[name])(dict(sorted(values[name].items())))
        return type(record), {name: mention(value) for name, value in values.items()}

    mention(root)
    return [contents(record) for record in found]
