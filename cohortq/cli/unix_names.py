"""Checking the users and groups that a quota file names against this machine's."""

import grp
import pwd
from collections.abc import Callable, Iterator

from ..events.quota_specs import Quotas


def unknown_name_notices(quotas: Quotas) -> Iterator[str]:
    """Warn of names that this machine lacks. They aren't refused, as another machine of the cluster may have them."""
    lists = {"admins": quotas.get("admins", [])}
    lists |= {f"The users of {queue}": spec.get("users", []) for queue, spec in quotas.get("queues", {}).items()}
    for where, names in lists.items():
        for name in names:
            if name.startswith("@"):
                if not _exists(grp.getgrnam, name[1:]):
                    yield f"{where}: this machine has no Unix group {name[1:]}."
            elif not _exists(pwd.getpwnam, name):
                hint = f' For the group, write "@{name}".' if _exists(grp.getgrnam, name) else ""
                yield f"{where}: this machine has no Unix user {name}.{hint}"
    if (rq_user := quotas.get("rq_user")) and not _exists(pwd.getpwnam, rq_user):
        yield f"rq_user: this machine has no Unix user {rq_user}."


def _exists(look_up: Callable[[str], object], name: str) -> bool:
    try:
        look_up(name)
    except KeyError:
        return False
    return True
