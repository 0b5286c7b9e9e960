"""A fast engine without torch, with the interface of the real loop. Its output depends on (prompt, seed, sample) only.

`python -m tests.standin ARGUMENTS` is the real command line with this engine; see `command` and `environment`.
These variables change its behaviour:

    STANDIN_STEP_SECONDS   how long a step takes (0)
    STANDIN_BATCH          samples that end in a step (512)
    STANDIN_LOAD_SECONDS   how long it takes to start (0)
    STANDIN_FAIL_EVERY     about one sample in so many ends as an error, always the same ones (never)
    STANDIN_FAULT_AFTER    raise EngineError, as a GPU fault does, once so many samples have ended (never)
    STANDIN_DTYPE          what `auto` resolves to (float32)
    STANDIN_SCRIPT         a JSON file with the output's token ids for each request in turn, in place of random ones
    STANDIN_LOG            a file that gets "start", then a line "SEED PROMPT_TOKENS SAMPLES" for each request
"""

import json
import os
import sys
import time
import zlib
from collections import deque
from pathlib import Path

import numpy as np

from batchgen.engine.request import Counters, EngineError, EngineInfo, Finish, Results

ROOT = Path(__file__).parent.parent
VOCABULARY = 1000
END = 2


def command(*arguments):
    return [sys.executable, "-m", "tests.standin", *map(str, arguments)]


def environment(**knobs):
    """For a subprocess, from any directory. `step_seconds=0.01` sets STANDIN_STEP_SECONDS."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATCHGEN_")}
    return inherited | {"PYTHONPATH": str(ROOT)} | {f"STANDIN_{k.upper()}": str(v) for k, v in knobs.items()}


def save_shape(folder, **overrides):
    """A model folder without weights or tokenizer, which takes `prompt_token_ids` and starts in a moment."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 4096,
        "eos_token_id": END,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


def generate(prompt, seed, sample, sampling):
    """4 to 19 tokens and then the end token, again and again. Greedy output ignores the seed, as a model's does."""
    state = zlib.crc32(np.asarray(prompt, np.int32).tobytes())
    if sampling.temperature:
        state = zlib.crc32(f"{seed} {sample}".encode(), state)
    period, tokens = 5 + state % 16, []
    while len(tokens) < sampling.max_tokens:
        state = (state * 1103515245 + 12345) % 2**31
        tokens.append(END if (len(tokens) + 1) % period == 0 else 20 + (state >> 8) % (VOCABULARY - 20))
        if tokens[-1] in sampling.stop_token_ids:
            return tokens, Finish.STOP
    return tokens, Finish.LENGTH


class StandIn:
    def __init__(self, options):
        time.sleep(self._knob("LOAD_SECONDS"))
        self._log("start\n")
        dtype = os.environ.get("STANDIN_DTYPE", "float32") if options.dtype == "auto" else options.dtype
        self.info = EngineInfo("stand-in", dtype, options.max_context or 4096, options.kv_tokens or 1 << 20)
        script = os.environ.get("STANDIN_SCRIPT")
        self._script = script and json.loads(Path(script).read_text())
        self.reset()

    def reset(self):
        self.counters = Counters()
        self._waiting = deque()
        self._watched = {}  # for each running sample that has reported, whether it was told to stop
        self._ended = 0

    @property
    def busy(self):
        return bool(self._waiting)

    def submit(self, requests):
        lengths, seeds = np.diff(requests.offsets).tolist(), requests.seeds.tolist()
        for index, (number, start) in enumerate(zip(requests.ids.tolist(), requests.offsets.tolist(), strict=False)):
            request = number, requests.tokens[start : start + lengths[index]], seeds[index], requests.sampling[index]
            self._waiting.extend((*request, sample, 0) for sample in requests.samples[index])
        self.counters.prompt_tokens += len(requests.tokens)
        self.counters.computed_prompt_tokens += len(requests.tokens)
        if "STANDIN_LOG" in os.environ:
            lines = zip(seeds, lengths, requests.samples, strict=True)
            self._log("".join(f"{seed} {length} {len(samples)}\n" for seed, length, samples in lines))

    def expect_more(self, more):
        pass

    def stop(self, request_id, sample):
        if (request_id, sample) in self._watched:  # it may have ended since its last report
            self._watched[request_id, sample] = True

    def step(self):
        if 0 < self._knob("FAULT_AFTER") <= self._ended:
            raise EngineError("the GPU failed: an illegal memory access was encountered")
        time.sleep(self._knob("STEP_SECONDS"))
        fail_every = int(self._knob("FAIL_EVERY"))
        count = min(len(self._waiting), int(self._knob("BATCH") or 512))
        reports = [self._advance(*self._waiting.popleft(), fail_every) for _ in range(count)]
        ids, samples, finishes, outputs = zip(*reports, strict=True) if reports else [()] * 4
        self.counters.steps += 1
        return Results(
            np.array(ids, np.int64),
            np.array(samples, np.int32),
            np.array(finishes, np.int8),
            np.array([token for output in outputs for token in output], np.int32),
            np.cumsum([0, *map(len, outputs)]),
            ["the logits are not finite" if finish == Finish.ERROR else None for finish in finishes],
        )

    def _advance(self, number, prompt, seed, sampling, sample, shown, fail_every):
        tokens, finish = generate(prompt, seed, sample, sampling)
        if self._script:
            tokens = self._script[number][: sampling.max_tokens]
            finish = Finish.STOP if tokens[-1] in sampling.stop_token_ids else Finish.LENGTH
        if fail_every and (seed + sample) % fail_every == 0:
            tokens, finish = [], Finish.ERROR
        elif sampling.watched and shown + 3 < len(tokens):  # three tokens a step, like accepted drafts
            tokens, finish = tokens[: shown + 3], Finish.STOP
            if not self._watched.setdefault((number, sample), False):
                self._waiting.append((number, prompt, seed, sampling, sample, len(tokens)))
                return number, sample, Finish.RUNNING, tokens
        self._watched.pop((number, sample), None)
        self._ended += 1
        self.counters.output_tokens += len(tokens)
        return number, sample, finish, tokens

    def _knob(self, name):
        return float(os.environ.get(f"STANDIN_{name}", 0))

    def _log(self, text):
        if path := os.environ.get("STANDIN_LOG"):
            with open(path, "a") as file:
                file.write(text)


if __name__ == "__main__":
    from batchgen.jobs.cli import main
    from tests import standin  # under the name by which the engine's process can import it

    main(standin.StandIn)
