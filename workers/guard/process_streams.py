"""The pipes, or the terminal, between a process and the tunnel to its caller."""

import os
import select
import termios
from contextlib import suppress

from .descriptors import await_ready, in_background
from .tunnel import RECORD_BYTES, Carries, Tunnel

_LAST_BYTES = 2 << 20  # More than a pipe can hold. A leftover process may go on writing after that.
_END_OF_INPUT = b"\x04"  # Ctrl-D.
_REPEAT_END_OF_INPUT_S = 0.5  # A terminal's lasts for one read only, and a shell drops it when it changes modes.


class ProcessStreams:
    """Start the process with `child_fds`, and then call `close_child_fds`. Later call either `carry` or `close`."""

    def __init__(self, terminal: tuple[int, int] | None) -> None:
        self.is_terminal = terminal is not None
        self._open: set[int] = set()
        try:
            self._ended, self._ending = self._keep(os.pipe())  # The first is readable once the process has ended.
            if terminal is not None:
                self._input, theirs = self._keep(os.openpty())
                self.child_fds, self._outputs = dict.fromkeys(range(3), theirs), {self._input: Carries.STDOUT}
                self.resize(*terminal)
            else:
                (stdin, self._input), (out, stdout), (err, stderr) = [self._keep(os.pipe()) for _ in range(3)]
                self.child_fds = {0: stdin, 1: stdout, 2: stderr}
                self._outputs = {out: Carries.STDOUT, err: Carries.STDERR}
        except Exception:
            self.close()
            raise
        for descriptor in self._input, *self._outputs:
            os.set_blocking(descriptor, False)

    def close_child_fds(self) -> None:
        self._close(*self.child_fds.values())

    def resize(self, rows: int, columns: int) -> None:
        """Call it only before `note_end`."""
        if self.is_terminal:
            with suppress(termios.error):
                termios.tcsetwinsize(self._input, (rows, columns))

    def note_end(self, exit_record: bytes) -> None:
        """The process has ended. `carry` passes on its last output, and then this."""
        self._exit_record = exit_record
        self._close(self._ending)

    def carry(self, tunnel: Tunnel) -> None:
        """Copy both ways until `note_end`. If the tunnel closes before that, output is dropped."""
        writer = in_background(self._write_input, tunnel)
        sources = dict.fromkeys(self._outputs, select.POLLIN)
        while self._ended not in (ready := await_ready(sources | {self._ended: select.POLLIN})):
            for source in ready:
                if self._copy(source, tunnel) == 0:
                    del sources[source]
        for source in sources:
            left_bytes = _LAST_BYTES
            while left_bytes > 0 and (copied := self._copy(source, tunnel)):
                left_bytes -= copied
        tunnel.send(Carries.EXIT, self._exit_record)
        writer.join()
        self.close()

    def close(self) -> None:
        self._close(*self._open)

    def _copy(self, source: int, tunnel: Tunnel) -> int | None:
        """Pass on one chunk, and return its size: 0 at the stream's end, and None if there is nothing just now."""
        try:
            chunk = os.read(source, RECORD_BYTES)
        except BlockingIOError:
            return None
        except OSError:  # That is how a terminal says that no process has it open.
            return 0
        if chunk:
            tunnel.send(self._outputs[source], chunk)
        return len(chunk)

    def _write_input(self, tunnel: Tunnel) -> None:
        while (record := tunnel.receive()) and record.body:
            if not self._write(record.body):
                return
        if record is None:  # The caller has gone. Ending the input would make a part of it look like the whole.
            return
        if not self.is_terminal:
            self._close(self._input)
            return
        while self._write(_END_OF_INPUT) and not await_ready({self._ended: select.POLLIN}, _REPEAT_END_OF_INPUT_S):
            pass

    def _write(self, chunk: bytes) -> bool:
        """Returns False if the process takes no more input."""
        left = memoryview(chunk)
        while left:
            if await_ready({self._input: select.POLLOUT, self._ended: select.POLLIN}) != {self._input: select.POLLOUT}:
                return False
            try:
                left = left[os.write(self._input, left) :]
            except BlockingIOError:
                pass
            except OSError:
                return False
        return True

    def _keep(self, pair: tuple[int, int]) -> tuple[int, int]:
        self._open.update(pair)
        return pair

    def _close(self, *descriptors: int) -> None:
        for descriptor in self._open.intersection(descriptors):
            self._open.remove(descriptor)
            os.close(descriptor)
