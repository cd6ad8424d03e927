"""Following what a node's running tasks use. Both functions are called at intervals, in threads of the worker."""

from collections import Counter
from contextlib import suppress

import redis

from ...projections.views.used import RunningUse
from ..access.running_use import publish_running_use
from .incarnation import Incarnation

MEASURE_EVERY_S = 1.0  # NVML gives a GPU's load over at most its last second.


def measure_tasks(incarnation: Incarnation) -> None:
    """Give each running task's guard a reading of its GPUs, and ask what the task has used so far.

    NVML's figures are those of a whole device, so a task gets none while it shares a GPU with another.
    """
    slots = list(incarnation.slots.values())
    holders = Counter(device for slot in slots for device in slot.order["devices"])
    for slot in slots:
        if process := slot.process:
            devices = slot.order["devices"]
            is_alone = all(holders[device] == 1 for device in devices)
            reading = incarnation.gpus.memory_and_load(devices if is_alone else [])
            with suppress(RuntimeError):  # The loop has closed.
                incarnation.loop.call_soon_threadsafe(process.measure, *reading)


def publish_measurements(incarnation: Incarnation) -> None:
    """Store the guards' latest answers for `show`. If Redis is away or full, the next round tries again."""
    running: list[RunningUse] = []
    for launch, slot in list(incarnation.slots.items()):
        task, process = launch.running, slot.process
        if task and process and (latest := process.use.latest) and (used := process.use.uncharged()):
            running.append(
                {
                    "workload": task.workload,
                    "grant": launch.order["grant"],
                    "index": task.number,
                    "rank": launch.rank,
                    # A warm process is older than the call that it runs.
                    "seconds": min(latest["seconds"], incarnation.loop.time() - slot.started_at),
                    "used": used,
                    "gpu_idle_s": latest["gpu_idle_s"] if "gpu_busy" in used else None,
                }
            )
    if running:
        with suppress(redis.RedisError):
            publish_running_use(incarnation.link, incarnation.name, running)
