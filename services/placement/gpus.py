"""Which GPUs of a room bundles get. A whole number takes unused devices, and a fraction a share of one."""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby, islice, repeat

from ...events.values.amounts import GPU, MILLI, Amounts
from ...projections.state.meter import Meter
from ...projections.state.nodes import Room

_FRACTIONS_SEARCHED = 10  # With more in one room, each takes its best fit, and none is tried elsewhere.
_SPLIT_WORK = 20_000  # The search for a way to split fractions among one room's devices gives up after this.


def pick_devices(room: Room, bundle: Amounts, occupied: Container[int] = ()) -> list[int]:
    """The fullest devices that fit a bundle which fits the room. Those that others occupy come last."""
    return next(deal_devices(room, bundle[GPU], occupied), []) if GPU in bundle else []


def deal_devices(room: Room, gpus: int, occupied: Container[int] = ()) -> Iterator[list[int]]:
    """What `pick_devices` gives each of a run of bundles that ask for so many GPUs, until the room has no more."""
    share = min(gpus, MILLI)
    fitting = sorted((device in occupied, left, device) for device, left in room.devices.items() if left >= share)
    shares = (device for _, left, device in fitting for _ in range(left // share))
    while len(devices := sorted(islice(shares, gpus // share))) == gpus // share:
        yield devices


def share_out(
    room: Room, bundles: Sequence[Amounts], occupied: Container[int] = (), meter: Meter | None = None
) -> list[list[int]] | None:
    """The devices of each bundle, or None if the room can't hold them all together."""
    left, meter = room.copy(), meter or Meter()
    devices: list[list[int]] = [[] for _ in bundles]
    fractions: list[int] = []
    meter.work += len(bundles) * (3 + len(room.free) // 8)
    give_up_at = meter.work + _SPLIT_WORK

    def split(numbers: list[int]) -> bool:
        """Give each fraction a device, trying every way. Devices with equal room left are one way."""
        if not numbers:
            return True
        meter.work += 3 + len(left.devices) // 3
        state = len(numbers), *sorted(left.devices.values())
        if state in dead_ends or (dead_ends and meter.work > give_up_at):
            return False
        share, tried = bundles[numbers[0]][GPU], set()
        for _, free, device in sorted((device in occupied, free, device) for device, free in left.devices.items()):
            if free >= share and free not in tried:
                tried.add(free)
                left.devices[device] -= share
                if split(numbers[1:]):
                    devices[numbers[0]] = [device]
                    return True
                left.devices[device] += share
        dead_ends.add(state)
        return False

    dead_ends: set[tuple[int, ...]] = set()
    gpus_of = [bundle.get(GPU, 0) for bundle in bundles]
    for gpus, numbers in groupby(sorted(range(len(bundles)), key=lambda number: -gpus_of[number]), gpus_of.__getitem__):
        dealt = deal_devices(left, gpus, occupied) if gpus else repeat([])  # It looks at the room when first asked.
        meter.work += len(room.devices) // 4
        for number in numbers:
            bundle = bundles[number]
            if any(left.free.get(name, 0) < amount for name, amount in bundle.items()):
                return None
            if 0 < gpus < MILLI and len(fractions) < _FRACTIONS_SEARCHED:
                fractions.append(number)
                left.take(bundle, ())
                if len(fractions) == _FRACTIONS_SEARCHED and not split(fractions):
                    return None
            elif (own := next(dealt, None)) is None:
                return None
            else:
                devices[number] = own
                left.take(bundle, own)
    return devices if len(fractions) == _FRACTIONS_SEARCHED or split(fractions) else None
