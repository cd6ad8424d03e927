"""The base of the models that check quota files and scenarios, with errors that name the field."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from ..errors import suggestion
from ..values.amounts import parse_amount
from ..values.durations import parse_duration, parse_duration_with_unit
from ..values.fields import BadField, Model, first_problem

M = TypeVar("M", bound=BaseModel)


@dataclass(slots=True)
class ReadingContext:
    """What the validators of one reading share."""

    time_limits_need_units: bool = False  # True for a file of quotas. In an event or a scenario, a number is seconds.
    notices: dict[str, None] = field(default_factory=dict)  # A dict, to keep them in order and each once.

    def notice(self, text: str) -> None:
        self.notices[text] = None


def context_of(info: ValidationInfo) -> ReadingContext:
    return info.context or ReadingContext()


def _time_limit(written: object, info: ValidationInfo) -> float:
    return parse_duration_with_unit(written) if context_of(info).time_limits_need_units else parse_duration(written)


Weight = Annotated[int, BeforeValidator(lambda written: parse_amount("weight", written))]
TimeLimit = Annotated[float, Field(gt=0), BeforeValidator(_time_limit)]


class Section(Model):
    """A map in a file. A field that is left empty counts as absent."""

    IGNORED: ClassVar[dict[str, str]] = {}  # Fields that are dropped with a notice, and why.
    LACKING: ClassVar[dict[str, str]] = {}  # Fields that are refused, and the missing feature that each needs.

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored_and_empty(cls, written: object, info: ValidationInfo) -> object:
        if not isinstance(written, dict):
            return written
        known = [field.alias or name for name, field in cls.model_fields.items()]
        kept = {}
        for key, value in written.items():
            if key in cls.IGNORED or key in cls.LACKING:
                if value and key in cls.LACKING:
                    raise BadField((key,), f"cohortq has no {cls.LACKING[key]}, so admissions would differ. Remove it.")
                if value:
                    context_of(info).notice(f"{key} is ignored: {cls.IGNORED[key]}.")
            elif key not in known:
                raise BadField((str(key),), "there is no such field." + suggestion(str(key).lower(), known, cutoff=0.6))
            elif value is not None:
                kept[key] = value
        return kept


def validated(model: type[M], written: object, context: ReadingContext | None = None) -> M:
    """Check a value against a model. Raises `BadField` for the first mistake."""
    try:
        return model.model_validate(written, context=context or ReadingContext())
    except ValidationError as error:
        raise first_problem(error, model.model_fields) from None
