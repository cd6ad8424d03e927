"""A relay to a server's Unix socket, whose connections can be slow, stall, or go silent with no reset."""

import socket
import threading
import time
from contextlib import suppress


class Relay:
    def __init__(self, target, bytes_per_s=None, name="relay"):
        self.bytes_per_s = bytes_per_s  # For each direction, which all connections share.
        self.flowing = (
            threading.Event()
        )  # While it is clear, requests for large values are held up, and all else passes.
        self.flowing.set()
        self.held = threading.Event()
        self.unstalled = threading.Event()  # While it is clear, everything is held up, and nothing is lost.
        self.unstalled.set()
        self._wires = threading.Lock(), threading.Lock()
        self._target, self._sockets, self._silenced = str(target), [], set()
        self._listener = socket.create_server(f"{target}.{name}", family=socket.AF_UNIX)
        self.url = f"unix://{target}.{name}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self.unstalled.set()
        for each in self._listener, *self._sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """Those that are open now. New ones work."""
        self._silenced = set(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                if far.connect_ex(self._target):  # The server is down.
                    near.close()
                    far.close()
                    continue
                self._sockets += near, far
                for ends in (near, far, self._wires[0]), (far, near, self._wires[1]):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, wire):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and source not in self._silenced:
                self.unstalled.wait()
                if b'"offset"' in data and not self.flowing.is_set():
                    self.held.set()
                    self.flowing.wait()
                if self.bytes_per_s:
                    with wire:
                        time.sleep(len(data) / self.bytes_per_s)
                sink.sendall(data)
        if source not in self._silenced:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)
