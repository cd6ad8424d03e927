"""The whole state as bytes, so that a reader needn't fold the log from its start.

A snapshot is a line of JSON with its format, position and checksum, and then a zlib stream of JSON that holds the
tables of `schema`. `capture` makes those tables from a cluster, and `restore` makes a cluster from them.
"""

import json
import zlib
from typing import NamedTuple

import orjson

from ...events.codec import Position
from ...events.errors import DamagedLog
from ..state.cluster import Cluster
from .capture import capture
from .columns import from_columns, to_columns
from .format1 import import_format_1
from .restore import restore
from .schema import SNAPSHOT_FORMAT


class Snapshot(NamedTuple):
    cluster: Cluster
    position: Position


def dump(cluster: Cluster, position: Position) -> bytes:
    """Encode the state at a position. That must be the end of a pass, as the state is consistent only there."""
    body = zlib.compress(orjson.dumps(to_columns(capture(cluster))), level=1)
    header = {
        "format": SNAPSHOT_FORMAT,
        "seq": position.seq,
        "crc": position.crc,
        "checksum": _checksum(position, body),
    }
    return json.dumps(header).encode() + b"\n" + body


def load(data: bytes) -> Snapshot:
    """Decode a snapshot of this format or an earlier one. Raises `DamagedLog` if it can't be trusted."""
    line, _, body = data.partition(b"\n")
    try:
        header = json.loads(line)
        written_in = header["format"]
        if written_in not in range(1, SNAPSHOT_FORMAT + 1):
            raise DamagedLog(
                f"The snapshot has format {written_in}, and this cohortq reads up to {SNAPSHOT_FORMAT}. Upgrade it."
            )
        position = Position(header["seq"], header["crc"])
        if header["checksum"] != _checksum(position, body):
            raise DamagedLog("The snapshot was changed: its checksum doesn't match.")
        text = zlib.decompress(body)
        stored = import_format_1(text) if written_in == 1 else orjson.loads(text)
        return Snapshot(restore(from_columns(stored, is_older=written_in < SNAPSHOT_FORMAT)), position)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error) as error:
        raise DamagedLog(f"The snapshot can't be read: {error!r}.") from error


def copy_of_unfinished(cluster: Cluster) -> Cluster:
    """A copy to play forward. It lacks what only new requests need: names, ended jobs, and idle users' run times."""
    tables = capture(cluster)
    rows = [row._replace(latest_by_name={}, ended_ids={}, ended_bytes={}) for row in tables.cluster]
    arrays = (each for each in tables.arrays if each.workload in cluster.workloads)
    tables = tables._replace(cluster=rows, endings=(), arrays=arrays, run_times=())
    text = orjson.dumps(to_columns(tables))  # So that the two share nothing.
    copy = restore(from_columns(orjson.loads(text), is_older=False))
    histories, users = cluster.run_times.by_user, (workload.user for workload in cluster.workloads.values())
    copy.run_times.by_user = {
        user: dict(histories[user]) for user in dict.fromkeys(users) if user and user in histories
    }
    return copy


def _checksum(position: Position, body: bytes) -> int:
    return zlib.crc32(body, zlib.crc32(b"%d %d" % position))
