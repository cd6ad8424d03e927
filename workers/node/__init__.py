"""The node worker: it runs the tasks that the scheduler grants to one machine."""

from collections.abc import Callable

from ...events.transport.connection import Link
from .settings import NodeSettings

__all__ = ["NodeSettings", "run_node"]


def run_node(link: Link, settings: NodeSettings, on_contact: Callable[[], None] = lambda: None) -> None:
    """Serve until a signal ends the worker: see `worker.SIGNALS`. Call it in the main thread.

    `on_contact` is called when Redis first answers. The node adopts its jobs before that, so use no Redis earlier.
    """
    from .worker import Worker

    Worker(link, settings, on_contact).serve()
