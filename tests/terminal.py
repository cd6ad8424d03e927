"""A terminal window in which `cohortq` runs, for tests and benchmarks."""

import fcntl
import os
import re
import select
import termios

from tests.harness import PATIENCE_S


class Window:
    def __init__(self, cli, *args, size=(30, 100)):
        self._screen, self.device = os.openpty()
        self._unread = b""
        self.resize(*size)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = cli.start(*args, **streams, start_new_session=True, preexec_fn=_take_terminal)

    def type(self, keys):
        os.write(self._screen, keys.encode())

    def shows(self, pattern):
        """Wait until the pattern appears in what has come since the last match."""
        while not (match := re.search(pattern.encode(), self._unread)):
            assert select.select([self._screen], [], [], PATIENCE_S)[0], f"{pattern!r} is not in {self._unread!r}"
            self._unread += os.read(self._screen, 1 << 16)
        self._unread = self._unread[match.end() :]
        return match

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._screen, (rows, columns))

    def close(self):
        os.close(self.device)
        os.close(self._screen)


def _take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
