"""What a task's processes really used, as its node measured it."""

from typing import Literal, TypedDict


class Used(TypedDict, total=False):
    """A figure that couldn't be measured is left out."""

    cpu_s: float  # User and system time.
    peak_memory_bytes: int  # The most that they held at once, less cached files.
    peak_gpu_memory_bytes: int  # On all of the task's GPUs together.
    gpu_busy: float  # The share of the time in which its GPUs computed, from 0 to 1.
    gpu_readings: int  # How many readings `gpu_busy` is the mean of.


UsedFigure = Literal["cpu_s", "peak_memory_bytes", "peak_gpu_memory_bytes", "gpu_busy", "gpu_readings"]

_PEAKS: tuple[Literal["peak_memory_bytes", "peak_gpu_memory_bytes"], ...] = "peak_memory_bytes", "peak_gpu_memory_bytes"


def combine_used(one: Used, other: Used) -> Used:
    """What two attempts, ranks or tasks used: the sum of their CPU time, the higher peaks, and the mean GPU load.

    Peaks aren't added up, as each task and rank asks for its memory by itself.
    """
    both = one | other
    if "cpu_s" in both:
        both["cpu_s"] = round(one.get("cpu_s", 0) + other.get("cpu_s", 0), 6)
    for peak in _PEAKS:
        if peak in both:
            both[peak] = max(one.get(peak, 0), other.get(peak, 0))
    if readings := one.get("gpu_readings", 0) + other.get("gpu_readings", 0):
        busy = sum(each.get("gpu_busy", 0) * each.get("gpu_readings", 0) for each in (one, other))
        both["gpu_busy"], both["gpu_readings"] = round(busy / readings, 6), readings
    return both
