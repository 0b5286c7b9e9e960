"""How a model makes one vector of a text, by its sentence-transformers files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from batchgen.pipeline.errors import RowError

POOLING_FILES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", "*_Pooling/*.json")

Mode = Literal["last", "mean", "weightedmean", "cls"]
# Older files have a flag for each mode, such as pooling_mode_mean_tokens, and newer ones name it.
_FLAG = "pooling_mode_"
_MODES: dict[str, Mode] = {
    "lasttoken": "last",
    "mean": "mean",
    "mean_tokens": "mean",
    "weightedmean": "weightedmean",
    "weightedmean_tokens": "weightedmean",
    "cls": "cls",
    "cls_token": "cls",
}


@dataclass(frozen=True)
class Pooling:
    mode: Mode = "last"
    normalize: bool = False
    max_tokens: int | None = None
    prefix: str = ""
    lower_case: bool = False

    def prepare(self, text: str) -> str:
        return (self.prefix + text).lower() if self.lower_case else self.prefix + text


def read_pooling(read: Callable[[str], Any]) -> Pooling:
    """`read` gives a file's JSON, which is empty if there is no such file."""
    try:
        return _read_pooling(read)
    except (KeyError, TypeError, AttributeError) as error:
        raise RowError(f"the model's sentence-transformers files are not in a known format ({error!r})") from None


def _read_pooling(read: Callable[[str], Any]) -> Pooling:
    modules = read("modules.json")
    if not modules:
        return Pooling()
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise RowError(f"the model's modules are {', '.join(kinds)}; only Transformer, Pooling and Normalize are run")
    config = read(f"{modules[1]['path']}/config.json")
    flagged = [key.removeprefix(_FLAG) for key, on in config.items() if key.startswith(_FLAG) and on]
    modes = config.get("pooling_mode") or flagged
    modes = [modes] if isinstance(modes, str) else modes
    if len(modes) != 1 or modes[0] not in _MODES:
        named = " and ".join(modes) or "not named"
        raise RowError(f"the model's pooling is {named}; only lasttoken, mean, weightedmean or cls is supported")
    whole, text = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
    prefix = whole["prompts"][whole["default_prompt_name"]] if whole.get("default_prompt_name") else ""
    if prefix and _MODES[modes[0]] != "last" and not config.get("include_prompt", True):
        raise RowError("the model does not pool its default prompt (include_prompt), which is not supported")
    if whole.get("truncate_dim"):
        raise RowError("the model shortens its vectors (truncate_dim), which is not supported")
    max_tokens, lower_case = text.get("max_seq_length"), bool(text.get("do_lower_case"))
    return Pooling(_MODES[modes[0]], "Normalize" in kinds, max_tokens, prefix, lower_case)
