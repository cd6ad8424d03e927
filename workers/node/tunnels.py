"""Passing frames between callers on any machine and the guards of running commands: see `guard.tunnel`.

Nothing here is needed again after a restart. A frame that can't be passed on is dropped, and its sender repeats it.
"""

import queue
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NamedTuple

import orjson
import redis

from ...events.transport.connection import Link
from ...events.transport.keys import glob_escaped
from ...events.transport.subscription import Published, Subscriber, Subscription
from ..access.accounts import is_admin
from ..access.output import Attempt
from ..access.remote_process import REFUSAL, caller_channel, node_channel
from ..guard.descriptors import in_background
from ..guard.messages import frames_from, send_frame
from ..guard.tunnel import FRAME_BYTES, HANG_UP, KEEPALIVE_S, WINDOW_BYTES
from .incarnation import Incarnation, attempt_of_task
from .runners.protocol import Process

CALLER_GONE_S = 15.0  # A caller has gone once Redis has said for this long that nobody listens on its channel.
TUNNELS_OF_USER = 256  # On one node.
_TUNNEL_ID = re.compile("[0-9a-f]{32}")


class _RunningCommand(NamedTuple):
    owner: str | None
    process: Process


class TunnelServer(Subscriber):
    """While entered, a thread takes callers' frames, through any outage."""

    def __init__(self, link: Link, node: str, incarnation: Callable[[], Incarnation | None]) -> None:
        of_users = link.keys.channel("user", "*", "tunnels", glob_escaped(node))
        super().__init__(link, node_channel(link.keys, node), self._serve, of_users)
        self._incarnation = incarnation
        self._bridges: dict[tuple[str | None, str], _Bridge] = {}  # By caller and tunnel id.
        self._subscription: Subscription | None = None
        self._drop_unconnected_at: float | None = inf  # None once that is done.

    def _serve(self, subscription: Subscription) -> None:
        if subscription is not self._subscription and self._drop_unconnected_at is not None:
            self._subscription, self._drop_unconnected_at = subscription, time.monotonic() + 2 * CALLER_GONE_S
        if message := subscription.receive(CALLER_GONE_S):
            with suppress(ValueError, TypeError, OSError):  # It is no frame of ours, or we have no descriptor left.
                self._pass_on(message)
        if self._drop_unconnected_at is not None and time.monotonic() >= self._drop_unconnected_at:
            self._drop_unconnected_at = None  # Every caller of the last worker that is still there has called by now.
            for command in self._running().values():
                self._on_loop(command.process.drop_unconnected_callers)

    def _pass_on(self, message: Published) -> None:
        caller = self._link.keys.owner_of_channel(message.channel.decode())
        address, _, frame = message.data.partition(b"\n")
        tunnel_id, *attempt = orjson.loads(address)
        if not _TUNNEL_ID.fullmatch(tunnel_id) or len(frame) > FRAME_BYTES:
            return
        bridge = self._bridges.get((caller, tunnel_id))
        if bridge := bridge if bridge and bridge.is_open else self._open(caller, tunnel_id, Attempt(*attempt)):
            bridge.to_guard(frame)

    def _open(self, caller: str | None, tunnel_id: str, attempt: Attempt) -> "_Bridge | None":
        if not (command := self._running().get(attempt)):
            return None  # It may be about to start. If it has ended, the caller learns that from its record.
        channel = caller_channel(self._link.keys.of(caller), tunnel_id)
        self._bridges = {key: bridge for key, bridge in self._bridges.items() if bridge.is_open}
        if caller != command.owner and not is_admin(self._link, caller):
            refusal = f"Only its owner, {command.owner}, or an admin may enter this job, and you are {caller}."
        elif sum(user == caller for user, _ in self._bridges) >= TUNNELS_OF_USER:
            refusal = f"You have {TUNNELS_OF_USER} commands in jobs on this node, which is the limit. End some."
        else:
            ours, theirs = socket.socketpair()
            self._on_loop(lambda: command.process.connect_caller(f"{caller}:{tunnel_id}", theirs))
            bridge = self._bridges[caller, tunnel_id] = _Bridge(self._link, channel, ours)
            return bridge
        self._link.call("PUBLISH", channel, REFUSAL + refusal.encode())
        return None

    def _running(self) -> dict[Attempt, _RunningCommand]:
        incarnation = self._incarnation()
        return {
            attempt_of_task(launch, task): _RunningCommand(launch.order.get("owner"), process)
            for launch, slot in (list(incarnation.slots.items()) if incarnation else ())
            if launch.order["kind"] == "command" and (process := slot.process) and (task := launch.running)
        }

    def _on_loop(self, call: Callable[[], None]) -> None:
        if incarnation := self._incarnation():
            with suppress(RuntimeError):  # The loop has closed.
                incarnation.loop.call_soon_threadsafe(call)


class _Bridge:
    """One tunnel's way through the worker. It has a thread for each direction, so that it holds up no other."""

    def __init__(self, link: Link, channel: str, guard: socket.socket) -> None:
        self.is_open = True
        self._link, self._channel, self._guard = link, channel, guard
        self._frames: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._queued_bytes = self._sent_bytes = 0
        in_background(self._write_to_guard)
        in_background(self._publish_from_guard)

    def to_guard(self, frame: bytes) -> None:
        if self._queued_bytes - self._sent_bytes < 2 * WINDOW_BYTES:
            self._queued_bytes += len(frame) + 1
            self._frames.put(frame)

    def _write_to_guard(self) -> None:
        with self._guard:
            while (frame := self._frames.get()) is not None:
                with suppress(OSError):
                    send_frame(self._guard, frame)
                self._sent_bytes += len(frame) + 1

    def _publish_from_guard(self) -> None:
        """The guard sends a frame at least every second, and Redis counts who hears each."""
        heard_at = time.monotonic()
        for frame in frames_from(self._guard):
            try:
                if self._link.call("PUBLISH", self._channel, frame):
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > CALLER_GONE_S:
                    self._frames.put(HANG_UP)
            except redis.RedisError:
                time.sleep(KEEPALIVE_S / 10)
                heard_at = time.monotonic() + CALLER_GONE_S  # The caller too needs time to find Redis again.
        self.is_open = False
        self._frames.put(None)
