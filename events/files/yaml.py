"""Reading YAML as the plain data that JSON can hold, within limits on size, nesting and aliases.

The parser is slow to import, so it is imported only when there is YAML to read.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..errors import Refused
from ..limits import NESTING

if TYPE_CHECKING:
    from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

    from ..values.fields import FieldPath

    YamlNode = MappingNode | ScalarNode | SequenceNode

YAML_CHARACTERS = 8 << 20
ALIASED_SIZE = 16 << 20  # What aliases may add to a file, in characters.

_VALUE_SIZE = 16  # The characters that each value is counted as, besides its own text.


def yaml_documents(text: str, source: str) -> Iterator[tuple[Any, "YamlNode"]]:
    """Each document's value, and its parsed node, which knows the lines. `source` names the file in refusals."""
    from ruamel.yaml.error import MarkedYAMLError
    from ruamel.yaml.reader import ReaderError

    if len(text) > YAML_CHARACTERS:
        raise Refused(f"{source} is larger than the limit of {YAML_CHARACTERS >> 20} MiB for YAML. Write it as JSON.")
    builder = _Builder(source, room=ALIASED_SIZE + _VALUE_SIZE * len(text))
    try:
        for node in _compose(text):
            yield builder.build(node), node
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
    """Turn the parser's complaint into a refusal, which names the mistake if it is a common one."""
    if "max_depth" in problem:
        return Refused(f"{source}, line {line}: it is nested deeper than the limit of {NESTING}.")
    if "'\\t'" in problem:
        problem = "it has a tab, where only spaces are allowed"
    elif "'`'" in problem:
        problem = "it has a backtick. Remove a Markdown fence, and put other text in quotes"
    elif "'@'" in problem or "'%'" in problem:
        problem = 'text that starts with @ or % needs quotes, as in "@wheel" or "%x.out"'
    elif "\N{NO-BREAK SPACE}" in (before := "\n".join(text.split("\n", line)[:line])):
        line = before.count("\n", 0, before.rindex("\N{NO-BREAK SPACE}")) + 1
        problem += ". The line has a no-break space, as text from a web page can, so type its spaces again"
    return Refused(f"{source}, line {line}: this is not YAML: {problem}.")


def _compose(text: str) -> Iterator["YamlNode"]:
    from ruamel.yaml import YAML

    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = NESTING
    yaml.composer.warn_double_anchors = False
    nodes: Iterator[YamlNode] = yaml.compose_all(text)
    return nodes


@dataclass(slots=True)
class _Builder:
    """Turns YAML nodes into what JSON can hold, and counts what aliases expand to."""

    source: str
    room: int  # The characters that may still be built.

    def build(self, node: "YamlNode", depth: int = 0) -> Any:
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

    def _mapping(self, node: "YamlNode", depth: int) -> dict[str, Any]:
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

    def _scalar(self, node: "YamlNode") -> Any:
        """Read a scalar. A number that would print differently stays text, so `007` reaches a command unchanged."""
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

    def _text(self, node: "YamlNode") -> str:
        try:  # Joins the escaped surrogate pairs that JSON writers make.
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self._refusal(node, "an escape stands for half of a character") from None

    def _refusal(self, node: "YamlNode", problem: str) -> Refused:
        return Refused(f"{self.source}, line {node.start_mark.line + 1}: {problem}.")


def lines_down_to(document: "YamlNode", path: "FieldPath") -> int:
    """How many lines below the start of a document a field is, or else the nearest field around it."""
    node = found = document
    for part in path:
        if node.id == "sequence" and isinstance(part, int) and part < len(node.value):
            node = found = node.value[part]
        elif node.id == "mapping" and (pair := next((pair for pair in node.value if pair[0].value == part), None)):
            found, node = pair
        else:
            break
    return int(found.start_mark.line - document.start_mark.line)
