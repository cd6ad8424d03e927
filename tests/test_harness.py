"""Tests that run side by side can't take each other's ports."""

import socket

import pytest

from cohortq.workers.access.local.listening import bindable_port
from tests.harness import reserved_port


def test_a_reserved_port_is_given_to_nobody_else():
    reserved = {reserved_port() for _ in range(30)}
    assert len(reserved) == 30
    assert reserved.isdisjoint(bindable_port("127.0.0.1", 0) for _ in range(5000))


def test_a_reserved_port_is_closed_except_while_a_server_listens(make_server):
    address = "127.0.0.1", reserved_port()
    for _ in range(2):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        server = make_server(port=address[1])
        socket.create_connection(address).close()
        server.kill()
