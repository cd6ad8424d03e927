import inspect
import json
import random
import zlib

import pytest

from cohortq.events.codec import Position, position_of
from cohortq.events.errors import DamagedLog
from cohortq.projections import snapshot
from cohortq.projections.fold import fold
from cohortq.projections.state import cluster, nodes, quotas, workloads
from cohortq.projections.state import keyed_heap as line
from cohortq.projections.state import task_ranges as indexes
from cohortq.projections.state.cluster import Cluster
from cohortq.services.replay.verify import verify
from tests.logs import passes, portrait, random_log


def copied(state):
    return snapshot.load(snapshot.dump(state, Position(state.seq, 7))).cluster


def edited(data, edit):
    """A snapshot with other tables, and the right checksum for them."""
    head, _, body = data.partition(b"\n")
    header, tables = json.loads(head), json.loads(zlib.decompress(body))
    edit(tables)
    body = zlib.compress(json.dumps(tables).encode())
    header["checksum"] = snapshot._checksum(Position(header["seq"], header["crc"]), body)
    return json.dumps(header).encode() + b"\n" + body


@pytest.mark.parametrize("seed", range(20))
def test_deciding_from_a_snapshot_equals_deciding_from_the_start(seed):
    events, share, was_deciding = random_log(seed), random.Random(seed).random(), seed % 2
    cut = events[int(share * (len(events) - 1))]["pass"] - 1
    state = Cluster()
    verify(state, events[:cut]) if was_deciding else fold(events[:cut], state)

    copy = copied(state)

    state.nodes.could_hold.clear()
    for shape in state.shapes.values():
        shape.options = None
    for queue in state.quotas.queues.values():
        queue.by_priority = None
    assert portrait(copy, sharing=True) == portrait(state, sharing=True)
    assert verify(copy, events[cut:]).difference is None


def test_every_class_of_the_state_can_be_stored():
    modules = cluster, indexes, line, nodes, quotas, workloads
    defined = {
        name
        for module in modules
        for name, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__
    }
    assert defined - snapshot._CLASSES.keys() == {"Member", "Option"}  # One is a base, and one is only cached.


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
    with pytest.raises(DamagedLog, match=r"format 99.*Upgrade"):
        snapshot.load(snapshot.dump(Cluster(), Position()).replace(b'"format": 1', b'"format": 99'))


def test_only_the_classes_of_the_state_can_be_loaded():
    data = edited(snapshot.dump(Cluster(), Position()), lambda tables: tables.append(["Path", 1, {}]))
    with pytest.raises(DamagedLog, match="Path"):
        snapshot.load(data)


def test_a_field_that_is_newer_than_the_snapshot_takes_its_default():
    def forget(tables):
        for name, _, contents in tables:
            for field in {"Cluster": ["gpu_demand"], "Queue": ["leaving", "grants"]}.get(name, ()):
                del contents[field]

    state = snapshot.load(edited(snapshot.dump(Cluster(), Position()), forget)).cluster
    assert portrait(state) == portrait(Cluster())
