"""The results of one request as the body of OpenAI's response."""

import base64
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from batchgen.pipeline.settings.batch_lines import CHAT, EMBEDDINGS

Result = dict[str, Any]  # a row of the output

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answered(NamedTuple):
    """What a body says of its request."""

    url: str
    name: str  # unique among requests
    model: str
    created: int  # seconds since the epoch
    n: int  # results for each prompt
    as_base64: bool


def error_body(message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


def response_body(request: Answered, results: Sequence[Result]) -> dict[str, Any]:
    prompt_tokens = sum(result["prompt_tokens"] for result in results[:: request.n])
    if request.url == EMBEDDINGS:
        return {
            "object": "list",
            "model": request.model,
            "data": [_embedding(result, request.as_base64) for result in results],
            "usage": {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens},
        }
    is_chat, output_tokens = request.url == CHAT, sum(result["output_tokens"] for result in results)
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request.name}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": request.created,
        "model": request.model,
        "choices": [
            (_chat_choice(result, request.name) if is_chat else _text_choice(result)) | _token_ids(result)
            for result in results
        ],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
        },
    }


def _embedding(result: Result, as_base64: bool) -> dict[str, Any]:
    vector = result["embedding"]
    if as_base64:
        vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
    return {"object": "embedding", "index": result["sample"], "embedding": vector}


def _chat_choice(result: Result, name: str) -> dict[str, Any]:
    message = {"role": "assistant", "content": result["output"], "refusal": None}
    choice = {"index": result["sample"], "message": message, "logprobs": None, "finish_reason": result["finish_reason"]}
    if result["reasoning"] is not None:
        message["reasoning_content"] = result["reasoning"]
    if result["tool_calls"]:
        message["content"] = result["output"] or None
        message["tool_calls"] = [
            {"id": f"call_{name}_{result['sample']}_{number}", "type": "function", "function": call}
            for number, call in enumerate(result["tool_calls"])
        ]
        if result["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
    if result["logprobs"] is not None:
        content = [
            _chat_token(*chosen) | {"top_logprobs": [_chat_token(*other) for other in likeliest]}
            for chosen, likeliest in _positions(result)
        ]
        choice["logprobs"] = {"content": content, "refusal": None}
    return choice


def _chat_token(token: str, logprob: float) -> dict[str, Any]:
    # A token that is a part of a character was decoded to U+FFFD, which has other bytes than the token.
    return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}


def _text_choice(result: Result) -> dict[str, Any]:
    choice = {"index": result["sample"], "text": result["output"] or "", "finish_reason": result["finish_reason"]}
    if result["logprobs"] is None:
        return choice | {"logprobs": None}
    positions = list(_positions(result))
    tokens = [token for (token, _), _ in positions]
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [logprob for (_, logprob), _ in positions],
        # Of tokens with equal text the likeliest is kept, but the chosen one always is.
        "top_logprobs": [dict([*likeliest, *reversed(likeliest), chosen]) for chosen, likeliest in positions],
        "text_offset": [0, *accumulate(map(len, tokens))][:-1],
    }
    return choice | {"logprobs": logprobs}


def _positions(result: Result) -> Iterator[tuple[tuple[str, float], list[tuple[str, float]]]]:
    """For each output token, the text and logprob of itself and of the likeliest."""
    nothing = [None] * len(result["logprobs"])
    columns = result["logprob_tokens"] or nothing, result["logprobs"], result["top_logprobs"] or nothing
    for token, logprob, likeliest in zip(*columns, strict=True):
        yield _pair(token, logprob), [_pair(other["token"], other["logprob"]) for other in likeliest or ()]


def _pair(token: str | None, logprob: float) -> tuple[str, float]:
    return token or "", max(logprob, _LEAST_LOGPROB)


def _token_ids(result: Result) -> dict[str, Any]:
    """They are the whole answer of a model without a tokenizer."""
    return {"token_ids": result["output_token_ids"]} if "output_token_ids" in result else {}
