"""This machine's GPUs, as NVIDIA's management library (NVML) reports them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

import pynvml

from ...events.errors import Refused
from ...events.values.amounts import GPU, MILLI, Amounts

GPU_MODEL_LABEL = "gpu-model"
OCCUPIED_SHARE = 0.1  # Of a GPU's memory. A desktop or the driver takes less.

# A working GPU can answer these when asked about its memory: one that shares the CPU's, or that MIG has divided.
_NOT_TOLD = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


@dataclass(slots=True)
class _Device:
    name: str  # What CUDA_VISIBLE_DEVICES calls it while all is well: its index, or as the worker's own variable did.
    handle: object = None  # None if NVML doesn't know it, or can't reach it.
    uuid: str | None = None
    error: str | None = None
    is_filled: bool = False
    is_forbidden: bool = False  # As by a cgroup. CUDA's indexes skip such a GPU.

    def look(self) -> None:
        if self.handle is None:
            return
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(self.handle)
            self.error, self.is_filled = None, memory.used > OCCUPIED_SHARE * memory.total
        except pynvml.NVMLError as error:
            self.error, self.is_filled = None if error.value in _NOT_TOLD else str(error), False


class GpuReadings(NamedTuple):
    filled: set[int]  # Their memory is in use. Process ids would say by whom, but a container sees only the host's.
    failed: set[int]
    fault: str | None  # Why GPUs are out of service, also those that failed before the node could offer them.


class Gpus:
    """The GPUs that the node offers. The scheduler numbers them from 0, and `ids` says what CUDA calls them."""

    def __init__(self, declared: Amounts) -> None:
        """Offer the GPUs that work now, or as many as are declared, which need not exist."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        listed = re.findall(r"[^,\s]+", re.split(r"(?:^|,)\s*(?:-|NoDevFiles)", visible or "")[0])
        self._nvml_fault: str | None = None
        self._installed = self._detect() if declared.get(GPU) != 0 and (listed or visible is None) else []
        self._names_are_given = visible is not None
        chosen = self._installed if visible is None else self._named(listed, must_exist=GPU not in declared)
        self._devices = sorted(chosen, key=lambda device: device.error is not None)
        self.count = declared[GPU] // MILLI if GPU in declared else sum(not each.error for each in self._devices)
        if listed and self.count > len(listed):
            raise Refused(f"The node is to have {self.count} gpu, but CUDA_VISIBLE_DEVICES={visible} lists fewer.")

    @property
    def real(self) -> bool:
        return bool(self._installed)

    def ids(self, numbers: list[int]) -> list[str]:
        """What CUDA_VISIBLE_DEVICES calls these GPUs.

        Devices beyond the known ones, which are declared or were added later, take the lowest unused indexes.
        CUDA doesn't count a GPU that it can't reach, so once one has failed, the others are named by their UUIDs.
        """
        if not numbers:
            return []
        names = {device.name for device in self._devices}
        unused = (_Device(str(index)) for index in count() if str(index) not in names)
        self._devices += islice(unused, max(0, max(numbers) + 1 - len(self._devices)))
        by_uuid = not self._names_are_given and any(device.error for device in self._installed)
        devices = (self._devices[number] for number in numbers)
        return [device.uuid if by_uuid and device.uuid else device.name for device in devices]

    def labels(self) -> dict[str, str]:
        models = set()
        for device in self._devices[: self.count]:
            with suppress(pynvml.NVMLError):
                if device.handle is not None:
                    models.add(re.sub(r"[^\w.]+", "-", pynvml.nvmlDeviceGetName(device.handle).removeprefix("NVIDIA ")))
        return {GPU_MODEL_LABEL: models.pop() if len(models) == 1 else "mixed"} if models else {}

    def look(self) -> None:
        """Ask NVML about the offered GPUs again. It can take long, so call it in a thread."""
        for device in self._devices[: self.count]:
            device.look()

    def readings(self) -> GpuReadings:
        """What the last look found."""
        offered = list(enumerate(self._devices[: self.count]))
        faults = [
            f"GPU {device.name} is out of service (NVML: {device.error})." for device in self._devices if device.error
        ]
        return GpuReadings(
            filled={number for number, device in offered if device.is_filled},
            failed={number for number, device in offered if device.error},
            fault=self._nvml_fault or " ".join(faults) or None,
        )

    def memory_and_load(self, numbers: list[int]) -> tuple[int | None, float | None]:
        """The bytes in use on these GPUs together, and their mean load from 0 to 1, as far as NVML tells them."""
        handles = [device.handle for number, device in enumerate(self._devices) if number in numbers]
        memory_bytes = load = None
        if handles and None not in handles:
            with suppress(pynvml.NVMLError):
                memory_bytes = sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
            with suppress(pynvml.NVMLError):
                load = sum(pynvml.nvmlDeviceGetUtilizationRates(each).gpu for each in handles) / len(handles) / 100
        return memory_bytes, load

    def _detect(self) -> list[_Device]:
        try:
            pynvml.nvmlInit()
            devices = [_Device(str(index)) for index in range(pynvml.nvmlDeviceGetCount())]
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:  # That is just a machine with no NVIDIA driver.
                is_mismatch = error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
                cause = "Driver/library version mismatch" if is_mismatch else str(error)
                advice = "Reboot, or reload the driver" if is_mismatch else "See what nvidia-smi says"
                self._nvml_fault = f"No GPU can be detected (NVML: {cause}). {advice}, and restart the worker."
            return []
        for index, device in enumerate(devices):
            try:
                device.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            except pynvml.NVMLError as error:
                device.error, device.is_forbidden = str(error), error.value == pynvml.NVML_ERROR_NO_PERMISSION
                continue
            with suppress(pynvml.NVMLError):  # If the GPU is at fault, the look finds that too.
                device.uuid = pynvml.nvmlDeviceGetUUID(device.handle)
            device.look()
        return devices

    def _named(self, names: list[str], must_exist: bool) -> list[_Device]:
        """The devices of these names. As in CUDA, a UUID can be cut short, and an unknown name ends the list."""
        found: dict[str, _Device] = {}
        allowed = list(enumerate(device for device in self._installed if not device.is_forbidden))
        for name in names:
            known = (each for index, each in allowed if name == str(index) or (each.uuid or "").startswith(name))
            if match := next(known, None):
                found[name] = _Device(name, match.handle, match.uuid, match.error, match.is_filled)
                continue
            found[name] = device = _Device(name)
            if self._installed:
                try:
                    device.handle = pynvml.nvmlDeviceGetHandleByUUID(name)  # An instance that MIG has made.
                except pynvml.NVMLError as error:
                    if error.value not in (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT):
                        device.error = str(error)
            if must_exist and device.handle is None and not device.error:
                del found[name]
                break
        return list(found.values())
