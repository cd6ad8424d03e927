"""The function that a node's warm process calls for each RQ job.

Waiting jobs in Redis refer to `perform` by its import path, so it must not move. This module imports RQ only after
checking its version.
"""

from functools import cache
from typing import TYPE_CHECKING

from .application import Application
from .version import require_supported_rq

if TYPE_CHECKING:
    from .slot_worker import SlotWorker


class NotFinished(Exception):
    """RQ didn't record the job as finished. The message becomes the reason of its workload's failure."""


def perform(application: str | Application, ticket_id: str, grant: int) -> None:
    """Run a ticket's job and record its outcome in RQ. Unless it finished this raises, so that its workload fails too.

    `application` is JSON, except for jobs that cohortq 0.1 left waiting.
    """
    if failure := _worker(application).run(ticket_id, grant):
        raise NotFinished(failure)


@cache
def _worker(application: str | Application) -> "SlotWorker":
    require_supported_rq()
    from .slot_worker import start_worker

    return start_worker(Application.from_json(application) if isinstance(application, str) else application)
