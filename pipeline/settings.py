"""The sampling settings of a row, and the one set of checks for them, wherever they were given."""

import difflib
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

MAX_SAMPLES = 16_384
MAX_STOPS = 256  # of strings, and of token ids
MAX_STOP_CHARACTERS = 1024
_MAX_COUNT = 2**31 - 1


class RowError(ValueError):
    """What is wrong with one row, in words that say what to do. The job goes on."""


class Settings(NamedTuple):
    max_tokens: int = 4096
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    n: int = 1
    seed: int | None = None  # a row's own; the run's seed is mixed with the row's key instead
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False


def is_unset(value: Any) -> bool:
    """pandas writes a missing number as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are set, as `Settings` holds them."""
    settings = {}
    for name, value in given.items():
        if is_unset(value):
            continue
        if name not in _CHECKS:
            close = difflib.get_close_matches(str(name), _CHECKS, n=1, cutoff=0.7)
            advice = f"did you mean `{close[0]}`?" if close else f"the settings are {', '.join(_CHECKS)}"
            raise RowError(f"`{name}` is not a supported setting; {advice}")
        try:
            settings[name] = _CHECKS[name](value)
        except RowError as wanted:
            raise RowError(f"`{name}` must be {wanted}, not {show(value)}") from None
    return settings


def from_generation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a model's temperature counts only if it also sets `do_sample`."""
    temperature = config.get("temperature", 1.0) if config.get("do_sample") else None
    given = {name: config.get(name) for name in ("top_p", "top_k", "min_p")}
    return checked(given | {"temperature": temperature, "max_tokens": config.get("max_new_tokens")})


def show(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def _whole(low: int, high: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        # A column with a missing cell comes from pandas as floats, which are exact up to 2**53.
        if type(value) in (float, Decimal) and abs(value) <= 2**53 and value == int(value):
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise RowError(f"a whole number from {low:,} to {high:,}")
        return value

    return check


def _number(fits: Callable[[float], bool], wanted: str) -> Callable[[Any], float]:
    def check(value: Any) -> float:
        if type(value) not in (int, float, Decimal) or not fits(value):
            raise RowError(f"a number {wanted}")
        return float(value)

    return check


def _stop(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not (
        isinstance(stops, list | tuple)
        and len(stops) <= MAX_STOPS
        and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_CHARACTERS for stop in stops)
    ):
        raise RowError(f"a string or a list of at most {MAX_STOPS}, each of 1 to {MAX_STOP_CHARACTERS:,} characters")
    return tuple(stops)


def _token_ids(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > MAX_STOPS or not all(type(v) is int and v >= 0 for v in value):
        raise RowError(f"a list of at most {MAX_STOPS} token ids")
    return tuple(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise RowError("true or false")
    return value


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "max_tokens": _whole(1, _MAX_COUNT),
    "temperature": _number(lambda value: 0 <= value <= 1000, "from 0 to 1,000"),
    "top_p": _number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": lambda value: max(0, _whole(-1, _MAX_COUNT)(value)),  # other engines write -1 for "all"
    "min_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "n": _whole(1, MAX_SAMPLES),
    "seed": _whole(-(2**63), 2**64 - 1),
    "stop": _stop,
    "stop_token_ids": _token_ids,
    "ignore_eos": _flag,
}
