"""A user's own fold over the log, which goes on where it left off."""

import json
import logging
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from ..events.codec import Position, position_of
from ..events.errors import Refused
from ..events.transport.connection import LONGEST_BLOCK_S, OUTAGES
from ..events.transport.streams import unreachable
from ..workers.access.history.archive import write_durably
from ..workers.access.history.live import HistoryCut, LiveHistory
from ..workers.access.locate import open_cluster

UserState = dict[str, Any]

logger = logging.getLogger(__name__)


def project(
    fold: Callable[[UserState, Any], object], path: str | Path, *, url: str | None = None, follow: bool = False
) -> UserState:
    """Call `fold(state, event)` on each event that the file at `path` hasn't seen, and return the state.

    The state is a dict that starts empty. It is stored as JSON together with its position, so each event counts once,
    whenever the process dies. With `follow`, this keeps the file up to date for ever.
    """
    link, file = open_cluster(url), Path(path)
    history = LiveHistory(link)
    state, position = _load(file)
    with closing(link.redis):
        while True:
            try:
                position = position if position.seq else history.nearest(0)
                events = history.read(position, LONGEST_BLOCK_S if follow else 0)
            except HistoryCut as cut:
                if history.origin_seq():
                    raise HistoryCut(f"{cut} Remove {file} to start again from what is kept of the log.") from None
                logger.warning("%s Building %s again.", cut, file)
                file.unlink()
                state, position = {}, Position()
                continue
            except OUTAGES as error:
                if not follow:
                    raise unreachable(link, error) from None
                time.sleep(0.2)
                continue
            if events:
                position = position_of(events[-1])
                for event in events:
                    fold(state, event)
                state = _store(file, state, position)
            elif not follow:
                return state


def _load(file: Path) -> tuple[UserState, Position]:
    try:
        stored = json.loads(file.read_bytes())
        return stored["state"], Position(stored["seq"], stored["crc"])
    except FileNotFoundError:
        return {}, Position()
    except (ValueError, KeyError, TypeError):
        raise Refused(f"{file} is not a projection's file. Name another, or remove it.") from None


def _store(file: Path, state: UserState, position: Position) -> UserState:
    """Returns the state as it will be loaded, so that a fold sees the same whether or not it was restarted."""
    text = json.dumps({"seq": position.seq, "crc": position.crc, "state": state})
    write_durably(file, text.encode())
    stored: UserState = json.loads(text)["state"]
    return stored
