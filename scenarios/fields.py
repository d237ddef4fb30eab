"""The base model and the field types that every part of a scenario is made of."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    WithJsonSchema,
    model_validator,
)

from .errors import Mistake, quoted, way_out
from .ranks import RankSet
from .units import parse_bandwidth, parse_duration, parse_size


class Model(BaseModel):
    """Immutable, and strict about keys: a typo must not silently become a default."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys:
                if given[key] is None and str(key)[:1].isdigit():
                    raise Mistake(
                        (key,),
                        f"a comma made {quoted(key)} a key of its own. "
                        'Put a set of ranks in quotes ("0-3,8"), and write 1024 for 1,024.',
                    )
                owner = given.get("op") or given.get("fault")
                within = f" for {owner}" if isinstance(owner, str) else ""
                problem = f"unknown key {quoted(key)}{within}. {way_out(key, keys)}"
                raise Mistake((key,), problem)
        return {key: _encodable(value) for key, value in given.items() if value is not None}


def _encodable(value: object) -> object:
    """Half of an emoji, or a byte that is not UTF-8, could not be written to a Run's JSON."""
    is_text = isinstance(value, str) and not value.isascii()
    return re.sub("[\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", str(value)) if is_text else value


def squashed(word: object) -> str:
    """`AllReduce`, `all-reduce` and `all_reduce` are one word."""
    return re.sub(r"[\s_-]", "", str(word)).lower()


def choose(word: object, choices: Iterable[str], what: str) -> str:
    """The choice that `word` spells, in any case."""
    known = {squashed(choice): choice for choice in choices}
    if squashed(word) not in known:
        raise ValueError(f"{quoted(word)} is not {what}. {way_out(word, known.values())}")
    return known[squashed(word)]


def spelled(literal: Any, what: str) -> BeforeValidator:
    """Lets a `Literal` field be typed in any case, and suggests the nearest value."""
    return BeforeValidator(lambda word: choose(word, get_args(literal), what))


def tagged(key: str, tags: Iterable[str], what: str) -> Callable[[Any], Any]:
    """Checks and normalises the key that says which member of a union a mapping is."""

    def normalise(given: Any) -> Any:
        if isinstance(given, BaseModel):
            return given
        if not isinstance(given, Mapping) or key not in given:
            example = f"{{{key}: {next(iter(tags))}}}"
            raise ValueError(f'{quoted(given)} has no "{key}". Write it like {example}.')
        try:
            return {**given, key: choose(given[key], tags, what)}
        except ValueError as error:
            raise Mistake((key,), str(error)) from None

    return normalise


def _whole(least: int) -> BeforeValidator:
    def parse(value: object) -> int:
        text = str(value).strip()
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", text):
            text = text.replace(",", "")
        try:
            number = float(text)
        except ValueError:
            number = float("nan")
        if not (number.is_integer() and least <= number <= 1e15):
            raise ValueError(f"{quoted(value)} is not a whole number from {least} to 1e15.")
        return int(number)

    return BeforeValidator(parse)


def _positive(seconds: float) -> float:
    if seconds < 1e-6:
        raise ValueError("0 is too short. Try 30s or 10m.")
    return seconds


def _some(ranks: RankSet) -> RankSet:
    if not ranks:
        raise ValueError("this names no rank. Name one, or leave the key out to mean all.")
    return ranks


def _quantity(*examples: str) -> WithJsonSchema:
    return WithJsonSchema({"type": ["string", "number"], "examples": list(examples)})


Duration = Annotated[float, BeforeValidator(parse_duration), _quantity("500ms", "10m", "1h30m")]
Limit = Annotated[Duration, AfterValidator(_positive)]
Size = Annotated[int, BeforeValidator(parse_size), _quantity("4KiB", "250MB")]
Bandwidth = Annotated[float, BeforeValidator(parse_bandwidth), _quantity("25GB/s", "80Mbit/s")]
Count = Annotated[int, _whole(1)]
Natural = Annotated[int, _whole(0)]
Ranks = Annotated[RankSet, AfterValidator(_some)]
