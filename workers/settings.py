"""The settings that workers take from their environment."""

import os
from collections.abc import Callable
from typing import TypeVar

from ..events.errors import Refused

T = TypeVar("T")


def setting(name: str, parse: Callable[[str], T], usual: T) -> T:
    """A variable that is empty counts as not set. A refusal names the variable."""
    try:
        return parse(written) if (written := os.environ.get(name)) else usual
    except Refused as error:
        raise Refused(f"{name}: {error}") from None
