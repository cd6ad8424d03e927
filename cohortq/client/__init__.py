"""The Python interface."""

from ..events.errors import CohortqError, Refused, Unreachable
from ..workers.access.calls.pickles import Value
from ..workers.access.values.references import NotStored, ValueLost
from .actors import Actor
from .executor import Client
from .groups import Group
from .outcomes import ActorDied, TaskFailed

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
]
