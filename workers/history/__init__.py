"""The log over time: snapshots, the archive, exports, and reading across all of them."""

from .history import History
from .live import LiveHistory, latest_state
from .when import LATEST, When, parse_when

__all__ = ["LATEST", "History", "LiveHistory", "When", "latest_state", "parse_when"]
