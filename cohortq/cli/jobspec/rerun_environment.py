"""Whose job may be run again, and with which variables."""

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import WorkloadRecord
from ...workers.access.accounts import is_shared
from ...workers.access.environments import Environments, parse_parts
from ...workers.access.submitter import portable_environment
from ..render.following import label
from ..render.terminal import notice
from ..requests import RawEvent


def check_may_rerun(link: Link, record: WorkloadRecord) -> None:
    """A rerun runs as its caller. So not even an admin reruns another's command, which would get their rights."""
    if (owner := record["user"]) not in (None, link.user) and ("owner" in record["submission"] or is_shared(link)):
        raise Refused(
            f"{label(record)} belongs to {owner}. Only its owner can run it again, as it would run as {link.user}. "
            f"An admin can do it for them: sudo -u {owner} cohortq rerun {record['id']}"
        )


def environment_of_rerun(link: Link, record: WorkloadRecord) -> RawEvent:
    """The fields that give a rerun its job's variables. Where those are gone or another's, the caller's stand in."""
    program, owner = record["submission"].get("program", {}), record["submission"].get("owner")
    if not program.get("env"):
        return {}
    if record["user"] not in (None, link.user):
        return _callers_own(f"{label(record)} belongs to {record['user']}, so none of its variables are used")
    if link.keys.account and not owner:
        return _callers_own(f"{label(record)} ended before the cluster was shared, so none of its variables are used")
    stored = parse_parts(link.call(*Environments(link.keys.of(owner)).reading(record["id"])))
    had = program.get("env_parts", ["inherited"])
    if "given" in had and "given" not in stored:
        raise Refused(
            f"{label(record)} can't be run again, as its environment is gone: those of ended jobs are dropped when "
            "Redis is nearly full. Submit it anew."
        )
    fields: RawEvent = {"env": stored.get("given"), "inherited_env": stored.get("inherited")}
    if "inherited" in had and "inherited" not in stored:
        fields |= _callers_own(f"The variables that {label(record)} inherited are no longer kept")
    return fields


def _callers_own(reason: str) -> RawEvent:
    notice(f"{reason}. It runs again with your present environment.")
    return {"inherited_env": portable_environment()}
