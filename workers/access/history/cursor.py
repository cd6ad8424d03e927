"""A consumer's place in the log, kept in a file."""

import glob
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

import orjson

from ....events.codec import Position
from ....events.errors import Refused
from ..local.home import locked
from .archive import write_durably
from .history import History
from .live import LiveHistory

logger = logging.getLogger(__name__)


class Cursor:
    """The last event that a consumer has handled. Get one from `open_cursor`.

    It also keeps some of its earlier positions. After a failover, the latest of those that is still in the log is a
    point from which no new event can be missed.
    """

    def __init__(self, path: Path, history: History) -> None:
        self._path, self._history = path, history
        self._log_id, self._positions = "", list[Position]()  # Oldest first.
        if path.exists() and (written := path.read_bytes()):
            try:
                stored = orjson.loads(written)
                positions = [*stored["earlier"], (stored["seq"], stored["crc"])]
                self._log_id, self._positions = stored["log"], [Position(*map(int, each)) for each in positions]
            except (ValueError, TypeError, KeyError):
                raise Refused(f"{path} is not a cursor's file. Name another, or remove it.") from None

    @property
    def is_new(self) -> bool:
        return not self._positions

    @property
    def position(self) -> Position:
        return self._positions[-1]

    def move_to(self, position: Position) -> None:
        """Store a later position. It is safely on disk when this returns."""
        self._log_id = self._log_id or self._history.log_id()
        self._positions = _thinned([*self._positions, position])
        earlier = list(map(tuple, self._positions[:-1]))
        with _reporting_file_errors(self._path):
            write_durably(self._path, orjson.dumps(position._asdict() | {"log": self._log_id, "earlier": earlier}))

    def settle(self) -> None:
        """Move to where the log can be read on from. If that isn't where it stood, say what was lost."""
        history, (seq, _) = self._history, self.position
        is_live = isinstance(history, LiveHistory)
        if is_live and self._log_id not in ("", history.log_id()):
            raise Refused(
                f"{self._path} is a place in another log: that of another cluster, or from before this one's data was "
                "wiped. Name another file, or remove it to start from the beginning."
            )
        origin_seq = history.origin_seq()
        if seq >= origin_seq and history.holds(self.position):
            return
        if seq >= origin_seq and not is_live:
            raise Refused(f"{self._path} stands at event {seq}, which this export lacks. Give a later one of that log.")
        kept = [each for each in self._positions if each.seq >= origin_seq and history.holds(each)]
        resumed = kept.pop() if kept else history.origin().position
        if seq < resumed.seq:
            loss = f"Events {seq + 1} to {resumed.seq} expired from the archive before they were handled."
        else:
            loss = f"Redis lost event {seq} after it was handled, as in a failover, and perhaps some before it."
        logger.warning("%s Going on after event %d.", loss, resumed.seq)
        self._positions = kept
        self.move_to(resumed)


@contextmanager
def open_cursor(file: str, history: History) -> Iterator[Cursor]:
    """The cursor in a file, which needn't exist yet. It is refused while another process has it open."""
    path = Path(file).resolve()
    with ExitStack() as stack:
        with _reporting_file_errors(path):
            if path.exists() and not path.is_file():
                raise Refused(f"{file} is not a regular file, so it can't hold a cursor.")
            try:
                stack.enter_context(locked(Path(f"{path}.lock"), wait=False))
            except BlockingIOError:
                raise Refused(f"Another process is using the cursor {file}. Each consumer needs its own.") from None
            for draft in path.parent.glob(f"{glob.escape(path.name)}{'?' * 8}.draft"):  # Those of killed runs.
                draft.unlink()
            cursor = Cursor(path, history)
        yield cursor


@contextmanager
def _reporting_file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"The cursor can't be kept in {path}: {error.strerror}.") from None


def _thinned(positions: list[Position]) -> list[Position]:
    """Keep fewer positions the older they are, so that going back to one repeats at most a quarter more than needed."""
    kept = positions[:1]
    for position, following in pairwise(positions[1:]):
        if following.seq - kept[-1].seq > (positions[-1].seq - following.seq) / 4:
            kept.append(position)
    return kept + positions[1:][-1:]
