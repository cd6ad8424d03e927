"""Reading YAML, JSON and JSON Lines files as plain data that remembers its lines."""

import gzip
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from ..errors import Refused
from .yaml import lines_down_to, yaml_documents

if TYPE_CHECKING:
    from ..values.fields import FieldPath
    from .yaml import YamlNode

FILE_BYTES = 64 << 20
GZIP_MAGIC = b"\x1f\x8b"

_BETWEEN_VALUES = re.compile(r"(?:\s+|(?:#|//)[^\n]*)*")
_OPENS_AS_JSON = re.compile(r'[\[\s]*\{\s*"')
_JSON_LINE = re.compile(r'^\{ *".*\} *$', re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Document:
    """One YAML document or JSON value of a file, and where it stands there."""

    value: Any
    source: str
    line: int
    written: "YamlNode | str"  # The YAML node or JSON text that `value` was read from, to find a field's line in.

    def where(self, path: "FieldPath" = ()) -> str:
        """The file and line of a field. For a field that is absent, those of the nearest field around it."""
        return f"{self.source}, line {self.line + _lines_down(self.written, path)}"

    def refusal(self, error: Refused) -> Refused:
        """The error, with the file and line before it."""
        return Refused(f"{self.where(getattr(error, 'path', ()))}: {error}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Put the file and line before any refusal that is raised inside."""
        try:
            yield
        except Refused as error:
            raise self.refusal(error) from None


def read_documents(path: str | Path) -> list[Document]:
    """Every document of a file, or of stdin for `-`. Empty ones are left out."""
    return parse_documents(read_text(path), source_name(path))


def read_each(path: str | Path) -> list[Document | Refused]:
    """Read as `read_documents` does, but give a refusal in place of each broken line of JSON Lines, and go on."""
    text, source = read_text(path), source_name(path)
    try:
        return list(parse_documents(text, source))
    except Refused:
        if not _JSON_LINE.search(text):
            raise
    found: list[Document | Refused] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            found += _json_documents(line, source, number)
        except Refused as error:
            found.append(error)
    return found


def source_name(path: str | Path) -> str:
    return "stdin" if path == "-" else str(path)


def read_text(path: str | Path) -> str:
    """A file's text, unzipped if need be, with plain line ends."""
    source = source_name(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            data = file.read(FILE_BYTES + 1)
        if data.startswith(GZIP_MAGIC) and len(data) <= FILE_BYTES:
            with gzip.open(BytesIO(data)) as unzipped:
                data = unzipped.read(FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refused(f"{source} can't be read: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > FILE_BYTES:
        raise Refused(f"{source} is larger than the limit of {FILE_BYTES >> 20} MiB.")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refused(f"{source}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse_documents(text: str, source: str) -> list[Document]:
    suffix = Path(source).suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".yaml", ".yml") and _OPENS_AS_JSON.match(text)):
        return list(_json_documents(text, source))
    parsed = yaml_documents(text, source)
    return [Document(value, source, node.start_mark.line + 1, node) for value, node in parsed if value is not None]


def _json_documents(text: str, source: str, line: int = 1) -> Iterator[Document]:
    """Parse JSON values that follow one another, which covers both JSON and JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)
    counted = end = 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
            orjson.dumps(value)  # Fails on what the log couldn't hold, such as an integer over 64 bits.
        except json.JSONDecodeError as error:
            line += text.count("\n", start, min(error.pos, len(text.rstrip())))
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise Refused(f"{source}, line {line}: this is not JSON: {problem} at column {error.colno}.") from None
        except RecursionError:
            raise Refused(f"{source}, line {line}: it is nested too deeply.") from None
        except (ValueError, orjson.JSONEncodeError) as error:
            raise Refused(f"{source}, line {line}: {error}.") from None
        yield Document(value, source, line, text[start:end])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key[:80]!r} is given twice")
        fields[key] = value
    return fields


def _finite(written: str) -> float:
    if not math.isfinite(number := float(written)):
        raise ValueError(f"{written[:80]} is not a number that JSON can hold")
    return number


def _lines_down(written: "YamlNode | str", path: "FieldPath") -> int:
    """How many lines below the start of its document a field is."""
    if not isinstance(written, str):
        return lines_down_to(written, path)
    if not path or "\n" not in written:
        return 0
    try:  # The JSON parser keeps no lines. JSON is nearly always YAML too, so it is parsed again as that.
        _, node = next(yaml_documents(written.replace("\t", " "), ""))
    except Refused:
        return 0
    return lines_down_to(node, path)
