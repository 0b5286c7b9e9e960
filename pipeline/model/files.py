"""Finds a model's small files, in a folder or on the Hugging Face Hub, and says what is in them."""

import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from batchgen.pipeline.errors import BatchgenError, UsageError
from batchgen.pipeline.locations import describe
from batchgen.pipeline.model.loader import ask_transformers
from batchgen.pipeline.model.pooling import POOLING_FILES, Pooling, read_pooling
from batchgen.pipeline.model.sizes import Sizes, read_sizes, text_config
from batchgen.pipeline.model.tokenizer import Tokenizer, load_tokenizer

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = (
    *_VOCABULARIES,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
    *POOLING_FILES,
)


class Model:
    def __init__(self, name: str, revision: str | None = None, trust_remote_code: bool = False) -> None:
        """Downloads what is small. The weights are the engine's business."""
        self.trust_remote_code = trust_remote_code
        check_folder_or_hub_name(name, "model")
        path = Path(os.path.expanduser(name))
        if path.is_dir():
            if revision:
                raise UsageError(f"--revision is for models on the Hub, and {name} is a folder.")
            self.name, self.folder, self.revision = str(path.absolute()), path.absolute(), None
        else:
            self.name, self.folder = name, _download(name, revision)
            self.revision = self.folder.name  # the cache names a snapshot after its commit
            if trust_remote_code:
                _download(name, self.revision, ("*.py",))
        if not (self.folder / "config.json").is_file():
            raise UsageError(f"{name} has no config.json, so it is not a model in the format of transformers.")
        self.config = self._read("config.json")
        self.generation_config = self._read("generation_config.json")
        self.has_tokenizer = any((self.folder / file).is_file() for file in _VOCABULARIES)

    @property
    def vocab_size(self) -> int:
        if not self._sizes.vocab:
            raise BatchgenError(f"The config.json of {self.name} has no vocab_size.")
        return self._sizes.vocab

    @property
    def max_context(self) -> int:
        if not self._sizes.context:
            architecture = (self.config.get("architectures") or [self.name])[0]
            raise UsageError(f"{architecture} names no context length. If it is supported, it needs --max-context.")
        return self._sizes.context

    def rope_length(self, max_context: int) -> int | None:
        """The context, if it decides every token's RoPE."""
        return max_context if self._sizes.rope_changes and max_context > self.max_context else None

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """transformers is asked only if config.json leaves a size to it, because that takes a second or two."""
        text = text_config(self.config)
        sizes = read_sizes(text)
        return (
            text if sizes.vocab and sizes.context else ask_transformers("config", self.folder, self.trust_remote_code)
        )

    @cached_property
    def _sizes(self) -> Sizes:
        return read_sizes(self.text_config)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Loaded on first use, which takes a second or two."""
        return load_tokenizer(self.folder, self.trust_remote_code) if self.has_tokenizer else None

    @cached_property
    def token_texts(self) -> list[str] | None:
        return self.tokenizer.token_texts(self.vocab_size) if self.tokenizer else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Publishers put them in any of four places."""
        named = [place.get("eos_token_id") for place in (self.config, text_config(self.config), self.generation_config)]
        named.append(self.tokenizer.eos_token_id if self.tokenizer else None)
        ids = [token for value in named for token in (value if isinstance(value, list) else [value])]
        return frozenset(token for token in ids if isinstance(token, int) and 0 <= token < self.vocab_size)

    @cached_property
    def pooling(self) -> Pooling:
        """Raises `RowError` if the model embeds in a way that is not supported."""
        return read_pooling(lambda name: self._read(name, list if name == "modules.json" else dict))

    @cached_property
    def identity(self) -> dict[str, Any]:
        """For the manifest. A folder is known by its contents, since it may be moved, or overwritten in place."""
        if self.revision:
            return {"model": self.name, "revision": self.revision}
        files = [file for pattern in (*_SMALL_FILES, "*.safetensors") for file in sorted(self.folder.glob(pattern))]
        try:
            return {"model": {str(f.relative_to(self.folder)): _fingerprint(f) for f in files if f.is_file()}}
        except OSError as error:
            raise BatchgenError(f"Cannot read {error.filename}: {describe(error)}") from None

    def _read(self, name: str, kind: type = dict) -> Any:
        try:
            return kind(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            return kind()
        except (OSError, ValueError, TypeError) as error:
            raise BatchgenError(f"Cannot read {self.folder / name}: {describe(error)}") from None


def check_folder_or_hub_name(name: str, kind: str) -> None:
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or os.path.exists(name)
    if is_path and not os.path.isdir(os.path.expanduser(name)):
        raise UsageError(f"There is no {kind} folder at {name}.")


def _download(name: str, revision: str | None, patterns: tuple[str, ...] = _SMALL_FILES) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from tqdm import tqdm

    class NoBar(tqdm):
        def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    wanted = list(patterns)
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=NoBar))
    except errors.GatedRepoError:
        raise UsageError(f"{name} is gated. Ask for access on its Hub page, then run: hf auth login") from None
    except errors.RevisionNotFoundError:
        raise UsageError(f"{name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(f"{name} is neither a folder nor a model on the Hugging Face Hub that you can see.") from None
    except Exception as error:  # the Hub's client passes on the errors of its HTTP library
        raise BatchgenError(f"Cannot fetch the model {name}: {describe(error).splitlines()[0]}") from None


def _fingerprint(file: Path) -> str:
    """Weights are too large to read twice, but training changes nearly every stretch of them."""
    size = file.stat().st_size
    if file.suffix != ".safetensors" or size < 1 << 20:
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    with file.open("rb", buffering=0) as stream:
        samples = [os.pread(stream.fileno(), 256, start) for start in range(0, size, size // 256)]
    return hashlib.sha256(b"".join([str(size).encode(), *samples])).hexdigest()[:16]
