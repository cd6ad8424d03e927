"""Checking that a root worker's folder is safe from the users of a shared cluster."""

from pathlib import Path

from ...events.errors import Refused


def refuse_a_users_folder(folder: Path) -> None:
    """Refuse one that is a user's or lies in one, as that user could put a link there for root to write through.

    It is what a worker gets from a `sudo` that keeps HOME.
    """
    real = folder.resolve()
    for each in filter(Path.exists, [folder, *folder.parents, real, *real.parents]):
        if each.lstat().st_uid:
            raise Refused(
                f"A root worker of a shared cluster can't keep its files in {folder}, as {each} is another user's. "
                "Set COHORTQ_HOME to a folder that only root can change, such as /var/lib/cohortq-node."
            )
