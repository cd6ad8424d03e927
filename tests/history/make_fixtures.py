"""Write a small log, snapshot and archive in today's format, which all later versions must open.

Run it once for each new format, from the repository's root: python -m tests.history.make_fixtures
"""

import os
import shutil
import tempfile
from pathlib import Path

import fakeredis
import orjson

from cohortq.events.codec import position_of
from cohortq.events.connection import Link
from cohortq.events.keys import Keys
from cohortq.events.log import FORMAT
from cohortq.projections.cluster import Cluster
from cohortq.projections.fold import fold
from cohortq.workers.history import Keeper
from cohortq.workers.history.retention import Retention
from tests.history.logs import append, export, passes, random_log

FIXTURES = Path(__file__).parent / "fixtures"


def make(folder):
    events = max(
        (random_log(seed, steps=35) for seed in range(50)), key=lambda log: len({each["type"] for each in log})
    )
    link, state = Link(fakeredis.FakeRedis(protocol=2), Keys()), Cluster()
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["COHORTQ_ARCHIVE"] = scratch
        archive = Path(scratch, "default")
        archive.mkdir()
        (archive / "holder").write_text("the projector")
        keeper = Keeper(link, Retention(redis_events=len(events) // 2, archive_s=1e10))
        for logged in passes(events):
            append(link, logged)
            keeper.keep(fold(logged, state), position_of(logged[-1]))
        shutil.copytree(archive, folder / "archive" / "default")
    export(folder / "log.jsonl", events)
    marks = link.redis.hgetall(link.keys("history"))
    (folder / "latest.snapshot").write_bytes(marks.pop(b"snapshot"))
    in_redis = {"marks": {name.decode(): value.decode() for name, value in marks.items()}}
    for listing in ("snapshots", "segments"):
        pieces = link.redis.zrange(link.keys("history", listing), 0, -1, withscores=True)
        in_redis[listing] = {piece.decode(): seq for piece, seq in pieces}
    (folder / "redis.json").write_bytes(orjson.dumps(in_redis, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


if __name__ == "__main__":
    make(FIXTURES / f"format-{FORMAT}")
