"""How `run` passes on the output of a job whose node falls silent."""

import threading
from contextlib import nullcontext
from types import SimpleNamespace

from cohortq.cli.foreground import relay
from cohortq.cli.render.following import WaitTeller
from cohortq.workers.access.output import NodeAway
from tests.harness import eventually


def test_an_attempt_that_was_lost_and_came_back_with_its_node_is_still_printed(monkeypatch, capfd):
    attempt = {"index": 0, "attempt": 1, "node": "n1"}
    is_back, unanswered = threading.Event(), []

    def record(state):
        runs = {"open_runs": {"0": attempt}, "ended_runs": []}
        if state != "running":
            runs = {"open_runs": {}, "ended_runs": [attempt]}
        return {"id": "7", "state": state, "attempts": 1, "submission": {}, **runs}

    def follow(_):
        yield record("running")
        yield record("pending")
        unanswered.clear()
        eventually(lambda: len(unanswered) > 2)
        is_back.set()
        yield record("running")
        eventually(lambda: not unanswered)
        yield record("succeeded")

    def copy(node, attempt, stdout, stderr, follow):
        if not is_back.wait(0.001):
            unanswered.append(node)
            raise NodeAway
        stdout(b"the rest")
        unanswered.clear()

    monkeypatch.setattr(relay, "Views", lambda _: SimpleNamespace(follow=follow))
    monkeypatch.setattr(relay, "OutputReader", lambda _, owner: nullcontext(SimpleNamespace(copy=copy)))
    relay.Relay(None, relay.sys.stdout).follow("7", WaitTeller(None, []))
    assert capfd.readouterr() == ("the rest", "")
