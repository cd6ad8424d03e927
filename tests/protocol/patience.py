"""Whether work was lost before its patience ran out, judged by the heartbeats that Redis really got."""

from collections import defaultdict
from typing import NamedTuple

NODE_TIMEOUT_S = 2
MOST_PATIENCE_S = 600
EARLY_S = 0.7  # A scheduler dates a heartbeat by when it began to ask for it, which on a slow link is this much sooner.
VERDICT_S = 3  # How long after a silence's end the verdict on it can reach the log, if its leader was paused.
UNHEARD_S = 6  # How long heartbeats can have been back before a leader that lags, or was paused, acts on them.


class Beat(NamedTuple):
    at: float
    true_at: float


def patience_s(submission, ran_s):
    """The rule as the manual states it. It is written here again, so that a bug in the scheduler's can't hide."""
    if "lost_after_s" in submission:
        return max(submission["lost_after_s"], NODE_TIMEOUT_S)
    if submission["kind"] == "group":
        return NODE_TIMEOUT_S
    return MOST_PATIENCE_S if submission.get("restarts") == 0 else min(max(ran_s, NODE_TIMEOUT_S), MOST_PATIENCE_S)


class Heartbeats:
    def __init__(self, timeline):
        self._timeline = timeline
        self._beats = defaultdict(lambda: [Beat(0, 0)])  # By the name of their host.
        self._term_started_at = 0.0
        self._verdicts = defaultdict(float)  # When each node was last logged as unreachable.

    def _now(self):
        return Beat(self._timeline.now, self._timeline.true_now)

    def note(self, process):
        self._beats[process.name].append(self._now())

    def note_term(self):
        self._term_started_at = self._timeline.now

    def note_verdict(self, node):
        self._verdicts[node] = self._timeline.now

    def ran_out(self, node, submission, began_at):
        """Whether the node is in a silence, or just out of one, that began at least the work's patience ago."""
        beats, now = self._beats[node], self._now()
        return any(
            after.at - before.at > NODE_TIMEOUT_S - EARLY_S
            and after.at > self._verdicts[node] - VERDICT_S
            and now.at - max(after.at, self._term_started_at) < UNHEARD_S
            and now.true_at + EARLY_S >= before.true_at + patience_s(submission, before.true_at - began_at - EARLY_S)
            for before, after in zip(beats, [*beats[1:], now], strict=True)
        )
