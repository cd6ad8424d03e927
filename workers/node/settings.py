"""What an operator can set on a node worker."""

from dataclasses import dataclass, field
from pathlib import Path

from ...events.values.amounts import Amounts

LEAST_OUTPUT_CAP_BYTES = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class NodeSettings:
    folder: Path  # For job output and scratch folders. Nodes can share one.
    name: str | None = None  # The host's name, if absent.
    resources: Amounts = field(default_factory=dict)  # Each takes the place of what is detected.
    labels: dict[str, str] = field(default_factory=dict)
    taints: list[str] = field(default_factory=list)  # As kubectl writes them: `key=value:Effect`.
    address: str | None = None  # Where a gang's other ranks reach it. If absent, the address that reaches Redis.
    keep_output_s: float = 14 * 86_400
    keep_output_bytes: int = 10 << 30
    max_output_bytes: int = 256 << 20  # For each stream of each attempt.

    @property
    def output_cap_bytes(self) -> int:
        """One stream gets no more than all output may take, but always enough to be followed."""
        return max(LEAST_OUTPUT_CAP_BYTES, min(self.max_output_bytes, self.keep_output_bytes))
