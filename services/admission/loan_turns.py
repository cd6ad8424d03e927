"""Whether a call on loan has to wait its turn for what its loans don't cover, such as GPUs or memory.

It may take that only if it delays no reservation, or if the reserved work can't start before some waiting caller has
ended. To hold the call back for that work could be a deadlock.
"""

from collections.abc import Iterator
from dataclasses import replace

from ...events.values.amounts import CPU
from ...projections.state.workloads import Loan, Shape
from .assess import Fits
from .backfill import Reservation, Reservations
from .hypothetical import Hypothesis


def waits_its_turn(reservations: Reservations, shape: Shape, fits: Fits, borrowed: Loan) -> bool:
    if shape.request.keys() <= {CPU} and min(borrowed) >= shape.request.get(CPU, 0):
        return False
    option = fits.choice.option
    charge = {key: amount - (borrowed.of_quota if key[1] == CPU else 0) for key, amount in option.charge.items()}
    on_loan = replace(fits, choice=replace(fits.choice, option=option._replace(charge=charge)))
    for reservation in list(_ahead(reservations, shape, fits)):
        if _starts_while_callers_wait(reservations, reservation):  # It works out the start, before any supposing.
            with Hypothesis(reservations.cluster) as suppose:
                suppose.take(fits.proposals[0].node, {CPU: -borrowed.of_room}, ())
                if reservation.could_be_delayed_by(shape, on_loan, fits.proposals):
                    return True
    return False


def _ahead(reservations: Reservations, shape: Shape, fits: Fits) -> Iterator[Reservation]:
    """The reservations that bind it. The blocked head of a StrictFIFO queue counts as having one."""
    queue = shape.queue
    assert queue
    yield from reservations.binding(shape, fits, passing=queue.reserver is not shape, awake=())
    head = queue.line.first() if queue.spec["strategy"] == "StrictFIFO" and queue.line else shape
    if head is not shape and not reservations.of(head).fits_now:
        yield reservations.of(head)


def _starts_while_callers_wait(reservations: Reservations, reservation: Reservation) -> bool:
    """Whether its reserved start needs the end of nothing that waits for calls which haven't started."""
    if (start := reservation.start) is None:
        return False
    waiting = reservations.held_up_by_calls()
    with Hypothesis(reservation.cluster) as suppose:
        suppose.remove(grant for grant in start.ended if grant not in waiting)
        return reservation.fits()
