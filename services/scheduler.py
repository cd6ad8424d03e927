"""`run_pass`: the one way into the core. The leader, the simulator, dry runs, forecasts and replay all call it."""

from collections.abc import Iterable
from itertools import islice, takewhile
from typing import NamedTuple

from ..events.errors import FewSuggestions
from ..events.log import DeadlineReached, Event, Fact
from ..events.orders import Order, Receipt
from ..events.workload_specs import EnvironmentParts
from ..projections.state.cluster import Cluster
from .cycle.cycle import schedule
from .intake.receive import Message, receive
from .intake.warnings import warn_of_the_impossible
from .lifecycle.reactions import record_fact
from .passes.current import Pass

DEADLINES_IN_PASS = 1000  # More only if they are due at the same moment as the last. The next pass takes the rest.


class Outputs(NamedTuple):
    """All that a pass produced. The leader writes it in one commit."""

    events: list[Event]
    receipts: list[list[Receipt]]  # For each message, one for each of its events.
    orders: dict[str, list[Order]]  # By the incarnation of their node.
    mail: dict[str, list[Event]]  # By client.
    environments: dict[str | None, dict[str, EnvironmentParts]]  # By owner and workload.


def run_pass(
    cluster: Cluster,
    now: float,
    messages: Iterable[Message] = (),
    *,
    heard_until: float | None = None,
    facts: Iterable[Fact] = (),
    bounded_intake: bool = False,
) -> Outputs:
    """Take in what has happened, decide all that follows, and fold it into `cluster`. The inputs go in this order:

    1. `messages`, from the inbox. With `bounded_intake`, which the leader asks for, it takes no more once its budget is
       spent, and then looks at no deadline. The messages that it took are those that have receipts.
    2. The deadlines up to `heard_until`, the time before which nothing is left unread in the inbox. So a report that
       was sent in time counts, however late it is read. With None, no deadline is looked at.
    3. `facts` that need no checking, as they are the scheduler's own or come from a log. Each is taken from the
       iterable only once the one before it is folded.
    """
    pass_ = Pass(cluster, max(now, cluster.now))
    resumes = cluster.paused is not None
    receipts: list[list[Receipt]] = []
    with FewSuggestions():
        for message in messages:
            if bounded_intake and receipts and not pass_.takes_more_messages:
                heard_until = None
                break
            receipts.append(receive(pass_, message, bounded_intake))
    if heard_until is not None:
        # A decision needs a fact for its cause, so a pass that only resumes, or only reviews, logs this one too.
        has_deadline = cluster.deadlines and cluster.deadlines.first_key()[0] <= heard_until
        if has_deadline:
            heard_until = _short_of_too_many_deadlines(cluster, heard_until)
        if has_deadline or ((resumes or pass_.is_review_due) and not pass_.last_fact):
            reached: DeadlineReached = {"type": "deadline.reached"}
            if heard_until < pass_.now:
                reached["until"] = heard_until
            record_fact(pass_, reached)
    for fact in facts:
        record_fact(pass_, fact)
    if pass_.last_fact:
        schedule(pass_)
    if pass_.maybe_impossible:
        warn_of_the_impossible(pass_)
    return Outputs(pass_.events, receipts, pass_.orders, pass_.mail, pass_.environments)


def _short_of_too_many_deadlines(cluster: Cluster, until: float) -> float:
    """The time up to which one pass looks at deadlines: `until`, or earlier if too many are due by then."""
    due = takewhile(lambda at: at <= until, (key[0] for key, _ in cluster.deadlines.in_order()))
    return next(islice(due, DEADLINES_IN_PASS, None), until)
