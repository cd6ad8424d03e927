"""Share a team's machines and GPUs fairly."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Actor",
    "ActorDied",
    "Client",
    "CohortqError",
    "Group",
    "NotStored",
    "Refused",
    "TaskFailed",
    "Unreachable",
    "Value",
    "ValueLost",
    "project",
]

if TYPE_CHECKING:
    from .client import (
        Actor,
        ActorDied,
        Client,
        CohortqError,
        Group,
        NotStored,
        Refused,
        TaskFailed,
        Unreachable,
        Value,
        ValueLost,
    )
    from .client.projection import project
else:
    # Every command and every warm process imports this package, and most have no use for Redis.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(".client.projection" if name == "project" else ".client", __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
