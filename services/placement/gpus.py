"""Which GPUs of a room bundles get. A whole number takes unused devices, and a fraction a share of one."""

from collections.abc import Container, Sequence

from ...events.values.amounts import GPU, MILLI, Amounts
from ...projections.state.nodes import Room

_FRACTIONS_SEARCHED = 10  # With more in one room, each takes its best fit, and none is tried elsewhere.


def pick_devices(room: Room, bundle: Amounts, occupied: Container[int] = ()) -> list[int]:
    """The fullest devices that fit a bundle which fits the room. Those that others occupy come last."""
    gpus = bundle.get(GPU)
    if not gpus:
        return []
    share = min(gpus, MILLI)
    fitting = sorted((device in occupied, left, device) for device, left in room.devices.items() if left >= share)
    return sorted(device for _, _, device in fitting[: gpus // share])


def share_out(room: Room, bundles: Sequence[Amounts], occupied: Container[int] = ()) -> list[list[int]] | None:
    """The devices of each bundle, or None if the room can't hold them all together."""
    left = Room(dict(room.free), dict(room.devices))
    devices: list[list[int]] = [[] for _ in bundles]
    fractions: list[int] = []
    for number in sorted(range(len(bundles)), key=lambda number: -bundles[number].get(GPU, 0)):
        bundle = bundles[number]
        if not left.fits(bundle):
            return None
        if 0 < bundle.get(GPU, 0) < MILLI and len(fractions) < _FRACTIONS_SEARCHED:
            fractions.append(number)
            left.take(bundle, ())
            if len(fractions) == _FRACTIONS_SEARCHED and not _split(left, bundles, fractions, devices, occupied):
                return None
        else:
            devices[number] = pick_devices(left, bundle, occupied)
            left.take(bundle, devices[number])
    searched = len(fractions) == _FRACTIONS_SEARCHED
    return devices if searched or _split(left, bundles, fractions, devices, occupied) else None


def _split(
    room: Room, bundles: Sequence[Amounts], numbers: list[int], devices: list[list[int]], occupied: Container[int]
) -> bool:
    """Give each fraction a device, trying every way. Devices with equal room left are one way."""
    if not numbers:
        return True
    share, tried = bundles[numbers[0]][GPU], set()
    for _, left, device in sorted((device in occupied, left, device) for device, left in room.devices.items()):
        if left >= share and left not in tried:
            tried.add(left)
            room.devices[device] -= share
            if _split(room, bundles, numbers[1:], devices, occupied):
                devices[numbers[0]] = [device]
                return True
            room.devices[device] += share
    return False
