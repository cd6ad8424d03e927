"""Saying why a program can't be run. The system's own error is often misleading: a script whose interpreter is missing
is itself said not to exist.
"""

import errno
import os

_HEAD_BYTES = 256  # As much of a file as Linux looks at.
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def find_file(program: str) -> str | None:
    """The path that a program's name leads to. On PATH, a file that can be executed comes before one that can't."""
    if "/" in program:
        return program if os.path.exists(program) else None
    files = filter(os.path.isfile, (os.path.join(folder, program) for folder in os.get_exec_path()))
    return max(files, key=lambda file: os.access(file, os.X_OK), default=None)


def is_plain_script(path: str) -> bool:
    """Whether it is text with no `#!` line, which a shell would run as a shell script."""
    head = _head(path)
    return b"\0" not in head and not head.removeprefix(_BYTE_ORDER_MARK).startswith(b"#!")


def crlf_problem(program: str) -> str | None:
    first_line = _head(path).partition(b"\n")[0] if (path := find_file(program)) else b""
    if first_line.startswith(b"#!") and first_line.endswith(b"\r"):
        return "its #! line ends in a carriage return, as the file has Windows (CRLF) line endings. Run dos2unix on it."
    return None


def why_it_cannot_run(program: str, error: OSError) -> str:
    if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ENOEXEC):
        path = find_file(program)
        if not path and "/" in program and (closed := _closed_folder(program)):
            return closed
        if cause := _problem_with_file(path, error) if path else _problem_with_name(program):
            return cause
    return f"{error.strerror}."


def _closed_folder(path: str) -> str | None:
    """Says which folder on the way to a file can't be entered, as is usual for a Python that root has installed."""
    folder, real_path = "", os.path.realpath(path)
    for name in real_path.split("/")[1:-1]:
        if os.path.isdir(folder := f"{folder}/{name}") and not os.access(folder, os.X_OK):
            return (
                f"Permission denied: it needs {real_path[:999]}, and the job's user may not enter {folder[:999]}. "
                "Install it where every user can read it, such as under /opt."
            )
    return None


def _problem_with_name(program: str) -> str | None:
    if os.path.isfile(program):
        return f"it is not on PATH. To run the file of that name in the job's directory, write ./{program}"
    if " " in program and find_file(program.partition(" ")[0]):
        return "no program has that name. Give each argument separately, or use sh -c to have a shell read the line."
    return None


def _problem_with_file(path: str, error: OSError) -> str | None:
    if os.path.isdir(path):
        return "it is a directory."
    if not os.access(path, os.X_OK):
        if os.stat(path).st_mode & 0o111:
            return "Permission denied: the job's user may not execute it, or its file system is mounted noexec."
        return f"Permission denied, as it is not executable. Run chmod +x {path[:999]}"
    if problem := crlf_problem(path):
        return problem
    head = _head(path)
    if head.startswith(_BYTE_ORDER_MARK):
        return "a byte order mark hides its #! line. Save it as UTF-8 without one."
    if head.startswith(b"#!"):
        interpreter = b"".join(head[2:].partition(b"\n")[0].split()[:1]).decode(errors="replace")
        if closed := _closed_folder(interpreter):
            return closed
        trouble = "can't be run" if os.path.exists(interpreter) else "doesn't exist on this node"
        return f"its #! line names the interpreter {interpreter!r}, which {trouble}."
    if error.errno == errno.ENOEXEC:
        return "it is neither a script nor a program for this kind of machine."
    if error.errno == errno.ENOENT:
        return "it exists, but the dynamic loader that it needs doesn't. It was built for another system."
    return None


def _head(path: str) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # It may be a named pipe.
    except OSError:
        return b""
    try:
        return os.read(file, _HEAD_BYTES)
    except OSError:
        return b""
    finally:
        os.close(file)
