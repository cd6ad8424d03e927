"""Checking RQ's version. We extend RQ's worker and use its keys, so check before importing anything else of it."""

import re
import sys

from ...events.errors import Refused

_OLDEST, _FIRST_TOO_NEW = (3, 1), (4, 0)


def require_supported_rq() -> None:
    """Raise `Refused`, naming the version to install, unless this interpreter has one that we support."""
    try:
        from rq.version import VERSION
    except ImportError as error:
        found = f"can't import RQ ({error})"
    else:
        if _OLDEST <= tuple(map(int, re.findall(r"\d+", VERSION))) < _FIRST_TOO_NEW:
            return
        found = f"has RQ {VERSION}"
    raise Refused(f"cohortq needs RQ 3.1 or a later 3.x, but {sys.executable} {found}. Install 'rq>=3.1,<4' there.")
