"""The cap on a stream of output."""

import os
import random
import re
from types import SimpleNamespace

import pytest

from cohortq.workers.guard.stream_files import DISK_RESERVE_BYTES, StreamReader, StreamWriter

MIB = 1 << 20
DROPPED = rb"\n\[cohortq: ([\d,]+) bytes of output were dropped here\]\n"


@pytest.fixture
def path(tmp_path):
    return f"{tmp_path}/0.out"


@pytest.fixture
def disk(monkeypatch):
    disk = SimpleNamespace(f_frsize=1, f_blocks=1 << 40, f_bavail=1 << 39)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    return disk


def read(path, offset=0):
    with StreamReader(path) as stream:
        return stream.read(offset, 1 << 30)


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


def test_output_is_whole_up_to_the_cap_and_then_keeps_its_start_and_its_end(path, tmp_path):
    data, writer = random.Random(0).randbytes(10_100), StreamWriter(path, cap_bytes=1000)
    writer.write(data[:1000])
    assert read(path) == (data[:1000], 1000)
    writer.write(data[1000:])
    writer.close()
    start, dropped, end = re.split(DROPPED, read(path)[0])
    assert (start, dropped, end) == (data[:500], b"9,250", data[-350:])
    assert stored_bytes(tmp_path) <= 1000


def test_a_follower_that_keeps_up_misses_nothing_past_the_cap(path):
    writer, offset = StreamWriter(path, cap_bytes=1000), 0
    for number in range(1000):
        writer.write(line := b"line %d\n" % number)
        chunk, offset = read(path, offset)
        assert chunk == line
    writer.close()


def test_on_a_disk_that_runs_low_output_stops_growing_and_still_has_its_end(path, tmp_path, disk):
    writer = StreamWriter(path, cap_bytes=1 << 30)
    writer.write(bytes(MIB))
    disk.f_bavail = DISK_RESERVE_BYTES - 1
    for chunk in *[bytes(MIB)] * 5, b"end":
        writer.write(chunk)
    writer.close()
    assert stored_bytes(tmp_path) < 1.2 * MIB
    assert read(path)[0].endswith(b"end") and re.search(DROPPED, read(path)[0])


def test_the_last_part_of_a_disk_is_never_taken(path, tmp_path, disk):
    writer = StreamWriter(path, cap_bytes=MIB)
    disk.f_bavail = MIB
    writer.write(b"lost")
    assert (stored_bytes(tmp_path), "disk is almost full" in writer.problem) == (0, True)
    disk.f_bavail = DISK_RESERVE_BYTES
    writer.write(b"kept")
    writer.close()
    assert re.split(DROPPED, read(path)[0]) == [b"", b"4", b"kept"]


def test_files_that_an_earlier_task_left_under_the_same_path_are_replaced(path):
    for data in bytes(5000), b"new":
        writer = StreamWriter(path, cap_bytes=1000)
        writer.write(data)
        writer.close()
    assert read(path) == (b"new", 3)


@pytest.mark.parametrize("end", [b"", b"\n"])
def test_the_last_lines_are_found_across_files_by_reading_little_more_than_them(path, end, monkeypatch):
    lines = [b"%d\n" % number for number in range(400_000)] + [b"last" + end]
    writer = StreamWriter(path, MIB)
    writer.write(b"".join(lines))
    writer.close()
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    with StreamReader(path) as stream:
        for count in 0, 1, 3, 35_000:
            assert stream.read(stream.start_of_last_lines(count), MIB)[0] == b"".join(lines[len(lines) - count :])
            assert count > 3 or sum(sizes) < MIB // 4
        assert stream.start_of_last_lines(10**9) == 0
