"""Which shapes take part in the next cycle: one from each queue, which is called its head."""

from operator import attrgetter

from ...projections.state.parked import Parking
from ...projections.state.workloads import Queue, Shape
from ..admission.assess import assess
from ..lifecycle.groups import fill_groups
from ..lifecycle.parking import fail_waiting, park
from ..passes.agenda import BEHIND_THE_HEAD
from ..passes.current import Pass
from ..placement.affinity import affinity_failure
from .head_order import Head
from .skipped_turns import SkippedTurns

QUEUE_IS_STOPPED = Parking("held")


def sort_the_woken(pass_: Pass) -> None:
    """File each woken shape under its queue. Those that need no turn in a cycle are dealt with here."""
    agenda = pass_.agenda
    woken = sorted((each for each in agenda.unsorted if each.queue_position), key=attrgetter("queue_position"))
    agenda.unsorted = {}
    in_groups = []
    for shape in woken:
        cause = agenda.awake[shape]
        if not shape.waiting:
            continue
        if pass_.is_full:
            agenda.wake(shape, cause)
        elif "group" in shape.requirements:
            in_groups.append(shape)
        elif shape.queue is None or shape.queue.inactive:
            park(pass_.because_of(cause), shape, QUEUE_IS_STOPPED)
            pass_.turns += 1
        elif reason := affinity_failure(pass_.cluster, shape):
            fail_waiting(pass_.because_of(cause), shape, reason)
        else:
            agenda.file(shape, shape.queue, cause)
    if in_groups:
        fill_groups(pass_, in_groups)


def next_heads(pass_: Pass, skipped_turns: SkippedTurns) -> list[Head]:
    """The head of each queue that has something to try. All are assessed against the same state.

    If the pass's budget doesn't cover assessing them all, those of the highest priority and age take part.
    """
    agenda, shapes = pass_.agenda, {}
    for queue in sorted(agenda.queues, key=attrgetter("name")):
        cause = agenda.queues[queue]
        if queue.inactive or not (shape := agenda.head(queue)):
            _let_rest(pass_, queue)
        elif shape := _viable(pass_, cause, queue, shape):
            shapes[queue] = shape, agenda.awake.get(shape, cause)
    if not shapes:
        return []
    pass_.cluster.meter.work += 3 * len(shapes)
    causes = {queue.tree: cause for queue, (_, cause) in shapes.items()}
    if len(shapes) > 1:
        shapes = dict(sorted(shapes.items(), key=lambda each: each[1][0].queue_position or ()))
    # A blocked StrictFIFO head takes part in every cycle of its tree, because quota may be kept for it.
    for tree, cause in causes.items():
        for queue in tree.strict_queues:
            if queue.line and not queue.inactive:
                shapes.setdefault(queue, (queue.line.first(), cause))
    heads = []
    for head in skipped_turns.heads({queue: shape for queue, (shape, _) in shapes.items()}):
        if pass_.has_spent():
            break
        heads.append(head)
    asleep = len(heads)
    for head in heads:
        shapes.pop(head.queue, None)
    for queue, (shape, cause) in shapes.items():
        if len(heads) > asleep and pass_.has_spent():
            agenda.put_back(queue)
        elif shape.queue_position:
            passing = queue.spec["strategy"] == "Backfill" and shape is not agenda.first_in_line(queue)
            heads.append(Head(queue, shape, shape.queue_position, cause, assess(pass_.cluster, queue, shape), passing))
    return heads


def _viable(pass_: Pass, cause: int, queue: Queue, shape: Shape | None) -> Shape | None:
    """A queue's head, or the next if its affinity fails it, as an admission has made its node busy."""
    while shape and (reason := affinity_failure(pass_.cluster, shape)):
        fail_waiting(pass_.because_of(cause), shape, reason)
        if pass_.is_full:
            return None
        if not (shape := pass_.agenda.head(queue)):
            _let_rest(pass_, queue)
    return shape


def _let_rest(pass_: Pass, queue: Queue) -> None:
    """Take a queue that has no head to try off the agenda. What is still awake in it stands behind a blocked head."""
    agenda = pass_.agenda
    while follower := agenda.next_awake(queue):
        park(pass_.because_of(agenda.awake[follower]), follower, BEHIND_THE_HEAD)
    del agenda.queues[queue]
    agenda.wake_cursors.pop(queue, None)
