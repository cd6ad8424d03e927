"""Reads snapshots of format 1, as the tables of format 2.

Format 1 stored every object of the state under the names that its class and attributes had then. Both formats are
fixed, so this file is too: it uses no class of the state or of the schema, and needn't follow their changes.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import Any

from .columns import StoredTable, check_names

_Value = Any  # What the old state held: JSON's values, containers of them, and `_Object`s.

_MEMBER = "name weight parent height tree quota kept ceiling used"
_FIELDS = {
    "Cluster": "seq now rules paused nodes quotas workloads shapes grants ended names live_keys spent_keys gpu_demand "
    "clients parked wanting_room parked_in_group preferring reservers held leaving broken ending deadlines",
    "Line": "_heap members",
    "Parked": "_needing shapes",
    "Nodes": "by_name by_incarnation by_number _changed _filed _alike _with_free",
    "Node": "free devices name number incarnation address capacity labels taints alive cordons occupied grants "
    "weightless vacating _changed",
    "Room": "free devices",
    "QuotaBook": "flavors cohort_specs local_queues priority_classes fair_sharing declared queues cohorts trees",
    "Tree": "root queues strict_queues flavors_of evicted",
    "Cohort": f"{_MEMBER} children",
    "Queue": f"{_MEMBER} spec deleted inactive group_of line hopeless parked reserver grants leaving",
    "Shape": "key needs kind bundles request priority queue users waiting waiting_tasks running rank parking "
    "reserved_seq task_s",
    "Workload": "id shape name user key client detached program each throttle retries restarts held submitted enqueued "
    "since todo waiting_tasks unfinished granted turn blockers failure history grants dependants members",
    "History": "attempts retries restarts",
    "Grant": "id workload shape queue flavors charge places tasks admitted_at held stopped ends_at deadlines ranks "
    "failure port broken_at",
    "Place": "node room bundle devices in_bundle phase inside",
}
_LISTS = ("list", "set", "Indexes")
_DICTS = ("dict", "Counter", "OrderedDict")


class _Object:
    """An object of the old state, which is a row in the columns of its class."""

    __slots__ = ("_columns", "_row")

    def __init__(self, columns: dict[str, list[_Value]], row: int) -> None:
        self._columns, self._row = columns, row

    def __getitem__(self, field: str) -> _Value:
        return self._columns[field][self._row]


def import_format_1(text: bytes) -> dict[str, StoredTable]:
    cluster = _Reader().cluster(json.loads(text))  # Not orjson, which would round the sums that pass 64 bits.
    book, grants, workloads = cluster["quotas"], list(cluster["grants"].values()), list(cluster["workloads"].values())
    shape_rows = {shape: row for row, shape in enumerate(cluster["shapes"].values())}
    places = [(grant, bundle, place) for grant in grants for bundle, place in enumerate(grant["places"]) if place]
    group_bundles = {place["inside"]: (grant["id"], bundle) for grant, bundle, place in places if place["inside"]}
    known = cluster["nodes"]["by_number"]
    nodes = {place["node"]["number"]: place["node"] for _, _, place in places} | known

    def rows_of(shapes: Iterable[_Object]) -> list[int]:
        return [shape_rows[shape] for shape in shapes]

    def by_wake(parked: dict[str, _Object]) -> dict[str, list[int]]:
        return {wake: rows_of(each["shapes"]) for wake, each in parked.items()}

    def parking(part: int, unparked: object) -> Callable[[_Object], object]:
        return lambda shape: shape["parking"][part] if shape["parking"] else unparked

    return {
        "cluster": _table(
            [cluster],
            "seq rules",
            time="now",
            latest_by_name=_names,
            keys=_keys,
            spent_keys=lambda _: _of_no_owner([(key, None) for key in cluster["spent_keys"]]),
            ended_ids=lambda _: _of_no_owner(list(cluster["ended"])),
            gpu_demand=lambda _: {resource: str(amount) for resource, amount in cluster["gpu_demand"].items()},
        ),
        "pause": _table([cluster["paused"]] if cluster["paused"] else [], seq=0, workloads=1, queues=2, nodes=3),
        "quotas": _table([book], "flavors local_queues priority_classes fair_sharing", cohorts="cohort_specs"),
        "queues": _table(
            list(book["queues"].values()),
            "name spec deleted",
            declared=lambda queue: queue["name"] in book["declared"],
            ever_used=lambda queue: sorted(queue["used"]),
            shielded_tasks=lambda queue: queue["tree"]["evicted"] if queue is queue["tree"]["queues"][0] else [],
        ),
        "nodes": _table(
            [nodes[number] for number in sorted(nodes)],
            "number name incarnation address capacity labels taints cordons",
            state=lambda node: "forgotten" if node["number"] not in known else "alive" if node["alive"] else "dead",
            gpus_ever=lambda node: len(node["devices"]),
            occupied_gpus="occupied",
        ),
        "shapes": _table(
            list(shape_rows),
            "priority reserved_seq task_s",
            requirements="needs",
            parked_for=parking(0, None),
            wakes=parking(1, ()),
            never_fits=parking(2, False),
            reserves=parking(3, False),
        ),
        "workloads": _table(
            workloads,
            "id name user key client detached program each throttle retries restarts turn failure grants",
            shape=lambda workload: shape_rows[workload["shape"]],
            on_hold="held",
            enqueued_seq="enqueued",
            enqueued_at="since",
            unstarted="todo",
        ),
        "dependencies": _table(
            _dependencies(cluster["workloads"]), waiter=0, waiter_task=1, awaited=2, awaited_task=3, until=4, waiting=5
        ),
        "arrays": _table(list(_arrays(workloads)), workload=0, spans=1, unsuccessful=lambda _: {}),
        "attempts": _table(
            [
                (workload["id"], index, past["attempts"], past["retries"], past["restarts"])
                for workload in workloads
                for index, past in (workload["history"] or {}).items()
            ],
            workload=0,
            task_index=1,
            attempts=2,
            retries=3,
            restarts=4,
        ),
        "endings": _table([(each, *ended) for each, ended in cluster["ended"].items()], id=0, name=1, outcome=2),
        "grants": _table(
            grants,
            "id workload flavors admitted_at stopped ends_at port",
            shape=lambda grant: shape_rows[grant["shape"]],
            queue=lambda grant: grant["queue"] and grant["queue"]["name"],
            tasks=lambda grant: [(*task, state) for task, state in grant["tasks"].items()],
            awaiting_exit="held",
            deadlines=lambda grant: grant["deadlines"] or {},
            running_ranks="ranks",
            failed_rank="failure",
            lost_bundle_at="broken_at",
        ),
        "placements": _table(
            places,
            grant=lambda row: row[0]["id"],
            bundle=1,
            node=lambda row: row[2]["node"]["number"],
            gpus=lambda row: row[2]["devices"],
            phase=lambda row: row[2]["phase"],
            drawn_from=lambda row: None if row[2]["in_bundle"] is None else group_bundles[row[2]["room"]],
        ),
        "order": _table(
            [cluster],
            "clients",
            parked=lambda _: by_wake(cluster["parked"]),
            parked_by_queue=lambda _: {name: by_wake(queue["parked"]) for name, queue in book["queues"].items()},
            parked_by_group=lambda _: {group: rows_of(shapes) for group, shapes in cluster["parked_in_group"].items()},
            queues_wanting_room=lambda _: [queue["name"] for queue in cluster["wanting_room"]],
            grants_by_node=lambda _: {node["name"]: list(node["grants"]) for node in known.values()},
            grants_awaiting_exit="held",
            grants_exiting="leaving",
            incomplete_groups="broken",
        ),
    }


def _dependencies(workloads: dict[str, _Object]) -> list[tuple[str, int, str, int, str, None]]:
    """Format 1 had only dependencies on the success of whole workloads, and kept those of waiters that had ended."""
    pairs = [(waiter, awaited) for awaited in workloads for waiter in workloads[awaited]["dependants"] or ()]
    pairs.sort(key=lambda pair: int(pair[0]))
    return [(waiter, -1, awaited, -1, "succeeded", None) for waiter, awaited in pairs if waiter in workloads]


def _arrays(workloads: list[_Object]) -> Iterator[tuple[str, list[list[int]]]]:
    """Format 1 kept nothing of tasks that had ended, so an array consists of those that are unfinished."""
    for workload in workloads:
        tasks = (each for grant in (workload["grants"] or {}).values() for each in grant["tasks"].items())
        granted = [index for (its_id, index), state in tasks if its_id == workload["id"] and state != "void"]
        spans = sorted([*map(list, workload["todo"]), *([index, index + 1, 1] for index in granted)])
        if spans != [[0, 1, 1]]:
            yield workload["id"], spans


def _table(rows: Sequence[_Value], same: str = "", **changed: str | int | Callable[[_Value], object]) -> StoredTable:
    """`same` lists the fields that kept their names. Each other has its old name or position, or a function of the row.

    Where format 2 has a list of keys, the old dict itself is passed on, as it yields those keys.
    """
    sources = {field: field for field in same.split()} | changed
    getters = {field: source if callable(source) else itemgetter(source) for field, source in sources.items()}
    return {"rows": len(rows), "columns": {field: list(map(getter, rows)) for field, getter in getters.items()}}


class _Reader:
    """Decodes the old objects. They are stored in runs of one class, by column, and refer to each other by number."""

    def __init__(self) -> None:
        self._objects: list[_Value] = []

    def cluster(self, runs: list[tuple[str, int, _Value]]) -> _Object:
        """Makes every object empty first, as they refer to each other in circles."""
        columns_by_run: list[dict[str, list[_Value]]] = [{} for _ in runs]
        objects_by_run: list[list[_Value]] = [
            [[] if kind in _LISTS else {} if kind in _DICTS else _Object(columns, row) for row in range(size)]
            for (kind, size, _), columns in zip(runs, columns_by_run, strict=True)
        ]
        self._objects = list(chain.from_iterable(objects_by_run))
        for (kind, _, contents), columns, objects in zip(runs, columns_by_run, objects_by_run, strict=True):
            if kind in _LISTS or kind in _DICTS:
                fill: Callable[..., None] = list.extend if kind in _LISTS else dict.update
                for container, members in zip(objects, self._members(*contents), strict=True):
                    fill(container, members)
            else:
                check_names(f"field {kind}.", contents, _FIELDS[kind].split())
                columns.update((field, list(self._column(column))) for field, column in contents.items())
        root: _Object = self._objects[0]
        return root

    def _members(self, lengths: _Value, keys: _Value, values: _Value = None) -> Iterator[Iterator[_Value]]:
        """Each container's members, which must be read before the next one's."""
        members = zip(self._column(keys), self._column(values), strict=True) if values else self._column(keys)
        return map(islice, repeat(members), self._column(lengths))

    def _column(self, column: _Value) -> Iterator[_Value]:
        """Bytes come out as text, a range as its three numbers, and any other immutable container as a tuple."""
        match column:
            case ["same", value, length]:
                return repeat(value, length)
            case ["plain", list(values)]:
                return iter(values)
            case ["mixed", choices, parts]:
                return map(next, map(list(map(self._column, parts)).__getitem__, choices))
            case ["bytes", texts]:
                return (text.encode("latin-1").decode() for text in self._column(texts))
            case ["range", *bounds]:
                return zip(*map(self._column, bounds), strict=True)
            case ["frozen", _, lengths, members]:
                return map(tuple, self._members(lengths, members))
            case ["numbered", numbers]:
                return map(self._objects.__getitem__, self._column(numbers))
        raise ValueError("an unknown kind of column")


def _names(cluster: _Object) -> dict[str, dict[str, str]]:
    """Format 1 didn't store whose an ended workload was, so it counts as one that names no user."""
    uses = [(each, ended[0], None) for each, ended in cluster["ended"].items()]
    uses += [(each, workload["name"], workload["user"]) for each, workload in cluster["workloads"].items()]
    names: dict[str, dict[str, str]] = {name: {} for name in cluster["names"]}
    for workload_id, name, user in sorted(uses, key=lambda use: int(use[0])):
        if name in names:
            names[name].pop(user or "", None)  # The latest comes last.
            names[name][user or ""] = workload_id
    return names


def _keys(cluster: _Object) -> dict[str, dict[str, str]]:
    """Nor did it store whose a spent key was."""
    keys = {key: {"": workload_id} for key, workload_id in cluster["spent_keys"].items()}
    for key, workload_id in cluster["live_keys"].items():
        keys[key] = {cluster["workloads"][workload_id]["user"] or "": workload_id}
    return keys


def _of_no_owner(items: list[Any]) -> dict[str, list[Any]]:
    return {"": items} if items else {}
