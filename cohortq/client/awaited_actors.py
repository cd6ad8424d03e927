"""Telling the scheduler which actors this process's job waits for, so that the job can lend to their calls.

Calls to actors don't pass through the scheduler. Only one that stays unanswered is reported, so quick ones log nothing.
"""

import threading
import time
from dataclasses import dataclass

from .contexts import present_task
from .outbox import Outbox
from .requests import PlainRequest
from .submissions import Submission

LOOK_EVERY_S = 0.1


@dataclass(slots=True)
class _Wait:
    oldest_call: int | None = None  # The unanswered one, at the last look.
    told: tuple[str, int] | None = None  # The task that the scheduler takes to be waiting.


class AwaitedActors:
    """Hold the outbox's lock to use it. It has a thread only while some call is unanswered."""

    def __init__(self, outbox: Outbox, signature: dict[str, str]) -> None:
        self._outbox, self._signature = outbox, signature
        self._waits: dict[Submission, _Wait] = {}

    def watch(self, actor: Submission) -> None:
        if not self._waits:
            threading.Thread(target=self._keep_looking, name="cohortq-awaited", daemon=True).start()
        if actor not in self._waits:
            self._waits[actor] = _Wait()

    def close(self) -> None:
        for actor in list(self._waits):
            self._end_wait(actor)

    def _keep_looking(self) -> None:
        while True:
            time.sleep(LOOK_EVERY_S)
            with self._outbox.lock:
                for actor, wait in list(self._waits.items()):
                    self._look_at(actor, wait)
                if not self._waits:
                    return

    def _look_at(self, actor: Submission, wait: _Wait) -> None:
        before, wait.oldest_call = wait.oldest_call, min(actor.futures.copy(), default=None)
        if wait.oldest_call is None:
            self._end_wait(actor)
        elif wait.oldest_call == before and actor.id:
            self._tell(actor, present_task())

    def _end_wait(self, actor: Submission) -> None:
        self._tell(actor, None)
        del self._waits[actor]

    def _tell(self, actor: Submission, task: tuple[str, int] | None) -> None:
        if task != (wait := self._waits[actor]).told and not actor.has_ended:
            wait.told = task
            event = {"type": "actor.awaited", **self._signature, "workload": actor.id, "caller": task}
            self._outbox.post(PlainRequest(event))
