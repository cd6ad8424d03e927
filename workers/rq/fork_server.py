"""The fork server: a process that does nothing but fork the horses in which jobs run, one after another.

The slot could fork them itself, but after every fork the kernel makes a parent fault on each page that it writes, and
the slot writes hundreds for each job. The server also stays as it was when the application was loaded, so every horse
starts from the same state.
"""

import gc
import os
import select
import signal
import socket
import struct
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ..guard.process_tree import adopt_orphans, signal_tree

_EXIT = struct.Struct("ii")  # A horse's process id and wait status.


class ForkServer:
    """The slot's end. The server forks each horse as soon as the last has ended, so one is ready when a job comes."""

    def __init__(self, horse_main: Callable[[socket.socket], object]) -> None:
        """Start the server. Each horse calls `horse_main` with its connection to the slot, and exits afterwards."""
        self._socket, theirs = socket.socketpair()
        sys.stdout.flush()  # Or every horse would print what is in the buffer.
        self.pid = os.fork()
        if not self.pid:
            self._socket.close()
            _run_and_exit(lambda: _fork_horses(theirs, horse_main))
        theirs.close()

    def connect(self) -> socket.socket:
        """Return a connection to the next horse. Call it only once the previous horse has exited."""
        ours, theirs = socket.socketpair()
        try:
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        except ConnectionError:
            _give_up()
        theirs.close()
        return ours

    def await_an_exit(self) -> None:
        """Block until the server has an exit to report. This reads nothing, so a signal may interrupt it."""
        select.select([self._socket], [], [])

    def wait(self, pid: int) -> int:
        """Block until a horse and all its descendants have ended, and return its wait status."""
        while True:
            exited, status = _EXIT.unpack(self._socket.recv(_EXIT.size, socket.MSG_WAITALL) or _give_up())
            if exited == pid:  # Any other was killed while it waited for its first job.
                return int(status)


def _give_up() -> NoReturn:
    """End the slot, whose server was killed. The node reports the job as lost, and starts a new slot."""
    os._exit(1)


def _fork_horses(slot: socket.socket, horse_main: Callable[[socket.socket], object]) -> None:
    """The server's loop. It ends when the slot has gone."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A preloaded module may ignore it, which would hide each exit.
    adopt_orphans()
    gc.freeze()  # A horse's garbage collector would otherwise write to, and so copy, the pages of every object.
    with suppress(ConnectionError):
        while True:
            if not (pid := os.fork()):
                _run_and_exit(lambda: _become_horse(slot, horse_main))
            while (exited := os.wait())[0] != pid:
                pass  # An orphan of the running job has ended.
            _kill_descendants_of(pid)
            slot.sendall(_EXIT.pack(*exited))


def _kill_descendants_of(horse: int) -> None:
    """Kill and reap what an exited horse has left. The server has adopted all of it, and has no other child."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                signal_tree(horse, signal.SIGKILL)
                os.wait()


def _become_horse(slot: socket.socket, horse_main: Callable[[socket.socket], object]) -> None:
    os.setpgid(0, 0)
    descriptors = socket.recv_fds(slot, 1, 1)[1]
    slot.close()
    if descriptors:
        os.set_inheritable(descriptors[0], False)
        horse_main(socket.socket(fileno=descriptors[0]))


def _run_and_exit(main: Callable[[], object]) -> NoReturn:
    """Run a forked process to its end. It must never return into its parent's code."""
    try:
        main()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
