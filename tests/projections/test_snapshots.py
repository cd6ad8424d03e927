import ast
import inspect
import json
import random
import zlib
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import pytest

from cohortq.events.codec import Position, position_of
from cohortq.events.errors import DamagedLog
from cohortq.projections import snapshot
from cohortq.projections.fold import fold
from cohortq.projections.snapshot import columns, schema
from cohortq.projections.state.cluster import Cluster
from cohortq.services.replay.verify import verify
from cohortq.workers.access.history import Export
from tests.logs import CACHES, attributes_of, passes, portrait, random_log, read_back
from tests.services.histories import history_of

STATES = Path(__file__).parent.parent / "fixtures" / "format-1" / "states"

# What `restore` works out again. `capture` must read any other attribute of the state.
REBUILT = {
    "Calendar": "starts",
    "Cluster": "unfinished_of grants_with_limit",
    "Remembered": "count",
    "UnfinishedByOwner": "workloads size_bytes shapes",
    "Waiting": "preferring nested reservers other_reservers",
    "Nodes": "by_incarnation silent",
    "Node": "free zero_resource_grants used_slots slots_of_owners",
    "Room": "free",
    "QuotaBook": "trees cohorts",
    "Tree": "root strict_queues",
    "Cohort": "weight parent height flavors_of quota kept ceiling children",
    "Queue": "preempts weight parent height flavors_of quota kept ceiling inactive group_of line infeasible reserver "
    "at_user_limit unlisted",
    "Shape": "needs kind bundles request references waiting waiting_tasks running queue_position "
    "bundle_kinds slot on_nodes two_phase",
    "Workload": "submitted waiting_tasks unfinished granted members blockers dependants",
    "Grant": "in_books charge lent_cpus awaits",
    "BundlePlacement": "bundle",
    "KeyedHeap": "members _heap",
    "ParkedShapes": "_needing alike",
}


def copied(state):
    return snapshot.load(snapshot.dump(state, Position(state.seq, 7))).cluster


def edited(data, edit):
    """A snapshot with other contents, and the right checksum for them."""
    head, _, body = data.partition(b"\n")
    header, contents = json.loads(head), json.loads(zlib.decompress(body))
    edit(contents)
    body = zlib.compress(json.dumps(contents).encode())
    header["checksum"] = snapshot._checksum(Position(header["seq"], header["crc"]), body)
    return json.dumps(header).encode() + b"\n" + body


def contents_of(data):
    return json.loads(zlib.decompress(data.partition(b"\n")[2]))


def log_of_cohort_trees(seed):
    history = history_of(seed)
    for _ in history.play(80):
        pass
    return read_back(history.virtual.events)


def attributes_named_in(module):
    source = inspect.getsource(import_module(f"{snapshot.__name__}.{module}"))
    return {node.attr for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("make_log", [random_log, log_of_cohort_trees])
def test_deciding_from_a_snapshot_equals_deciding_from_the_start(make_log, seed):
    logged, state = passes(make_log(seed)), Cluster()
    cuts = set(random.Random(seed).sample(range(len(logged)), 8))
    for number, events in enumerate(logged):
        if number in cuts:
            original, state = state, copied(state)
            assert portrait(state) == portrait(original)
        assert verify(state, events).difference is None


@pytest.mark.parametrize("folder", sorted(STATES.iterdir()), ids=lambda folder: folder.name)
def test_every_kind_of_state_comes_back_as_it_was(folder):
    state = Cluster()
    for events in passes(Export(folder / "log.jsonl.gz").events()):
        assert portrait(copied(fold(events, state))) == portrait(state)


def test_every_attribute_of_the_state_is_either_stored_or_rebuilt():
    """If this fails, `projections/snapshot/schema.py` says how to store what you have added."""
    found = {}
    for path in STATES.rglob("*.snapshot"):
        portrait(snapshot.load(path.read_bytes()).cluster, visit=lambda each: found.setdefault(type(each), each))
    stored = attributes_named_in("capture")
    forgotten = [
        f"{kind.__name__}.{name}"
        for kind, each in found.items()
        for name in attributes_of(each)
        if name not in {*stored, *CACHES, *REBUILT.get(kind.__name__, "").split()}
    ]
    assert not forgotten


def test_every_stored_field_is_read_when_restoring():
    fields = {field for record in (schema.Tables, *columns._RECORDS.values()) for field in record._fields}
    assert not fields - attributes_named_in("restore")


@pytest.mark.parametrize("new_name", ["renamed", None], ids=["renamed", "dropped"])
def test_each_table_and_field_that_is_renamed_or_dropped_is_caught(new_name):
    data = snapshot.dump(*snapshot.load(min(STATES.rglob("*.snapshot")).read_bytes()))
    for table, stored in contents_of(data).items():
        assert_caught(data, lambda contents: contents, table, new_name)
        for field in stored["columns"]:
            assert_caught(data, lambda contents, table=table: contents[table]["columns"], field, new_name)


@pytest.mark.parametrize("new_name", ["renamed", None], ids=["renamed", "dropped"])
def test_so_is_each_field_of_format_1(new_name):
    tried = set()
    for data in map(Path.read_bytes, sorted(STATES.rglob("*.snapshot"))):
        for run, (kind, _, fields) in enumerate(contents_of(data)):
            for field in fields if isinstance(fields, dict) else ():
                if (kind, field) not in tried:
                    tried.add((kind, field))
                    assert_caught(data, lambda contents, run=run: contents[run][2], field, new_name)
    assert len(tried) == 166


def assert_caught(data, find_holder, name, new_name):
    def edit(contents):
        value = find_holder(contents).pop(name)
        if new_name:
            find_holder(contents)[new_name] = value

    with pytest.raises(DamagedLog, match=rf"(unknown|lacks the) (table |field \w+\.)({name}|{new_name})\."):
        snapshot.load(edited(data, edit))


def test_a_field_that_was_added_later_has_its_default_in_older_snapshots_only(monkeypatch):
    class WithOwner(NamedTuple):
        id: str
        name: str | None
        outcome: str
        user: str | None
        size_bytes: int
        owner: str = "nobody"

    stored = contents_of(snapshot.dump(fold(random_log(1)), Position()))
    monkeypatch.setitem(columns._RECORDS, "endings", WithOwner)

    assert {ending.owner for ending in columns.from_columns(stored, is_older=True).endings} == {"nobody"}
    with pytest.raises(DamagedLog, match=r"lacks the field endings\.owner"):
        columns.from_columns(stored, is_older=False)


def test_a_snapshot_knows_its_position():
    events = passes(random_log(1, steps=3))[0]
    assert snapshot.load(snapshot.dump(fold(events), position_of(events[-1]))).position == position_of(events[-1])


def test_sums_beyond_64_bits_stay_exact():
    state = Cluster()
    state.gpu_demand["memory"] = (1 << 70) + 1
    assert copied(state).gpu_demand == state.gpu_demand


def test_any_changed_byte_is_noticed():
    data = snapshot.dump(Cluster(), Position(12, 34))
    for offset in range(len(data)):
        with pytest.raises(DamagedLog):
            snapshot.load(data[:offset] + bytes([data[offset] ^ 2]) + data[offset + 1 :])


def test_a_later_format_asks_for_an_upgrade():
    data = snapshot.dump(Cluster(), Position()).replace(b'"format": %d' % schema.SNAPSHOT_FORMAT, b'"format": 99')
    with pytest.raises(DamagedLog, match=r"format 99.*Upgrade"):
        snapshot.load(data)
