"""Reading YAML, JSON and JSON Lines files as plain data that remembers its lines."""

import gzip
import json
import math
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from ..errors import Refused
from ..limits import NESTING

if TYPE_CHECKING:
    from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

    Node = MappingNode | ScalarNode | SequenceNode

FILE_BYTES = 64 << 20
YAML_CHARACTERS = 8 << 20
ALIASED_SIZE = 16 << 20  # What aliases may add to a file, in characters.
GZIP_MAGIC = b"\x1f\x8b"

_FieldPath = Sequence[str | int]

_GAP = re.compile(r"(?:\s+|(?:#|//)[^\n]*)*")
_OPENS_AS_JSON = re.compile(r'[\[\s]*\{\s*"')
_JSON_LINE = re.compile(r'^\{ *".*\} *$', re.MULTILINE)
_VALUE_SIZE = 16  # What a value counts for, besides its text.


@dataclass(frozen=True, slots=True)
class Document:
    value: Any
    source: str
    line: int
    written: "Node | str"  # What `value` was read from, in which to find a field's line.

    def where(self, path: _FieldPath = ()) -> str:
        """The file and line of a field, or of the nearest one around it that is written."""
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
    """Like `read_documents`, but a broken line of JSON Lines spoils only itself."""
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
    return [document for document in _yaml_documents(text, source) if document.value is not None]


def _json_documents(text: str, source: str, line: int = 1) -> Iterator[Document]:
    """Values one after another, so a JSON file and a JSON Lines file read alike."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite)
    counted = end = 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = decoder.raw_decode(text, start)
            orjson.dumps(value)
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


def _yaml_documents(text: str, source: str) -> Iterator[Document]:
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    if len(text) > YAML_CHARACTERS:
        raise Refused(f"{source} is larger than the limit of {YAML_CHARACTERS >> 20} MiB for YAML. Write it as JSON.")
    builder = _Builder(source, room=ALIASED_SIZE + _VALUE_SIZE * len(text))
    try:
        for node in _compose(text):
            yield Document(builder.build(node), source, node.start_mark.line + 1, node)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        raise _not_yaml(text, source, line, error.problem or error.context) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{source}, line {line}: YAML can't hold the character U+{error.character:04X}.") from None
    except Refused:
        raise
    except (AssertionError, ValueError, OverflowError) as error:  # An unknown %YAML version, or a bad escape.
        raise Refused(f"{source}: this is not YAML: {error}.") from None


def _not_yaml(text: str, source: str, line: int, problem: str) -> Refused:
    """The parser's complaint, in the user's words where a usual slip is behind it."""
    if "max_depth" in problem:
        return Refused(f"{source}, line {line}: it is nested deeper than the limit of {NESTING}.")
    if "'\\t'" in problem:
        problem = "it has a tab, where only spaces are allowed"
    elif "'`'" in problem:
        problem = "it has a backtick. Remove a Markdown fence, and put other text in quotes"
    elif "\N{NO-BREAK SPACE}" in (before := "\n".join(text.split("\n", line)[:line])):
        line = before.count("\n", 0, before.rindex("\N{NO-BREAK SPACE}")) + 1
        problem += ". The line has a no-break space, as text from a web page can, so type its spaces again"
    return Refused(f"{source}, line {line}: this is not YAML: {problem}.")


def _compose(text: str) -> Iterator["Node"]:
    from ruamel.yaml import YAML

    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = NESTING
    yaml.composer.warn_double_anchors = False
    nodes: Iterator[Node] = yaml.compose_all(text)
    return nodes


@dataclass(slots=True)
class _Builder:
    """Turns YAML nodes into what JSON can hold, and counts what aliases expand to."""

    source: str
    room: int

    def build(self, node: "Node", depth: int = 0) -> Any:
        self.room -= _VALUE_SIZE + (len(node.value) if node.id == "scalar" else 0)
        if self.room < 0:
            raise self._refusal(node, f"aliases expand to more than the limit of {ALIASED_SIZE >> 20} MiB")
        if depth > NESTING:
            raise self._refusal(node, f"it is nested deeper than the limit of {NESTING}")
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python/" in str(node.tag):
            raise self._refusal(node, f"the tag {node.tag} means nothing here. If it is text, put it in quotes")
        if node.id == "scalar":
            return self._scalar(node)
        if node.id == "sequence":
            return [self.build(item, depth + 1) for item in node.value]
        return self._mapping(node, depth)

    def _mapping(self, node: "Node", depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        fields: dict[str, Any] = {}
        for key, written in node.value:
            value = self.build(written, depth + 1)
            if key.id != "scalar":
                raise self._refusal(key, "a key must be text. If this is a value, put it in quotes")
            if str(key.tag).endswith(":merge"):
                for defaults in value if isinstance(value, list) else [value]:
                    if not isinstance(defaults, dict):
                        raise self._refusal(key, "<< merges only maps")
                    merged = defaults | merged
            elif (name := self._text(key)) in fields:
                raise self._refusal(key, f"{name[:80]!r} is given twice")
            else:
                self.room -= len(name)
                fields[name] = value
        return merged | fields

    def _scalar(self, node: "Node") -> Any:
        """A number stays text unless it reads back as written, so `007` and `3.10` reach a command unchanged."""
        text = self._text(node)
        match str(node.tag).rpartition(":")[2]:
            case "null":
                return None
            case "bool" if text.lower() in ("true", "false"):
                return text.lower() == "true"
            case "int" if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
                return int(text)
            case "float" if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and str(float(text)) == text:
                return float(text)
        return text

    def _text(self, node: "Node") -> str:
        try:  # Joins the escaped surrogate pairs that JSON writers make.
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._refusal(node, "an escape stands for half of a character") from None

    def _refusal(self, node: "Node", problem: str) -> Refused:
        return Refused(f"{self.source}, line {node.start_mark.line + 1}: {problem}.")


def _lines_down(written: "Node | str", path: _FieldPath) -> int:
    """How far below the start of its document a field is."""
    if isinstance(written, str):
        if not path or "\n" not in written or len(written) > YAML_CHARACTERS:
            return 0
        try:  # JSON is nearly always YAML too, whose parser keeps lines.
            written = next(_yaml_documents(written.replace("\t", " "), "")).written
        except Refused:
            return 0
        return _lines_down(written, path)
    node = found = written
    for part in path:
        if node.id == "sequence" and isinstance(part, int) and part < len(node.value):
            node = found = node.value[part]
        elif node.id == "mapping" and (pair := next((pair for pair in node.value if pair[0].value == part), None)):
            found, node = pair
        else:
            break
    return int(found.start_mark.line - written.start_mark.line)
