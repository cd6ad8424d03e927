"""What this machine has: CPUs, memory, GPUs and an address."""

import os
import re
import socket
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import psutil
import pynvml

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...events.values.amounts import GPU, MILLI, Amounts

GPU_MODEL_LABEL = "gpu-model"
OCCUPIED_SHARE = 0.1  # Of a GPU's memory. A desktop or the driver takes less.


def detect_cpu_and_memory(root: Path = Path("/")) -> Amounts:
    """The least of what the machine has, and what this process's affinity and control groups allow."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpu, memory = [cpus * MILLI], [psutil.virtual_memory().total]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2:
            cpu.append(quota[0] * MILLI // quota[1])
        memory += _numbers(group / "memory.max", group / "memory.limit_in_bytes")
    return {"cpu": max(min(cpu), MILLI), "memory": min(memory)}  # With less than one CPU, no plain job would fit.


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of our groups and their ancestors, in either version of cgroups."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """`max` and `-1`, which stand for no limit, aren't among them."""
    return [
        int(word) for file in files if os.access(file, os.R_OK) for word in file.read_text().split() if word.isdigit()
    ]


class Gpus:
    """The node's GPUs. The scheduler numbers them from 0, and `ids` says what CUDA calls them."""

    def __init__(self, declared: Amounts) -> None:
        """A declared count needs no real GPUs."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        listed = re.findall(r"[^,\s]+", re.split(r"(?:^|,)\s*(?:-|NoDevFiles)", visible or "")[0])
        self._handles = _nvml_devices(None if visible is None else listed)
        self.count = declared[GPU] // MILLI if GPU in declared else len(self._handles)
        if listed and self.count > len(listed):
            raise Refused(f"The node is to have {self.count} gpu, but CUDA_VISIBLE_DEVICES={visible} lists fewer.")
        self._ids: list[str] = listed if listed and GPU in declared else list(self._handles)

    @property
    def real(self) -> bool:
        return bool(self._handles)

    def ids(self, devices: list[int]) -> list[str]:
        """Devices beyond the known ones, which are declared or were added later, take the lowest unused numbers."""
        unused = (str(number) for number in count() if str(number) not in self._ids)
        self._ids += islice(unused, max(0, max(devices, default=-1) + 1 - len(self._ids)))
        return [self._ids[device] for device in devices]

    def labels(self) -> dict[str, str]:
        models = set()
        for _, handle in self._real_devices():
            with suppress(pynvml.NVMLError):
                models.add(re.sub(r"[^\w.]+", "-", pynvml.nvmlDeviceGetName(handle).removeprefix("NVIDIA ")))
        return {GPU_MODEL_LABEL: models.pop() if len(models) == 1 else "mixed"} if models else {}

    def filled(self) -> set[int]:
        """The devices whose memory is in use. Process ids would say by whom, but a container sees only the host's."""
        filled = set()
        for device, handle in self._real_devices():
            with suppress(pynvml.NVMLError):
                memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
                if memory.used > OCCUPIED_SHARE * memory.total:
                    filled.add(device)
        return filled

    def _real_devices(self) -> list[tuple[int, Any]]:
        named = enumerate(self._ids[: self.count])
        return [(device, self._handles[name]) for device, name in named if name in self._handles]


def _nvml_devices(visible: list[str] | None) -> dict[str, Any]:
    """Handles by CUDA's name. As in CUDA, a UUID can be cut short, and the list ends at a name that doesn't exist."""
    found: dict[str, Any] = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        every = {str(index): pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())}
        for name in every if visible is None else visible:
            by_uuid = (handle for handle in every.values() if pynvml.nvmlDeviceGetUUID(handle).startswith(name))
            found[name] = every.get(name) or next(by_uuid, None) or pynvml.nvmlDeviceGetHandleByUUID(name)
    return found


def own_address(link: Link) -> str:
    """The address from which this machine reaches Redis, which is the likeliest to reach it from other nodes."""
    pool: Any = link.redis.connection_pool
    connection = pool.get_connection()
    ours = connection._sock.getsockname()  # What Redis sees of us may be a gateway's.
    pool.release(connection)
    return str(ours[0]) if isinstance(ours, tuple) else "127.0.0.1"


def free_port(avoid: Container[int]) -> int | None:
    with suppress(OSError):
        for _ in range(100):
            with socket.socket() as probe:
                probe.bind(("", 0))  # It never listens.
                if (port := int(probe.getsockname()[1])) not in avoid:
                    return port
    return None
