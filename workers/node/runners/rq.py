"""Running RQ jobs on a node. Each is a call of `slot.perform`, in the same warm processes as any call."""

import pickle
from collections.abc import Sequence

from ....services.node.instructions import Task
from ...access.calls.from_users import read_failure
from ...access.calls.wire import CallOutcome
from .calls import CallRunner
from .inputs import Results
from .payloads import LoadedCall, OnLoaded, Payloads
from .protocol import Host, Slot

_REASON_LENGTH = 1000


class RqRunner(CallRunner):
    keeps_children = True  # The fork server, and the horse that waits for the next job.

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._payloads = _Applications(host)

    def begin(self, slot: Slot, lease: list[LoadedCall], inputs: Results) -> None:
        """Tell each call its ticket, and the grant with which to claim that."""

        def with_arguments(work: LoadedCall) -> LoadedCall:
            arguments = work.task.program["payload"], slot.order["grant"]
            return work._replace(call=(work.call[0], pickle.dumps((arguments, {}), protocol=4)))

        super().begin(slot, list(map(with_arguments, lease)), inputs)

    def failure_reason(self, outcome: CallOutcome) -> str:
        """Use the exception's message. `perform` words it, and leaves the job's own values out."""
        try:
            summary = read_failure(outcome[1]).summary.replace("\0", "")
        except ValueError:
            return super().failure_reason(outcome)
        return (summary.partition(": ")[2] or summary)[:_REASON_LENGTH]


class _Applications(Payloads):
    """Loads the one call that all of an application's jobs make.

    It is stored under the name of their context, since an RQ job's `payload` names its ticket.
    """

    def load(self, owner: str | None, tasks: Sequence[Task], on_loaded: OnLoaded) -> None:
        def restore(loaded: list[LoadedCall | None]) -> None:
            on_loaded([work and work._replace(task=task) for work, task in zip(loaded, tasks, strict=True)])

        shared = [task._replace(program={**task.program, "payload": task.program.get("context", "")}) for task in tasks]
        super().load(owner, shared, restore)
