"""The standard streams of a step's tasks. Each gets all of the input, and their output is merged by whole lines."""

import os
import select
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ...events.errors import Refused
from ...slurm.command_line import SlurmOptions
from ...workers.guard.descriptors import in_background, write_fully

_CHUNK_BYTES = 64 << 10


class Streams:
    def __init__(self, options: SlurmOptions, tasks: int) -> None:
        self._label_width = len(str(tasks - 1)) if "label" in options else 0
        self._by_lines = "label" in options or (tasks > 1 and "unbuffered" not in options)
        source = options.get("input", "all")
        self._readers = [int(source)] if source.isdecimal() else range(0 if source == "none" else tasks)
        try:
            self._source = 0 if source in ("all", "none") or source.isdecimal() else os.open(source, os.O_RDONLY)
        except OSError as error:
            raise Refused(f"--input: {source} can't be read: {error.strerror}.") from None
        self._inputs: list[int] = []
        self._copiers: list[threading.Thread] = []
        self._writing = threading.Lock()
        self._tasks_ended, self._end_tasks = os.pipe()

    @contextmanager
    def of(self, task: int, stdout: int, stderr: int) -> Iterator[list[int]]:
        """The three descriptors to start a task with. They are valid inside the block."""
        with ExitStack() as stack:

            def closed_later(descriptor: int) -> int:
                stack.callback(os.close, descriptor)
                return descriptor

            streams = [self._source, stdout, stderr]
            if task not in self._readers:
                streams[0] = closed_later(os.open(os.devnull, os.O_RDONLY))
            elif len(self._readers) > 1:
                readable, writable = os.pipe()
                streams[0] = closed_later(readable)
                self._inputs.append(writable)
            label = f"{task:{self._label_width}}: ".encode() if self._label_width else b""
            for number in (1, 2) if self._by_lines else ():
                readable, writable = os.pipe()
                self._copiers.append(in_background(self._copy_lines, readable, streams[number], label))
                streams[number] = closed_later(writable)
            yield streams

    def pass_on_input(self) -> None:
        """Call it once all tasks have started."""
        if self._inputs:
            in_background(self._copy_input)

    def finish(self) -> None:
        """Pass on what the tasks wrote before they ended. A process that one of them left behind isn't waited for."""
        os.close(self._end_tasks)
        for copier in self._copiers:
            copier.join()

    def _copy_input(self) -> None:
        with suppress(OSError):
            while self._inputs and (chunk := os.read(self._source, _CHUNK_BYTES)):
                for pipe in list(self._inputs):
                    try:
                        write_fully(pipe, chunk)
                    except BrokenPipeError:
                        self._inputs.remove(pipe)
        for pipe in self._inputs:
            os.close(pipe)

    def _copy_lines(self, source: int, sink: int, label: bytes) -> None:
        poller, held = select.poll(), b""
        for descriptor in source, self._tasks_ended:
            poller.register(descriptor, select.POLLIN)
        with suppress(OSError), open(source, "rb", buffering=0) as pipe:  # With no reader left, the task gets SIGPIPE.
            while source in dict(poller.poll()) and (chunk := pipe.read(_CHUNK_BYTES)):
                held += chunk
                end = held.rfind(b"\n") + 1 or len(held) * (len(held) >= _CHUNK_BYTES)
                self._write_lines(sink, label, held[:end])
                held = held[end:]
            self._write_lines(sink, label, held)

    def _write_lines(self, sink: int, label: bytes, lines: bytes) -> None:
        if label and lines:
            lines = label + lines.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"
        with self._writing:
            write_fully(sink, lines)
