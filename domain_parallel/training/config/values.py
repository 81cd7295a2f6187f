"""The kinds of value that keys take, each with the words in which an error says what was expected."""

from collections.abc import Callable
from typing import Annotated, Any, Final, cast

from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, ValidationError, WrapValidator

from ...data.io.dates import parts_of

Values = dict[str, Any]  # nested and unchecked, as YAML gives them

AUTO: Final = "auto"


def must_be(expected: str) -> WrapValidator:
    """Replace pydantic's complaints about a value, one for each member of a union, by what the key expects."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(expected) from None

    return WrapValidator(validate)


ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * (value is not None))
AS_PATH = BeforeValidator(lambda value: str(value) if type(value) is int else value or None)  # 2019 is one, "" is none

Number = StrictInt | StrictFloat
Count = Annotated[StrictInt, Field(ge=1), must_be("a whole number of at least 1")]
Size = Annotated[Count, Field(le=10**5), must_be("a whole number of at least 1, and at most 100,000")]
Few = Annotated[Count, Field(le=10**4), must_be("a whole number of at least 1, and at most 10,000")]
Positive = Annotated[Number, Field(gt=0), must_be("a number above 0")]
NotNegative = Annotated[Number, Field(ge=0), must_be("a number of at least 0")]
Switch = Annotated[StrictBool, must_be("true or false")]
PathText = Annotated[str, AS_PATH, must_be("a path")]
Names = Annotated[tuple[str, ...], ONE_OR_MORE, must_be("a name or a list of names, such as [u,v]")]
Sizes = Annotated[tuple[Annotated[Count, Field(le=10**9)], ...], Field(min_length=1, max_length=3)]
Label = Number | str | None
Share = Annotated[Number, Field(ge=0, le=1)]

AXES = "grid axes by name or by number from 0, such as longitude or [0,1]"
CHANNELS = "a number of channels, or two for the inputs and the targets, such as 73 or [4,2]"
SPLIT = "shares such as {valid:0.1,test:0.2}, or ends such as {train:[1979,2015],valid:[2016-01-01,2017-12-31]}"
CALLBACKS = "a list of classes, such as [{_target_:my_module.Logger,every:10}]"
START = "all or last, or a time such as 2019-03-25T06"
DIRECTIONS = "vectors, or names of the cases' vectors, such as {drag:inflow,lift:[0,0,1]}"
REFERENCE = "a number above 0, a name of a case's number, or a list of their factors, such as [0.6,speed,speed,area]"
DOMAIN = "1 to 3 numbers of pieces, such as 4 or [2,2], or auto"


def as_callbacks(value: object) -> object:
    """Take one, a list or a section of them, each as a name or as keys."""
    entries = [value] if isinstance(value, str) or (isinstance(value, dict) and "_target_" in value) else value or []
    entries = [entry for entry in entries.values() if entry] if isinstance(entries, dict) else entries
    found = (
        [{"_target_": entry} if isinstance(entry, str) else entry for entry in cast(list, entries)]
        if isinstance(entries, list | tuple)
        else [None]
    )
    if not all(isinstance(entry, dict) and isinstance(entry.get("_target_"), str) for entry in found):
        raise ValueError(CALLBACKS)
    return found


def as_start(value: str | float) -> str | float:
    if isinstance(value, str) and value not in ("all", "last") and not parts_of(value):
        raise ValueError(START)
    return value
