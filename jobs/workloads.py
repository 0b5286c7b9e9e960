"""Writes the benchmark suite as JSONL files, one request a line.

    python -m batchgen.jobs.workloads OUT_DIR [--scale 3] [--seed 0] [--text-data FOLDER]

Token workloads carry `prompt_token_ids` and run on a model shape with random
weights. Text workloads carry text and run on real weights. Rows come shuffled,
as they do in a user's table.

The text workloads are written only with --text-data, a folder that holds gsm8k_test.jsonl and gsm8k_train_2000.jsonl
(the test set and the first 2,000 training problems of GSM8K, by OpenAI, MIT licence) and banking77_test.csv (the test
set of Banking77, by PolyAI, CC BY 4.0).
"""

import argparse
import csv
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

Row = dict[str, Any]

MESSAGE_TASKS = (
    "Write a helpful, detailed reply to this bank customer: {}",
    'A customer of an online bank writes: "{}" Explain the likely causes and what they should do.',
    "Write a help-centre article that answers: {}",
)
PROBLEM_TASKS = (
    "Explain to a student how to think about this problem: {}",
    "Write a short story based on this situation: {}",
    "Write a lesson plan around this exercise: {}",
)


def length(rng: Generator, mean: int, spread: float = 0.6) -> int:
    """A log-normal length with about this mean, at most four times it."""
    drawn = rng.lognormal(np.log(mean) - spread**2 / 2, spread)
    return int(np.clip(drawn, 4, 4 * mean))


def tokens(rng: Generator, count: int) -> list[int]:
    return rng.integers(1000, 100_000, count).tolist()


def token_row(ids: list[int], max_tokens: int, **sampling: Any) -> Row:
    settings = {"max_tokens": max_tokens, "ignore_eos": True, "temperature": 0.0} | sampling
    return {"prompt_token_ids": ids, "settings": settings}


def text_row(system: str, user: str, max_tokens: int, **sampling: Any) -> Row:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return {"messages": messages, "settings": {"max_tokens": max_tokens, "temperature": 0.0} | sampling}


def chat(rng: Generator, scale: int) -> Iterator[Row]:
    """Nothing shared: about 250 tokens in and 200 out."""
    for _ in range(1200 * scale):
        yield token_row(tokens(rng, length(rng, 250, 0.9)), length(rng, 200), temperature=0.7)


def fewshot(rng: Generator, scale: int) -> Iterator[Row]:
    """One 4,000-token prefix, about 60 tokens of question and 100 out."""
    prefix = tokens(rng, 4000)
    for _ in range(1600 * scale):
        yield token_row(prefix + tokens(rng, length(rng, 60)), length(rng, 100))


def docqa(rng: Generator, scale: int) -> Iterator[Row]:
    """A 200-token instruction, documents of about 3,000 tokens, six questions on each."""
    instruction = tokens(rng, 200)
    for _ in range(180 * scale):
        document = instruction + tokens(rng, length(rng, 3000, 0.4))
        for _ in range(6):
            yield token_row(document + tokens(rng, length(rng, 30)), length(rng, 60))


def samples(rng: Generator, scale: int) -> Iterator[Row]:
    """Sixteen samples of about 200 tokens from each prompt of about 1,500."""
    for _ in range(80 * scale):
        yield token_row(tokens(rng, length(rng, 1500, 0.4)), length(rng, 200, 0.4), temperature=0.7, n=16)


def classify(rng: Generator, scale: int) -> Iterator[Row]:
    """A 600-token instruction, about 60 tokens of text, one token out."""
    instruction = tokens(rng, 600)
    for _ in range(6000 * scale):
        yield token_row(instruction + tokens(rng, length(rng, 60)), 1)


def overflow(rng: Generator, scale: int) -> Iterator[Row]:
    """About 2,000 tokens out for each of 400 rows, which is twice what an H100 holds for an 8B model."""
    for _ in range(400 * scale):
        yield token_row(tokens(rng, length(rng, 250)), length(rng, 2000, 0.2), temperature=0.7)


def generous(rng: Generator, scale: int) -> Iterator[Row]:
    """The rows of `overflow` with ten times their `max_tokens`. A biased stop token ends each where it ended there."""
    for row in overflow(rng, scale):
        used = row["settings"]["max_tokens"]
        ending = {"min_tokens": used - 1, "stop_token_ids": [7], "logit_bias": {"7": 100}}
        yield token_row(row["prompt_token_ids"], 10 * used, temperature=0.7, **ending)


def long(rng: Generator, scale: int) -> Iterator[Row]:
    """32,000 tokens in and 200 out."""
    for _ in range(12 * scale):
        yield token_row(tokens(rng, 32_000), 200)


def eight(rng: Generator, scale: int) -> Iterator[Row]:
    """A job of eight rows like those of `chat`."""
    return islice(chat(rng, scale), 8)


def read_jsonl(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_banking(data: Path) -> list[Row]:
    with (data / "banking77_test.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def gsm8k(data: Path) -> Iterator[Row]:
    """The GSM8K test set, 8-shot, four samples a question."""
    shots = read_jsonl(data / "gsm8k_train_2000.jsonl")[:8]
    system = "Solve the problem step by step, as in these examples.\n\n" + "\n\n".join(
        f"Problem: {shot['question']}\nSolution: {shot['answer']}" for shot in shots
    )
    for item in read_jsonl(data / "gsm8k_test.jsonl"):
        yield text_row(system, item["question"], 256, temperature=0.7, top_p=0.95, n=4)


def rewrite(data: Path) -> Iterator[Row]:
    """Proofreading: most of the output is copied from the prompt."""
    system = "Correct the spelling and grammar of the text. Change nothing else."
    for item in read_jsonl(data / "gsm8k_train_2000.jsonl") + read_jsonl(data / "gsm8k_test.jsonl"):
        yield text_row(system, f"Text: {item['question']}\n{item['answer']}\n\nCorrected text:", 256)


def extract(data: Path) -> Iterator[Row]:
    """Banking77 messages to JSON under a schema."""
    items = read_banking(data)
    intents = sorted({item["category"] for item in items})
    properties = {
        "intent": {"type": "string", "enum": intents},
        "urgent": {"type": "boolean"},
        "summary": {"type": "string", "maxLength": 120},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    system = "Describe the customer's message as JSON with intent, urgent and summary. Intents: " + ", ".join(intents)
    for item in items:
        yield text_row(system, item["text"], 128, json_schema=schema)


def free_form(messages: list[Row], problems: list[Row]) -> Iterator[Row]:
    prompts = [task.format(item["text"]) for item in messages for task in MESSAGE_TASKS]
    prompts += [task.format(item["question"]) for item in problems for task in PROBLEM_TASKS]
    return ({"prompt": prompt, "settings": {"max_tokens": 512, "temperature": 0.0}} for prompt in prompts)


def answers(data: Path) -> Iterator[Row]:
    """Free-form writing on every fourth Banking77 message, and on 600 GSM8K problems."""
    return free_form(read_banking(data)[::4], read_jsonl(data / "gsm8k_test.jsonl")[:600])


def other_answers(data: Path) -> Iterator[Row]:
    """The same tasks on other messages and problems, for training a draft head."""
    messages = read_banking(data)
    held_out = {item["text"] for item in messages[::4]}
    others = [item for item in messages if item["text"] not in held_out]
    return free_form(others, read_jsonl(data / "gsm8k_train_2000.jsonl"))


def write(path: Path, rows: Iterator[Row], rng: Generator) -> None:
    lines = [json.dumps(row) for row in rows]
    path.write_text("".join(f"{lines[i]}\n" for i in rng.permutation(len(lines))), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scale", type=int, default=1, help="multiplies the rows of the token workloads")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--text-data", type=Path, help="the folder with the data sets of the text workloads")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds = {chat: 0, fewshot: 1, docqa: 2, samples: 3, classify: 4, overflow: 5, generous: 5, long: 6, eight: 7}
    for by_token, seed in seeds.items():
        rng = np.random.default_rng([args.seed, seed])
        write(args.out / f"{by_token.__name__}.jsonl", by_token(rng, args.scale), rng)
    for by_text in (gsm8k, rewrite, extract, answers, other_answers) if args.text_data else ():
        try:
            write(args.out / f"{by_text.__name__}.jsonl", by_text(args.text_data), np.random.default_rng(args.seed))
        except FileNotFoundError as error:
            parser.error(f"{error.filename} does not exist")


if __name__ == "__main__":
    main()
