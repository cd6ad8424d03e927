"""The log over time: snapshots, the archive, exports, and reading across all of them."""

from .export import Export
from .history import History
from .live import HistoryCut, LiveHistory, latest_state

__all__ = ["Export", "History", "HistoryCut", "LiveHistory", "latest_state"]
