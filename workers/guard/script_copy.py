"""The file from which a job's stored script runs. It is there for as long as the task runs."""

import os
from contextlib import suppress

from .messages import ScriptSpec


class ScriptCopy:
    """It is hidden beside the original, so that `dirname "$0"` and Python's imports find the script's neighbours.

    Where that folder is missing or can't be written, it is in a folder of its own, unless the original will do.
    """

    def __init__(self, script: ScriptSpec, argv: list[str], spare_folder: str) -> None:
        """`argv` has the script's name and its arguments. Raises `OSError` if no copy can be written."""
        self._copy: str | None = None
        self._own_folder: str | None = None
        self.steps_file: str | None = None  # For a batch script: where its `srun`s may note what each has taken.
        text, name = script["text"].encode(), os.path.basename(argv[0])[-50:]
        path = self._beside_original(argv[0], name, text) if script["beside_original"] else None
        if not path:
            os.mkdir(spare_folder, 0o700)
            self._own_folder = spare_folder
            path = self._write(f"{spare_folder}/{name if name.strip('.') else 'script'}", text)
            if not script["beside_original"]:
                self.steps_file = f"{spare_folder}/.steps"
        # The interpreter is started as Linux would start it, but even where the copy's file system is mounted noexec.
        self.argv = [*script["text"].partition("\n")[0][2:].strip().split(maxsplit=1), path, *argv[1:]]

    def remove(self) -> None:
        for path, remove in (self._copy, os.unlink), (self.steps_file, os.unlink), (self._own_folder, os.rmdir):
            if path:
                with suppress(OSError):
                    remove(path)

    def _beside_original(self, original: str, name: str, text: bytes) -> str | None:
        with suppress(OSError):
            folder = os.path.dirname(os.path.realpath(original))
            return self._write(f"{folder}/.cohortq-{os.urandom(6).hex()}-{name}", text)
        with suppress(OSError), open(os.open(original, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if file.read(len(text) + 1) == text:
                return os.path.abspath(original)
        return None

    def _write(self, path: str, text: bytes) -> str:
        try:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
                self._copy = path
                file.write(text)
        except OSError:
            self.remove()
            raise
        return path
