"""A machine with several real Unix users, for tests of shared clusters.

A `Lab` is a mount namespace with an /etc/passwd and an /etc/group of its own, so the real machine's stay as they are.
Its users run real processes under their own uids. Its homes and its COHORTQ_SHARED are in `lab.folder`, which a test
sees at the same path as they do. Making one needs root.

    lab.alice("run", "--", "id")        # As `Cli`, in alice's home
    lab.bob.python("import cohortq")
    lab.root.shell("ls /")
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

from cohortq.events.transport.connection import connect
from tests.harness import PATIENCE_S, ROOT, Cli, eventually, server_program

# Each user also has a group of their own name, whose gid is their uid.
UIDS = {"root": 0, "alice": 61001, "bob": 61002, "carol": 61003, "nobody": 65534}
GROUPS = {"vision": (62001, ["alice"]), "wheel": (62002, ["carol"])}
ADMINS = 'admins: ["@wheel"]\n'  # The line of a quota file that makes carol an admin.


@cache
def why_no_lab():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "Tests with several Unix users need root, on Linux."
    if missing := [name for name in ("unshare", "nsenter", "setpriv", "mount") if not shutil.which(name)]:
        return f"Tests with several Unix users need {', '.join(missing)}."
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "Tests with several Unix users need the right to make a mount namespace."
    return None


class LabUser(Cli):
    """Runs `cohortq`, Python or a shell as one user of a lab: in their home, with the variables of a plain login."""

    def __init__(self, lab, name):
        super().__init__(lab.folder / "home" / name)
        self.name, self.uid, self._lab = name, UIDS[name], lab
        self.env = {
            "PATH": os.pathsep.join([str(lab.folder / "bin"), str(Path(sys.executable).parent), os.defpath]),
            "HOME": str(self.folder),
            "USER": name,
            "LOGNAME": name,
            "LANG": "C.UTF-8",
            "COHORTQ_SHARED": str(lab.shared),
        }

    def wrapped(self, command, cwd=None):
        """The command line that runs `command` as this user. It keeps its process id, so it can be signalled."""
        enter = ["nsenter", f"--mount={self._lab.namespace}"]
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--init-groups"]
        programs = [[shutil.which(program), *flags] for program, *flags in (enter, become)]
        return [*programs[0], *programs[1], "env", f"--chdir={cwd or self.folder}", *map(str, command)]

    def execute(self, *command, check=True, env=None, cwd=None, **options):
        """Run any program. Returns the completed process, with text output."""
        options = {"text": True, "timeout": PATIENCE_S, "input": "", "capture_output": True} | options
        done = subprocess.run(self.wrapped(command, cwd), env=self.env | (env or {}), **options)
        assert not check or done.returncode == 0, f"{self.name}'s {command} exited {done.returncode}:\n{done.stderr}"
        return done

    def shell(self, script, **options):
        return self.execute("sh", "-ec", script, **options)

    def python(self, source, *arguments, **options):
        return self.execute(sys.executable, "-c", source, *arguments, **options)

    def write(self, name, text, mode=0o644):
        """Put a file of this user's in their home, and return its path."""
        (path := self.folder / name).write_text(text)
        path.chmod(mode)
        os.chown(path, self.uid, self.uid)
        return path

    def token(self):
        """A URL that acts as this user. The test's own process can use it too."""
        return self("token").stdout.strip()


class Lab:
    """One machine, with the users `root`, `alice`, `bob` and `carol`, less those of `without`.

    For a cluster of two machines, make two, and run a node worker in the second with the first's `admin_url`.
    """

    def __init__(self, without=()):
        if reason := why_no_lab():
            pytest.skip(reason)
        self.folder = Path(tempfile.mkdtemp(prefix="cohortq-lab-", dir="/tmp"))  # Short enough for sockets.
        self.shared = self.folder / "shared"
        self._names = [name for name in UIDS if name not in without]
        self._furnish()
        self._holder = subprocess.Popen(
            ["unshare", "--mount", sys.executable, "-m", "tests.shared_lab", self.folder, server_program()],
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline(), "The lab's namespace could not be set up."
        self.namespace = f"/proc/{self._holder.pid}/ns/mnt"
        self._users = [LabUser(self, name) for name in ("root", "alice", "bob", "carol")]
        self.root, self.alice, self.bob, self.carol = self._users

    def _furnish(self):
        for folder in self.folder, self.folder / "bin", self.folder / "home":
            folder.mkdir(exist_ok=True)
            folder.chmod(0o755)
        (self.folder / "bin" / "valkey-server").symlink_to(server_program())
        accounts = ""
        for name in self._names:
            (home := self.folder / "home" / name).mkdir(0o700)
            os.chown(home, UIDS[name], UIDS[name])
            accounts += f"{name}:x:{UIDS[name]}:{UIDS[name]}::{home}:/bin/sh\n"
        (self.folder / "passwd").write_text(accounts)
        self.set_groups(GROUPS)
        for name in "passwd", "group":
            (self.folder / name).chmod(0o644)

    def set_groups(self, groups):
        """Replace the lab's groups, given as `GROUPS` is. A test that shares its lab must put `GROUPS` back."""
        every = {name: (UIDS[name], []) for name in self._names} | groups
        lines = (f"{name}:x:{gid}:{','.join(members)}\n" for name, (gid, members) in every.items())
        (self.folder / "group").write_text("".join(lines))

    def up(self, *flags, **options):
        """Run `up --shared` as root. Returns the completed process."""
        return self.root("up", "--shared", "--detach", *flags, **options)

    def apply(self, quotas):
        """Apply the text of a quota file, as root."""
        return self.root("apply", self.root.write("quotas.yaml", quotas))

    @property
    def admin_url(self):
        """The URL of the admin account of the cluster that `up` started."""
        [url_file] = self.shared.glob("local/*/url")
        return url_file.read_text()

    def admin_link(self, cluster="default"):
        return connect(self.admin_url, cluster)

    def close(self):
        """End every process of the lab, and delete its files."""
        if self._holder.returncode is not None:
            return
        self._holder.communicate(timeout=PATIENCE_S)
        for user in self._users:
            for process in user.started:
                process.kill()  # In case it hadn't entered the namespace yet.
                with process:
                    pass
        shutil.rmtree(self.folder)


def _hold_namespace(folder, server):
    """Set up the namespace that this process is in, and keep it until stdin closes, as it does if the test dies."""
    for name in "passwd", "group":
        _bind(folder / name, Path("/etc", name))
    _open_to_all([Path(sys.prefix), Path(sys.base_prefix), ROOT, server.resolve().parent.parent], folder / "covers")
    print("ready", flush=True)
    sys.stdin.read()
    eventually(lambda: not _kill_others_in_namespace())


def _open_to_all(needed, covers):
    """Cover each folder above these paths that only root may enter with an open one, which holds only these paths."""
    by_closed_folder = {}
    for path in sorted({path.resolve() for path in needed}):
        for each in sorted(path.iterdir()) if _is_closed(path) else [path]:
            if closed := next(filter(_is_closed, reversed(each.parents)), None):
                by_closed_folder.setdefault(closed, []).append(each)
    os.umask(0o022)
    for number, (closed, paths) in enumerate(by_closed_folder.items()):
        cover = covers / str(number)
        for path in paths:
            if not (place := cover / path.relative_to(closed)).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                place.mkdir() if path.is_dir() else place.touch()
                _bind(path, place)
        _bind(cover, closed)


def _is_closed(folder):
    return not folder.stat().st_mode & 0o001


def _bind(source, target):
    subprocess.run(["mount", "--no-mtab", "--rbind", source, target], check=True)


def _kill_others_in_namespace():
    """Returns whether there were any. Only what the lab's users started is in it."""
    ours, found = os.readlink("/proc/self/ns/mnt"), False
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            if pid != os.getpid() and os.readlink(f"/proc/{pid}/ns/mnt") == ours:
                os.kill(pid, signal.SIGKILL)
                found = True
    return found


if __name__ == "__main__":
    if os.readlink("/proc/self/ns/mnt") == os.readlink(f"/proc/{os.getppid()}/ns/mnt"):
        sys.exit("This mounts over /etc/passwd and kills processes, so it runs only in a new mount namespace.")
    _hold_namespace(*map(Path, sys.argv[1:]))
