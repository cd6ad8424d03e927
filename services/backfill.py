"""Backfill's reservations: others may pass a blocked workload only if they can't delay it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, takewhile
from math import inf

from ..projections.cluster import Cluster
from ..projections.nodes import Node, Room
from ..projections.quotas import Charge, Queue, Slot
from ..projections.workloads import Grant, Shape, Workload
from .assess import Fits
from .flavors import combinations, options_by_group
from .placement import Ask, Site, ask_of, could_ever_place, place
from .suppose import Lifted, charged

PATIENCE_S = 600.0  # How long anything may pass a workload for which no start time can be named.
FOREIGN_RESERVATIONS = 8  # The oldest that bind other queues. The rest bind once they are among these.

Way = tuple[Charge, Ask | None]  # What it needs, in one choice of flavors.


@dataclass
class Start:
    """When the running work's time limits let the reserved workload start."""

    time: float
    ended: list[Grant]  # By then.
    spare: dict[Node, Room]  # What it leaves free then, on the nodes that it takes.


@dataclass(eq=False)
class Reservation:
    """It holds for the books as they are, so it is made anew after they change."""

    cluster: Cluster
    now: float
    workload: Workload
    queue: Queue
    since: float
    ways: list[Way]

    def fits(self) -> bool:
        return self._sites() is not None

    def _sites(self, quota_too: bool = True) -> tuple[Ask | None, list[Site]] | None:
        for charge, ask in self.ways:
            if not quota_too or self.queue.fits(charge):
                sites = place(self.cluster, ask) if ask else []
                if sites is not None:
                    return ask, sites
        return None

    @property
    def out_of_patience(self) -> bool:
        return self.now >= self.since + PATIENCE_S

    @cached_property
    def fits_now(self) -> bool:
        return self.fits()

    @cached_property
    def lacks_quota(self) -> set[Slot]:
        return {slot for charge, _ in self.ways for slot, amount in charge.items() if amount > self.queue.free(slot)}

    @cached_property
    def lacks_room(self) -> set[str]:
        return {name for _, ask in self.ways if ask for name in lacking_on_nodes(self.cluster, ask)}

    @cached_property
    def start(self) -> Start | None:
        ending = ((ends_at, grant) for (ends_at, _), grant in self.cluster.ending.in_order())
        ends: list[tuple[float, Grant]] = []

        def fits_after(count: int) -> bool:
            with Lifted(grant for _, grant in ends[:count]):
                return self.fits()

        too_few = 0
        while not (fits_after(len(ends)) if ends else self.fits_now):
            too_few = len(ends)
            ends += islice(ending, too_few + 1)
            if len(ends) == too_few:
                return None
        enough = bisect_left(range(len(ends)), True, lo=too_few, key=fits_after)
        time = max(self.now, ends[enough - 1][0]) if enough else self.now
        with Lifted(grant for _, grant in takewhile(lambda end: end[0] <= time, chain(ends, ending))) as gone:
            if (found := self._sites()) is None:
                return None
            ask, sites = found
            spare = {site.node: site.node.copy() for site in sites}
            for site, bundle in zip(sites, ask.bundles if ask else (), strict=True):
                spare[site.node].take(bundle, site.devices)
            return Start(time, list(gone.grants), spare)

    def needs(self, node: Node) -> bool:
        return any(ask.could_use(node) for _, ask in self.ways if ask)

    def leaves_open(self, node: Node, shape: Shape) -> bool:
        """Whether a passer can surely have this node."""
        if self.start is None:
            return not self.needs(node)
        return node not in self.start.spare or self.start.spare[node].fits(shape.request)

    def is_delayed_by(self, shape: Shape, fits: Fits, sites: Sequence[Site]) -> bool:
        assert shape.queue
        if not (self.cluster.ending or self.out_of_patience or self.fits_now):
            return False  # No start time can be named, as nothing that runs has a limit.
        own = shape.queue is self.queue
        entitled = any(self.queue.fits_own_quota(charge) for charge, _ in self.ways)
        borrows_from_it = entitled and shape.queue.tree is self.queue.tree and fits.choice.level > 0
        charge = fits.choice.option.charge if own or borrows_from_it else {}
        return self._is_delayed(shape, charge, sites) and (
            own or entitled or not self._has_room_after_its_own_work(shape, sites)
        )

    def _is_delayed(self, shape: Shape, charge: Charge, sites: Sequence[Site]) -> bool:
        assert shape.queue
        takes_quota = not self.lacks_quota.isdisjoint(charge)
        if not (self.fits_now or takes_quota or (sites and not self.lacks_room.isdisjoint(shape.request))):
            return False
        if self.start is None:
            return self.out_of_patience and (takes_quota or any(self.needs(site.node) for site in sites))
        if self.now + shape.needs.get("time_s", inf) <= self.start.time:
            return False
        with Lifted(self.start.ended), charged(shape.queue, charge), _taken(shape, sites):
            return not self.fits()

    def _has_room_after_its_own_work(self, shape: Shape, sites: Sequence[Site]) -> bool:
        """It must outwait its own queue's work anyway, so the room that this will leave needn't be held."""
        with _taken(shape, sites), Lifted() as gone:
            own_work = iter(self.queue.grants.values())
            while self._sites(quota_too=False) is None:
                if (grant := next(own_work, None)) is None:
                    return False
                gone.lift(grant)
        return True


def lacking_on_nodes(cluster: Cluster, ask: Ask) -> set[str]:
    """The resources that alone keep it off the nodes, or all that it asks for if it is only their mix."""
    if place(cluster, ask) is not None:
        return set()
    names = {name for bundle in ask.bundles for name in bundle}

    def has_room_for(name: str) -> bool:
        bundles = [{name: bundle[name]} if name in bundle else {} for bundle in ask.bundles]
        return place(cluster, ask._replace(bundles=bundles, only_if=ask.could_use)) is not None

    return names if len(names) == 1 else {name for name in names if not has_room_for(name)} or names


@contextmanager
def _taken(shape: Shape, sites: Sequence[Site]) -> Iterator[None]:
    for site, bundle in zip(sites, shape.bundles, strict=False):
        site.node.take(bundle, site.devices)
    try:
        yield
    finally:
        for site, bundle in zip(sites, shape.bundles, strict=False):
            site.node.take(bundle, site.devices, -1)


def ask_for_lost_bundles(cluster: Cluster, grant: Grant) -> Ask:
    bundles = [grant.shape.bundles[number] for number in grant.lost_bundles()]
    kept = list({place.node: None for place in grant.places if place})
    return ask_of(cluster, grant.shape, grant.flavors)._replace(bundles=bundles, kept=kept)


class Reservations:
    """The reservations in force. Call `forget` whenever the books change."""

    def __init__(self, cluster: Cluster, now: float) -> None:
        self.cluster, self.now = cluster, now
        self._known: dict[Shape | Grant, Reservation] = {}

    def forget(self) -> None:
        self._known.clear()

    def of(self, holder: Shape | Grant) -> Reservation:
        if holder not in self._known:
            cluster, queue = self.cluster, holder.queue
            assert queue
            ways: list[Way]
            if isinstance(holder, Grant):
                workload, since = cluster.workloads[holder.workload], holder.broken_at or 0
                ways = [({}, ask_for_lost_bundles(cluster, holder))]
            else:
                workload, since = holder.waiting.first(), holder.waiting.first().since
                ways = [
                    (option.charge, ask_of(cluster, holder, option.flavors) if holder.on_nodes else None)
                    for option in combinations(options_by_group(cluster, queue, holder))
                ]
            possible = [(charge, ask) for charge, ask in ways if ask is None or could_ever_place(cluster, ask)]
            self._known[holder] = Reservation(cluster, self.now, workload, queue, since, possible)
        return self._known[holder]

    def binding(self, shape: Shape, passing: bool, preempting: bool) -> Iterator[Reservation]:
        """Those of lost bundles, its own queue's if it is passing, and other queues' that are older than its own."""
        queue, cluster = shape.queue, self.cluster
        assert queue
        for grant in cluster.broken.values():
            if grant.queue and grant.queue.spec["strategy"] == "Backfill" and (grant.queue is queue or not preempting):
                yield self.of(grant)
        if passing and queue.reserver:
            yield self.of(queue.reserver)
        for _, holder in islice(cluster.reservers.in_order(), FOREIGN_RESERVATIONS) if shape.on_nodes else ():
            if preempting or holder is shape:
                break
            if holder.queue is not queue:
                yield self.of(holder)


def way_past(
    cluster: Cluster, shape: Shape, fits: Fits, reservations: Sequence[Reservation]
) -> list[Site] | Reservation:
    """Sites that delay none of the reservations, or else one that stands in the way."""
    sites = fits.sites
    avoided: list[Reservation] = []
    while delayed := next((each for each in reservations if each.is_delayed_by(shape, fits, sites)), None):
        if delayed in avoided or fits.ask is None:
            return delayed
        avoided.append(delayed)
        ask = fits.ask._replace(only_if=lambda node: all(each.leaves_open(node, shape) for each in avoided))
        _ = delayed.start  # Worked out now, as it tries things on the nodes that placement is about to walk.
        if not (elsewhere := place(cluster, ask)):
            return delayed
        sites = elsewhere
    return sites
