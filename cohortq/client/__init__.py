"""The Python interface."""

from ..events.errors import CohortqError, Refused, Unreachable
from .actors import Actor
from .executor import Client
from .groups import Group
from .outcomes import ActorDied, TaskFailed

__all__ = ["Actor", "ActorDied", "Client", "CohortqError", "Group", "Refused", "TaskFailed", "Unreachable"]
