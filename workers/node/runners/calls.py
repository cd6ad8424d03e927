"""Running Python calls in warm processes."""

import socket
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

from ....services.node.instructions import Task
from ...access.calls.storage import keeping
from ...access.calls.wire import TOKENS_FD, CallOutcome, CallResult, result_of
from ...guard.process_tree import LEFTOVER_GRACE_S
from ..processes.exits import Exit
from .call_process import CallProcess, faults_reported
from .inputs import Results, fetch_inputs
from .payloads import MISSING, LoadedCall, Payloads
from .protocol import Host, Slot
from .warm_pool import Pool


class CallRunner:
    # Set where the called code keeps child processes between calls on purpose, and itself ends what its jobs leave.
    # Its children then don't count as leftovers, and its process is always told to exit by SIGTERM.
    keeps_children = False

    def __init__(self, host: Host) -> None:
        self.host = host
        self.pool: Pool[WarmProcess] = Pool(host)
        self.busy: dict[int, WarmProcess] = {}  # By grant.
        self._payloads = Payloads(host)
        self._loading: dict[int, list[Task]] = {}

    def run(self, slot: Slot) -> None:
        self._loading[slot.order["grant"]] = tasks = list(slot.tasks)
        owner = slot.order.get("owner")

        def load_inputs(loaded: list[LoadedCall | None]) -> None:
            fetch_inputs(self.host, owner, [*filter(None, loaded)], lambda inputs: self._loaded(slot, loaded, inputs))

        self._payloads.load(owner, tasks.copy(), load_inputs)

    def _loaded(self, slot: Slot, loaded: list[LoadedCall | None], inputs: Results) -> None:
        """Run the tasks that have the first one's context, and so can share its process. Return the others."""
        tasks = self._loading.pop(slot.order["grant"])
        context = tasks[0].program.get("context")
        lease: list[LoadedCall] = []
        others: list[Task] = []
        for task, work in zip(tasks, loaded, strict=False):
            may_need_another = others and "chained" in slot.order
            if work and task.program.get("context") == context and loaded[0] and not may_need_another:
                lease.append(work)
            elif task is not tasks[0]:
                others.append(task)
        if others:
            slot.returned(others)
        if lease:
            with faults_reported(self.host, slot, [work.task for work in lease]):
                self.begin(slot, lease, inputs)
                slot.started(tasks[0])
        else:
            slot.finished(tasks[0], None, 0, "unstartable", MISSING)

    def begin(self, slot: Slot, lease: list[LoadedCall], inputs: Results) -> None:
        task = lease[0].task
        key = (
            task.program.get("context"),
            slot.order.get("owner"),
            slot.order.get("queue"),
            *slot.order["amounts"].items(),
        )
        if not (warm := self.pool.take(key)):
            for outdated in self.pool.idle():
                if task.client and outdated.client == task.client and outdated.context_name != key[0]:
                    self.pool.retire(outdated)
            warm = WarmProcess(self, key, slot, lease[0])
        self.busy[slot.order["grant"]] = warm
        warm.run(slot, lease, inputs)

    def recall(self, slot: Slot) -> None:
        """Return the tasks that haven't begun. The first always stays, or work that starts slowly would never run."""
        if tasks := self._loading.get(slot.order["grant"]):
            recalled, tasks[1:] = tasks[1:], []
            if recalled:
                slot.returned(recalled)
        elif warm := self.busy.get(slot.order["grant"]):
            warm.recall()

    def failure_reason(self, outcome: CallOutcome) -> str:
        """What the log says of a call that raised. The exception's message stays out, as it may hold values."""
        return f"It raised {outcome[0]}."

    def note_exit(self, warm: "WarmProcess") -> None:
        self.pool.forget(warm)
        if not self.busy:
            self._payloads.clear()

    def close(self) -> None:
        self.pool.close()


class WarmProcess:
    """A process that runs one lease of calls after another.

    It is sent a whole lease at once, and a socket gets one byte, a token, for each call. The process reads a token
    before it begins a call. So we take calls back by reading their tokens first, even while it is busy.
    """

    def __init__(self, runner: CallRunner, key: Hashable, slot: Slot, first: LoadedCall) -> None:
        self.key, self.client, self.context_name = key, first.task.client, first.task.program.get("context")
        self._runner, self._host, self._slot = runner, runner.host, slot
        self._lease: deque[LoadedCall] = deque()  # The first is running.
        self._inputs: Results = {}  # Those of the lease's calls.
        self._last_answer: CallOutcome | None = None  # That of a call which ends only when the process has exited.
        self._has_served = False
        self._began_at = 0.0  # When the running call did.
        # Unlike a pipe, a socket can be used without blocking even if the process changes its flags.
        self._tokens_out, self._tokens_in = socket.socketpair()
        self._tokens_out.setblocking(False)
        fds = {TOKENS_FD: self._tokens_out.fileno()}
        try:
            self._child = CallProcess(self._host, "serve_calls", slot, first, self._answered, self._exited, fds)
        except OSError:
            self._close_tokens()
            raise

    def run(self, slot: Slot, lease: list[LoadedCall], inputs: Results) -> None:
        self._inputs = inputs
        self._slot, slot.process = slot, self._child.process
        self._lease.extend(lease)
        self._began_at = self._host.loop.time()
        with suppress(OSError):  # The process has spoilt its socket, so it gets no tokens.
            self._tokens_in.send(bytes(len(lease)), socket.MSG_DONTWAIT)
        calls = [(task.workload, task.number, task.attempt, slot.output(task), call) for task, _, call in lease]
        chain = {work.task.workload: work.task.program["payload"] for work in lease} if "chained" in slot.order else {}
        message = lease[0].context.directory, self._runner.keeps_children, calls, inputs, chain
        self._child.send(message, replies=len(calls))

    def recall(self) -> None:
        self._child.pass_on()
        self._return_unbegun(len(self._lease) - 1)

    def _return_unbegun(self, most: int) -> None:
        if taken := self._take_tokens(most):
            self._child.expect_fewer(taken)
            self._slot.returned([self._lease.pop().task for _ in range(taken)][::-1])

    def retire(self) -> None:
        if self._runner.keeps_children:
            self._child.process.stop(self._slot.order["grace_s"])
        else:
            self._child.let_exit(self._slot.order["grace_s"])

    def _take_tokens(self, most: int) -> int:
        try:
            return len(self._tokens_out.recv(most, socket.MSG_DONTWAIT)) if most > 0 else 0
        except OSError:
            return 0

    def _close_tokens(self) -> None:
        self._tokens_in.close()
        self._tokens_out.close()

    def _answered(self, messages: list[tuple[CallOutcome, bool]]) -> None:
        """Each message has a call's outcome, and says whether the call left processes running.

        Such a call ends only once this process has exited, and so does a call that held GPUs.
        """
        self._has_served, self._began_at = True, self._host.loop.time()
        answers, has_leftovers = [answer for answer, _ in messages], messages[-1][1]
        if answers[-1][0] and "chained" in self._slot.order:  # The process begins no more of them.
            self._return_unbegun(len(self._lease) - len(answers))
        if has_leftovers or (self._slot.order["devices"] and len(answers) == len(self._lease)):
            self._last_answer = answers.pop()
            if has_leftovers:
                self._child.let_exit(LEFTOVER_GRACE_S)  # Exiting may wait for them, so it gets little time.
            else:
                self.retire()
        self._deliver(answers)
        for answer in answers:
            if len(self._lease) > 1:
                self._finish(self._lease.popleft().task, answer)
                self._slot.started(self._lease[0].task)
            else:
                task = self._lease.popleft().task
                self._leave_slot()
                if self._child.alive and not self._child.process.stopping:
                    self._runner.pool.keep(self)
                self._finish(task, answer)

    def _deliver(self, answers: list[CallOutcome]) -> None:
        """Send the client the outcomes of the lease's first calls."""
        results: list[CallResult] = [
            result_of(work.task.program["payload"], work.task.number, answer)
            for work, answer in zip(self._lease, answers, strict=False)
        ]
        keys = self._host.link.keys.of(self._slot.order.get("owner"))
        if claims := self._host.keepers.claims(keys, self.client, results):
            self._host.write(*claims)
        if self.client and results:
            self._host.write(*keeping(keys, self.client, results))

    def _finish(self, task: Task, answer: CallOutcome) -> None:
        raised, _, seconds = answer
        self._slot.finished(task, 1 if raised else 0, seconds, None, raised and self._runner.failure_reason(answer))

    def _leave_slot(self) -> None:
        del self._runner.busy[self._slot.order["grant"]]
        self._inputs = {}

    def _exited(self, exit: Exit) -> None:
        never_began = self._take_tokens(len(self._lease)) == len(self._lease)
        self._close_tokens()
        if self._lease:
            inputs = self._inputs
            self._leave_slot()
            if never_began and self._has_served and exit.ending != "stopped":
                # It died while idle, or its sources have changed.
                self._runner.begin(self._slot, list(self._lease), inputs)
            else:
                self._end_lease(exit, never_began)
        self._runner.note_exit(self)

    def _end_lease(self, exit: Exit, never_began: bool) -> None:
        running, *rest = (work.task for work in self._lease)
        if rest:
            self._slot.returned(rest)
        if self._last_answer:
            self._deliver([self._last_answer])
            self._finish(running, self._last_answer)
        else:
            seconds = self._host.loop.time() - self._began_at
            self._slot.finished(running, exit.code, seconds, *self._child.ending(exit, began=not never_began))
