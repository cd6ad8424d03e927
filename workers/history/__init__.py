"""The log over time: snapshots, the archive, exports, and reading across all of them."""

from .export import Export
from .history import History
from .keeper import Keeper
from .live import HistoryCut, LiveHistory, latest_state
from .when import LATEST, When, parse_when

__all__ = ["LATEST", "Export", "History", "HistoryCut", "Keeper", "LiveHistory", "When", "latest_state", "parse_when"]
