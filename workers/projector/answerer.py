"""Answers questions about the present from the projector's state, so that an asker needn't load its own.

A dry run or a forecast changes the state that it works on. So each answer is worked out in a fork, whose copy of the
state costs almost nothing, and the projector goes on folding meanwhile. One question is answered at a time.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module

import orjson

from ...events.transport.connection import Link
from ...projections.state.cluster import Cluster
from ..access.forks import start_in_fork
from ..access.history.present import ANSWERER, LARGEST_MESSAGE_BYTES, answer
from ..access.rpc import ANSWER_S, RpcRequest, RpcResponse, RpcServer

CATCH_UP_S = 1.5  # How long a question waits for the projector to reach the event that its asker saw last.


class Answerer(RpcServer):
    """While entered, a thread answers questions. An answer with no data leaves the work to the asker.

    Hold `changing` while the state changes, release it only at the end of a pass, and notify it then.
    """

    def __init__(self, link: Link, state: Callable[[], Cluster]) -> None:
        super().__init__(link, ANSWERER, self._respond)
        self.changing = threading.Condition()
        self._state: Callable[[], Cluster] | None = state

    def __exit__(self, *_: object) -> None:
        with self.changing:
            self._state = None  # It may be half changed, and the thread, which ends a little later, must not keep it.
        super().__exit__()

    def _respond(self, request: RpcRequest) -> RpcResponse:
        for module in "dry_run", "upcoming":  # Once here and not in each fork, and only if anyone asks.
            import_module(f"...services.{module}", __package__)
        with self.changing:
            self.changing.wait_for(lambda: not self._state or self._state().seq >= request["seq"], CATCH_UP_S)
            if not self._state or self._state().seq < request["seq"]:
                return RpcResponse({})
            result = start_in_fork(partial(_encoded_answer, self._state(), request), ANSWER_S)
        return RpcResponse({}, result())


def _encoded_answer(cluster: Cluster, request: RpcRequest) -> bytes:
    if not _take_on_zone(request["zone"], request["utc_offset_s"]):
        return b""
    data = orjson.dumps(answer(cluster, request["question"], request["asker"], time.time()))
    return data if len(data) <= LARGEST_MESSAGE_BYTES else b""


def _take_on_zone(zone: str, utc_offset_s: int) -> bool:
    """Write times in the asker's zone from now on, and say whether that worked. A path to a zone file isn't opened."""
    if zone and not zone.lstrip(":").startswith("/") and ".." not in zone:
        os.environ["TZ"] = zone
        time.tzset()
    return time.localtime().tm_gmtoff == utc_offset_s
