"""The costliest pass that each hard input causes."""

import gc
import time
from collections.abc import Callable, Iterator

from cohortq.events.codec import Position, encode
from cohortq.services.scheduler import Outputs
from tests.services.hard_inputs import HARD_INPUTS, Trial

from .figures import Effort, Row, Target


def hard(effort: Effort) -> Iterator[Row]:
    """The CPU time of the longest pass, for each of the hard but legal inputs."""
    for play in HARD_INPUTS.values():
        trial = Trial(cpu_ms, effort.size)
        gc.disable()  # As the leader keeps a large state out of collections, they are no part of a pass.
        try:
            play(trial)
        finally:
            gc.enable()
        yield Row(play.__doc__, "ms", [max(trial.costs)], target=Target("at most", 1000))


def cpu_ms(run_pass: Callable[[], Outputs]) -> tuple[Outputs, float]:
    began = time.process_time()
    outputs = run_pass()
    encode(outputs.events, Position())
    return outputs, (time.process_time() - began) * 1000
