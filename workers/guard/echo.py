"""Passing a copy of what calls print to the node worker, which sends it on to their caller."""

import socket

# The worker gives the guard its socket among a child's descriptors, under this number. The child doesn't get it.
ECHO_FD = 10
LARGEST_DATAGRAM_BYTES = 80 << 10  # A chunk of output, and a label.
_STALL_S = 1.0


class Echo:
    """Each datagram has a byte for its stream (0 is stdout), the label of the call that printed, a NUL, and output."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.fromfd(fd, socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.settimeout(_STALL_S)

    def send(self, stream: int, label: bytes, chunk: bytes) -> None:
        """A worker that doesn't read holds the guard up once. It then misses output until it reads again."""
        try:
            self._socket.send(b"%c%b\0%b" % (stream, label, chunk))
            self._socket.settimeout(_STALL_S)
        except OSError:
            self._socket.settimeout(0)

    def close(self) -> None:
        self._socket.close()


def read_datagram(datagram: bytes) -> tuple[int, bytes, bytes]:
    """Its stream, its label and its output. A user's guard may send any bytes."""
    label, _, chunk = datagram[1:].partition(b"\0")
    return int(datagram[:1] != b"\0"), label, chunk
