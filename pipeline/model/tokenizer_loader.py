"""Prints a model's tokenizer as transformers builds it, which can differ from its tokenizer.json.

This runs as a short process of its own, because transformers imports torch wherever it finds it, and that would cost
the job's main process several seconds and hundreds of megabytes.
"""

import json
import sys


def main(folder: str) -> None:
    answer, sys.stdout = sys.stdout, sys.stderr
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    description = {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "chat_template": tokenizer.chat_template,
        "special_tokens": tokenizer.special_tokens_map,
        "eos_token_id": tokenizer.eos_token_id,
    }
    json.dump(description, answer, default=str)
