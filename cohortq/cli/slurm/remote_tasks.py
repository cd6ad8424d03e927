"""A step's tasks on the job's other nodes."""

import os
from collections.abc import Mapping, Sequence
from functools import cache

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...slurm.steps import StepTask
from ...workers.access.output import Attempt
from ...workers.access.remote_process import CUT_OFF, RemoteProcess
from ...workers.access.submitter import is_utf8
from ..options import given_cluster
from ..render.terminal import notice


@cache
def _link() -> Link:
    return given_cluster()


def run_on_terminal(task: StepTask, command: Sequence[str]) -> int:
    from ..foreground.entering import enter_job

    job = os.environ["COHORTQ_JOB"] + (f"_{index}" if (index := os.environ.get("SLURM_ARRAY_TASK_ID")) else "")
    return enter_job(_link(), job, command, rank=task.rank, terminal=True, variables=task.variables)


class RemoteTask:
    def __init__(
        self,
        task: StepTask,
        command: Sequence[str],
        environment: Mapping[str, str],
        directory: str | None,
        streams: Sequence[int],
    ) -> None:
        job, index, attempt = (os.environ[f"COHORTQ_{name}"] for name in ("JOB", "INDEX", "ATTEMPT"))
        self._node = task.node
        self._process = RemoteProcess(
            _link(),
            task.node,
            Attempt(job, int(index), int(attempt), task.rank),
            command,
            streams,
            variables={name: value for name, value in environment.items() if is_utf8(name + value)},
            inherit=False,
            directory=os.path.abspath(directory or os.curdir),
        )
        self.send_signal = self._process.send_signal

    def wait(self) -> int:
        try:
            code, problem = self._process.wait(), self._process.problem
        except Refused as error:
            code, problem = CUT_OFF, str(error)
        if problem:
            notice(f"srun: error: {self._node}: {problem}")
        return code
