"""The entry point of the `cohortq` command. It handles Ctrl-C before it imports the rest, which takes a while."""

import gc
import os
import signal
from importlib import import_module
from types import ModuleType


def main() -> None:
    import_quietly("dispatch").dispatch()


def import_quietly(module: str) -> ModuleType:
    """Import a module of this package, and exit in silence at a Ctrl-C meanwhile.

    `KeyboardInterrupt` can't be relied on there: an import can swallow it, or turn it into another error.

    What an import makes lasts as long as the process. So the garbage collector is kept from walking it, both meanwhile
    and at the exit, which would take a good part of a short command's time.
    """
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    gc.disable()
    try:
        return import_module(f".{module}", __name__)
    finally:
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGINT, usual)
