"""The text of a script that is stored with its job."""

from .. import limits
from ..errors import Refused

BYTE_ORDER_MARK = "\ufeff"


def parse_script(written: str) -> str:
    """Check a script, and undo what another system's editor did to it: a byte order mark, and CRLF or CR line endings.

    No refusal quotes the script, as a rejection is public.
    """
    text = written.removeprefix(BYTE_ORDER_MARK)
    if len(text.encode(errors="replace")) > limits.SCRIPT_BYTES:
        raise Refused(f"it is larger than {limits.SCRIPT_BYTES:,} bytes, the limit of a stored script")
    if "\0" in text:
        raise Refused("it has a NUL byte, and a stored script must be text")
    first_line = text.partition("\n")[0]
    if not (first_line.startswith("#!") and first_line[2:].strip()):
        raise Refused("its first line must name its interpreter, as #!/bin/bash does")
    if "\r" in first_line.removesuffix("\r"):  # Or the whole script would be its first line.
        return text.replace("\r\n", "\n").replace("\r", "\n")
    return text.replace("\r\n", "\n") if first_line.endswith("\r") else text
