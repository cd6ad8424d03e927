"""How much memory a job's processes hold. Only Linux tells."""

from contextlib import suppress

from .process_tree import descendants


def tree_bytes(guard: int, limit_bytes: int) -> int:
    """The memory that a guard's descendants hold, less cached files.

    Counting shared pages once is slow, so it is done only if the quick sum is above the limit. A process can keep
    its user from doing so, and then its quick figure counts.
    """
    pids = descendants(guard)
    resident = sum(map(_resident_bytes, pids))
    if resident <= limit_bytes:
        return resident
    return sum(_proportional_bytes(pid) or _resident_bytes(pid) for pid in pids)


def _resident_bytes(pid: int) -> int:
    return sum(_sizes(f"/proc/{pid}/status", b"RssAnon:", b"RssShmem:"))


def _proportional_bytes(pid: int) -> int:
    return sum(_sizes(f"/proc/{pid}/smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:"))


def resident_peak_and_files(pid: int) -> list[int]:
    """The most bytes that a process has had in memory, mapped files included, and the size of those files now."""
    return _sizes(f"/proc/{pid}/status", b"VmHWM:", b"RssFile:")


def _sizes(path: str, *fields: bytes) -> list[int]:
    """The bytes that a file of /proc gives for each field. They are 0 for a process that has ended."""
    found: dict[bytes, bytes] = {}
    with suppress(OSError), open(path, "rb") as lines:
        found = dict(line.split()[:2] for line in lines if line.startswith(fields))
    return [int(found.get(field, 0)) << 10 for field in fields]
