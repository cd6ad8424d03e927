"""Resource amounts: how people write them, and the integers that we count in.

Sizes are counted in bytes and everything else in thousandths, so no accounting ever rounds.
"""

import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache

from .. import limits
from ..errors import Refused

Amounts = dict[str, int]

MILLI = 1000
CPU = "cpu"
GPU = "gpu"
PODS = "pods"

_ALIASES = {"nvidia.com/gpu": GPU, "gpus": GPU, "cpus": "cpu", "mem": "memory"}
_SIZES = ("memory", "ephemeral-storage", "hugepages-")
_PREFIXES = "kmgtpe"
_NAME = re.compile(r"[a-z0-9][a-z0-9._/-]*")
_QUANTITY = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})([eE][+-]?[0-9]{1,2})? *([a-zA-Z]{0,3})")


@lru_cache(maxsize=1024)
def resource_name(written: str) -> str:
    """A resource's name in lower case, with aliases such as `nvidia.com/gpu` resolved."""
    name = written.strip().lower()
    if not _NAME.fullmatch(name) or len(name) > limits.NAME_LENGTH:
        raise Refused(f"{written[:80]!r} is no resource name. Use letters, digits and . _ / -, as in cpu or gpu.")
    return _ALIASES.get(name, name)


def sum_of(bundles: Iterable[Amounts]) -> Amounts:
    total: Amounts = {}
    for bundle in bundles:
        for resource, amount in bundle.items():
            total[resource] = total.get(resource, 0) + amount
    return total


def kinds_of(bundles: Iterable[Amounts]) -> list[list[int]]:
    """The numbers of the bundles, with those of equal bundles in one list."""
    alike: dict[tuple[tuple[str, int], ...], list[int]] = {}
    for number, bundle in enumerate(bundles):
        alike.setdefault(tuple(bundle.items()), []).append(number)
    return list(alike.values())


def is_size(resource: str) -> bool:
    """Whether a resource is counted in bytes."""
    return resource.startswith(_SIZES)


def parse_amount_with_unit(resource: str, written: str) -> int:
    """Read an amount as `parse_amount` does, but refuse a size that is a number alone, other than 0."""
    amount, number = parse_amount(resource, written), written.strip()
    if amount and is_size(resource) and not number[-1].isalpha():
        raise Refused(
            f"{resource}: {number[:80]} has no unit. "
            f"Write {number[:80]}M for megabytes, {number[:80]}G for gigabytes or {number[:80]}B for bytes."
        )
    return amount


def parse_size(written: str) -> int:
    """Read a size on disk as bytes. It must have a unit."""
    try:
        return parse_amount_with_unit("memory", written)
    except Refused as error:
        raise Refused(str(error).removeprefix("memory: ")) from None


def parse_amount(resource: str, written: object) -> int:
    """Read a number or a Kubernetes quantity (`500m`, `4Gi`). Sizes also take `4gb` and `4 GiB`."""
    return _parse_quantity(resource, str(written).strip()[:100])


@lru_cache(maxsize=4096)
def _parse_quantity(resource: str, written: str) -> int:
    match = _QUANTITY.fullmatch(written)
    factor = _factor(resource, match[3], written) if match else None
    if match is None or factor is None:
        examples = "512Mi or 4G" if is_size(resource) else "2, 0.5 or 500m"
        raise Refused(f"{resource}: {written[:80]!r} is not an amount. Write zero or more, such as {examples}.")
    exact = Decimal(match[1] + (match[2] or "")) * factor
    if exact > limits.AMOUNT:
        raise Refused(f"{resource}: {written} is too large to count.")
    amount = round(exact)
    if exact and not amount:
        raise Refused(f"{resource}: {written} is below the smallest amount, {format_amount(resource, 1)}.")
    return amount


def _factor(resource: str, unit: str, written: str) -> int | None:
    """How many bytes or thousandths one `unit` is, or None if there is no such unit."""
    if unit == "m":
        if is_size(resource):
            raise Refused(
                f"{resource}: {written!r} is ambiguous, as m means a thousandth. For megabytes, write M or Mi."
            )
        return 1
    scale = 1 if is_size(resource) else MILLI
    prefix = unit.lower().removesuffix("b") if is_size(resource) else unit.lower()
    if not prefix:
        return scale
    if prefix[0] not in _PREFIXES or prefix[1:] not in ("", "i"):
        return None
    return int(scale * (1024 if prefix[1:] else 1000) ** (_PREFIXES.index(prefix[0]) + 1))


def parse_amounts(written: Mapping[str, object]) -> Amounts:
    """Read a map of resources. The result is sorted, so that equal requests encode alike."""
    if len(written) > limits.RESOURCES_IN_BUNDLE:
        raise Refused(f"{len(written)} resources are named, and the limit is {limits.RESOURCES_IN_BUNDLE}.")
    amounts: Amounts = {}
    for key, value in written.items():
        if (resource := resource_name(str(key))) in amounts:
            raise Refused(f"{resource} is given twice, once as {key!r}.")
        amounts[resource] = parse_amount(resource, value)
    return dict(sorted(amounts.items())) if len(amounts) > 1 else amounts


def in_units(resource: str, amount: int) -> int | float:
    """The amount as users write it in JSON: CPUs, GPUs or bytes."""
    if is_size(resource):
        return amount
    return amount / MILLI if amount % MILLI else amount // MILLI


def all_in_units(amounts: Mapping[str, int]) -> dict[str, int | float]:
    return {resource: in_units(resource, amount) for resource, amount in amounts.items()}


def format_amount(resource: str, amount: int) -> str:
    if not is_size(resource) or abs(amount) < 1000:
        return str(in_units(resource, amount))
    decimal = amount % 1000 == 0 and amount % (1 << 20) != 0
    base, suffix = (1000, "") if decimal else (1024, "i")
    power = max((power for power in range(1, 7) if abs(amount) >= base**power), default=1)
    return f"{amount / base**power:.4g}{_PREFIXES[power - 1].upper()}{suffix}"


def format_amounts(amounts: Mapping[str, int]) -> str:
    return ", ".join(f"{format_amount(name, amount)} {name}" for name, amount in amounts.items()) or "nothing"
