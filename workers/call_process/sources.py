"""Noticing that a warm process has imported code which has changed since."""

import os
import site
import sys
import time
from contextlib import suppress
from importlib.util import cache_from_source

_Stamp = tuple[int, int, int] | None


class Sources:
    """Installed packages are too many to check file by file, so the folder that they are installed in stands in."""

    def __init__(self) -> None:
        folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
        self._installed = tuple(folder + os.sep for folder in folders)
        self._stamps = {folder: _stamp(folder) for folder in folders}
        self._modules = 0
        self.note_imports(time.time_ns())

    def note_imports(self, since_ns: int) -> None:
        """A file that changed after the call which imported it began is taken to have changed after the import."""
        if len(sys.modules) == self._modules:
            return
        self._modules = len(sys.modules)
        for module in list(sys.modules.values()):
            with suppress(AttributeError):
                path = object.__getattribute__(module, "__file__")  # Doesn't wake a lazy module.
                if isinstance(path, str) and path not in self._stamps and not path.startswith(self._installed):
                    stamp = _stamp(path)
                    self._stamps[path] = None if stamp and stamp[0] > since_ns else stamp

    def have_changed(self) -> bool:
        changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in changed:
            with suppress(OSError):
                os.unlink(cache_from_source(path))  # Python trusts it if the edit kept the size, within one second.
        return bool(changed)


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
