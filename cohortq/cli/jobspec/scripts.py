"""Scripts that are stored with their job."""

import os
import shutil
import sys
from contextlib import nullcontext, suppress

from ...events import limits
from ...events.errors import Refused
from ...events.values.scripts import BYTE_ORDER_MARK, parse_script

_STARTS = b"#!", f"{BYTE_ORDER_MARK}#!".encode()


def is_script(word: str) -> bool:
    """Whether it names a file that starts with `#!`. A bare name that is on PATH means that program, as in a shell."""
    if os.path.isfile(word) and ("/" in word or not shutil.which(word)):
        with suppress(OSError), open(word, "rb") as file:
            return file.read(8).startswith(_STARTS)
    return False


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
