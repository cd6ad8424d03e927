"""Noticing that a warm process has imported code which has changed since."""

import os
import site
import sys
import time
from contextlib import suppress
from importlib.util import cache_from_source

_Stamp = tuple[int, int, int] | None


class Sources:
    """Watches the files of imported modules. Installed packages are too many, so only their folder is watched."""

    def __init__(self) -> None:
        folders = [os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages()]
        self._installed = tuple(folder + os.sep for folder in folders)
        self._stamps = {folder: _stamp(folder) for folder in folders}
        self._modules = 0
        self.note_imports(time.time_ns())

    def note_imports(self, since_ns: int) -> None:
        """Watch the modules that a call imported. A file edited since the call began counts as changed already."""
        if len(sys.modules) == self._modules:
            return
        self._modules = len(sys.modules)
        for name, module in list(sys.modules.items()):
            if str(name).startswith("cohortq."):  # It counts as installed, even when it runs from a checkout.
                continue
            with suppress(AttributeError):
                path = object.__getattribute__(module, "__file__")  # `getattr` would load a lazy module.
                if isinstance(path, str) and path not in self._stamps and not path.startswith(self._installed):
                    stamp = _stamp(path)
                    self._stamps[path] = None if stamp and stamp[0] > since_ns else stamp

    def have_changed(self) -> bool:
        changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        for path in changed:
            with suppress(OSError):
                # Python would use the old bytecode after an edit in the same second that kept the file's size.
                os.unlink(cache_from_source(path))
        return bool(changed)


def _stamp(path: str) -> _Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
