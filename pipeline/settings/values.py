"""The settings of a row, and the one set of checks for them, wherever they were given."""

import difflib
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from batchgen.pipeline.cells import as_object, from_json, is_unset, show
from batchgen.pipeline.errors import RowError
from batchgen.pipeline.model.files import Model
from batchgen.pipeline.settings.grammars import checked_regex, checked_schema

MAX_SAMPLES = 16_384
MAX_STOPS = 256  # of strings, and of token ids
MAX_STOP_CHARACTERS = 1024
MAX_LOGPROBS = 20  # the engine's memory is sized for this many
MAX_BIASES = 1024
MAX_CHOICES = 1024
MAX_CHOICE_CHARACTERS = 1024
CONSTRAINTS = ("json_schema", "regex", "choices")
_MAX_COUNT = 2**31 - 1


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
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    json_schema: str | None = None  # as JSON text
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    # These two follow from the rest, and cannot be given.
    task: str = "generate"
    choice_temperature: float = 0.0  # only the user's own temperature makes a label random, and never the model's

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    @property
    def nbytes(self) -> int:
        """About what a row holds for the large ones. In the engine, each label is a sample."""
        text = len(self.json_schema or self.regex or "")
        return text + 100 * len(self.logit_bias) + 400 * self.n * len(self.choices or ())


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
        except _MustBe as wanted:
            raise RowError(f"`{name}` must be {wanted}, not {show(value)}") from None
    if len(constraints := [name for name in CONSTRAINTS if name in settings]) > 1:
        raise RowError(f"`{constraints[0]}` and `{constraints[1]}` exclude each other; give one")
    return settings


def override(settings: Settings, given: Mapping[str, Any], model: Model) -> Settings:
    """Applies what the user gave and `checked` passed, and refuses what cannot work together or with this model."""
    if not given.keys().isdisjoint(CONSTRAINTS):
        settings = settings._replace(json_schema=None, regex=None, choices=None)
    settings = settings._replace(**given, choice_temperature=given.get("temperature", settings.choice_temperature))
    for name, tokens in (("stop_token_ids", settings.stop_token_ids), ("logit_bias", dict(settings.logit_bias))):
        if any(token >= model.vocab_size for token in tokens):
            raise RowError(f"`{name}` must be under the vocabulary's size, {model.vocab_size:,}")
    for name in () if model.has_tokenizer else ("stop", *CONSTRAINTS):
        if getattr(settings, name):
            advice = "; use a row's `stop_token_ids`" if name == "stop" else ""
            raise RowError(f"`{name}` needs a tokenizer, and the model has none{advice}")
    if settings.min_tokens > settings.max_tokens:
        raise RowError(f"`min_tokens` is {settings.min_tokens:,}, which is over `max_tokens`, {settings.max_tokens:,}")
    if settings.choices and settings.logit_bias:
        raise RowError("`logit_bias` does not apply to `choices`; drop one")
    if settings.n * len(settings.choices or ()) > MAX_SAMPLES:
        raise RowError(f"`n` times the number of `choices` must be at most {MAX_SAMPLES:,}")
    return settings


def from_generation_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, a model's temperature counts only if it also sets `do_sample`."""
    temperature = config.get("temperature", 1.0) if config.get("do_sample") else None
    names = "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"
    given = {name: config.get(name) for name in names}
    return checked(given | {"temperature": temperature, "max_tokens": config.get("max_new_tokens")})


class _MustBe(Exception):
    """Says what a value should have been."""


def _whole(low: int, high: int) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        # A column with a missing cell comes from pandas as floats, which are exact up to 2**53.
        if type(value) in (float, Decimal) and abs(value) <= 2**53 and value == int(value):
            value = int(value)
        if type(value) is not int or not low <= value <= high:
            raise _MustBe(f"a whole number from {low:,} to {high:,}")
        return value

    return check


def _number(fits: Callable[[float], bool], wanted: str) -> Callable[[Any], float]:
    def check(value: Any) -> float:
        if type(value) not in (int, float, Decimal) or not fits(value):
            raise _MustBe(f"a number {wanted}")
        return float(value)

    return check


def _are_texts(value: Any, count: int, characters: int) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= count
        and all(isinstance(text, str) and 0 < len(text) <= characters for text in value)
    )


def _stop(value: Any) -> tuple[str, ...]:
    stops = [value] if isinstance(value, str) else value
    if not _are_texts(stops, MAX_STOPS, MAX_STOP_CHARACTERS):
        raise _MustBe(f"a string or a list of at most {MAX_STOPS}, each of 1 to {MAX_STOP_CHARACTERS:,} characters")
    return tuple(stops)


def _choices(value: Any) -> tuple[str, ...]:
    labels = from_json(value)
    if not _are_texts(labels, MAX_CHOICES, MAX_CHOICE_CHARACTERS) or not labels or len(set(labels)) < len(labels):
        raise _MustBe(f"a list of 1 to {MAX_CHOICES:,} distinct strings of 1 to {MAX_CHOICE_CHARACTERS:,} characters")
    return tuple(labels)


def _token_ids(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > MAX_STOPS or not all(type(v) is int and v >= 0 for v in value):
        raise _MustBe(f"a list of at most {MAX_STOPS} token ids")
    return tuple(value)


def _logit_bias(value: Any) -> tuple[tuple[int, float], ...]:
    biases = as_object(value)
    pairs = [(str(token), bias) for token, bias in (biases or {}).items() if not is_unset(bias)]
    if (
        biases is None
        or len(pairs) > MAX_BIASES
        or not all(token.isdecimal() and len(token) < 11 for token, _ in pairs)
        or not all(type(bias) in (int, float, Decimal) and -100 <= bias <= 100 for _, bias in pairs)
    ):
        raise _MustBe(f"an object that maps at most {MAX_BIASES:,} token ids to numbers from -100 to 100")
    return tuple(sorted({int(token): float(bias) for token, bias in pairs}.items()))


def _json_schema(value: Any) -> str:
    if (schema := as_object(value)) is None:
        raise _MustBe("a JSON object")
    return checked_schema(schema)


def _regex(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise _MustBe("a regular expression")
    return checked_regex(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise _MustBe("true or false")
    return value


_penalty = _number(lambda value: -2 <= value <= 2, "from -2 to 2")
_CHECKS: dict[str, Callable[[Any], Any]] = {
    "max_tokens": _whole(1, _MAX_COUNT),
    "min_tokens": _whole(0, _MAX_COUNT),
    "temperature": _number(lambda value: 0 <= value <= 1000, "from 0 to 1,000"),
    "top_p": _number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": lambda value: max(0, _whole(-1, _MAX_COUNT)(value)),  # other engines write -1 for "all"
    "min_p": _number(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "n": _whole(1, MAX_SAMPLES),
    "seed": _whole(-(2**63), 2**64 - 1),
    "stop": _stop,
    "stop_token_ids": _token_ids,
    "ignore_eos": _flag,
    "repetition_penalty": _number(lambda value: 0.01 <= value <= 100, "from 0.01 to 100"),
    "frequency_penalty": _penalty,
    "presence_penalty": _penalty,
    "logit_bias": _logit_bias,
    "logprobs": _whole(0, MAX_LOGPROBS),
    "json_schema": _json_schema,
    "regex": _regex,
    "choices": _choices,
}
SETTING_NAMES = tuple(_CHECKS)
