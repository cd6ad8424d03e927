"""Keeping the steps that a script starts side by side from using the same CPUs and GPUs of its job.

Each CPU and GPU is a byte of a file, which the `srun` that uses it locks. The kernel drops the locks of a process that
ends, so nothing is left to clean up. All of a user's jobs on a machine share one small file, each at an offset that is
a hash of its identity.
"""

import fcntl
import os
import struct
import tempfile
import time
from collections.abc import Sequence
from hashlib import blake2b

from ...events.errors import Refused
from ...slurm.allocation import Share
from ...slurm.steps import Step, spread

_COUNTER = struct.Struct("QQ")  # A job's offset, and how many steps it has started.
_COUNTERS = 1 << 16  # If two running jobs ever share one, a step's number repeats.
_JOB_BITS, _RANK_BITS = 32, 17
_GPUS_FROM = 1 << (_RANK_BITS - 1)
_LOOK_AGAIN_S = 0.05


class Slots:
    def __init__(self, job: str, shares: Sequence[Share]) -> None:
        """`job` tells this attempt of this task from any other."""
        self._shares = shares
        self._key = int.from_bytes(blake2b(job.encode(errors="replace"), digest_size=4).digest()) >> 2
        path = os.path.join(tempfile.gettempdir(), f"cohortq-steps-{os.getuid()}")
        try:
            self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise Refused(f"{path} can't be opened: {error.strerror}. Set TMPDIR to a folder of your own.") from None
        self._counter_lock = (self._key + 1) << _JOB_BITS
        self._turn_lock = self._counter_lock + 1

    def next_number(self) -> int:
        """The number of a new step. The job's first is 0."""
        at = self._key % _COUNTERS * _COUNTER.size
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._counter_lock)
        owner, started = _COUNTER.unpack(os.pread(self._file, _COUNTER.size, at).ljust(_COUNTER.size, b"\0"))
        number: int = started if owner == self._key else 0
        os.pwrite(self._file, _COUNTER.pack(self._key, number + 1), at)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._counter_lock)
        return number

    def take(self, step: Step, *, overlap: bool) -> tuple[dict[int, int], dict[int, list[int]]]:
        """Wait until the step fits, and return the number of its tasks and the places of its GPUs on each rank.

        With `overlap` it doesn't wait, and takes nothing from other steps.
        """
        whole = {rank: (self._shares[rank].cpus, self._shares[rank].gpus) for rank in step.ranks}
        if not (counts := spread(step, whole)):
            raise Refused("Unable to create step: More processors or GPUs requested than the job has")
        if overlap:
            return counts, {rank: list(range(step.gpus_for(count))) for rank, count in counts.items()}
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._turn_lock)  # Only the first of the steps that wait looks.
        while True:
            cpus = {rank: self._lock_free(rank, range(whole[rank][0])) for rank in step.ranks}
            gpus = {rank: self._lock_free(rank, range(_GPUS_FROM, _GPUS_FROM + whole[rank][1])) for rank in step.ranks}
            if counts := spread(step, {rank: (len(cpus[rank]), len(gpus[rank])) for rank in step.ranks}):
                break
            time.sleep(_LOOK_AGAIN_S)
        for rank in step.ranks:
            count = counts.get(rank, 0)
            gpu_count = step.gpus_for(count) if count else 0
            for spare in cpus[rank][count * step.cpus_per_task :] + gpus[rank][gpu_count:]:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._byte(rank, spare))
            gpus[rank] = [slot - _GPUS_FROM for slot in gpus[rank][:gpu_count]]
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._turn_lock)
        return counts, gpus

    def _byte(self, rank: int, slot: int) -> int:
        return self._counter_lock + ((rank + 1) << _RANK_BITS) + slot

    def _lock_free(self, rank: int, slots: range) -> list[int]:
        """Lock those of the slots that no other step has, and return them."""
        locked = []
        for slot in slots:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, self._byte(rank, slot))
                locked.append(slot)
            except (BlockingIOError, PermissionError):
                continue
        return locked
