"""Reading back the script of a job that was submitted."""

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord
from ...workers.access.accounts import is_admin
from ...workers.access.environments import Environments, parse_parts, script_in
from ..render.following import label


def script_of(link: Link, record: WorkloadRecord) -> str | None:
    """The script that is stored with a job, or None if it has none. Redis lets only its owner and admins read it."""
    if "script" not in record["submission"].get("program", {}).get("env_parts", ()):
        return None
    if (owner := record["submission"].get("owner")) != link.keys.account and not is_admin(link, link.keys.account):
        raise Refused(f"Only its owner, {owner or record['user']}, or an admin may read the script of {label(record)}.")
    reading = Environments(link.keys.of(owner)).reading(record["id"])
    if script := script_in(parse_parts(link.call(*reading))):
        return script
    raise Refused(f"The script of {label(record)} is gone: those of ended jobs are dropped when Redis is nearly full.")
