"""Keeping the steps that a script starts side by side from using the same CPUs and GPUs of its job.

The job's guard names a file for this, and removes it at the job's end. Each CPU and GPU is a byte of that file, which
the `srun` that uses it locks. The kernel drops the locks of a process that ends, however it ends.
"""

import fcntl
import os
import time
from collections.abc import Mapping

from ...events.errors import Refused
from ...slurm.steps import Placement, StepRequest, spread

_TURN = 0  # The byte that the first of the waiting steps has locked. Only that one looks for room.
_BYTES_OF_RANK = 1 << 17
_FIRST_GPU = _BYTES_OF_RANK // 2  # CPUs have the bytes before it.
_LOOK_AGAIN_S = 0.05


class Slots:
    def __init__(self, path: str) -> None:
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError as error:
            raise Refused(f"The job's list of steps, {path}, can't be written: {error.strerror}.") from None

    def next_number(self) -> int:
        """The number of a new step, from 0. The file grows by a byte for each."""
        os.write(self._file, b".")
        return os.lseek(self._file, 0, os.SEEK_CUR) - 1

    def take(self, step: StepRequest, whole: Mapping[int, tuple[int, int]]) -> Placement:
        """Wait until other steps leave room for this one, and keep that. `whole` has each rank's CPUs and GPUs."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _TURN)
        while True:
            cpus = {rank: self._lock_free(rank, range(whole[rank][0])) for rank in whole}
            gpus = {rank: self._lock_free(rank, range(_FIRST_GPU, _FIRST_GPU + whole[rank][1])) for rank in whole}
            if counts := spread(step, {rank: (len(cpus[rank]), len(gpus[rank])) for rank in whole}):
                break
            time.sleep(_LOOK_AGAIN_S)
        for rank in whole:
            count = counts.get(rank, 0)
            gpu_count = step.gpus_for(count) if count else 0
            for spare in cpus[rank][count * step.cpus_per_task :] + gpus[rank][gpu_count:]:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _byte(rank, spare))
            gpus[rank] = [slot - _FIRST_GPU for slot in gpus[rank][:gpu_count]]
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, _TURN)
        return Placement(counts, gpus)

    def _lock_free(self, rank: int, slots: range) -> list[int]:
        """Lock those of the slots that no other step has, and return them."""
        locked = []
        for slot in slots:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, _byte(rank, slot))
                locked.append(slot)
            except (BlockingIOError, PermissionError):
                continue
        return locked


def _byte(rank: int, slot: int) -> int:
    return (rank + 1) * _BYTES_OF_RANK + slot
