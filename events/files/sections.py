"""The maps that quota files and scenarios are made of, and how a mistake in one is found."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from ..errors import suggestion
from ..values.amounts import parse_amount
from ..values.fields import BadField, Duration, Model, first_problem

FieldPath = tuple[str | int, ...]
Notices = dict[str, None]  # In order, and each once.
M = TypeVar("M", bound=BaseModel)

Weight = Annotated[int, BeforeValidator(lambda written: parse_amount("weight", written))]
TimeLimit = Annotated[Duration, Field(gt=0)]


class Section(Model):
    """A map in a file. A field that is left empty counts as absent."""

    IGNORED: ClassVar[dict[str, str]] = {}  # Fields that mean nothing here, and why.
    LACKING: ClassVar[dict[str, str]] = {}  # Fields that would change admissions, and the feature that they need.

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, written: object, info: ValidationInfo) -> object:
        if not isinstance(written, dict):
            return written
        known = [field.alias or name for name, field in cls.model_fields.items()]
        kept = {}
        for key, value in written.items():
            if key in cls.IGNORED or key in cls.LACKING:
                if value and key in cls.LACKING:
                    raise BadField((key,), f"cohortq has no {cls.LACKING[key]}, so admissions would differ. Remove it.")
                if value and info.context is not None:
                    info.context[f"{key} is ignored: {cls.IGNORED[key]}."] = None
            elif key not in known:
                raise BadField((str(key),), "there is no such field." + suggestion(str(key).lower(), known, cutoff=0.6))
            elif value is not None:
                kept[key] = value
        return kept


def validated(model: type[M], written: Any, notices: Notices | None = None) -> M:
    try:
        return model.model_validate(written, context=notices)
    except ValidationError as error:
        detail = error.errors(include_url=False, include_input=False)[0]
        if isinstance(cause := detail.get("ctx", {}).get("error"), BadField):
            raise within(detail["loc"], cause) from None
        raise first_problem(error, model.model_fields) from None


def within(path: FieldPath, error: BadField) -> BadField:
    """The same mistake, as seen from further out."""
    return BadField((*path, *error.path), error.problem)
