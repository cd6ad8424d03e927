"""How a worker process is set up: the settings in its environment, and where it logs."""

import logging
import os
from collections.abc import Callable
from typing import TypeVar

from ...events.errors import Refused

T = TypeVar("T")


def setting(name: str, parse: Callable[[str], T], usual: T) -> T:
    """A variable that is empty counts as not set. A refusal names the variable."""
    try:
        return parse(written) if (written := os.environ.get(name)) else usual
    except Refused as error:
        raise Refused(f"{name}: {error}") from None


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("cohortq").setLevel(logging.INFO)
