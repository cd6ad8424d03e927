"""The tie between `run` and a job that has its terminal or its stdin."""

from contextlib import ExitStack

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...workers.access.output import Attempt
from ...workers.access.remote_process import RemoteProcess
from ...workers.guard.descriptors import in_background
from ..requests import ask
from .own_streams import pass_on_resizes, raw_terminal, terminal_size


class Attachment:
    """Gives the job our streams until `close`. If the tie breaks before the job has exited, it cancels the job."""

    def __init__(self, link: Link, node: str, attempt: Attempt, stdout: int, *, terminal: bool) -> None:
        self.broke = False
        self._link, self._workload, self._is_closing = link, attempt.workload, False
        self._restoring = ExitStack()
        if terminal:
            self._restoring.enter_context(raw_terminal())
        size = terminal_size() if terminal else None
        self.process = RemoteProcess(link, node, attempt, None, (0, stdout, 2), terminal=size)
        if terminal:
            pass_on_resizes(self.process)
        self._watcher = in_background(self._cancel_if_broken)

    def close(self) -> None:
        """Write the output that has come, and give the terminal back."""
        self._is_closing = True
        with self._restoring:
            self.process.hang_up()
            self._watcher.join()

    def _cancel_if_broken(self) -> None:
        try:
            self.process.wait()
        except Refused as error:
            self.process.problem = str(error)
        self._restoring.close()
        if self.process.exit_code is None and not self._is_closing:
            self.broke = True
            list(ask(self._link, [{"type": "workload.cancelled", "workload": self._workload}]))
