"""The real core on virtual nodes and a virtual clock: no Redis, and no processes."""

from .cluster import VirtualCluster
from .nodes import Run

__all__ = ["Run", "VirtualCluster"]
