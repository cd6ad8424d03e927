"""Logs to test with, made by the real core on the virtual cluster."""

import random
from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter

import orjson

from cohortq.events.codec import Position, decode, encode
from cohortq.events.log import LOG_FORMAT
from cohortq.services.lifecycle.reactions import record_fact
from cohortq.services.passes.current import RULES
from cohortq.services.simulation import Run, VirtualCluster

BEGAN_AT = 1_800_000_000.0
STRATEGIES = ("StrictFIFO", "BestEffortFIFO", "BalancedFIFO", "Backfill")


def new_cluster(**options):
    virtual = VirtualCluster(now=BEGAN_AT, keep_events=True, **options)
    with virtual.one_pass() as pass_:
        record_fact(pass_, {"type": "term.started", "format": LOG_FORMAT, "rules": RULES, "scheduler": "s1"})
    return virtual


def job(name, **fields):
    return {"type": "workload.submitted", "name": name, "command": ["true"], **fields}


def random_log(seed, steps=60):
    """A bit of everything: borrowing, preemption, arrays, leases, gangs, groups, retries, and nodes that die."""
    chance = random.Random(seed)
    pick = chance.choice
    virtual = new_cluster(run_of=lambda workload, index: Run(pick((0.015625, 2.0, 7.5, 40.0)), pick((0, 0, 0, 1))))
    names, groups = [], []

    def apply_quotas():
        queues = {
            name: {"cohort": "lab", "quota": {"cpu": pick((2, 6)), "gpu": 1}, "strategy": pick(STRATEGIES)}
            | {"reclaim": pick((True, False)), "preempt": pick((True, False))}
            for name in "ab"
        }
        virtual.publish({"type": "quotas.applied", "queues": queues})

    def join():
        if (name := pick(("n1", "n2", "n3"))) not in living():
            virtual.join(name, {"cpu": 4, "gpu": 2})

    def living():
        return [node.name for node in virtual.cluster.nodes.by_incarnation.values()]

    def submit():
        name, resources = f"j{len(names)}", pick(({"cpu": 1}, {"cpu": 3}, {"cpu": 1, "gpu": 0.5}, {"gpu": 2}))
        more = [{}, {}, {"array": "0-19"}, {"array": "0-8:2%2"}, {"replicas": 2}, {"retries": 1}, {"time": 10}]
        more += [{"key": name}, {"command": None, "reserve": True, "replicas": 2}, {"command": None, "external": True}]
        more += [{"after": [pick(names)]}] if names else []
        more += [{"group": pick(groups)}] if groups else []
        event = job(name, queue=pick("ab"), priority=pick((0, 0, 5)), resources=resources) | pick(more)
        if "error" not in virtual.publish(event)[0]:
            names.append(name)
            groups.extend([name] * ("reserve" in event))

    def change():
        changes = [{"type": "workload.cancelled"}, {"type": "workload.updated", "priority": 9}]
        changes += [{"type": "workload.updated", "held": held} for held in (True, False)]
        virtual.publish(pick(changes) | {"workload": pick(names or ["nobody"])})

    def trouble():
        if living():
            node = pick(living())
            events = [{"type": "node.cordoned", "drain": True}, {"type": "node.uncordoned"}, None]
            virtual.publish(event | {"node": node}) if (event := pick(events)) else virtual.kill(node)

    apply_quotas()
    join()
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


def portrait(root, *, sharing=False):
    """Everything that an object leads to, in order, as plain data. It knows no class, so it can't miss a field."""
    numbers, found = {}, []

    def mention(value):
        if isinstance(value, tuple):
            return type(value), list(map(mention, value))
        if isinstance(value, str | bytes | int | float | range | frozenset | None):
            return type(value), value
        if isinstance(value, list | dict | set) and not sharing:
            return contents(value)
        if id(value) not in numbers:
            numbers[id(value)] = len(found)
            found.append(value)
        return numbers[id(value)]

    def contents(value):
        if isinstance(value, set):
            return value
        if isinstance(value, list | dict):
            return type(value), list(map(mention, value.items() if isinstance(value, Mapping) else value))
        names = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())] or vars(value)
        return type(value), {name: mention(getattr(value, name)) for name in names}

    mention(root)
    return [contents(value) for value in found]
