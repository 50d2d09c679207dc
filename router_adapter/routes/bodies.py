"""What all request bodies share: strict types, and one rule for the fields that we do not read."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

logger = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256
_NAME_CHARACTERS = 64
_EMPTY: tuple[object, ...] = ("", [], {})
_logged_names: set[str] = set()

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # an error for each item would take long
Json = dict[str, Any]
Count = Annotated[int, Field(ge=1, lt=2**31)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(gt=0, le=1)]
ShareOrZero = Annotated[float, Field(ge=0, le=1)]


def _as_stop_sequences(value: Any) -> Any:
    """An empty one asks for nothing."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


StopSequences = Annotated[
    Items[Annotated[str, Field(max_length=1000)]], BeforeValidator(_as_stop_sequences)
]

# Only a plain yes permits storing, so a client that writes its no as "false" or 0 is heard too.
Store = Annotated[
    bool,
    BeforeValidator(lambda value: value is True),
    Field(description="If false, a server that learns from its traffic keeps nothing of this."),
]


def _whole(value: Any) -> Any:
    """Sliders, and languages with one kind of number, write 10 as 10.0."""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


class Body(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True, allow_inf_nan=False)

    # Fields that would change the answer, each with the values that would not.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Forms send an empty text, and some languages write an empty object as a list.
    absent_if_empty: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_unread_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = {field.alias or name for name, field in cls.model_fields.items()}
        # Clients send null for every option that they know and the user has not set.
        given = {name: _whole(value) for name, value in data.items() if value is not None}
        for name in cls.absent_if_empty:
            if given.get(name) in _EMPTY:
                del given[name]
        for name, value in given.items():
            if name in known:
                continue
            if name in cls.unsupported and value not in (*_EMPTY, *cls.unsupported[name]):
                raise ValueError(f"`{name}` is not supported")
            log_ignored(name)
        return given


AnyBody = TypeVar("AnyBody", bound=Body)


def log_ignored(name: str) -> None:
    name = name[:_NAME_CHARACTERS]
    if name not in _logged_names and len(_logged_names) < MAX_LOGGED_NAMES:
        _logged_names.add(name)
        logger.warning("A request's field %s has no effect here, and is ignored", json.dumps(name))


def walk(value: Any) -> Iterator[Any]:
    """A body or JSON value, and all keys and values inside it."""
    pending = [value]
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, Body):
            pending += vars(value).values()
        elif isinstance(value, dict):
            pending += [*value, *value.values()]
        elif isinstance(value, list):
            pending += value


def count_characters(value: Any) -> int:
    return sum(len(each) for each in walk(value) if isinstance(each, str))
