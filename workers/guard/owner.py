"""How a guard that root has started becomes the user whose work it runs, for good.

So whatever it does for a job, it does with that user's rights alone. The user can't read its memory or descriptors, or
change its limits. They can signal it, and `warden` sees to it that this gains them nothing.
"""

import os
import resource
from contextlib import suppress
from importlib import import_module
from typing import TypedDict

from .spawn import Unstartable


class OwnerSpec(TypedDict):
    name: str
    uid: int
    gid: int
    groups: list[int]
    output_folder: str  # It is the user's, and lies in a folder that only root can enter.


class Owner:
    def __init__(self, spec: OwnerSpec) -> None:
        """Become the user. If that fails, `check_identity` refuses every job."""
        self._output_folder = spec["output_folder"]
        self._problem: str | None = None
        try:
            self.output_folder = f"/proc/self/fd/{os.open(self._output_folder, os.O_RDONLY | os.O_DIRECTORY)}"
            self._real_output_folder = os.readlink(self.output_folder)
            import_module("shutil")  # For scratch folders. The user may be unable to read Python's own files.
            _give_up_priority()
            _change_ids(spec["uid"], spec["gid"], spec["groups"])
        except OSError as error:
            self._problem = f"run work as {spec['name']} (uid {spec['uid']}): {error.strerror}."

    def check_identity(self) -> None:
        if self._problem:
            raise Unstartable(126, self._problem)

    def reachable(self, output: str) -> str:
        """An output path that leads through our descriptor of the user's folder, and not through root's folders."""
        return self.output_folder + output.removeprefix(self._output_folder)

    def check_directory(self) -> None:
        """Refuse to start a job in the output folder, which it could have named by that same descriptor."""
        with suppress(OSError):  # A path that is too long to read isn't in there.
            if f"{os.readlink('/proc/self/cwd')}/".startswith(f"{self._real_output_folder}/"):
                raise Unstartable(1, "start a job in the folder in which it keeps output.")


def _give_up_priority() -> None:
    """Drop any precedence over other processes that the worker has, and the limits that would let a job claim some."""
    if os.sched_getscheduler(0) in (os.SCHED_FIFO, os.SCHED_RR):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    os.nice(max(0, -os.nice(0)))
    for kind in resource.RLIMIT_NICE, resource.RLIMIT_RTPRIO:
        resource.setrlimit(kind, (0, 0))


def _change_ids(uid: int, gid: int, groups: list[int]) -> None:
    """Take on these ids, but for a saved gid that differs. `exec` resets that one, so no job has it.

    Linux lets a user trace a process, look into it through /proc, or change its limits only if all its ids are theirs.
    """
    os.setgroups(groups)
    os.setresgid(gid, gid, 0 if gid else 1)
    os.setresuid(uid, uid, uid)
