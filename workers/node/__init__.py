"""The node worker: it runs the tasks that the scheduler grants to one machine."""

from ...events.transport.connection import Link
from .settings import NodeSettings

__all__ = ["NodeSettings", "run_node"]


def run_node(link: Link, settings: NodeSettings) -> None:
    """Serve until drained. Call it in the main thread: the first SIGTERM or SIGINT drains, and the second stops."""
    from .worker import Worker

    Worker(link, settings).serve()
