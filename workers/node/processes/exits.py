"""How a guard's child ended."""

from typing import NamedTuple, Self, cast

from ....events.log import Ending
from ....events.values.amounts import format_amount
from ...guard.messages import ExitMessage


class Exit(NamedTuple):
    """The end of a process and of all its descendants. Pass its fields on to `Slot.finished`."""

    code: int | None  # 128 + n after signal n.
    seconds: float
    # None if it ended by itself, `stopped` if it was told to, `timeout` or `memory` at a limit, `lost` if its guard was
    # killed or had no worker for too long, and `unstartable` or `node_fault` if it never ran.
    ending: Ending | None = None
    reason: str | None = None

    @classmethod
    def from_guard(cls, message: ExitMessage | None) -> Self:
        """The exit that a guard has sent or left in its journal. With no message, the guard itself has ended."""
        if message is None:
            return cls(None, 0, "lost", "Its guard process was killed.")
        reason = message["reason"]
        if message["ending"] == "memory":
            used, asked = (format_amount("memory", amount) for amount in message["memory_bytes"])
            reason = f"It used {used} of memory, and asked for {asked}. Raise --mem."
        return cls(message["code"], message["seconds"], cast("Ending | None", message["ending"]), reason)
