"""Takes archived events out of Redis, once the log's consumer groups have handled them."""

from collections.abc import Callable

from ...events.transport.connection import Link
from ..access.history.catalog import Catalog
from ..access.history.consumer_groups import consumer_groups, first_seq_in_redis, losses_by_trimming

STEPS_UNDER_PRESSURE = 4  # A step frees this part of what the groups hold back, so that they lose little beyond need.


class Trimmer:
    def __init__(self, link: Link, longest_lag_events: int) -> None:
        self._link, self._catalog, self._longest_lag_events = link, Catalog(link), longest_lag_events
        self.is_waiting = True  # Whether archived events may be left in Redis.

    def trim(self, head_seq: int, needs_room: Callable[[], bool]) -> None:
        """Trim what no group needs, what is further behind than a group may lag, and more for as long as `needs_room`.

        What a group loses by the last two is recorded.
        """
        archived_seq = self._catalog.marks().archived.seq
        give_up_before = head_seq - self._longest_lag_events + 1
        while (first_seq := self._trim_to_groups(archived_seq, give_up_before)) < archived_seq and needs_room():
            if first_seq < give_up_before:  # Nothing was trimmed, as a failover has lost the archive's latest files.
                break
            give_up_before = first_seq + 1 + (archived_seq - first_seq) // STEPS_UNDER_PRESSURE
        self.is_waiting = first_seq < archived_seq

    def _trim_to_groups(self, archived_seq: int, give_up_before: int) -> int:
        """Returns the `seq` of the oldest event that is left."""
        groups = consumer_groups(self._link, first_seq := first_seq_in_redis(self._link))
        needed_seq = min((group.needed_seq for group in groups), default=archived_seq)
        keep_from_seq = min(archived_seq, max(needed_seq, give_up_before))
        if keep_from_seq > first_seq and self._catalog.trim(
            keep_from_seq, losses_by_trimming(self._link, groups, keep_from_seq)
        ):
            return keep_from_seq
        return first_seq
