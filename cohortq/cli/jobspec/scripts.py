"""Scripts that are stored with their job."""

import os
import shutil
import sys
from contextlib import nullcontext, suppress

from ...events import limits
from ...events.errors import Refused
from ...events.values.scripts import BYTE_ORDER_MARK, parse_script
from ..render.terminal import notice
from ..requests import RawEvent
from .flags import JobFlags

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "python", "python3")
_HEADER_BYTES = 64 << 10
_STARTS = b"#!", f"{BYTE_ORDER_MARK}#!".encode()


def is_script(word: str) -> bool:
    """Whether it names a file that starts with `#!`. A bare name that is on PATH means that program, as in a shell."""
    if os.path.isfile(word) and ("/" in word or not _is_another_program(word)):
        with suppress(OSError), open(word, "rb") as file:
            return file.read(8).startswith(_STARTS)
    return False


def _is_another_program(name: str) -> bool:
    return bool((program := shutil.which(name)) and not os.path.samefile(program, name))


def script_request(command: list[str], flags: JobFlags) -> RawEvent:
    """The event that submits the script which `command` starts with. With `#SBATCH` lines, it is a batch job."""
    script = read_script(command[0])
    from_here = {"command": command, "script": script}
    from_anywhere = from_here | {"command": [os.path.abspath(command[0]), *command[1:]]}
    if "sbatch" in script.lower():
        from .batch import batch_request, options_of_script  # Here, as few scripts need it.

        if options := options_of_script(script, command[0]):
            return batch_request(options, from_anywhere, flags)
    return flags.request(from_anywhere if "chdir" in flags.fields else from_here)


def command_request(command: list[str], flags: JobFlags) -> RawEvent:
    """The event that submits a command. If that runs a script with `#SBATCH` lines, a notice says they aren't read."""
    runs_script = os.path.basename(command[0]) in _SHELLS
    script = next((word for word in command[runs_script:] if not word.startswith("-")), "")
    if os.path.isfile(script):
        with suppress(OSError), open(script, "rb") as file:
            if b"\n#SBATCH" in b"\n" + file.read(_HEADER_BYTES):
                notice(
                    f"The #SBATCH lines of {script} aren't read. For that, give it as the script, with no -- before."
                )
    return flags.request({"command": command})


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
