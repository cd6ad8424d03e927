"""Scripts that are stored with their job."""

import os
import shutil
import sys
from contextlib import nullcontext, suppress

from ...events import limits
from ...events.errors import Refused
from ...events.values.scripts import BYTE_ORDER_MARK, parse_script
from ..requests import RawEvent
from .flags import JobFlags

_STARTS = b"#!", f"{BYTE_ORDER_MARK}#!".encode()


def is_script(word: str) -> bool:
    """Whether it names a file that starts with `#!`. A bare name that is on PATH means that program, as in a shell."""
    if os.path.isfile(word) and ("/" in word or not _is_another_program(word)):
        with suppress(OSError), open(word, "rb") as file:
            return file.read(8).startswith(_STARTS)
    return False


def _is_another_program(name: str) -> bool:
    return bool((program := shutil.which(name)) and not os.path.samefile(program, name))


def script_fields(command: list[str], flags: JobFlags) -> RawEvent:
    """The fields that submit the script which `command` starts with. Its path must lead to it from the job's folder."""
    path = os.path.abspath(command[0]) if "chdir" in flags.fields else command[0]
    return {"command": [path, *command[1:]], "script": read_script(command[0])}


def read_script(path: str) -> str:
    """The text of a script, or of stdin for `-`, as it will be stored."""
    source, hint = ("stdin", "") if path == "-" else (path, " To run the file where it is, put -- before it.")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            written = file.read(limits.SCRIPT_BYTES + 8)
        text = parse_script(written.decode(errors="replace" if len(written) > limits.SCRIPT_BYTES else "strict"))
    except OSError as error:
        raise Refused(f"{source} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = written.count(b"\n", 0, error.start) + 1
        raise Refused(f"{source}, line {line}: a stored script must be UTF-8.{hint}") from None
    except Refused as error:
        raise Refused(f"{source}: {error}.{hint * written.startswith(_STARTS)}") from None
    return text
