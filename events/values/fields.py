"""Field types and error messages that all of our pydantic models share."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .. import limits
from ..errors import Refused, suggestion
from ..quota_specs import Taint, Toleration
from ..users import check_user_name
from .amounts import GPU, MILLI, PODS, Amounts, parse_amounts
from .durations import parse_duration
from .used import UsedFigure


class Model(BaseModel):
    """The base of every model that checks input. An unknown field is an error, so that misspellings are caught."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True)


def any_case(literal: Any) -> BeforeValidator:
    """A validator that accepts the choices of a `Literal` in any letter case, with or without dashes."""

    def bare(word: str) -> str:
        return re.sub(r"[-_ ]", "", word).lower()

    exact = get_args(literal)
    choices = {bare(choice): choice for choice in exact}

    def choose(written: object) -> object:
        return choices.get(bare(written), written) if isinstance(written, str) and written not in exact else written

    return BeforeValidator(choose)


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise Refused("it holds a NUL character, which no process can be given")
    return text


def _selectable(labels: dict[str, str]) -> dict[str, str]:
    for key in labels:
        if "=" in key:
            raise Refused(f"the key {key[:80]!r} holds `=`, so --label KEY=VALUE couldn't select it")
    return labels


def _amounts(written: object) -> Amounts:
    if not isinstance(written, dict):
        raise Refused('it must map resources to amounts, such as {"cpu": 2}')
    amounts = parse_amounts(written)
    if amounts.get(GPU, 0) > limits.GPUS_IN_BUNDLE * MILLI:
        raise Refused(f"one machine can have at most {limits.GPUS_IN_BUNDLE} gpu")
    return amounts


def _bundle(written: object) -> Amounts:
    amounts = _amounts(written)
    if (gpus := amounts.get(GPU, 0)) > MILLI and gpus % MILLI:
        raise Refused(f"{gpus / MILLI} gpu is above 1 and not whole, and a fraction can't span two devices")
    if amounts.get(PODS):
        raise Refused("`pods` can't be asked for. Each bundle counts as one")
    return {resource: amount for resource, amount in amounts.items() if amount} if 0 in amounts.values() else amounts


def _capacity(written: object) -> Amounts:
    amounts = _amounts(written)
    if amounts.get(GPU, 0) % MILLI:
        raise Refused("a node has a whole number of GPUs")
    return amounts


def _users(written: object) -> object:
    """Read users and @groups from a list, or from text with commas between them, as an annotation holds them."""
    return [entry.strip() for entry in written.split(",")] if isinstance(written, str) else written


def _user_or_group(entry: str) -> str:
    return entry if entry.startswith("@") and entry != "@" else check_user_name(entry)


def _bool_as_word(written: object) -> object:
    return str(written).lower() if isinstance(written, bool) else written


Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH), AfterValidator(_without_nul)]
Text = Annotated[
    str, Field(max_length=limits.TEXT_LENGTH), AfterValidator(_without_nul), BeforeValidator(_bool_as_word)
]
UserName = Annotated[Name, AfterValidator(check_user_name)]
Users = Annotated[
    list[Annotated[Name, AfterValidator(_user_or_group)]],
    Field(max_length=limits.LISTED_USERS),
    BeforeValidator(_users),
]
LabelValue = Annotated[str, Field(max_length=limits.NAME_LENGTH), BeforeValidator(_bool_as_word)]
Labels = Annotated[dict[Name, LabelValue], Field(max_length=limits.CONSTRAINTS)]
WorkloadLabels = Annotated[
    dict[Name, LabelValue], Field(max_length=limits.LABELS_OF_WORKLOAD), AfterValidator(_selectable)
]
Count = Annotated[int, Field(ge=0, le=1 << 53)]
Int32 = Annotated[int, Field(ge=-(1 << 31), lt=1 << 31)]
Seconds = Annotated[float, Field(ge=0, le=limits.DURATION_S)]
UsedFigures = dict[UsedFigure, Count | Annotated[float, Field(ge=0, le=1 << 53)]]
Duration = Annotated[float, BeforeValidator(parse_duration, float | str)]
Bundle = Annotated[Amounts, BeforeValidator(_bundle, dict[str, float | str])]
Capacity = Annotated[Amounts, BeforeValidator(_capacity, dict[str, float | str])]

_Effect = Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""]
_Operator = Literal["Equal", "Exists"]


class TaintModel(Model):
    key: Name
    value: LabelValue = ""
    effect: Annotated[_Effect, any_case(_Effect)] = "NoSchedule"

    def logged(self) -> Taint:
        return {"key": self.key, "value": self.value, "effect": self.effect or "NoSchedule"}


class TolerationModel(Model):
    key: LabelValue = ""
    operator: Annotated[_Operator, any_case(_Operator)] = "Equal"
    value: LabelValue = ""
    effect: Annotated[_Effect, any_case(_Effect)] = ""

    def logged(self) -> Toleration:
        return {"key": self.key, "value": None if self.operator == "Exists" else self.value, "effect": self.effect}


def _taint_fields(written: object) -> object:
    """Read `key=value:Effect`, as kubectl writes a taint."""
    if not isinstance(written, str):
        return written
    if re.search(r"[,\s]", written):
        raise Refused(f"{written[:80]!r} has a comma or a space. Give each taint by itself, as KEY=VALUE:EFFECT")
    pair, _, effect = written.partition(":")
    key, _, value = pair.partition("=")
    return {"key": key, "value": value, "effect": effect}


def _toleration(written: object) -> object:
    """Read a toleration that is written like a taint. A key alone tolerates every value."""
    fields = _taint_fields(written)
    if isinstance(written, str) and isinstance(fields, dict) and "=" not in written:
        return fields | {"operator": "Exists"}
    return fields


Taints = Annotated[
    list[Annotated[TaintModel, BeforeValidator(_taint_fields, TaintModel | str)]], Field(max_length=limits.CONSTRAINTS)
]
Tolerations = Annotated[
    list[Annotated[TolerationModel, BeforeValidator(_toleration, TolerationModel | str)]],
    Field(max_length=limits.CONSTRAINTS),
]


FieldPath = tuple[str | int, ...]  # The keys and list indexes that lead to a value in a document.


class BadField(Refused):
    """A refusal of one field. It carries the field's path, from which a reader of files finds the line."""

    def __init__(self, path: FieldPath, problem: str) -> None:
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in path).removeprefix(".")
        super().__init__(f"{place}: {problem}" if place else problem)
        self.path, self.problem = path, problem

    def within(self, outer: FieldPath) -> "BadField":
        """The same refusal, with the path of the enclosing value put before its own."""
        return BadField((*outer, *self.path), self.problem)


def first_problem(error: ValidationError, field_names: Iterable[str]) -> BadField:
    """Turn a failed validation into one refusal. It doesn't quote the input, which may be a secret."""
    details = error.errors(include_url=False, include_input=False)
    detail = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
    path = detail["loc"]
    if isinstance(cause := detail.get("ctx", {}).get("error"), BadField):
        return cause.within(path)
    match detail["type"]:
        case "extra_forbidden":
            problem = "there is no such field." + suggestion(str(path[-1]), field_names, cutoff=0.6)
        case "missing":
            problem = "this field is required."
        case "model_type":
            problem = "it must be a map of fields."
        case _:
            problem = detail["msg"].removeprefix("Value error, ").rstrip(".")
            problem += "" if problem.endswith("?") else "."
    return BadField(path, problem)
