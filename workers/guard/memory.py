"""How much memory a job's processes hold. Only Linux tells."""

from contextlib import suppress

from .process_tree import descendants


def tree_bytes(guard: int, limit_bytes: int) -> int:
    """The memory that a guard's descendants hold, less cached files.

    Counting shared pages once is slow, so it is done only if the quick sum is above the limit.
    """
    pids = descendants(guard)
    resident = sum(_sum_of(f"/proc/{pid}/status", b"RssAnon:", b"RssShmem:") for pid in pids)
    if resident <= limit_bytes:
        return resident
    return sum(_sum_of(f"/proc/{pid}/smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") for pid in pids)


def _sum_of(path: str, *fields: bytes) -> int:
    with suppress(OSError), open(path, "rb") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))
    return 0
